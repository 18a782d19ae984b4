"""Pickles the user's own functions, classes and modules by value, as they are now.

cloudpickle does this for a script alone, and would send a module whole. Here every own module
travels, but empty: a function brings the globals that it reads, and `follow_ups.py` then adds what
the code may take from modules. `protocol.mirror` is the other half.
"""

import enum
import functools
import importlib
import io
import pickle
import pkgutil
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import cloudpickle
import torch
from cloudpickle.cloudpickle import _class_reduce, _dynamic_class_reduce

from ....protocol import torch_internals
from ....protocol.mirror import imports, own_code
from . import native, numba_code, operators, prelude
from .generators import GENERATORS, GLOBAL_GENERATORS
from .later import Later, Reduced
from .names import Reads, reads
from .ownership import (
    CACHED_FUNCTION,
    HEAP_TYPE,
    has_no_installed_name,
    is_own,
    module_of,
    travels_by_value,
)

_SINGLE_DISPATCH_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_OF_DECORATORS = {
    *functools.WRAPPER_ASSIGNMENTS,
    *vars(functools.cache(len)),
    *vars(functools.singledispatch(len)),
}
_SCRIPTS: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
# cloudpickle's ways for properties, views of dicts, loggers and more. pickle itself asks copyreg.
_CLOUDPICKLE_REDUCERS = cloudpickle.Pickler.dispatch_table.maps[0]
_ALWAYS_INSTALLED = sys.stdlib_module_names | {__name__.partition(".")[0]}
_EMPTY_ORDERED_DICT = OrderedDict, ()


class CodePickler(pickle.Pickler):
    """Writes one program, as a row of pickles that share a memo, and notes the code that it meets.

    `reduce_object` is asked about whatever is not code, and is told whether it is `guessing`.
    """

    def __init__(self, reduce_object: Callable[[Any, bool], Reduced | None]) -> None:
        self.file = io.BytesIO()
        self.file.write(prelude.BYTES)
        super().__init__(self.file, 5)
        self.memo = prelude.MEMO  # It takes a copy.
        self._reduce_object = reduce_object
        self._homes: dict[int, tuple[Later, bool]] = {}  # by the id of a namespace: see `_home`
        self.last: Any = None  # after a failure, what failed
        self.guessing = False  # what is being pickled may be there only for `eval` to find
        # What it has met.
        self.functions: dict[types.FunctionType, Reads] = {}  # those of own modules
        self.classes: list[type] = []  # those that travel by value
        self.modules: list[types.ModuleType] = []
        self.operators: list[str] = []  # "namespace::name", or "namespace::" for all of one
        self.jitted: list[Any] = []  # numba's functions and classes
        self.generators: list[str] = []  # the classes of random generators that workers only copy
        self.needs_follow_ups = False

    def reducer_override(self, value: object) -> Any:
        kind: Any = type(value)
        # Every module has a dozen empty ones.
        if kind is OrderedDict and not (value or value.__dict__):
            return _EMPTY_ORDERED_DICT
        self.last = value
        return _reducer_for(kind)(self, value) or NotImplemented

    def _object(self, value: object) -> Reduced | None:
        if reduced := self._reduce_object(value, self.guessing):
            return reduced
        reduce = _CLOUDPICKLE_REDUCERS.get(type(value))
        return reduce(value) if reduce else None

    def _function(self, function: types.FunctionType) -> Reduced | None:
        if not has_no_installed_name(function):
            return self._by_name(function)
        code, namespace = function.__code__, function.__globals__
        if code is _SINGLE_DISPATCH_CODE:
            registry = dict(vars(function)["registry"])
            return own_code.single_dispatch, (registry,), _added_to(function)
        found, present, absent = reads(code), {}, []
        home, is_mirrored = self._homes.get(id(namespace)) or self._home(namespace)
        if is_mirrored:
            self.functions[function] = found
            if found.imports or found.evaluates:
                self.needs_follow_ups = True
            for name in found.variables:
                if name in namespace:
                    present[name] = namespace[name]
                else:
                    absent.append(name)
        attributes = {
            "__name__": function.__name__,
            "__qualname__": function.__qualname__,
            "__module__": function.__module__,
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            **function.__dict__,
        }
        arguments = found.code, home, function.__closure__
        state = attributes, home, present, absent
        return own_code.function, arguments, state, None, None, own_code.fill_function

    def _home(self, namespace: dict[str, Any]) -> tuple[Later, bool]:
        """What gives a worker the module with that namespace, and whether that is a mirror."""
        name, is_importable = namespace.get("__name__"), module_of(namespace) is not None
        if is_importable and not is_own(name):
            home = Later(importlib.import_module, name), False
        else:
            file, package = namespace.get("__file__"), namespace.get("__package__")
            path = list(namespace["__path__"]) if "__path__" in namespace else None
            identity = str(name), id(namespace)
            home = Later(own_code.module, *identity, is_importable, file, package, path), True
        self._homes[id(namespace)] = home
        return home

    def _by_name(self, value: Any) -> Reduced | None:
        if not self.guessing or value.__module__.partition(".")[0] in _ALWAYS_INSTALLED:
            return None
        return imports.optional_name, (value.__module__, value.__qualname__)

    def _class(self, cls: type) -> Reduced | None:
        if native.is_native_class(cls) and (reduced := self._native(cls)):
            return reduced
        if type(cls).__name__ == "JitClassType":
            self.jitted.append(cls)
            self.needs_follow_ups = True
            return numba_code.reduce_class(cls)
        if not has_no_installed_name(cls):
            return self._by_name(cls) if cls.__flags__ & HEAP_TYPE else None
        if not cls.__flags__ & HEAP_TYPE:
            # Such as the class of None or of functions, which cloudpickle knows how to find.
            reduced = _class_reduce(cls)
            if reduced is NotImplemented or len(reduced) == 2:
                return None if reduced is NotImplemented else reduced
        self.classes.append(cls)
        return _reduce_own_class(cls)

    def _module(self, module: types.ModuleType) -> Reduced | None:
        if native.is_native_module(module):
            return self._native(module)
        self.modules.append(module)
        self.needs_follow_ups = True
        if travels_by_value(module):
            home, _ = self._homes.get(id(vars(module))) or self._home(vars(module))
            return home.reduced
        find = imports.optional_module if self.guessing else importlib.import_module
        return find, (module.__name__,)

    def _method(self, method: types.MethodType) -> Reduced | None:
        owner = method.__self__
        # Such as `SomeFunction.apply`, whose plain function has no name to be found by.
        if isinstance(owner, type) and getattr(owner, method.__name__, None) == method:
            return getattr, (owner, method.__name__)
        return self._object(method)

    def _cell(self, cell: types.CellType) -> Reduced:
        try:
            return own_code.cell, (), (cell.cell_contents,), None, None, own_code.fill_cell
        except ValueError:  # The variable has no value yet.
            return own_code.cell, ()

    def _later(self, later: Later) -> Reduced:
        return later.reduced

    def _ordered_dict(self, mapping: OrderedDict[Any, Any]) -> Reduced | None:
        """Reduces an OrderedDict faster than its own `__reduce__` does."""
        if vars(mapping):
            return self._object(mapping)
        return OrderedDict, (), None, None, iter(mapping.items())

    def _cached_function(self, function: Any) -> Reduced | None:
        if not travels_by_value(function):
            return self._object(function)
        limits = function.cache_parameters()
        arguments = function.__wrapped__, limits["maxsize"], limits["typed"]
        return own_code.cached_function, arguments, _added_to(function)

    def _cached_property(self, value: functools.cached_property[Any]) -> Reduced:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}

    def _script(self, function: Any) -> Reduced:
        if function not in _SCRIPTS:
            _SCRIPTS[function] = function.save_to_buffer()
        return torch.jit.load, (Later(io.BytesIO, _SCRIPTS[function]),)

    def _generator(self, generator: object) -> Reduced | None:
        if name := GLOBAL_GENERATORS.get(id(generator)):
            return pkgutil.resolve_name, (name,)
        if not self.guessing:
            self.generators.append(type(generator).__name__)
        return self._object(generator)

    def _numba_function(self, jitted: object) -> Reduced:
        self.jitted.append(jitted)
        self.needs_follow_ups = True
        return numba_code.reduce_dispatcher(jitted)

    def _maybe_native(self, value: object) -> Reduced | None:
        return (native.is_native(value) and self._native(value)) or self._object(value)

    def _native(self, value: object) -> Reduced | None:
        if operator := operators.name_of(value):
            self.operators.append(operator)
            self.needs_follow_ups = True
        return native.reduce_native(value)


