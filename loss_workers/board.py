"""Where each worker records what it runs, in memory that its supervisor reads.

The supervisor needs no help from the worker to read it, so it can blame one sample even when
that sample crashed the process or holds the GIL.
"""

import mmap
import time

from ..protocol.messages import NO_SAMPLE

_READY, _CHUNK, _SAMPLE, _DEADLINE, _CANCELLED, _FINISHED = range(6)


class Dismissed(BaseException):
    """Raised in whatever a worker does when its fleet closes."""


class Board:
    """One worker's record. Make it before the fork. A replacement inherits the `seat` number."""

    def __init__(self, seat: int = 0) -> None:
        self.seat = seat
        self._cells = memoryview(mmap.mmap(-1, 64)).cast("q")
        self._cells[_SAMPLE] = NO_SAMPLE

    # The worker writes these.

    def report_ready(self) -> None:
        self._cells[_READY] = 1

    def take(self, chunk: int) -> None:
        """A worker's chunks have rising ids."""
        self._cells[_CHUNK] = chunk

    def finish(self) -> None:
        self._cells[_FINISHED], self._cells[_CHUNK] = self._cells[_CHUNK], 0

    def begin(self, sample: int, timeout: float | None) -> bool:
        """False if the chunk has been cancelled."""
        cells = self._cells
        cells[_SAMPLE] = sample
        cells[_DEADLINE] = time.monotonic_ns() + int(min(timeout, 1e9) * 1e9) if timeout else 0
        return not cells[_CANCELLED] == cells[_CHUNK] != 0

    def end(self) -> None:
        self._cells[_DEADLINE] = 0
        self._cells[_SAMPLE] = NO_SAMPLE

    def cancelled(self) -> bool:
        return self._cells[_CANCELLED] == self._cells[_CHUNK] != 0

    # The supervisor uses these.

    def cancel(self, chunk: int) -> None:
        self._cells[_CANCELLED] = chunk

    @property
    def owes_cancelled(self) -> bool:
        """Whether the cancelled chunk is unfinished. A worker may be stuck before taking it."""
        return self._cells[_FINISHED] < self._cells[_CANCELLED]

    @property
    def ready(self) -> bool:
        return bool(self._cells[_READY])

    @property
    def chunk(self) -> int:
        return self._cells[_CHUNK]

    @property
    def sample(self) -> int:
        return self._cells[_SAMPLE]

    def overdue(self, now_ns: int) -> tuple[int, int] | None:
        """The chunk and the sample, if that sample is past its deadline."""
        deadline = self._cells[_DEADLINE]
        if not 0 < deadline < now_ns:
            return None
        found = self.chunk, self.sample
        # The worker may have moved on between the reads.
        return found if self._cells[_DEADLINE] == deadline else None
