"""Shared memory in which local workers claim the samples of one loss, and leave their results.

Every worker gets the whole batch and takes a few samples at a time. So they end together whatever
the samples cost, with one message each way.
"""

import os
from collections.abc import Iterator, Mapping

import numpy as np

from .codec import Array
from .memory import aligned

_NEXT, _CLOSED = range(2)
_HEADER_BYTES = 64


class Table:
    """`like` has the batch's tensors that get a gradient."""

    def __init__(self, block: Array, count: int, like: Mapping[str, Array]) -> None:
        self._cells = block.data[:_HEADER_BYTES].cast("q")
        self.values: Array = np.ndarray(count, np.float64, block, _HEADER_BYTES)
        self.gradients: dict[str, Array] = {}
        offset = _HEADER_BYTES + aligned(8 * count)
        for key, rows in like.items():
            self.gradients[key] = np.ndarray(rows.shape, rows.dtype, block, offset)
            offset += aligned(rows.nbytes)

    @staticmethod
    def size(count: int, like: Mapping[str, Array]) -> int:
        return _HEADER_BYTES + aligned(8 * count) + sum(aligned(a.nbytes) for a in like.values())

    def open(self) -> None:
        self._cells[_NEXT] = self._cells[_CLOSED] = 0

    def close(self) -> None:
        self._cells[_CLOSED] = 1

    def claims(self, size: int, descriptor: int) -> Iterator[tuple[int, int]]:
        """The start and stop of samples that no other worker runs, until there are none left."""
        cells, count = self._cells, len(self.values)
        while cells[_NEXT] < count and not cells[_CLOSED]:
            try:
                # Python has no atomic add. The kernel frees this lock if its holder dies.
                os.lockf(descriptor, os.F_LOCK, 0)
                start = cells[_NEXT]
                cells[_NEXT] = start + size
            finally:
                os.lockf(descriptor, os.F_ULOCK, 0)
            if start < count:
                yield start, min(count, start + size)
