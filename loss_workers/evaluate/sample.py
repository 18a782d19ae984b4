"""Builds one sample's arguments from a chunk. Each build is a private copy that fn may change."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...protocol import records, trees
from ...protocol.codec import Array
from ...protocol.leaves import ArrayLeaf, ItemLeaf, KeyedLeaf, Leaf, SampleObjectLeaf, TensorLeaf
from ...protocol.plans import AUTOGRAD
from ...protocol.tensors import tensor_maker, to_tensor
from ...protocol.trees import Tree
from ...protocol.work import Item
from .chunk import OpenChunk


def cotangents_among(arrays: dict[str, Array], chunk: OpenChunk) -> list[dict[str, Array]]:
    found: list[dict[str, Array]] = [{} for _ in range(chunk.request.order)]
    for key, array in (arrays | chunk.shared_cotangents()).items():
        order, colon, weighed = key.partition(":")
        if colon:
            found[int(order) - 1][weighed] = array
    return found


class Sample:
    """One unit of a chunk: its sample's inputs, and the record that is being made for it."""

    item_record = Item({})  # its share of the positional lists, if the call has any
    returned: Sequence[Tree] = ()  # for a vjp: what fn returned, if the trainer has sent that
    _objects: list[Any]  # those of the item's pickle
    # These are by key, and of the last `build`.
    leaves: dict[str, torch.Tensor]  # where autograd leaves the gradients of its own tensors
    clones: dict[str, torch.Tensor]  # what fn got in place of those leaves
    made: dict[str, Any]  # what fn got for the item's tensors and arrays

    def __init__(self, chunk: OpenChunk, unit: int) -> None:
        index = unit // chunk.request.pieces
        position = index - chunk.first_sample
        self.chunk = chunk
        self.unit = unit
        self.index = index + chunk.offset  # as seeds and errors count it
        self.seed = chunk.seed
        self.fields: dict[str, Any] = {}  # of its record
        self.arrays: dict[str, Array] = {}
        for key, rows in chunk.rows.items():
            self.arrays[key] = rows[position, ...]
        for order, (offsets, block) in chunk.records.items():
            item = Item.read(records.read(block, offsets[position] - offsets[0]))
            self.arrays.update(item.arrays)
            if order:
                self.returned = item.trees
            else:
                self.item_record = item

    def cotangents(self) -> list[dict[str, Array]]:
        """For each order, the cotangents by the keys of the results that they weigh."""
        return cotangents_among(self.arrays, self.chunk)

    def build(self) -> list[Any]:
        """The positional arguments."""
        self.leaves, self.clones, self.made = {}, {}, {}
        session = self.chunk.session
        if session.loans:
            session.take_back_loans()
        if self.item_record.pickled is not None:
            self._objects = session.unpickle(self.item_record.pickled, self._pickled_leaf)
        return [build(self) for build in self.chunk.plan.builders]

    def trainable(self) -> list[str]:
        return [*self.chunk.call.trainable, *self.item_record.trainable]

    def tree(self, tree: Tree) -> Tree:
        """A list argument's own tree for this sample; any other tree as it is."""
        if isinstance(tree, ItemLeaf):
            return trees.spelled_out(self.item_record.trees[tree.position], {})
        return tree

    def keys(self, tree: Tree) -> Iterator[str]:
        """The keys of the sample's tensors and arrays in that argument."""
        for leaf in trees.leaves(tree):
            inner = trees.leaves(self.tree(leaf))
            yield from (each.key for each in inner if isinstance(each, KeyedLeaf))

    def key_of(self, tensor: torch.Tensor) -> str | None:
        """The key of an input that fn has been given, shared ones included."""
        for key, value in (self.made | self.clones).items():
            if value is tensor:
                return key
        return self.chunk.loaded.key_of(tensor)

    # The plan's builders call the next four.

    def tensor(self, key: str, dtype: str, wants_gradient: bool) -> Any:
        tensor = tensor_maker(dtype)(self.arrays[key])
        if not wants_gradient:
            return tensor.clone()
        self.leaves[key] = tensor.requires_grad_()
        # A clone lets fn write into a trainable input, which autograd forbids for a leaf.
        clone = self.clones[key] = tensor.clone()
        return clone

    def array_or_scalar(self, key: str) -> Any:
        array = self.arrays[key]
        return array.copy() if array.ndim else array[()]

    def item(self, position: int) -> Any:
        return trees.fill(self.item_record.trees[position], self.leaf)

    def leaf(self, leaf: Leaf) -> Any:
        if isinstance(leaf, (TensorLeaf, ArrayLeaf)):
            if leaf.key not in self.made:
                self.made[leaf.key] = self._copy_of(leaf)
            return self.made[leaf.key]
        if isinstance(leaf, SampleObjectLeaf):
            return self._objects[leaf.position]
        return self.chunk.values.leaf(leaf)

    def _copy_of(self, leaf: TensorLeaf | ArrayLeaf) -> Any:
        call, key = self.chunk.call, leaf.key
        if isinstance(leaf, ArrayLeaf):
            return self.arrays[key].copy("F" if leaf.is_fortran else "C")
        if call.numpy:
            return self.arrays[key].copy()
        return self.tensor(
            key, leaf.dtype, key in self.item_record.trainable and call.source == AUTOGRAD
        )

    def _pickled_leaf(self, leaf: Leaf) -> Any:
        if not (isinstance(leaf, TensorLeaf) and leaf.is_parameter) or leaf.key in self.made:
            return self.leaf(leaf)
        # A module holds its parameters as they are, and they are leaves.
        key, contents = leaf.key, to_tensor(self.arrays[leaf.key], leaf.dtype).clone()
        parameter = torch.nn.Parameter(contents, leaf.requires_grad)
        if key in self.item_record.trainable:
            self.leaves[key] = parameter
        self.made[key] = parameter
        return parameter
