"""Private memory for large results, used again once its tensor has died.

A fresh page costs more than the copy into it; in a virtual machine, ten times more.
"""

import collections
import math
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...protocol.codec import Array

# Below this, the allocator reuses memory by itself.
_LEAST_BYTES = 8 << 20
_MOST_BLOCKS = 4
_IDLE_SECONDS = 10.0


class _Loan(NamedTuple):
    """A buffer that is in use until its `borrower` has been collected."""

    memory: memoryview
    borrower: weakref.ref[Array]
    since: float


class BufferPool:
    """Lends large blocks of memory, and lends each again once its array has died.

    Forgetting a loan is always safe: the borrower keeps its memory alive.
    """

    def __init__(self) -> None:
        self._loans: collections.deque[_Loan] = collections.deque(maxlen=_MOST_BLOCKS)
        self._lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            memory = self._take_back(size) or np.empty(size, np.uint8).data
            # Over a memoryview, so that every view of this array keeps it alive.
            array = np.frombuffer(memory[:size], dtype)
            self._loans.append(_Loan(memory, weakref.ref(array), time.monotonic()))
        return array.reshape(shape)

    def trim(self, now: float) -> None:
        with self._lock:
            while self._loans and self._loans[0].since < now - _IDLE_SECONDS:
                self._loans.popleft()

    def _take_back(self, size: int) -> memoryview | None:
        for at, (memory, borrower, _) in enumerate(self._loans):
            if size <= len(memory) <= 2 * size and borrower() is None:
                del self._loans[at]
                return memory
        return None
