"""Compiles the interpreter and the passes once for a machine, and loads them in each process."""

import contextlib
import functools
import importlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import xxhash

from . import interpreter, opcodes, passes

# Compiling takes a few seconds. The system frees the lock of a process that dies, and this bounds
# the wait for one that is stopped.
LONGEST_WAIT_SECONDS = 15.0


@dataclass(frozen=True)
class Kernels:
    """The native forms of the functions with these names."""

    interpret: Callable[..., int]
    simplify: Callable[..., None]
    count_uses: Callable[..., None]
    allocate: Callable[..., int]

    @property
    def is_native(self) -> bool:
        """False if numba is switched off, and has handed the Python functions back."""
        return self.interpret is not interpreter.interpret


@functools.cache
def load_kernels() -> Kernels:
    """Loads the native code from the machine's cache, or compiles it. Needs numba."""
    numba = importlib.import_module("numba")
    extending = importlib.import_module("numba.extending")
    for helper in (interpreter.compute, interpreter.execute, passes.unchanged_operand):
        extending.register_jitable(error_model="numpy", forceinline=True)(helper)
    with _cache_folder() as folder:
        is_filled = folder / "filled"
        # If the holder of a lock is stuck, one of those that wait takes over under the next lock.
        turn = 0
        while not is_filled.exists():
            lock = filelock.FileLock(folder / f"lock-{turn}", timeout=LONGEST_WAIT_SECONDS)
            with contextlib.suppress(filelock.Timeout), lock:
                if not is_filled.exists():
                    kernels = _compile(numba, folder)
                    if kernels.is_native:
                        is_filled.touch()
                    return kernels
            turn += 1
        return _compile(numba, folder)


def _compile(numba: Any, folder: Path) -> Kernels:
    """Compiles what `folder` does not hold yet. numba replaces its files atomically."""
    rows, numbers, integer = numba.int32[:, ::1], numba.int32[::1], numba.int64
    program = numba.uint32[:, ::1]
    mapped_program = program.copy(readonly=True)

    def native(function: Callable[..., Any], *types: Any) -> Any:
        options = {"cache": True, "nogil": True, "error_model": "numpy", "boundscheck": False}
        return numba.njit([types], **options)(function)

    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return Kernels(
            native(interpreter.interpret, mapped_program, numba.float64[::1], integer, integer),
            native(passes.simplify, rows, numba.float64[:, ::1], numbers, integer, integer),
            native(passes.count_uses, rows, numbers),
            native(passes.allocate, rows, numbers, numbers, integer, program),
        )
    finally:
        numba.config.CACHE_DIR = users_folder


@contextlib.contextmanager
def _cache_folder() -> Iterator[Path]:
    """A folder that only this user can write: numba's cache holds code."""
    name = f"kernels-{_fingerprint()}"
    for folder in (
        platformdirs.user_cache_path("lossfleet") / name,
        Path(tempfile.gettempdir(), f"lossfleet-{os.getuid()}-{name}"),
    ):
        if _make_private_folder(folder):
            yield folder
            return
    with tempfile.TemporaryDirectory() as temporary:
        yield Path(temporary)


def _make_private_folder(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return is_private and os.access(folder, os.W_OK)


def _fingerprint() -> str:
    """Changes with all that makes numba compile again, so a filled folder is always usable."""
    processor = importlib.import_module("llvmlite.binding").get_host_cpu_name()
    parts = [processor, importlib.import_module("numba").__version__, sys.version]
    for module in (opcodes, interpreter, passes):
        path = Path(str(module.__file__))
        parts += [path, path.stat().st_mtime, path.read_bytes()]
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
