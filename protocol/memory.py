"""The memory that a trainer shares with its local workers: one nameless file that only grows.

The trainer alone allocates. A block is free again when the last array on it dies, so whatever
may still be read or written, by either side, must be kept alive in the trainer.
"""

import collections
import functools
import mmap
import os
import threading
import time
import weakref

import numpy as np

from . import system
from .codec import Array
from .errors import ProtocolError

# Pages cost nothing until they are touched.
_FIRST_SIZE = 256 * 1024 * 1024
_SMALLEST_BLOCK = 64 * 1024
_IDLE_SECONDS = 10.0


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def aligned(size: int) -> int:
    return (size + 63) & -64


class SharedFile:
    """One process's view of the file."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # Arrays may live on earlier, shorter mappings. The last one is the longest.
        self._mappings: list[tuple[int, mmap.mmap]] = []

    def window(self, offset: int, size: int) -> Array:
        if not self._mappings or offset + size > len(self._mappings[-1][1]):
            if offset + size > os.fstat(self.descriptor).st_size:
                raise ProtocolError(f"{size} bytes at {offset} lie outside the shared memory")
            mapping = mmap.mmap(self.descriptor, 0)
            self._mappings.append((address_of(np.frombuffer(mapping, np.uint8)), mapping))
        return np.frombuffer(self._mappings[-1][1], np.uint8, size, offset)

    def locate(self, array: Array) -> int | None:
        address = address_of(array)
        for start, mapping in self._mappings:
            if start <= address < start + len(mapping):
                return address - start
        return None


class Arena(SharedFile):
    """The trainer's view. Blocks are reused, because a fresh page costs more than its copy."""

    def __init__(self) -> None:
        super().__init__(system.anonymous_file())
        # Not at close: a graph may hold a gradient in a block for longer than the fleet lives.
        weakref.finalize(self, os.close, self.descriptor)
        self._lock = threading.Lock()
        self._size = self._used = 0
        self._leases: dict[int, weakref.ref[Array]] = {}
        # A block comes back from any thread at any time, so without the lock.
        self._returned: dict[tuple[int, int], object] = {}
        # Free blocks, by their size.
        self._warm: dict[int, collections.deque[tuple[int, float]]] = collections.defaultdict(
            collections.deque
        )
        self._cold: dict[int, list[int]] = collections.defaultdict(list)

    def allocate(self, size: int) -> Array:
        block = max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
        with self._lock:
            self._collect()
            if warm := self._warm[block]:
                offset = warm.pop()[0]
            elif self._cold[block]:
                offset = self._cold[block].pop()
            else:
                offset = self._extend(block)
            array = self.window(offset, size)
            # No Python code: Ctrl-C would be lost if it struck there.
            give_back = functools.partial(self._returned.__setitem__, (block, offset))
            self._leases[offset] = weakref.ref(array, give_back)
        return array

    def trim(self, now: float) -> None:
        """Gives back the pages of blocks that have been free for a while."""
        with self._lock:
            self._collect()
            for block, warm in self._warm.items():
                while warm and warm[0][1] < now - _IDLE_SECONDS:
                    offset = warm.popleft()[0]
                    self.window(offset, block)
                    system.release_pages(self._mappings[-1][1], offset, block)
                    self._cold[block].append(offset)

    def _collect(self) -> None:
        for block, offset in self._returned.copy():
            del self._returned[block, offset]
            self._warm[block].append((offset, time.monotonic()))

    def _extend(self, block: int) -> int:
        offset = self._used
        if offset + block > self._size:
            size = max(_FIRST_SIZE, 2 * (offset + block))
            os.ftruncate(self.descriptor, size)
            self._size = size
        self._used += block
        return offset


class Space:
    """The block that a chunk's reply may fill. Offsets count from its start."""

    def __init__(self, block: Array) -> None:
        self.block = block
        self.read = 0
        self._used = 0

    def take(self, size: int) -> Array | None:
        start = self._used
        if start + size > len(self.block):
            return None
        self._used = aligned(start + size)
        return self.block[start : start + size]

    def locate(self, array: Array) -> int | None:
        """Copies the array in, unless it is here already or does not fit."""
        offset = address_of(array) - address_of(self.block)
        if 0 <= offset < len(self.block):
            return offset
        offset, room = self._used, self.take(array.nbytes)
        if room is None:
            return None
        room[:] = array.reshape(-1).view(np.uint8)
        return offset

    def window(self, offset: int, size: int) -> Array:
        if offset + size > len(self.block):
            raise ProtocolError(f"{size} bytes at {offset} lie outside the reply's shared memory")
        self.read += size
        return self.block[offset : offset + size]
