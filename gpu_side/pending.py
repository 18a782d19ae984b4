"""A call that has been submitted."""

import threading
import time
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import torch

from ..protocol.errors import FleetError, SampleError
from .autograd.result import Forward
from .check.audit import Audit
from .client.reports.profiling import named
from .client.request import Request
from .compiler import opaque


class Running(NamedTuple):
    """A submitted call whose result has not been made yet."""

    forward: Forward
    request: Request
    inputs: list[torch.Tensor]  # what the result is attached to
    audit: Audit | None


class Pending:
    """The result of ``submit``. The call advances in the background.

    Example::

        >>> pending = fleet.task(abs).submit([-1, -2])
        >>> pending.result()
        [1, 2]
        >>> pending.done()
        True
    """

    def __init__(
        self,
        running: Running | None,
        value: Any = None,
        skipped: dict[int, SampleError] | None = None,
    ) -> None:
        self._running, self._value, self._skipped = running, value, skipped
        self._lock = threading.RLock()

    @opaque
    def result(self, timeout: float | None = None) -> Any:
        """Waits for the call, and returns what a direct call would have returned.

        Raises:
            TimeoutError: it has not ended after ``timeout`` seconds. It goes on.
            concurrent.futures.CancelledError: it was cancelled.
        """
        if running := self._running:
            client, request = running.forward.client, running.request
            with named("lossfleet.wait"):
                client.wait(request, timeout)
            with self._lock, named("lossfleet.assemble"):
                if self._running:
                    began = time.perf_counter()
                    client.conclude(request)
                    if running.audit:
                        running.audit.finish()
                    self._value = running.forward.result(request, running.inputs)
                    if request.skipped:
                        self._skipped = client.errors_of_skipped(request)
                    self._running = None
                    client.statistics.note_trainer("assemble", began, time.perf_counter())
        return self._value

    @opaque
    def done(self) -> bool:
        """Whether :meth:`result` would return or raise at once."""
        running = self._running
        return running is None or running.request.ending.done

    @property
    def skipped(self) -> dict[int, SampleError]:
        """The error of each sample that ``on_error="skip"`` has skipped, by its index.

        Raises:
            FleetError: the call is not :meth:`done` yet.
        """
        if not (running := self._running):
            return dict(self._skipped or {})
        if not self.done():
            raise FleetError("the call has not ended yet. Call result() first.")
        running.forward.client.check_process()
        return running.forward.client.errors_of_skipped(running.request)

    @opaque
    def cancel(self) -> bool:
        """Stops the call, even if it has begun. Returns False if it had already ended."""
        if running := self._running:
            running.forward.client.check_process()
            running.forward.client.cancel(running.request)
            return isinstance(running.request.ending.error, CancelledError)
        return False


Pending.__module__ = "lossfleet"
