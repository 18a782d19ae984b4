"""What a pickled program calls while it loads, to rebuild the user's code on a worker.

The user's own modules are imported there only for native code. Each is mirrored by an empty
module that gets just the names that the program reads.

A trainer's mirrors and classes are the same objects in
all its programs, so that `isinstance` and enums agree between a call and a handle. Each program
therefore records what it puts in them, and `Scope.enter` puts that back when its turn comes.
"""

import builtins
import contextlib
import contextvars
import functools
import importlib.util
import marshal
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from . import trees
from .leaves import Leaf

# With `workers=0`, they lie in one process with the classes that they mirror.
CLASSES: weakref.WeakSet[type] = weakref.WeakSet()


class Mirrors:
    """One trainer's modules and classes."""

    def __init__(self) -> None:
        self.modules: dict[tuple[str, int], types.ModuleType] = {}
        self.classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        # The names that programs gave each of them, which a later program may take away.
        self.sent: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class Scope:
    """What one program put in the mirrors. `leaf` gives the tensors that were lifted out."""

    def __init__(self, mirrors: Mirrors, leaf: Callable[[Leaf], Any]) -> None:
        self.mirrors, self.leaf = mirrors, leaf
        self.modules: dict[str, types.ModuleType] = {}
        self.imports: set[str] = set()
        self.native: set[str] = set()  # the own modules that are really imported
        self.codes: list[types.CodeType] = []
        self.globals: list[tuple[types.ModuleType, dict[str, Any]]] = []
        self._steps: list[Callable[[], object]] = []

    def do(self, step: Callable[[], object]) -> None:
        step()
        self._steps.append(step)

    def enter(self) -> None:
        for step in self._steps:
            step()

    def withdraw(self) -> None:
        """The mirrors outlive the program, and must not keep its arrays."""
        for module, values in self.globals:
            for name, value in values.items():
                if vars(module).get(name, self) is value:
                    del vars(module)[name]


loading: contextvars.ContextVar[Scope] = contextvars.ContextVar("loading")


class Installed:
    """The mirrors that stand in `sys.modules` now, where imports, pickle and numba look."""

    def __init__(self) -> None:
        self._replaced: dict[str, types.ModuleType | None] = {}
        self._overlaid: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def overlay(self, scope: Scope) -> None:
        """An operator's kernel reads the globals of the real module, so that gets them too."""
        for module, values in scope.globals if scope.native else ():
            name = module.__name__
            if name in scope.native and (real := self._replaced.get(name)):
                self._overlaid.append(
                    (vars(real), {k: v for k, v in vars(real).items() if k in values})
                )
                vars(real).update(values)

    def add(self, modules: dict[str, types.ModuleType]) -> None:
        for name in modules:
            self._replaced.setdefault(name, sys.modules.get(name))
        sys.modules.update(modules)

    def clear(self) -> None:
        while self._overlaid:
            dict.update(*self._overlaid.pop())
        while self._replaced:
            name, module = self._replaced.popitem()
            if module is None:
                sys.modules.pop(name, None)
            else:
                sys.modules[name] = module


def lifted(*fields: Any) -> Any:
    """The value of the leaf with those fields."""
    return loading.get().leaf(trees.read(fields))


def own_module(name: str, identity: int, importable: bool, basics: dict[str, Any]) -> Any:
    scope = loading.get()
    module = scope.mirrors.modules.get((name, identity))
    if module is None:
        module = scope.mirrors.modules[name, identity] = types.ModuleType(name)
        # C code that imports looks for `__builtins__` in its caller's globals.
        missing = functools.partial(_not_sent, name)
        vars(module).update(basics, __builtins__=vars(builtins), __getattr__=missing)
    if importable:
        scope.modules[name] = module
    return module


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
    scope = loading.get()
    sent = scope.mirrors.sent.setdefault(module, set())
    scope.do(lambda: [vars(module).pop(name, None) for name in sent.intersection(names)])


