"""Keeps track of what each program has put in the mirrors of a trainer's modules and classes.

A trainer's mirrors are the same objects in all its programs, so that `isinstance` and enums agree
between a call and a handle. Each program therefore records what it puts in them, and `Scope.enter`
puts that back when its turn comes.
"""

import contextvars
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from ..leaves import Leaf

# Every mirror of a class. With `workers=0`, they lie in one process with the classes themselves.
CLASSES: weakref.WeakSet[type] = weakref.WeakSet()


class Mirrors:
    """A worker's copies of one trainer's own modules and classes."""

    def __init__(self) -> None:
        self.modules: dict[tuple[str, int], types.ModuleType] = {}  # by name and identity
        self.classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        # The names that programs gave each of them, which a later program may take away.
        self.sent: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        # numba never forgets an overload, so each is registered once. Both go by the trainer's ids.
        self.overloads: set[int] = set()
        self.overloaded: dict[int, Any] = {}  # the copy of each target that numba knows


class Scope:
    """What one program put in the mirrors. `leaf` gives the tensors that were lifted out."""

    def __init__(self, mirrors: Mirrors, leaf: Callable[[Leaf], Any]) -> None:
        self.mirrors, self.leaf = mirrors, leaf
        self.modules: dict[str, types.ModuleType] = {}  # the mirrors that belong in `sys.modules`
        self.imports: set[str] = set()  # the own modules that its functions import as they run
        self.native: set[str] = set()  # the own modules that are really imported
        self.codes: list[types.CodeType] = []  # of its functions
        self.globals: list[tuple[types.ModuleType, dict[str, Any]]] = []
        self._steps: list[Callable[[], object]] = []

    def do(self, step: Callable[[], object]) -> None:
        """Changes the mirrors now, and again at each `enter`."""
        step()
        self._steps.append(step)

    def enter(self) -> None:
        for step in self._steps:
            step()

    def withdraw(self) -> None:
        """Takes its globals out of the mirrors, which outlive it and must not keep its arrays."""
        for module, values in self.globals:
            namespace = vars(module)
            for name, value in values.items():
                if name in namespace and namespace[name] is value:
                    del namespace[name]


# The scope of the program that this thread is unpickling.
loading: contextvars.ContextVar[Scope] = contextvars.ContextVar("loading")


class Installed:
    """The mirrors that stand in `sys.modules` now, where imports, pickle and numba look."""

    def __init__(self) -> None:
        self._replaced: dict[str, types.ModuleType | None] = {}
        # The namespaces of real modules, each with the values that it had before.
        self._overlaid: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def add(self, modules: dict[str, types.ModuleType]) -> None:
        for name in modules:
            self._replaced.setdefault(name, sys.modules.get(name))
        sys.modules.update(modules)

    def overlay(self, scope: Scope) -> None:
        """An operator's kernel reads the globals of the real module, so that gets them too."""
        if not scope.native:
            return
        for module, values in scope.globals:
            if module.__name__ in scope.native and (real := self._replaced.get(module.__name__)):
                namespace = vars(real)
                before = {name: namespace[name] for name in values if name in namespace}
                self._overlaid.append((namespace, before))
                namespace.update(values)

    def clear(self) -> None:
        while self._overlaid:
            namespace, before = self._overlaid.pop()
            namespace.update(before)
        while self._replaced:
            name, module = self._replaced.popitem()
            if module is None:
                sys.modules.pop(name, None)
            else:
                sys.modules[name] = module
