"""Pickles the user's own functions, classes and modules by value, as they are now.

cloudpickle does this for a script alone, and would send a module whole. Here every own module
travels, but only with the names that the pickled code reads. `protocol.mirror` is the other half.
"""

import contextlib
import enum
import functools
import importlib
import importlib.util
import io
import pkgutil
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from cloudpickle.cloudpickle import _dynamic_class_reduce

from ....protocol import mirror
from . import native
from .generators import GLOBAL_GENERATORS, is_global_generator
from .names import Reads, reads
from .ownership import CACHED_FUNCTION, HEAP_TYPE, is_own, travels_by_value, would_be_own

_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_SCRIPTS: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_EMPTY = object()


class Later:
    """Pickles as a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


class _Omit(Exception):
    """A module's attribute does not pickle, and the code may not even read it."""


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`special` gets the first say on every object: a reduce tuple, or None."""

    def __init__(self, special: Callable[[Any], Any], omitted: set[tuple[str, str]]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.classes: list[type] = []
        self.last: Any = None  # after a failure, what failed
        self._special, self._omitted = special, omitted
        self._homes: dict[int, Later] = {}
        self._names: set[str] = set()
        self._imported: set[str] = set()
        # The modules that the code holds as values, each with the names already sent.
        self._held: dict[types.ModuleType, set[str]] = {}
        # The names of each module that the code may read without spelling them out.
        self._searched: dict[types.ModuleType, set[str]] = {}
        self._operators: set[str] = set()
        self._evaluates = False
        self.guessing = False  # what is being pickled may be there only for `eval` to find

    def reducer_override(self, value: Any) -> Any:
        kind, self.last = type(value), value
        if kind is types.FunctionType:
            if value.__module__ == mirror.__name__:
                return NotImplemented
            if not travels_by_value(value):
                return self._by_name(value)
            if value.__code__ is _DISPATCHER_CODE:
                return mirror.dispatcher, (dict(value.registry),)
            return self._function(value)
        if kind is Later:
            return value.reduced
        if kind is OrderedDict and not vars(value):
            # Every module has a dozen, and their own way to pickle is slow.
            return OrderedDict, (), None, None, iter(value.items())
        if native.is_native(value) and (reduced := self._native(value)):
            return reduced
        if isinstance(value, type):
            return self._class(value)
        if kind is types.CellType:
            state = None if cell_contents(value) is _EMPTY else (value.cell_contents,)
            return mirror.cell, (), state, None, None, mirror.fill_cell
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if kind is types.MethodType and isinstance(value.__self__, type):
            # Such as `SomeFunction.apply`, whose plain function has no name to be found by.
            if getattr(value.__self__, value.__name__, None) == value:
                return getattr, (value.__self__, value.__name__)
        elif kind is CACHED_FUNCTION and travels_by_value(value):
            return mirror.cached_function, (value.__wrapped__, *value.cache_parameters().values())
        elif is_global_generator(value):
            return pkgutil.resolve_name, (GLOBAL_GENERATORS[id(value)],)
        return _reduce_wrapper(value) or self._special(value) or NotImplemented

    def dump_with_modules(self, value: Any) -> bool:
        """Pickles `value`, then what its code reads from modules. False: start again without
        the attribute that was just added to `omitted`."""
        self.dump(value)
        self.guessing = self._evaluates
        try:
            while self._dump_operators() or any(list(map(self._dump_attributes, list(self._held)))):
                pass
        except _Omit:
            return False
        for module in filter(travels_by_value, list(self._held)):
            # An earlier program may have sent what has since been deleted, or no longer pickles.
            gone = {name for home, name in self._omitted if home == module.__name__}
            gone |= {name for name in self._names if name not in vars(module)}
            self.dump(Later(mirror.unset_globals, module, sorted(gone)))
        if self._imported:
            self.dump(Later(mirror.mark_imported, sorted(self._imported)))
        return True

    def _function(self, function: types.FunctionType) -> tuple[Any, ...]:
        found, namespace = reads(function.__code__), function.__globals__
        name = namespace.get("__name__")
        values, absent = {}, []
        if _is_module(namespace) and not is_own(name):
            home = Later(importlib.import_module, name)
        else:
            home = self._home(namespace)
            values = {key: namespace[key] for key in found.variables if key in namespace}
            absent = [key for key in found.variables if key not in namespace]
            self._names |= found.names
            self._follow_imports(found, namespace)
            if "getattr" in found.variables or "vars" in found.variables:
                self._search([*values.values(), *map(cell_contents, function.__closure__ or ())])
            if found.evaluates and _is_module(namespace):
                self._evaluates = True
                self._held.setdefault(sys.modules[namespace["__name__"]], set())
                self._search([sys.modules[namespace["__name__"]], *namespace.values()])
        attributes = {
            "__name__": function.__name__,
            "__qualname__": function.__qualname__,
            "__module__": function.__module__,
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            **vars(function),
        }
        arguments = found.code, home, function.__closure__
        state = attributes, home, values, absent
        return mirror.function, arguments, state, None, None, mirror.fill_function

    def _by_name(self, value: Any) -> Any:
        if not self.guessing or value.__module__.partition(".")[0] in sys.stdlib_module_names:
            return NotImplemented
        return mirror.optional_name, (value.__module__, value.__qualname__)

    def _search(self, values: list[Any]) -> None:
        """Code that picks attributes by name may want any that its modules have."""
        for module in values:
            if isinstance(module, types.ModuleType) and travels_by_value(module):
                self._searched[module] = {key for key in vars(module) if not key.startswith("__")}

    def _native(self, value: Any) -> tuple[Any, ...] | None:
        reduced = native.reduce_native(value)
        if reduced and reduced[0] is mirror.operator:
            self._follow_operator(reduced[1][0])
        elif reduced and reduced[1][0] is torch.ops:
            self._names |= {"ops", reduced[1][1]}
        return reduced

    def _follow_operator(self, operator: str) -> None:
        """Its kernels are those of the imported module, which gets the globals that they read."""
        self._operators.add(operator)
        for name, variables in native.definers(operator).items():
            if module := sys.modules.get(name):
                self._held.setdefault(module, set())
                self._searched.setdefault(module, set()).update(variables)

    def _dump_operators(self) -> bool:
        """Sets up those that the code takes from `torch.ops` as it runs."""
        if "ops" not in self._names:
            return False
        # The empty name stands for those that compiled libraries define.
        new = [
            name
            for name in ("", *native.operators_among(self._names))
            if name not in self._operators
        ]
        for name in new:
            self._follow_operator(name)
            self.dump(Later(mirror.set_up_operator, *native.operator_sources(name)))
        return bool(new)

    def _class(self, cls: type) -> Any:
        if type(cls).__name__ == "JitClassType":
            fields = list(vars(cls)["class_type"].struct.items())
            return sys.modules["numba.experimental"].jitclass, (cls.__bases__[0], fields)
        if cls.__flags__ & HEAP_TYPE and is_own(cls.__module__):
            reduced = _dynamic_class_reduce(cls)
        else:
            reduced = super().reducer_override(cls)
        if reduced is NotImplemented and cls.__flags__ & HEAP_TYPE:
            return self._by_name(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        self.classes.append(cls)
        make, (*arguments, identity, extra), state, _, _, fill = reduced
        # The metaclass of an autograd Function makes this anew.
        state[0].pop("_backward_cls", None)
        # With its identity, cloudpickle would find the trainer's own class when samples run
        # inline, and overwrite its methods.
        anonymous = (*arguments, None, extra)
        return (
            mirror.own_class,
            (identity, make, anonymous),
            (fill, state, _member_attributes(cls)),
            None,
            None,
            mirror.fill_class,
        )

    def _module(self, module: types.ModuleType) -> tuple[Any, ...]:
        self._held.setdefault(module, set())
        if travels_by_value(module):
            return self._home(vars(module)).reduced
        return mirror.optional_module if self.guessing else importlib.import_module, (
            module.__name__,
        )

    def _home(self, namespace: dict[str, Any]) -> Later:
        home = self._homes.get(id(namespace))
        if home is None:
            basics: dict[str, Any] = {
                key: namespace[key] for key in ("__file__", "__package__") if key in namespace
            }
            if "__path__" in namespace:
                basics["__path__"] = list(namespace["__path__"])
            name = str(namespace.get("__name__"))
            home = Later(mirror.own_module, name, id(namespace), _is_module(namespace), basics)
            self._homes[id(namespace)] = home
        return home

    def _follow_imports(self, found: Reads, namespace: dict[str, Any]) -> None:
        """An own module that the function imports as it runs must be there already."""
        for relative, level, taken in found.imports:
            # An import that fails here may be on a branch that no sample takes.
            with contextlib.suppress(Exception):
                name = importlib.util.resolve_name(
                    "." * level + relative, namespace.get("__package__")
                )
                steps = name.split(".")
                if not would_be_own(steps[0]):
                    continue
                module = importlib.__import__(name, fromlist=taken or ("__name__",))
                names = [".".join(steps[: end + 1]) for end in range(len(steps))]
                self._imported.update(names, (f"{module.__name__}.{item}" for item in taken))
                self._names.update(steps)
                for parent in names:
                    self._held.setdefault(sys.modules[parent], set())

    def _dump_attributes(self, module: types.ModuleType) -> bool:
        """Which module an attribute is read from is unknown, so each gets every name it has."""
        namespace, sent = vars(module), self._held[module]
        wanted = {name for name in self._names if name in namespace}
        own = travels_by_value(module)
        if own and module in self._searched:
            wanted |= self._searched[module] & namespace.keys()
        if module.__name__ in self._imported:
            self.dump(module)
        wanted -= sent
        sent |= wanted
        for name in sorted(wanted):
            value = namespace[name]
            if not own:
                # `scipy.optimize` is only there once somebody has imported it.
                if sys.modules.get(f"{module.__name__}.{name}") is value is not None:
                    self.dump(value)
            elif (module.__name__, name) not in self._omitted:
                try:
                    self.dump(Later(mirror.set_globals, module, {name: value}))
                except Exception as error:
                    if callable(value) and name in self._names and not self.guessing:
                        raise
                    self._omitted.add((module.__name__, name))
                    raise _Omit from error
        return bool(wanted)


def _member_attributes(cls: type) -> dict[str, dict[str, Any]]:
    """What an enum's `__init__` or `__new__` gave its members; cloudpickle keeps only values."""
    if not issubclass(cls, enum.Enum):
        return {}
    return {
        name: {key: item for key, item in vars(member).items() if not key[0] == key[-1] == "_"}
        for name, member in cls.__members__.items()
    }


def _reduce_wrapper(value: Any) -> tuple[Any, ...] | None:
    """For the kinds of callable that pickle refuses, or names wrongly."""
    kind = type(value)
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind.__name__ == "_CustomPickled" and value.states.get("can_compile"):
        # numba's own pickler would send own modules by name. One with fixed signatures is left to
        # it: that compiles as it loads, before the modules' attributes have come.
        return kind, (value.ctor, value.states)
    if kind is torch.jit.ScriptFunction:
        if value not in _SCRIPTS:
            _SCRIPTS[value] = value.save_to_buffer()
        return torch.jit.load, (Later(io.BytesIO, _SCRIPTS[value]),)
    return None


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _is_module(namespace: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace
