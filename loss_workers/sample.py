"""Builds one sample's arguments from a chunk. Each build is a private copy that fn may change."""

from collections.abc import Iterator
from typing import Any

import torch

from ..protocol import trees
from ..protocol.codec import Array
from ..protocol.tensors import to_tensor
from ..protocol.trees import ARRAY, OBJECT, TENSOR, Tree
from ..protocol.work import AUTOGRAD, ITEM, ROW, Samples
from .session import Loaded

_NO_ITEMS: list[Any] = [[], None, []]


class Sample:
    __slots__ = ("_items", "_loaded", "_made", "_objects", "arrays", "index", "leaves", "seed")

    def __init__(self, loaded: Loaded, samples: Samples, index: int) -> None:
        position = index - samples.start // loaded.call.pieces
        self.index, self.seed, self._loaded = index, samples.seed, loaded
        self.arrays: dict[str, Array] = {
            key: rows[position, ...] for key, rows in samples.rows.items()
        }
        if samples.singles:
            self.arrays.update(samples.singles[position])
        self._items = samples.items[position] if samples.items else _NO_ITEMS

    def build(self) -> list[Any]:
        """The arguments. With autograd, `leaves` then has the tensors that want a gradient."""
        self.leaves: dict[str, torch.Tensor] = {}
        self._made: dict[str, Any] = {}
        if self._items[1] is not None:
            self._objects = self._loaded.unpickle(self._items[1], self._pickled_leaf)
        return [
            self._row(tree) if tree[0] == ROW else trees.fill(tree, self._leaf)
            for tree in self._loaded.call.arguments
        ]

    def trainable(self) -> list[str]:
        return [*self._loaded.call.trainable, *self._items[2]]

    def tree(self, tree: Tree) -> Tree:
        """A list argument's own tree for this sample; any other tree as it is."""
        return self._items[0][tree[1]] if type(tree) is list and tree[0] == ITEM else tree

    def keys(self, tree: Tree) -> Iterator[str]:
        for leaf in trees.leaves(tree):
            if leaf[0] == ITEM:
                yield from (inner[1] for inner in trees.leaves(self.tree(leaf)))
            else:
                yield leaf[1]

    def _row(self, leaf: Tree) -> Any:
        _, key, dtype = leaf
        call, array = self._loaded.call, self.arrays[key]
        if dtype is None:
            return array.copy() if array.ndim else array[()]
        return array.copy() if call.numpy else self._tensor(key, dtype, key in call.trainable)

    def _leaf(self, leaf: Tree) -> Any:
        tag = leaf[0]
        if tag == ROW:
            return self._row(leaf)
        if tag == ITEM:
            return trees.fill(self._items[0][leaf[1]], self._leaf)
        if tag not in (TENSOR, ARRAY):
            own = tag == OBJECT and leaf[1] < 0
            return self._objects[~leaf[1]] if own else self._loaded.values.leaf(leaf)
        key = leaf[1]
        if key not in self._made:
            self._made[key] = (
                self.arrays[key].copy()
                if tag == ARRAY or self._loaded.call.numpy
                else self._tensor(key, leaf[2], key in self._items[2])
            )
        return self._made[key]

    def _pickled_leaf(self, leaf: Tree) -> Any:
        if leaf[0] != TENSOR or not leaf[3] or leaf[1] in self._made:
            return self._leaf(leaf)
        # A module holds its parameters as they are, and they are leaves.
        key = leaf[1]
        parameter = torch.nn.Parameter(to_tensor(self.arrays[key], leaf[2]).clone(), leaf[4])
        if key in self._items[2]:
            self.leaves[key] = parameter
        self._made[key] = parameter
        return parameter

    def _tensor(self, key: str, dtype: str, trainable: bool) -> Any:
        tensor = to_tensor(self.arrays[key], dtype)
        if trainable and self._loaded.call.source == AUTOGRAD:
            self.leaves[key] = tensor.requires_grad_()
        # Also what lets fn write into a trainable input: autograd forbids that for a leaf.
        return tensor.clone()
