"""A trainer's pickled objects, loaded once, with the slots for their tensors."""

import pickle
from collections.abc import Callable
from io import BytesIO
from typing import Any

import torch

from ..protocol import mirror
from ..protocol.codec import Array
from ..protocol.trees import Tree
from .slots import Slot


def unpickle(data: Any, scope: mirror.Scope) -> list[Any]:
    """All the pickles in `data`, which share one memo."""
    stream = BytesIO(data)
    unpickler = pickle.Unpickler(stream)
    loaded = []
    token = mirror.loading.set(scope)
    try:
        while stream.tell() < len(data):
            loaded.append(unpickler.load())
    finally:
        mirror.loading.reset(token)
    return loaded


class Program:
    def __init__(self, mirrors: mirror.Mirrors) -> None:
        self.objects: list[Any] = []
        self.modules: list[torch.nn.Module] = []
        self.scope = mirror.Scope(mirrors, _nothing)
        # The slots of the tensors inside the objects, and the latest for every key.
        self.captured: dict[str, Slot] = {}
        self._slots: dict[str, Slot] = {}

    def load(self, data: Array, leaf: Callable[[Tree], Any]) -> None:
        self.scope.leaf = leaf
        try:
            # The pickles in between fill in the user's modules.
            self.objects, *_, self.modules = unpickle(data.data, self.scope)
        finally:
            self.scope.leaf = _nothing
        self.captured = dict(self._slots)

    def slot(self, leaf: Tree, part: int, source: Callable[[int], Array]) -> Slot:
        slot = self._slots.get(leaf[1])
        if slot is None or slot.leaf != leaf:
            slot = self._slots[leaf[1]] = Slot(leaf, part, source(part))
        return slot


def _nothing(leaf: Tree) -> None:
    raise LookupError(f"{leaf} was asked for after its program had loaded")
