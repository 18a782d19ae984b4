"""A machine's shared memory: nameless files that only grow, each with one process that allocates.

A node has one, and a local trainer another. An address says which file, and where in it. A block
is free again when the last array on it dies, so its owner must keep alive whatever another process
may still read or write.
"""

import collections
import ctypes
import functools
import mmap
import os
import threading
import time
import weakref

import numpy as np

from ..codec import Array
from ..errors import ProtocolError
from . import system
from .system import address_of

NODE, TRAINER = 0, 1 << 48  # where each file's addresses begin

# Files are mapped in whole segments. Pages cost nothing until they are touched.
_SEGMENT = 64 << 20
_IDLE_SECONDS = 10.0
_MAP_FIXED = 0x10

# Python's own `mmap` holds a descriptor for each mapping, and cannot replace one.
_mmap, _munmap = system.libc.mmap, system.libc.munmap
_mmap.restype = ctypes.c_ssize_t
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def aligned(size: int) -> int:
    return (size + 63) & -64


class _Pages:
    """A mapping, as NumPy can view it. It is unmapped when its last view dies."""

    __slots__ = ("__array_interface__", "__del__")

    def __init__(self, address: int, size: int) -> None:
        where = {"data": (address, False), "shape": (size,)}
        self.__array_interface__ = {**where, "typestr": "|u1", "version": 3}
        # Not a method: Python swallows a Ctrl-C that strikes in a finalizer's bytecode.
        self.__del__ = functools.partial(_munmap, address, size)


class SharedFile:
    """One process's view of a file."""

    def __init__(self, descriptor: int, base: int) -> None:
        self.descriptor, self.base = descriptor, base
        self._segments: dict[int, tuple[int, memoryview]] = {}  # the mapping of each, and its start
        self._mappings: list[tuple[int, int, memoryview]] = []  # where here, where in the file

    def find(self, address: int, size: int) -> tuple[memoryview, int]:
        """A mapping that has those bytes, and their offset in it."""
        start, view = self._segments.get(address // _SEGMENT) or self._map_segments(address, size)
        if address + size > start + len(view):
            start, view = self._map_segments(address, size)
        return view, address - start

    def window(self, address: int, size: int) -> Array:
        view, offset = self.find(address, size)
        return np.frombuffer(view, np.uint8, size, offset)

    def locate(self, array: Array) -> int | None:
        pointer = address_of(array)
        for here, start, view in self._mappings:
            if here <= pointer < here + len(view):
                return start + pointer - here
        return None

    def copy_on_write(self, address: int, size: int, over: Array | None = None) -> Array:
        """A block whose pages stay the file's until they are written. `over` is one to reset."""
        if over is None:
            over = np.asarray(_Pages(self._map(address, size, mmap.MAP_PRIVATE), size))
        else:
            self._map(address, size, mmap.MAP_PRIVATE | _MAP_FIXED, address_of(over))
        system.map_pages_in(over)
        return over

    def _map_segments(self, address: int, size: int) -> tuple[int, memoryview]:
        first, last = address // _SEGMENT, (address + max(size, 1) - 1) // _SEGMENT
        start, length = first * _SEGMENT, (last + 1 - first) * _SEGMENT
        if not 0 <= start - self.base <= os.fstat(self.descriptor).st_size - length:
            raise ProtocolError(f"{size} bytes at {address} lie outside the shared memory")
        here = self._map(start, length, mmap.MAP_SHARED)
        found = start, np.asarray(_Pages(here, length)).data
        self._mappings = [(here, *found), *self._mappings]
        self._segments.update(dict.fromkeys(range(first, last + 1), found))
        return found

    def _map(self, address: int, size: int, flags: int, at: int | None = None) -> int:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        here: int = _mmap(at, size, access, flags, self.descriptor, address - self.base)
        if here == -1:
            cause = os.strerror(ctypes.get_errno())
            raise MemoryError(f"{size:,} bytes of shared memory cannot be mapped: {cause}")
        return here


class Arena(SharedFile):
    """The view of the process that allocates. A fresh page costs more than its copy: it reuses."""

    def __init__(self, base: int) -> None:
        super().__init__(system.anonymous_file(), base)
        # Not at close: a graph may hold a gradient in a block for longer than the fleet lives.
        weakref.finalize(self, os.close, self.descriptor).atexit = False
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

    def allocate(self, size: int) -> tuple[Array, int]:
        """A block that starts at a page, with whatever it held before; and its address."""
        block = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        with self._lock:
            if self._returned:
                self._collect()
            if warm := self._warm[block]:
                address = warm.pop()[0]
            elif self._cold[block]:
                address = self._cold[block].pop()
            else:
                address = self._extend(block)
            array = self.window(address, size)
            # No Python code: Ctrl-C would be lost if it struck there.
            give_back = functools.partial(self._returned.__setitem__, (block, address))
            self._leases[address] = weakref.ref(array, give_back)
        return array, address

    def trim(self, now: float) -> None:
        """Gives back the pages of blocks that have been free for a while."""
        with self._lock:
            self._collect()
            for block, warm in self._warm.items():
                while warm and warm[0][1] < now - _IDLE_SECONDS:
                    address = warm.popleft()[0]
                    system.release_pages(self.window(address, block))
                    self._cold[block].append(address)

    def _collect(self) -> None:
        now = time.monotonic()
        for block, address in self._returned.copy():
            del self._returned[block, address]
            self._warm[block].append((address, now))

    def _extend(self, block: int) -> int:
        # So a block lies within one segment, or has whole ones to itself.
        offset = _rounded_up(self._used, min(block, _SEGMENT))
        if (size := _rounded_up(offset + block, _SEGMENT)) > self._size:
            os.ftruncate(self.descriptor, size)
        try:
            self.find(self.base + offset, block)
        except MemoryError:
            # It is not taken, and the file must stay small enough to be mapped whole.
            os.ftruncate(self.descriptor, self._size)
            raise
        self._size, self._used = max(self._size, size), offset + block
        return self.base + offset


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Machine:
    """Both files, as a node or a worker sees them."""

    def __init__(self, node: SharedFile, trainer: SharedFile | None) -> None:
        self._files = node, trainer

    def file(self, address: int) -> SharedFile:
        file = self._files[address >= TRAINER]
        if file is None:
            raise ProtocolError(f"address {address} lies outside the shared memory")
        return file

    def window(self, address: int, size: int) -> Array:
        return self.file(address).window(address, size)

    def find(self, address: int, size: int) -> tuple[memoryview, int]:
        return self.file(address).find(address, size)
