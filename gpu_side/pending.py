"""A call that has been submitted."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from .client.client import Client
from .client.reports.profiling import named
from .client.request import Request
from .compiler import opaque


class Running(NamedTuple):
    client: Client
    request: Request
    assemble: Callable[[], Any]  # makes the result, once the request has succeeded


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
            client, request, assemble = running
            with named("lossfleet.wait"):
                client.wait(request, timeout)
            with self._lock, named("lossfleet.assemble"):
                if self._running:
                    began = time.perf_counter()
                    client.conclude(request)
                    self._value, self._running = assemble(), None
                    client.statistics.note_trainer("assemble", began, time.perf_counter())
        return self._value

    @opaque
    def done(self) -> bool:
        """Whether :meth:`result` would return or raise at once."""
        running = self._running
        return running is None or running.request.done

    @opaque
    def cancel(self) -> bool:
        """Stops the call, even if it has begun. Returns False if it had already ended."""
        if running := self._running:
            running.client.check_process()
            running.client.cancel(running.request)
            return isinstance(running.request.error, CancelledError)
        return False


Pending.__module__ = "lossfleet"
