"""Builds one sample's arguments from a chunk. Each build is a private copy that fn may change."""

from collections.abc import Iterator
from typing import Any

import torch

from ...protocol import records, trees
from ...protocol.codec import Array
from ...protocol.leaves import (
    ArrayLeaf,
    ItemLeaf,
    KeyedLeaf,
    Leaf,
    RowLeaf,
    SampleObjectLeaf,
    TensorLeaf,
)
from ...protocol.plans import AUTOGRAD
from ...protocol.tensors import to_tensor
from ...protocol.trees import Tree
from ...protocol.work import Item
from .chunk import Chunk

_NO_ITEMS = Item({})


def cotangents_among(arrays: dict[str, Array], chunk: Chunk) -> list[dict[str, Array]]:
    found: list[dict[str, Array]] = [{} for _ in range(chunk.request.order)]
    for key, array in (arrays | chunk.shared_cotangents()).items():
        order, colon, weighed = key.partition(":")
        if colon:
            found[int(order) - 1][weighed] = array
    return found


class Sample:
    __slots__ = ("_chunk", "_item", "_objects", "arrays", "index", "leaves", "made", "seed")

    def __init__(self, chunk: Chunk, index: int) -> None:
        position = index - chunk.first_sample
        self.index, self.seed = index + chunk.offset, chunk.seed
        self._chunk, self._item = chunk, _NO_ITEMS
        self.arrays: dict[str, Array] = {
            key: rows[position, ...] for key, rows in chunk.rows.items()
        }
        for offsets, block in chunk.records:
            item = Item.read(records.read(block, offsets[position] - offsets[0]))
            self.arrays.update(item.arrays)
            if item.trees:
                self._item = item

    def cotangents(self) -> list[dict[str, Array]]:
        """For each order, by the keys of the results that they weigh."""
        return cotangents_among(self.arrays, self._chunk)

    def build(self) -> list[Any]:
        """The arguments. With autograd, `leaves` then has the tensors that want a gradient."""
        self.leaves: dict[str, torch.Tensor] = {}
        self.made: dict[str, Any] = {}
        if loans := self._chunk.session.loans:
            loans.take_back()
        if self._item.pickled is not None:
            self._objects = self._chunk.session.unpickle(self._item.pickled, self._pickled_leaf)
        return [
            self._row(tree) if type(tree) is RowLeaf else trees.fill(tree, self._leaf)
            for tree in self._chunk.call.arguments
        ]

    def trainable(self) -> list[str]:
        return [*self._chunk.call.trainable, *self._item.trainable]

    def tree(self, tree: Tree) -> Tree:
        """A list argument's own tree for this sample; any other tree as it is."""
        if isinstance(tree, ItemLeaf):
            return trees.spelled_out(self._item.trees[tree.position], {})
        return tree

    def keys(self, tree: Tree) -> Iterator[str]:
        """Those of the sample's tensors and arrays in that argument."""
        for leaf in trees.leaves(tree):
            inner = trees.leaves(self.tree(leaf))
            yield from (each.key for each in inner if isinstance(each, KeyedLeaf))

    def _row(self, leaf: RowLeaf) -> Any:
        call, array = self._chunk.call, self.arrays[leaf.key]
        if leaf.dtype is None:
            return array.copy() if array.ndim else array[()]
        if call.numpy:
            return array.copy()
        return self._tensor(leaf.key, leaf.dtype, leaf.key in call.trainable)

    def _leaf(self, leaf: Leaf) -> Any:
        if isinstance(leaf, RowLeaf):
            return self._row(leaf)
        if isinstance(leaf, ItemLeaf):
            return trees.fill(self._item.trees[leaf.position], self._leaf)
        if isinstance(leaf, SampleObjectLeaf):
            return self._objects[leaf.position]
        if not isinstance(leaf, (TensorLeaf, ArrayLeaf)):
            return self._chunk.values.leaf(leaf)
        key = leaf.key
        if key not in self.made:
            if isinstance(leaf, ArrayLeaf):
                self.made[key] = self.arrays[key].copy("F" if leaf.is_fortran else "C")
            elif self._chunk.call.numpy:
                self.made[key] = self.arrays[key].copy()
            else:
                self.made[key] = self._tensor(key, leaf.dtype, key in self._item.trainable)
        return self.made[key]

    def _pickled_leaf(self, leaf: Leaf) -> Any:
        if not (isinstance(leaf, TensorLeaf) and leaf.is_parameter) or leaf.key in self.made:
            return self._leaf(leaf)
        # A module holds its parameters as they are, and they are leaves.
        key, contents = leaf.key, to_tensor(self.arrays[leaf.key], leaf.dtype).clone()
        parameter = torch.nn.Parameter(contents, leaf.requires_grad)
        if key in self._item.trainable:
            self.leaves[key] = parameter
        self.made[key] = parameter
        return parameter

    def _tensor(self, key: str, dtype: str, trainable: bool) -> Any:
        tensor = to_tensor(self.arrays[key], dtype)
        if trainable and self._chunk.call.source == AUTOGRAD:
            self.leaves[key] = tensor.requires_grad_()
        # Also what lets fn write into a trainable input: autograd forbids that for a leaf.
        return tensor.clone()
