"""Adds to a program what its code takes from modules and registries as it runs.

Each addition may bring more code, so this goes on until the pickler meets nothing new.
"""

import contextlib
import importlib.util
import itertools
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType

from ....protocol.mirror import imports, own_code
from . import numba_code, operators
from .later import Later
from .names import Import, Reads, closure_values
from .ownership import module_of, travels_by_value, would_be_own
from .pickling import CodePickler


class StartAgain(Exception):
    """A module's attribute does not pickle, and the code may not even read it.

    It is now among those `omitted`, but the pickler that failed on it is of no more use.
    """


class _HeldModule:
    """A module that the code holds as a value, or imports."""

    def __init__(self, module: ModuleType) -> None:
        self.module, self.is_own = module, travels_by_value(module)
        self.unspelled: set[str] = set()  # the names that the code may read without spelling them
        self.sent: set[str] = set()
        self.is_announced = False  # it has been sent for the sake of an import statement


class FollowUps:
    """The pickles that come after a program's objects.

    `omitted` has the attributes, by module and name, that earlier attempts could not pickle.
    """

    def __init__(self, pickler: CodePickler, omitted: set[tuple[str, str]]) -> None:
        self._pickler, self._omitted = pickler, omitted
        self._functions_read = 0  # how many of the pickler's
        self._names: set[str] = set()  # any of which may be an attribute of any module
        self._held: dict[ModuleType, _HeldModule] = {}
        self._imported: set[str] = set()  # the own modules that functions import as they run
        self._operators: set[str] = set()  # those that have been followed
        self._overloads: set[Later] = set()  # those that have been sent
        self._evaluates = False

    def dump(self) -> None:
        pickler = self._pickler
        self._read_new_code()
        pickler.guessing = self._evaluates
        while True:
            written = pickler.file.tell()
            if "ops" in self._names:
                self._dump_operators()
            for held in list(self._held.values()):
                self._dump_attributes(held)
            if pickler.jitted:
                self._dump_overloads()
            if pickler.file.tell() == written:
                break
            self._read_new_code()
        for held in self._held.values():
            if held.is_own:
                self._dump_deletions(held.module)
        if self._imported:
            pickler.dump(Later(own_code.mark_imported, sorted(self._imported)))
        if pickler.jitted:
            pickler.dump(numba_code.compilations(pickler.jitted))

    def _read_new_code(self) -> None:
        """Takes in what the pickler has met since the last time."""
        pickler = self._pickler
        for function, found in itertools.islice(
            pickler.functions.items(), self._functions_read, None
        ):
            self._names |= found.names
            if found.imports or found.computes_names or found.evaluates:
                self._follow_function(function, found)
        self._functions_read = len(pickler.functions)
        while pickler.modules:
            self._hold(pickler.modules.pop())
        while pickler.operators:
            operator = pickler.operators.pop()
            namespace, _, name = operator.partition("::")
            if name:
                self._follow_operator(operator)
            else:
                self._names |= {"ops", namespace}

    def _hold(self, module: ModuleType) -> _HeldModule:
        if module not in self._held:
            self._held[module] = _HeldModule(module)
        return self._held[module]

    def _follow_function(self, function: FunctionType, found: Reads) -> None:
        namespace = function.__globals__
        for statement in found.imports:
            # An import that fails here may be on a branch that no sample takes.
            with contextlib.suppress(Exception):
                self._follow_import(statement, namespace.get("__package__"))
        if found.computes_names:
            self._want_all_of(map(namespace.get, found.variables))
            self._want_all_of(closure_values(function).values())
        if found.evaluates and (home := module_of(namespace)):
            self._evaluates = True
            self._want_all_of([home, *namespace.values()])

    def _follow_import(self, statement: Import, package: str | None) -> None:
        """An own module that a function imports as it runs must be there already."""
        name = importlib.util.resolve_name("." * statement.level + statement.module, package)
        steps = name.split(".")
        if not would_be_own(steps[0]):
            return
        module = importlib.__import__(name, fromlist=statement.taken or ("__name__",))
        packages = [".".join(steps[: end + 1]) for end in range(len(steps))]
        self._imported.update(packages, (f"{module.__name__}.{item}" for item in statement.taken))
        self._names.update(steps)
        for each in packages:
            self._hold(sys.modules[each])

    def _want_all_of(self, values: Iterable[object]) -> None:
        """Code that picks attributes by name may want any that its own modules have."""
        for value in values:
            if isinstance(value, ModuleType) and travels_by_value(value):
                names = (name for name in vars(value) if not name.startswith("__"))
                self._hold(value).unspelled.update(names)

    def _follow_operator(self, operator: str) -> None:
        """Sends the globals that an operator's kernels read. A worker imports their module."""
        self._operators.add(operator)
        for name, variables in operators.definers(operator).items():
            if module := sys.modules.get(name):
                self._hold(module).unspelled.update(variables)

    def _dump_operators(self) -> None:
        """Sets up those that the code takes from `torch.ops` as it runs."""
        # The empty name stands for those that compiled libraries define.
        for name in ("", *operators.among(self._names)):
            if name not in self._operators:
                self._follow_operator(name)
                self._pickler.dump(Later(imports.set_up_operator, *operators.sources(name)))

    def _dump_attributes(self, held: _HeldModule) -> None:
        """Which module an attribute is read from is unknown, so each gets every name it has."""
        module, namespace = held.module, vars(held.module)
        if module.__name__ in self._imported and not held.is_announced:
            held.is_announced = True
            self._pickler.dump(module)
        wanted = (namespace.keys() & (self._names | held.unspelled)) - held.sent
        held.sent |= wanted
        for name in sorted(wanted):
            value = namespace[name]
            if held.is_own:
                self._dump_attribute(module, name, value)
            # `scipy.optimize` is only there once somebody has imported it.
            elif isinstance(value, ModuleType) and (
                sys.modules.get(f"{module.__name__}.{name}") is value
            ):
                self._pickler.dump(value)

    def _dump_attribute(self, module: ModuleType, name: str, value: object) -> None:
        if (module.__name__, name) in self._omitted:
            return
        try:
            self._pickler.dump(Later(own_code.set_globals, module, {name: value}))
        except Exception as error:
            if callable(value) and name in self._names and not self._pickler.guessing:
                raise
            self._omitted.add((module.__name__, name))
            raise StartAgain from error

    def _dump_overloads(self) -> None:
        for registration in list(numba_code.overloads_for(self._pickler.functions, self._names)):
            if registration not in self._overloads:
                self._overloads.add(registration)
                self._pickler.dump(registration)

    def _dump_deletions(self, module: ModuleType) -> None:
        """An earlier program may have sent what has since been deleted, or no longer pickles."""
        gone = self._names.difference(vars(module))
        gone.update(name for home, name in self._omitted if home == module.__name__)
        self._pickler.dump(Later(own_code.unset_globals, module, sorted(gone)))
