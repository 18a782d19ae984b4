"""What only Linux offers, each with its portable stand-in.

``LOSSFLEET_PORTABLE=1`` takes the portable path on Linux too, so that it can be tested there.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

libc = ctypes.CDLL(None, use_errno=True)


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


def release_pages(mapping: mmap.mmap, offset: int, size: int) -> None:
    """Gives pages back to the system. Elsewhere they belong to a file, and are paged out."""
    if _linux():
        # Some sandboxed kernels lack this advice; the pages then stay until the fleet closes.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_REMOVE, offset, size)


def release_file(descriptor: int) -> None:
    """Gives back all its pages. Forked children may keep it open for long after its owner."""
    if size := os.fstat(descriptor).st_size:
        with mmap.mmap(descriptor, size) as mapping:
            release_pages(mapping, 0, size)


def wake_gently() -> None:
    """Keeps this thread from taking the core of whoever wakes it, and has more to hand out."""
    if _linux() and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Some sandboxed kernels know no other policy.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def waiting_at(seat: int, seats: int) -> Iterator[None]:
    """If there are as many seats as cores, this thread waits on a core of its own.

    The kernel would at times wake two workers on one core, and leave the other idle for
    milliseconds. What runs after the wait may use every core again.
    """
    cores = sorted(os.sched_getaffinity(0)) if _linux() else []
    if len(cores) != seats:
        yield
        return
    os.sched_setaffinity(0, cores[seat : seat + 1])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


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
