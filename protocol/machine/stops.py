"""Tells a process that somebody has stopped, as by SIGSTOP, from a job that is suspended whole."""

import contextlib
import time

import psutil

STOPPED_SECONDS = 5.0
STOPPED = "it was stopped, as by SIGSTOP, and not continued"
_LOOK_SECONDS = 0.25


class StopWatch:
    """Measures for how long another process has been stopped.

    It counts its own looks, so time for which this process is stopped too does not count.
    """

    def __init__(self, pid: int) -> None:
        self._pid, self._seconds, self._next_look = pid, 0.0, 0.0

    def seconds(self) -> float:
        """For how long the process has been stopped. Call it several times a second."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            with contextlib.suppress(psutil.Error, OSError):
                is_stopped = psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
                self._seconds = is_stopped * (self._seconds + _LOOK_SECONDS)
        return self._seconds
