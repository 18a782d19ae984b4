"""Says where a worker finds compiled code, which no pickle can hold."""

import ctypes
import functools
import gc
import os
import re
import sys
import types
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES, SourceFileLoader
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

from ....protocol import mirror
from .names import reads
from .ownership import is_own, is_own_place

_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, CustomOpDef)
_OF_LIBRARIES = (ctypes.CDLL, ctypes._CFuncPtr, torch.library.Library)  # type: ignore[attr-defined]
_C_TYPES = (ctypes.Structure, ctypes.Union, ctypes._CFuncPtr)  # type: ignore[attr-defined]
_HOMES: dict[int, tuple[str, tuple[str, ...]]] = {}


def is_native(value: Any) -> bool:
    """Whether it may need `reduce_native`."""
    kind: Any = type(value)
    if kind is types.BuiltinFunctionType:
        # A binding generator's function is a method of a record of its own.
        holder = value.__self__
        return _is_loose(holder) or type(holder).__name__.startswith(("PyCapsule", "pybind11"))
    if issubclass(kind, type):
        if kind.__name__ == "pybind11_type":
            return is_own(value.__module__) or _is_loose(sys.modules[value.__module__])
        return issubclass(value, _C_TYPES) and is_own(value.__module__)
    if issubclass(kind, types.ModuleType):
        return kind is torch._ops._OpNamespace or _is_loose(value)
    if kind is np.ufunc:
        return not getattr(value, "__module__", None)
    return _is_native_type(kind)


@functools.lru_cache(1024)
def _is_native_type(kind: Any) -> bool:
    if issubclass(kind, _OPERATORS) or _is_of_library(kind):
        return True
    compiled = isinstance(vars(kind).get("__call__"), types.WrapperDescriptorType)
    pickles = (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)
    known = kind is types.FunctionType or kind in cloudpickle.Pickler.dispatch_table
    return compiled and bool(kind.__hash__) and not (pickles or known)


def _is_of_library(kind: type) -> bool:
    return issubclass(kind, _OF_LIBRARIES) or kind.__module__ in ("_cffi_backend", "cffi.api")


def _is_loose(module: Any) -> bool:
    """An extension in a build folder, such as `load_inline`'s, which an import may not find."""
    path = vars(module).get("__file__") if type(module) is types.ModuleType else None
    if not (path and path.endswith(tuple(EXTENSION_SUFFIXES))):
        return False
    in_package = "." in module.__name__ and module.__name__ in sys.modules
    return not in_package and is_own_place(os.path.dirname(path))


def reduce_native(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, torch._ops._OpNamespace):
        return getattr, (torch.ops, value.name)
    if isinstance(value, types.ModuleType):
        return mirror.extension, (value.__name__, value.__file__)
    if isinstance(value, _OPERATORS):
        overload: Any = getattr(value, "_opoverload", value)
        name = getattr(overload, "overloadpacket", overload)._qualified_op_name
        return mirror.operator, (*operator_sources(name), str(overload))
    if (isinstance(value, type) and issubclass(value, _C_TYPES)) or _is_of_library(type(value)):
        return mirror.imported, _home(value)
    found = _holder(value)
    return found and (getattr, found)


def operators_among(names: set[str]) -> list[str]:
    """The operators defined in Python that code with those names may take from `torch.ops`."""
    defined = (name.partition(".")[0] for name in list(torch.library._defs))
    return sorted({name for name in defined if names.issuperset(name.split("::"))})


def operator_libraries() -> list[str]:
    return sorted(
        path for path in torch.ops.loaded_libraries if is_own_place(os.path.dirname(path))
    )


def operator_sources(name: str) -> tuple[str, list[str], list[str]]:
    """The arguments of `mirror.set_up_operator`."""
    modules = list(definers(name))
    if (made := OPDEFS.get(name)) and not is_own(home := made._init_fn.__module__):
        modules.append(home)
    return name, modules, operator_libraries()


@functools.lru_cache(256)
def definers(operator: str) -> dict[str, set[str]]:
    """The own modules that may register it, each with the globals that its functions read.

    The dispatcher does not record who registered a kernel or a derivative, so the source must say.
    """
    spelled, found = re.compile(rf"""["']{operator.partition("::")[0]}(::|["'])"""), {}
    for name, module in (
        _own_modules() if operator in operators_among({*operator.split("::")}) else ()
    ):
        loader = SourceFileLoader(name, str(vars(module).get("__file__")))
        source = loader.get_source(name) or "" if os.path.isfile(loader.path) else ""
        if spelled.search(source) and re.search(r"torch\.library|import library", source):
            inner = compile(source, loader.path, "exec").co_consts
            codes = [code for code in inner if isinstance(code, types.CodeType)]
            found[name] = {variable for code in codes for variable in reads(code).variables}
    return found


def _own_modules() -> Iterator[tuple[str, types.ModuleType]]:
    """Those that can be imported. One comes before those that import it."""
    for name, module in sys.modules.copy().items():
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        if path.endswith(".py") and not name.startswith("__") and is_own(name):
            yield name, module


def _home(value: Any) -> tuple[str, tuple[str, ...]]:
    """The own module whose import makes the value, and the attributes that lead to it there."""

    def is_at(module: str, path: tuple[str, ...]) -> bool:
        return (
            functools.reduce(lambda at, key: _fields(at).get(key), path, sys.modules.get(module))
            is value
        )

    if id(value) not in _HOMES or not is_at(*_HOMES[id(value)]):
        places = (
            (name, (key,) if inner is None else (key, inner))
            for name, module in _own_modules()
            for key, item in _fields(module).items()
            for inner, found in [(None, item), *_fields(item).items()]
            if found is value
        )
        if not (home := next(places, None)):
            raise TypeError(
                "it belongs to a native library that no importable module of yours sets up. Load "
                'the library at the top of a module, or give fn as "package.module:name"'
            )
        _HOMES[id(value)] = home
    return _HOMES[id(value)]


def _fields(value: Any) -> dict[str, Any]:
    return dict(vars(value)) if type(value).__dictoffset__ and hasattr(value, "__dict__") else {}


@functools.lru_cache(1024)
def _holder(value: Any) -> tuple[types.ModuleType, str] | None:
    """An installed module or an extension that has the value, and its name there.

    pickle would take the first module that has the name, which may be the user's script.
    """
    holders = [
        # An extension made it. Any other holder may be a package that the workers lack.
        (not str(vars(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)), home, name)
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
