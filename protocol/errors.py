"""The errors that a fleet raises."""

import signal
from collections.abc import Callable
from typing import Any


class FleetError(RuntimeError):
    """The base of every error that comes from a fleet rather than from a wrong argument."""


class SampleError(FleetError):
    """One sample failed. The text holds the cause, with the worker's traceback if there is one.

    Attributes:
        index: the sample's position in the batch. With several batch dimensions, its position
            once they are flattened.
        error_type: the qualified name of what ``fn`` raised, such as ``"ValueError"`` or
            ``"numpy.linalg.LinAlgError"``. None if it raised nothing.
    """

    error_type: str | None = None
    _replay: Callable[[], None] | None = None

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index

    def replay(self) -> None:
        """Runs that one sample in this process, with its inputs and seed as submitted.

        The original exception comes out, so a debugger reaches ``fn``'s own frames. There is no
        timeout here, and a sample that crashes takes this process with it.
        """
        if self._replay is None:
            raise FleetError(
                "this error holds no sample to replay: it is a copy, or no worker reported it."
            )
        self._replay()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.index), {"error_type": self.error_type}


class WorkerCrashError(SampleError):
    """The sample killed its worker ``retries + 1`` times. Names the signal or the exit code."""


class SampleTimeoutError(SampleError):
    """The sample ran for longer than ``timeout``."""


def warning_error(category: type[Warning]) -> type[SampleError]:
    """For a sample that a warning ended, so that ``except`` with the warning's class catches it."""

    def reduce(error: SampleError) -> tuple[Any, ...]:
        _, arguments, *rest = SampleError.__reduce__(error)
        return _copy_warning_error, (category, *arguments), *rest

    members = {"__module__": "lossfleet", "__reduce__": reduce, "__str__": SampleError.__str__}
    return type(SampleError.__name__, (SampleError, category), members)


def _copy_warning_error(category: type[Warning], *arguments: Any) -> SampleError:
    return warning_error(category)(*arguments)


class ConnectError(FleetError):
    """No node could be reached. Names each address and its cause."""


class AuthenticationError(ConnectError):
    """The trainer and the node do not hold the same key."""


class ProtocolError(FleetError):
    """A message is not well formed."""


class VersionError(ProtocolError):
    """A message is of another protocol version."""

    def __init__(self, theirs: int, ours: int) -> None:
        super().__init__(f"the peer speaks protocol version {theirs}, and this side {ours}")
        self.theirs = theirs


def describe_exit(code: int) -> str:
    """`code` as `subprocess` gives it."""
    if code >= 0:
        return f"exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if -code == signal.SIGKILL:
        return f"{name}, which often means that the machine ran out of memory"
    return name


for _public in (
    FleetError,
    SampleError,
    WorkerCrashError,
    SampleTimeoutError,
    ConnectError,
    AuthenticationError,
):
    # Tracebacks then show the name that an `except` clause needs.
    _public.__module__ = "lossfleet"
