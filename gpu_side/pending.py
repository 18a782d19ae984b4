"""A call that has been submitted."""

import threading
import time
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import torch

from .autograd.result import Forward
from .client.reports.profiling import named
from .client.request import Request
from .compiler import opaque


class Running(NamedTuple):
    """A submitted call whose result has not been made yet."""

    forward: Forward
    request: Request
    inputs: list[torch.Tensor]  # what the result is attached to


class Pending:
    """The result of ``submit``. The call advances in the background.

    Example::

        >>> pending = fleet.task(abs).submit([-1, -2])
        >>> pending.result()
        [1, 2]
        >>> pending.done()
        True
    """

    def __init__(self, running: Running | None, value: Any = None) -> None:
        self._running, self._value = running, value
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
                    self._value = running.forward.result(request, running.inputs)
                    self._running = None
                    client.statistics.note_trainer("assemble", began, time.perf_counter())
        return self._value

    @opaque
    def done(self) -> bool:
        """Whether :meth:`result` would return or raise at once."""
        running = self._running
        return running is None or running.request.ending.done

    @opaque
    def cancel(self) -> bool:
        """Stops the call, even if it has begun. Returns False if it had already ended."""
        if running := self._running:
            running.forward.client.check_process()
            running.forward.client.cancel(running.request)
            return isinstance(running.request.ending.error, CancelledError)
        return False


Pending.__module__ = "lossfleet"
