"""Rebuilds the user's own modules, functions and classes.

Whatever can be part of a cycle is built in two steps: `function` makes it empty, say, and
`fill_function` gives it its state.
"""

import builtins
import functools
import marshal
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from .scope import CLASSES, loading

# Compilers know a function by its code object, so that outlives the programs that hold it.
_code = functools.lru_cache(4096)(marshal.loads)


def module(
    name: str,
    identity: int,
    importable: bool,
    file: str | None,
    package: str | None,
    path: list[str] | None,
) -> types.ModuleType:
    """The mirror of a module, or of a namespace that `exec` was given."""
    scope = loading.get()
    mirror = scope.mirrors.modules.get((name, identity))
    if mirror is None:
        mirror = scope.mirrors.modules[name, identity] = types.ModuleType(name)
        places = {"__file__": file, "__package__": package, "__path__": path}
        vars(mirror).update(
            {key: place for key, place in places.items() if place is not None},
            # C code that imports looks for this in its caller's globals.
            __builtins__=vars(builtins),
            __getattr__=functools.partial(_not_sent, name),
        )
    if importable:
        scope.modules[name] = mirror
    return mirror


def _not_sent(module: str, name: str) -> Any:
    raise AttributeError(
        f"module {module!r} has no attribute {name!r} on the worker. Only the names that the code "
        "spells out travel with your own modules, and only if they can be pickled. Pass the value "
        "as a keyword, or build it on the workers with fleet.per_worker."
    )


def set_globals(module: types.ModuleType, values: dict[str, Any]) -> None:
    scope = loading.get()
    scope.mirrors.sent.setdefault(module, set()).update(values)
    scope.globals.append((module, values))
    scope.do(functools.partial(vars(module).update, values))


def unset_globals(module: types.ModuleType, names: list[str]) -> None:
    """Takes away what an earlier program has sent, and the trainer has since deleted."""
    scope = loading.get()
    sent = scope.mirrors.sent.setdefault(module, set())

    def step() -> None:
        for name in sent.intersection(names):
            vars(module).pop(name, None)

    scope.do(step)


def mark_imported(names: list[str]) -> None:
    loading.get().imports.update(names)


def function(
    code: bytes, home: types.ModuleType, cells: tuple[types.CellType, ...] | None
) -> types.FunctionType:
    loading.get().codes.append(_code(code))
    return types.FunctionType(_code(code), vars(home), closure=cells)


class _FunctionState(NamedTuple):
    """What `fill_function` takes, as a plain tuple."""

    attributes: dict[str, Any]
    home: types.ModuleType
    present: dict[str, Any]  # the globals that it reads
    absent: list[str]  # the names that it reads and its module lacks, as those of builtins


def fill_function(target: types.FunctionType, fields: tuple[object, ...]) -> None:
    state = _FunctionState._make(fields)
    for name, value in state.attributes.items():
        setattr(target, name, value)
    if state.present:
        set_globals(state.home, state.present)
    if state.absent:
        unset_globals(state.home, state.absent)


def cell() -> types.CellType:
    return types.CellType()


def fill_cell(target: types.CellType, contents: tuple[Any]) -> None:
    (target.cell_contents,) = contents


def cached_function(target: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(target)


def single_dispatch(registry: dict[type, Callable[..., Any]]) -> Any:
    made = functools.singledispatch(registry[object])
    for cls, target in registry.items():
        made.register(cls, target)
    return made


def own_class(identity: str, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    classes = loading.get().mirrors.classes
    cls = classes.get(identity)
    if cls is None:
        cls = classes[identity] = make(*arguments)
        CLASSES.add(cls)
    return cls


class _ClassState(NamedTuple):
    """What `fill_class` takes, as a plain tuple."""

    fill: Callable[[type, Any], object]  # cloudpickle's function, which takes the next two
    attributes: dict[str, Any]
    slots: dict[str, Any]
    members: dict[str, dict[str, Any]]  # the attributes of each member of an enum


def fill_class(cls: Any, fields: tuple[Any, ...]) -> None:
    state, scope = _ClassState._make(fields), loading.get()
    sent = scope.mirrors.sent

    def step() -> None:
        for deleted in sent.get(cls, set()).difference(state.attributes).intersection(vars(cls)):
            delattr(cls, deleted)
        sent[cls] = set(state.attributes)
        state.fill(cls, (state.attributes, state.slots))
        for name, attributes in state.members.items():
            vars(cls[name]).update(attributes)

    scope.do(step)