_Reducer: TypeAlias = Callable[[CodePickler, Any], Reduced | None]
_REDUCERS: dict[type, _Reducer] = {
    types.FunctionType: CodePickler._function,
    types.MethodType: CodePickler._method,
    types.CellType: CodePickler._cell,
    Later: CodePickler._later,
    OrderedDict: CodePickler._ordered_dict,
    CACHED_FUNCTION: CodePickler._cached_function,
    functools.cached_property: CodePickler._cached_property,
    torch.jit.ScriptFunction: CodePickler._script,
}


@functools.lru_cache(1024)
def _reducer_for(kind: Any) -> _Reducer:
    """The pickler's method for objects of that class. It follows from the class's ancestry."""
    if kind in _REDUCERS:
        return _REDUCERS[kind]
    if issubclass(kind, type):
        return CodePickler._class
    if issubclass(kind, types.ModuleType):
        return CodePickler._module
    if issubclass(kind, GENERATORS):
        return CodePickler._generator
    if numba_code.is_dispatcher(kind):
        return CodePickler._numba_function
    return CodePickler._maybe_native if native.may_be_native(kind) else CodePickler._object


def _added_to(wrapper: object) -> dict[str, Any] | None:
    """The attributes of a cached or single-dispatch function that its decorator did not make."""
    added = {name: item for name, item in vars(wrapper).items() if name not in _OF_DECORATORS}
    return added or None


def _reduce_own_class(cls: type) -> Reduced:
    make, (*arguments, identity, extra), state, _, _, fill = _dynamic_class_reduce(cls)
    attributes, slots = state
    # The metaclass of an autograd Function makes this anew.
    attributes.pop(torch_internals.BACKWARD_CLASS, None)
    # With its identity, cloudpickle would find the trainer's own class when samples run inline,
    # and overwrite its methods.
    anonymous = (*arguments, None, extra)
    state = fill, attributes, slots, _member_attributes(cls)
    return own_code.own_class, (identity, make, anonymous), state, None, None, own_code.fill_class


def _member_attributes(cls: type) -> dict[str, dict[str, Any]]:
    """What an enum's `__init__` or `__new__` gave its members; cloudpickle keeps only values."""
    if not issubclass(cls, enum.Enum):
        return {}
    return {
        name: {key: item for key, item in vars(member).items() if not key[0] == key[-1] == "_"}
        for name, member in cls.__members__.items()
    }
