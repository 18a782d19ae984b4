"""Finds what a worker must import: native code, and installed names that fn may not need."""

import contextlib
import functools
import importlib.util
import os
import sys
import types
from typing import Any

from .. import torch_internals
from .scope import loading


def from_real_module(module: str, path: tuple[str, ...]) -> Any:
    """What an own module makes of a native library when it is really imported."""
    try:
        return functools.reduce(getattr, path, importlib.import_module(module))
    except ModuleNotFoundError as error:
        error.add_note(f"{module} sets up a native library, so install it where the node runs.")
        raise


@functools.cache
def extension(name: str, path: str) -> types.ModuleType:
    """A compiled module from the trainer's build folder, if this worker sees that."""
    is_loaded = getattr(sys.modules.get(name), "__file__", None) == path
    if not is_loaded and os.path.exists(path):
        spec = importlib.util.spec_from_file_location(name, path)
        if spec and spec.loader:
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module(name)


def set_up_operator(name: str, modules: list[str], libraries: list[str]) -> None:
    """Loads what registers an operator, unless an initializer has.

    If nothing registers it, its first use says so.
    """
    loading.get().native.update(modules)
    if name and torch_internals.operator_schemas(name):
        return
    for path in filter(os.path.exists, libraries):
        sys.modules["torch"].ops.load_library(path)
    for module in modules:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)


def operator(name: str, modules: list[str], libraries: list[str], path: str) -> Any:
    """The operator at `path` under `torch.ops`."""
    set_up_operator(name, modules, libraries)

    def find() -> Any:
        return functools.reduce(getattr, path.split("."), sys.modules["torch"].ops)

    try:
        return find()
    except AttributeError:
        # fn may never call it.
        return lambda *arguments, **keywords: find()(*arguments, **keywords)


def optional_module(name: str) -> types.ModuleType:
    """For code that may not need the module. If it is not installed, its first use says so."""
    try:
        return importlib.import_module(name)
    except ImportError:
        absent = types.ModuleType(name)
        vars(absent)["__getattr__"] = lambda _: importlib.import_module(name)
        return absent


def optional_name(module: str, name: str) -> Any:
    """As `optional_module`, for a function or a class."""

    def find() -> Any:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))

    try:
        return find()
    except ImportError:
        # A class, so that own classes may derive from it and an instance names what is missing.
        return type(name, (), {"__new__": lambda _, *values, **named: find()(*values, **named)})
