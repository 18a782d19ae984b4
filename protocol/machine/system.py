"""What only Linux offers, each with its portable stand-in.

``LOSSFLEET_PORTABLE=1`` takes the portable path on Linux too, so that it can be tested there.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import numpy as np

from ..codec import Array

libc = ctypes.CDLL(None, use_errno=True)

_REMOVE_PAGES, _MAP_PAGES_IN = 9, 22


def _linux() -> bool:
    return sys.platform == "linux" and os.environ.get("LOSSFLEET_PORTABLE") != "1"


def fill_standard_descriptors() -> None:
    """A daemon may have closed 0, 1 or 2, and prints would go to whatever is opened next."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def anonymous_file() -> int:
    """A descriptor for shared memory. It has no name, so it cannot leak or fill /dev/shm."""
    if _linux():
        # From the C library: conda-forge's Python is built without `os.memfd_create`.
        close_on_exec = 1
        descriptor: int = libc.memfd_create(b"lossfleet", close_on_exec)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    with tempfile.TemporaryFile(prefix="lossfleet-") as file:
        return os.dup(file.fileno())


def release_pages(pages: Array) -> None:
    """Gives shared pages back to the system. Elsewhere they belong to a file, and are paged out."""
    _advise(pages, _REMOVE_PAGES)


def map_pages_in(pages: Array) -> None:
    """Spares their readers the page faults, which are the sign of a write."""
    _advise(pages, _MAP_PAGES_IN)


def _advise(pages: Array, advice: int) -> None:
    # Old and sandboxed kernels refuse some advice, which only costs time or memory.
    if _linux():
        libc.madvise(ctypes.c_void_p(address_of(pages)), ctypes.c_size_t(len(pages)), advice)


def release_file(descriptor: int) -> None:
    """Gives back all its pages. Forked children may keep it open for long after its owner."""
    if size := os.fstat(descriptor).st_size:
        release_pages(np.frombuffer(mmap.mmap(descriptor, size), np.uint8))


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def has_copied_pages(pages: Array) -> bool | None:
    """Whether a copy-on-write mapping of a file has been written to. None if nothing can tell."""
    if (table := _page_table(os.getpid())) is None:
        return None
    first, count = address_of(pages) // mmap.PAGESIZE, -(-len(pages) // mmap.PAGESIZE)
    # An entry's last byte has the bits for present, swapped out, and still the file's.
    states = os.pread(table, 8 * count, 8 * first)[7::8]
    return bool(states.translate(None, _NOT_COPIED))


_NOT_COPIED = bytes(state for state in range(256) if state & 0x20 or not state & 0xC0)


@functools.cache
def _page_table(pid: int) -> int | None:
    # Sandboxed kernels have none.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return os.open("/proc/self/pagemap", os.O_RDONLY) if _linux() else None
    return None


def file_behind(array: Array) -> tuple[str, int, int] | None:
    """The path, inode and offset of a contiguous array that maps a file read-only."""
    if not _linux():
        return None
    address = address_of(array)
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, access, offset, _, _, *rest = line.rstrip("\n").split(maxsplit=5)
            start, stop = (int(edge, 16) for edge in span.split("-"))
            inside = start <= address <= stop - array.nbytes
            # The path of a file that has been deleted or replaced ends in "(deleted)".
            if inside and access == "r--s" and rest and os.path.isfile(rest[0]):
                return rest[0], os.stat(rest[0]).st_ino, int(offset, 16) + address - start
    return None


def wake_gently() -> None:
    """Keeps this thread from taking the core of whoever wakes it, and has more to hand out."""
    if _linux() and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Some sandboxed kernels know no other policy.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def on_own_core(wait: Callable[[], bytes], seat: int, seats: int) -> Callable[[], bytes]:
    """If there are as many seats as cores, makes this thread wait on a core of its own.

    The kernel would at times wake two workers on one core, and leave the other idle for
    milliseconds. What runs after the wait may use every core again.
    """
    if not _linux() or len(os.sched_getaffinity(0)) != seats:
        return wait

    def pinned() -> bytes:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[seat % len(cores)]])
        try:
            return wait()
        finally:
            os.sched_setaffinity(0, cores)

    return pinned


def adopt_orphans() -> None:
    """Makes this process the parent of descendants that lose theirs. Elsewhere init gets them."""
    if _linux():
        set_child_subreaper = 36
        libc.prctl(set_child_subreaper, 1, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    """Ends this process when `parent`, which must have one thread, ends."""
    if _linux():
        set_parent_death_signal = 1
        libc.prctl(set_parent_death_signal, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        return

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
