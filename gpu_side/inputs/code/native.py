"""Says where a worker finds compiled code, which no pickle can hold."""

import ctypes
import functools
import gc
import os
import sys
import types
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from ....protocol.mirror import imports
from . import operators
from .attributes import has_own_reduce
from .later import Reduced
from .ownership import is_own, is_own_place, own_modules

_C_FUNCTION: type = ctypes._CFuncPtr  # type: ignore[attr-defined]
_OF_LIBRARIES = (ctypes.CDLL, _C_FUNCTION, torch.library.Library)
_C_TYPES = (ctypes.Structure, ctypes.Union, _C_FUNCTION)
_EXTENSIONS = tuple(EXTENSION_SUFFIXES)


class _Home(NamedTuple):
    """An own module whose import makes a value, and the attributes that lead to the value there."""

    module: str
    path: tuple[str, ...]

    def has(self, value: object) -> bool:
        found: Any = sys.modules.get(self.module)
        for name in self.path:
            found = _fields(found).get(name)
        return found is value


_HOMES: dict[int, _Home] = {}  # by id: where each value was last found


def is_native(value: Any) -> bool:
    """Whether it may need `reduce_native`."""
    kind: Any = type(value)
    if issubclass(kind, type):
        return is_native_class(value)
    if issubclass(kind, types.ModuleType):
        return is_native_module(value)
    if kind is types.BuiltinFunctionType:
        # A binding generator's function is a method of a record of its own.
        holder = value.__self__
        return _is_loose(holder) or type(holder).__name__.startswith(("PyCapsule", "pybind11"))
    if kind is np.ufunc:
        return not getattr(value, "__module__", None)
    return may_be_native(kind)


def is_native_class(cls: type) -> bool:
    if type(cls).__name__ == "pybind11_type":
        return is_own(cls.__module__) or _is_loose(sys.modules[cls.__module__])
    return issubclass(cls, _C_TYPES) and is_own(cls.__module__)


def is_native_module(module: types.ModuleType) -> bool:
    return type(module) is operators.NAMESPACE or _is_loose(module)


@functools.lru_cache(1024)
def may_be_native(kind: Any) -> bool:
    """Whether objects of that class, which are no classes or modules, can be native."""
    if kind in (types.BuiltinFunctionType, np.ufunc):
        return True
    if issubclass(kind, operators.OPERATORS) or _is_of_library(kind):
        return True
    compiled = isinstance(vars(kind).get("__call__"), types.WrapperDescriptorType)
    known = kind is types.FunctionType or kind in cloudpickle.Pickler.dispatch_table
    return compiled and bool(kind.__hash__) and not (has_own_reduce(kind) or known)


def reduce_native(value: object) -> Reduced | None:
    if reduced := operators.reduce_operator(value):
        return reduced
    if isinstance(value, types.ModuleType):
        return imports.extension, (value.__name__, value.__file__)
    if (isinstance(value, type) and issubclass(value, _C_TYPES)) or _is_of_library(type(value)):
        return imports.from_real_module, tuple(_home_of(value))
    found = _holder(value)
    return (getattr, found) if found else None


def _is_of_library(kind: type) -> bool:
    return issubclass(kind, _OF_LIBRARIES) or kind.__module__ in ("_cffi_backend", "cffi.api")


def _is_loose(module: Any) -> bool:
    """An extension in a build folder, such as `load_inline`'s, which an import may not find."""
    path = vars(module).get("__file__") if type(module) is types.ModuleType else None
    if not (path and path.endswith(_EXTENSIONS)):
        return False
    in_package = "." in module.__name__ and module.__name__ in sys.modules
    return not in_package and is_own_place(os.path.dirname(path))


def _home_of(value: object) -> _Home:
    home = _HOMES.get(id(value))
    if home is None or not home.has(value):
        home = next(_homes_of(value), None)
        if home is None:
            raise TypeError(
                "it belongs to a native library that no importable module of yours sets up. Load "
                'the library at the top of a module, or give fn as "package.module:name"'
            )
        _HOMES[id(value)] = home
    return home


def _homes_of(value: object) -> Iterator[_Home]:
    """Where the value is a global of an own module, or an attribute of such a global."""
    for module_name, module in own_modules():
        for name, item in _fields(module).items():
            if item is value:
                yield _Home(module_name, (name,))
            for inner, attribute in _fields(item).items():
                if attribute is value:
                    yield _Home(module_name, (name, inner))


def _fields(value: object) -> dict[str, Any]:
    return dict(vars(value)) if type(value).__dictoffset__ and hasattr(value, "__dict__") else {}


@functools.lru_cache(1024)
def _holder(value: object) -> tuple[types.ModuleType, str] | None:
    """An installed module or an extension that has the value, and its name there.

    pickle would take the first module that has the name, which may be the user's script.
    """
    holders = [
        # An extension made it, and comes first. Any other may be a package that the workers lack.
        (not str(vars(module).get("__file__")).endswith(_EXTENSIONS), home, name)
        for home, module in sys.modules.copy().items()
        if isinstance(module, types.ModuleType)
        for name, item in vars(module).copy().items()
        if item is value and not is_own(home)
    ]
    if holders:
        _, home, name = min(holders)
        return sys.modules[home], name
    loose = filter(_is_loose, gc.get_objects())
    pairs = ((each, name) for each in loose for name, item in vars(each).items() if item is value)
    return next(pairs, None)
