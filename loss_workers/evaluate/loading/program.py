"""A trainer's pickled objects, loaded once, with the slots of the tensors inside them.

Unpickling may copy or index an object's arrays, so new contents need new objects. The exception is
a module's parameters and buffers that nothing read while the program loaded.
"""

import contextlib
import copyreg
import pickle
from collections.abc import Callable
from io import BytesIO
from types import CellType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ....protocol import mirror
from ....protocol.codec import Array
from ....protocol.leaves import Leaf
from ....protocol.torch_internals import (
    buffers_of,
    parameters_of,
    tree_leaves,
    without_function_modes,
)
from .initial_state import CONTAINERS, InitialState
from .slots import Slot

_HOLDERS = (
    torch.nn.Module,
    torch.distributions.Distribution,
    torch.distributions.Transform,
    SimpleNamespace,
)


def unpickle(data: Any, scope: mirror.Scope, made: dict[int, Any] | None = None) -> list[Any]:
    """All the pickles in `data`, which share one memo. `made` gets all that is in that."""
    stream = BytesIO(data)
    unpickler = pickle.Unpickler(stream)
    loaded = []
    token = mirror.loading.set(scope)
    try:
        while stream.tell() < len(data):
            loaded.append(unpickler.load())
    finally:
        mirror.loading.reset(token)
    if made is not None:
        made.update(unpickler.memo.copy())
    return loaded


class _Reads(TorchFunctionMode):
    """Notes the ids of the tensors that anything is computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # An attribute such as `shape` is the same for any contents.
        if getattr(func, "__name__", "") != "__get__" or isinstance(result, torch.Tensor):
            self.ids.update(map(id, tree_leaves((args, kwargs))))
        return result


class Program:
    """One loading of a trainer's pickle: fn, and the objects that it and the keywords reach."""

    def __init__(self, mirrors: mirror.Mirrors) -> None:
        self.objects: list[Any] = []
        self.modules: list[torch.nn.Module] = []
        self.instances: dict[int, Any] = {}  # by position in the memo, for samples to borrow
        self.plans = 0  # how many have used it
        self.scope = mirror.Scope(mirrors, _nothing)
        self.slots: dict[str, Slot] = {}
        self.fixed: dict[str, Slot] = {}  # the objects are right only for these contents
        self.movable: dict[str, Slot] = {}  # they take new contents without a new loading
        self.read_in_loading: set[str] = set()  # the keys of tensors that objects were made from
        self.bound_places: object = None  # of the `Values` that last moved the slots
        self.initial_state = InitialState()

    def load(self, data: Array, leaf: Callable[[Leaf], Any]) -> None:
        """`leaf` must put the slots that it makes in `slots`."""
        made: dict[int, Any] = {}
        lifted: set[int] = set()
        reads = _Reads()

        def noting(tree: Leaf) -> Any:
            with without_function_modes():
                value = leaf(tree)
            if id(value) not in lifted:
                reads.ids.discard(id(value))
            lifted.add(id(value))
            return value

        self.scope.leaf = noting
        # torch 2.11 warns as it unpickles a sparse tensor, unless this choice has been made.
        sparse_checks: Any = torch.sparse.check_sparse_tensor_invariants
        try:
            with sparse_checks(sparse_checks.is_enabled()), reads:
                # The pickles in between fill in the user's modules.
                self.objects, *_, self.modules = unpickle(data.data, self.scope, made)
        finally:
            self.scope.leaf = _nothing
        tables = [*map(parameters_of, self.modules), *map(buffers_of, self.modules)]
        movable = {id(tensor) for table in tables for tensor in table.values()} - reads.ids
        for key, slot in self.slots.items():
            (self.movable if id(slot.value) in movable else self.fixed)[key] = slot
        self.read_in_loading = {key for key in self.fixed if id(self.fixed[key].value) in reads.ids}
        for bundle in {slot.bundle for slot in self.fixed.values() if slot.bundle}:
            bundle.settle()
        # A handle's value is not the program's, and keeps its state.
        self.initial_state = self._state_of(
            [each for each in made.values() if id(each) not in lifted], lifted
        )
        self.instances = {
            at: value
            for at, value in made.items()
            if mirror.is_python_object(value) and id(value) not in lifted
        }

    def _state_of(self, made: list[Any], lifted: set[int]) -> InitialState:
        """Where fn may cache. A library's other objects are left alone: numba's hold its code."""
        own = set(self.scope.mirrors.classes.values())
        containers: list[Any] = [vars(slot.value) for slot in self.slots.values() if slot.is_tensor]
        variables: list[tuple[object, str]] = []
        namespaces: list[tuple[ModuleType | type, dict[str, Any]]] = [*self.scope.globals]
        for value in made:
            kind = type(value)
            if kind in CONTAINERS:
                containers.append(value)
            elif kind is CellType:
                variables.append((value, "cell_contents"))
            elif issubclass(kind, type):
                if value in own:
                    namespaces.append((value, _declared_attributes(value)))
            elif not issubclass(kind, ModuleType):
                if kind in own:
                    variables += [(value, name) for name in _slot_names(kind)]
                if kind.__dictoffset__ and type(fields := getattr(value, "__dict__", None)) is dict:
                    is_holder = kind in own or issubclass(kind, _HOLDERS)
                    if is_holder or not lifted.isdisjoint(map(id, fields.values())):
                        containers.append(fields)
        return InitialState(containers, variables, namespaces)


def _declared_attributes(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if not name.startswith("__")}


def _slot_names(cls: type) -> list[str]:
    names: list[str] = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    return names


class Loans(list[tuple[Any, dict[str, Any]]]):
    """The program's objects that a sample holds too, each with the state that was set aside.

    fn finds one object, as in the loop, and what it does to that ends with the sample.
    """

    def lend(self, value: object) -> Any:
        self.append((value, _swap_state(value, {})))
        return value

    def take_back(self) -> None:
        while self:
            _swap_state(*self.pop())


def _swap_state(value: object, state: dict[str, Any]) -> dict[str, Any]:
    before = {}
    names = _slot_names(type(value))
    for name in [*names, "__dict__"] if type(value).__dictoffset__ else names:
        with contextlib.suppress(AttributeError):
            before[name] = object.__getattribute__(value, name)
            object.__delattr__(value, name)
        if name in state or name == "__dict__":
            object.__setattr__(value, name, state.get(name, {}))
    return before


def _nothing(leaf: Leaf) -> None:
    raise LookupError(f"{leaf} was asked for after its program had loaded")
