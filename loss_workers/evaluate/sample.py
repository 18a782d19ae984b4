"""Builds one sample's arguments from a chunk. Each build is a private copy that fn may change."""

from collections.abc import Iterator
from typing import Any

import torch

from ...protocol import records, trees
from ...protocol.codec import Array
from ...protocol.tensors import to_tensor
from ...protocol.trees import ARRAY, OBJECT, TENSOR, Tree
from ...protocol.work import AUTOGRAD, ITEM, ROW, Item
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
            item = Item(*records.read(block, offsets[position] - offsets[0]))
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
            self._row(tree) if tree[0] == ROW else trees.fill(tree, self._leaf)
            for tree in self._chunk.call.arguments
        ]

    def trainable(self) -> list[str]:
        return [*self._chunk.call.trainable, *self._item.trainable]

    def tree(self, tree: Tree) -> Tree:
        """A list argument's own tree for this sample; any other tree as it is."""
        is_item = type(tree) is list and tree[0] == ITEM
        return trees.spelled_out(self._item.trees[tree[1]], {}) if is_item else tree

    def keys(self, tree: Tree) -> Iterator[str]:
        for leaf in trees.leaves(tree):
            if leaf[0] == ITEM:
                yield from (inner[1] for inner in trees.leaves(self.tree(leaf)))
            else:
                yield leaf[1]

    def _row(self, leaf: Tree) -> Any:
        _, key, dtype = leaf
        call, array = self._chunk.call, self.arrays[key]
        if dtype is None:
            return array.copy() if array.ndim else array[()]
        return array.copy() if call.numpy else self._tensor(key, dtype, key in call.trainable)

    def _leaf(self, leaf: Tree) -> Any:
        tag = leaf[0]
        if tag == ROW:
            return self._row(leaf)
        if tag == ITEM:
            return trees.fill(self._item.trees[leaf[1]], self._leaf)
        if tag not in (TENSOR, ARRAY):
            own = tag == OBJECT and leaf[1] < 0
            return self._objects[~leaf[1]] if own else self._chunk.values.leaf(leaf)
        key = leaf[1]
        if key not in self.made:
            self.made[key] = (
                self.arrays[key].copy("F" if tag == ARRAY and leaf[4] else "C")
                if tag == ARRAY or self._chunk.call.numpy
                else self._tensor(key, leaf[2], key in self._item.trainable)
            )
        return self.made[key]

    def _pickled_leaf(self, leaf: Tree) -> Any:
        if leaf[0] != TENSOR or not leaf[3] or leaf[1] in self.made:
            return self._leaf(leaf)
        # A module holds its parameters as they are, and they are leaves.
        key = leaf[1]
        parameter = torch.nn.Parameter(to_tensor(self.arrays[key], leaf[2]).clone(), leaf[4])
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