def imported(module: str, path: tuple[str, ...]) -> Any:
    """What the real module has made of a native library."""
    try:
        return functools.reduce(getattr, path, importlib.import_module(module))
    except ModuleNotFoundError as error:
        error.add_note(f"{module} sets up a native library, so install it where the node runs.")
        raise


@functools.cache
def extension(name: str, path: str) -> types.ModuleType:
    loaded = getattr(sys.modules.get(name), "__file__", None) == path
    spec = (
        None
        if loaded or not os.path.exists(path)
        else importlib.util.spec_from_file_location(name, path)
    )
    if not (spec and spec.loader):
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def set_up_operator(name: str, modules: list[str], libraries: list[str]) -> None:
    """An initializer may have registered it. If nothing does, its first use says so."""
    torch = sys.modules["torch"]
    loading.get().native.update(modules)
    if not torch._C._jit_get_schemas_for_operator(name or "lossfleet::none"):
        for path in filter(os.path.exists, libraries):
            torch.ops.load_library(path)
        for module in modules:
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(module)


def operator(name: str, modules: list[str], libraries: list[str], path: str) -> Any:
    set_up_operator(name, modules, libraries)
    find = functools.partial(functools.reduce, getattr, path.split("."), sys.modules["torch"].ops)
    try:
        return find()
    except AttributeError:
        # fn may never call it.
        return lambda *arguments, **keywords: find()(*arguments, **keywords)


def optional_module(name: str) -> types.ModuleType:
    """For code that may not need it. If it is not installed, its first use says so."""
    try:
        return importlib.import_module(name)
    except ImportError:
        absent = types.ModuleType(name)
        vars(absent)["__getattr__"] = lambda _: importlib.import_module(name)
        return absent


def optional_name(module: str, name: str) -> Any:
    """The same for a function or a class."""

    def find() -> Any:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))

    try:
        return find()
    except ImportError:
        # A class, so that own classes may derive from it and an instance names what is missing.
        return type(name, (), {"__new__": lambda _, *values, **named: find()(*values, **named)})


def is_python_object(value: Any) -> bool:
    """Whether all its state is in attributes, so that it can be emptied and filled again."""
    kind: Any = type(value)
    return kind.__new__ is object.__new__


def fill_fields(target: Any, state: dict[str, Any]) -> None:
    vars(target).update(state)


def mark_imported(names: list[str]) -> None:
    loading.get().imports.update(names)


def function(code: bytes, module: Any, cells: tuple[types.CellType, ...] | None) -> Any:
    loading.get().codes.append(_code(code))
    return types.FunctionType(_code(code), vars(module), closure=cells)


# Compilers know a function by its code object, so that outlives the programs that hold it.
_code = functools.lru_cache(4096)(marshal.loads)


def fill_function(target: types.FunctionType, state: tuple[Any, ...]) -> None:
    attributes, module, values, absent = state
    for name, value in attributes.items():
        setattr(target, name, value)
    if values:
        set_globals(module, values)
    if absent:
        # An earlier program may have sent what has since been deleted.
        unset_globals(module, absent)


def cached_function(target: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(target)


def dispatcher(registry: dict[type, Callable[..., Any]]) -> Any:
    made = functools.singledispatch(registry[object])
    for cls, target in registry.items():
        made.register(cls, target)
    return made


def own_class(identity: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    classes = loading.get().mirrors.classes
    cls = classes.get(identity)
    if cls is None:
        cls = classes[identity] = make(*arguments)
        CLASSES.add(cls)
    return cls


def fill_class(cls: Any, state: tuple[Any, ...]) -> None:
    fill, attributes, members = state
    sent = loading.get().mirrors.sent

    def step() -> None:
        for deleted in sent.get(cls, set()).difference(attributes[0]).intersection(vars(cls)):
            delattr(cls, deleted)
        sent[cls] = set(attributes[0])
        fill(cls, attributes)
        for name, fields in members.items():
            vars(cls[name]).update(fields)

    loading.get().do(step)


def cell() -> types.CellType:
    return types.CellType()


def fill_cell(target: types.CellType, state: tuple[Any]) -> None:
    target.cell_contents = state[0]
