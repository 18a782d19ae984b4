"""A trainer's pickled objects, loaded once, with the slots for their tensors."""

import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from io import BytesIO
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ..protocol import mirror
from ..protocol.codec import Array
from ..protocol.trees import Tree
from .slots import Pristine, Slot

_HOLDERS = (
    torch.nn.Module,
    torch.distributions.Distribution,
    torch.distributions.Transform,
    SimpleNamespace,
)


def unpickle(data: Any, scope: mirror.Scope, made: list[Any] | None = None) -> list[Any]:
    """All the pickles in `data`, which share one memo. `made` gets every object inside them."""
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
        made += unpickler.memo.copy().values()
    return loaded


class Program:
    def __init__(self, mirrors: mirror.Mirrors) -> None:
        self.objects: list[Any] = []
        self.modules: list[torch.nn.Module] = []
        self.scope = mirror.Scope(mirrors, _nothing)
        # The slots of the tensors inside the objects, and the latest for every key.
        self.captured: dict[str, Slot] = {}
        self._slots: dict[str, Slot] = {}
        self._pristine = Pristine()
        # Unpickling may have copied or indexed these parts, so new ones need new objects.
        self.built_from: dict[str, int] = {}

    def load(self, data: Array, leaf: Callable[[Tree], Any]) -> None:
        made: list[Any] = []
        lifted: set[int] = set()

        def noting(tree: Tree) -> Any:
            value = leaf(tree)
            lifted.add(id(value))
            return value

        self.scope.leaf = noting
        try:
            # The pickles in between fill in the user's modules.
            self.objects, *_, self.modules = unpickle(data.data, self.scope, made)
        finally:
            self.scope.leaf = _nothing
        self.captured = dict(self._slots)
        replaceable = {
            id(tensor)
            for module in self.modules
            if type(module).__setstate__ is torch.nn.Module.__setstate__
            for table in (module._parameters, module._buffers)
            for tensor in table.values()
        }
        self.built_from = {
            key: slot.part for key, slot in self._slots.items() if id(slot.value) not in replaceable
        }
        self._pristine.record(self._containers(made, lifted))

    def _containers(self, made: list[Any], lifted: set[int]) -> Iterator[Any]:
        """Where fn may cache. A library's other objects are left alone: numba's hold its code."""
        own = set(self.scope.mirrors.classes.values())
        for value in made:
            kind = type(value)
            # A handle's value is not the program's, and keeps its state.
            if id(value) in lifted or issubclass(kind, ModuleType):
                continue
            if kind in (dict, list, OrderedDict, defaultdict):
                yield value
            elif kind.__dictoffset__ and type(fields := getattr(value, "__dict__", None)) is dict:
                holder = kind in own or issubclass(kind, _HOLDERS)
                if holder or not lifted.isdisjoint(map(id, fields.values())):
                    yield fields

    def slot(self, leaf: Tree, part: int, source: Callable[[int], Array]) -> Slot:
        slot = self._slots.get(leaf[1])
        if slot is None or slot.leaf != leaf:
            slot = self._slots[leaf[1]] = Slot(leaf, part, source(part), self._pristine)
        return slot


def _nothing(leaf: Tree) -> None:
    raise LookupError(f"{leaf} was asked for after its program had loaded")
