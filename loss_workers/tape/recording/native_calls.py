"""Judges the native functions that fn calls. Only those known to be safe may be left off a tape."""

import sys
import types
from typing import Any

from ..obstacles import package_of

_FILES = "opens or reads a file"
_PROCESSES = "starts or talks to a process or thread"

# The modules of the standard library that reach outside the run. Its others are safe.
_UNSAFE_MODULES = {
    "_random": "draws from Python's random",
    "posix": "asks the operating system for a file, a process or random bytes",
    **dict.fromkeys(("io", "_io", "mmap", "_sqlite3", "sqlite3", "_dbm", "_gdbm", "fcntl"), _FILES),
    **dict.fromkeys(("_socket", "_ssl", "select"), "uses a socket"),
    **dict.fromkeys(("_posixsubprocess", "_multiprocessing", "_posixshmem", "_queue"), _PROCESSES),
    "_signal": "uses signals",
    "_ctypes": "uses ctypes",
}
_SAFE_PACKAGES = {"torch", "numpy", "optree", *sys.stdlib_module_names}
_SAFE_FUNCTIONS = {
    *(("posix", name) for name in ("getpid", "fspath", "getcwd", "_path_normpath")),
    # Like a print, a write is a side effect that only the samples that run as they are have.
    *((module, name) for module in ("io", "_io") for name in ("write", "flush", "getvalue")),
}
_MEMORY_READERS = ("numpy", "tolist", "data_ptr", "const_data_ptr", "untyped_storage", "apply_")
_UNSAFE_FUNCTIONS = {
    **{("torch", name): f"reads a tensor's memory with .{name}()" for name in _MEMORY_READERS},
    **{("torch", name): "maps a Python function over a tensor" for name in ("map_", "map2_")},
    ("torch", "_to_dlpack"): "hands a tensor's memory on through DLPack",
    ("torch", "_to_dlpack_versioned"): "hands a tensor's memory on through DLPack",
    ("numpy", "fromfile"): _FILES,
    ("builtins", "input"): _FILES,
    ("_thread", "start_new_thread"): _PROCESSES,
    ("_thread", "start_joinable_thread"): _PROCESSES,
}
# What these do on fn's behalf has no bearing on its result.
_BYSTANDERS = {"importlib", "_frozen_importlib", "warnings", "_py_warnings", "logging"}

_causes: dict[tuple[Any, ...], str | None] = {}


def why_unsafe(function: Any) -> str | None:
    """The cause of a refusal, if fn calls this built-in function or method."""
    owner = getattr(function, "__self__", None)
    kind = owner if isinstance(owner, type) else type(owner)
    key = function.__module__, kind, function.__name__
    if key not in _causes:
        _causes[key] = _judge(*key)
    return _causes[key]


def is_bystander(frame: types.FrameType | None, outermost: types.FrameType | None) -> bool:
    """Whether the frame runs inside an import, a warning or the writing of a log."""
    while frame is not None and frame is not outermost:
        if package_of(frame) in _BYSTANDERS:
            return True
        frame = frame.f_back
    return False


def _judge(module: str | None, kind: type, name: str) -> str | None:
    if module is None:
        # A method belongs to the native class that defines it, whatever has been derived from that.
        kind = next((each for each in reversed(kind.__mro__) if name in vars(each)), kind)
        module = kind.__module__
    package = module.partition(".")[0]
    if package == "torch" and kind.__name__ == "Generator":
        return "seeds, saves or restores one of torch's generators"
    if package == "torch" and kind.__name__ == "StorageBase":
        return "uses a tensor's storage"
    if (package, name) in _SAFE_FUNCTIONS:
        return None
    if package not in _SAFE_PACKAGES:
        return f"calls {module}.{name}, native code that could read a tensor's memory"
    return _UNSAFE_FUNCTIONS.get((package, name)) or _UNSAFE_MODULES.get(package)
