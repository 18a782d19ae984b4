"""Builds the arguments of samples that are alike, with their tensors stacked along dimension 0."""

import pickle
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ....protocol.codec import Array
from ....protocol.leaves import Leaf, TensorLeaf
from ....protocol.tensors import to_tensor
from ..chunk import OpenChunk
from ..sample import Sample, cotangents_among
from .signals import CannotVectorize, SamplesDisagree

UNLIKE = "the samples differ in their shapes, or in values that are not tensors"


class StackedSamples(Sample):
    """Samples that are alike, in the form of one whose tensors have a row for each.

    `prepare` finds the `tensors` that fn needs, and `build_with` gives fn its views of them.
    """

    def __init__(self, chunk: OpenChunk, units: list[int]) -> None:
        super().__init__(chunk, units[0])
        self._units, positions = units, np.array(units) - chunk.first_sample
        # All the samples' arrays, cotangents included.
        self.stacks = {key: rows[positions] for key, rows in chunk.rows.items()}
        if in_records := [key for key in self.arrays if key not in chunk.rows]:
            each = [Sample(chunk, unit).arrays for unit in units]
            self.stacks |= {key: np.stack([arrays[key] for arrays in each]) for key in in_records}
        self.tensors: dict[str, torch.Tensor] = {}  # the stacks that fn gets as tensors
        self._views: dict[str, torch.Tensor] = {}

    @staticmethod
    def likeness(chunk: OpenChunk, unit: int) -> Hashable:
        """Equal for samples that differ only in the contents of their arrays."""
        if not chunk.records:
            return None
        sample = Sample(chunk, unit)
        forms = [(key, array.shape, array.dtype) for key, array in sample.arrays.items()]
        return pickle.dumps(sample.item_record._replace(arrays={})), *forms

    def cotangents(self) -> list[dict[str, Array]]:
        return cotangents_among(self.stacks, self.chunk)

    def prepare(self) -> dict[str, torch.Tensor]:
        """Finds the `tensors`, and returns the leaves of those that want a gradient."""
        self.build()
        # fn gets the first sample's NumPy arrays, so the others must have the same. A colon marks
        # a cotangent.
        arrays = [
            rows for key, rows in self.stacks.items() if key not in self.tensors and ":" not in key
        ]
        groups: dict[Hashable, list[int]] = {}
        for position in range(len(self._units) if arrays else 0):
            contents = tuple(rows[position, ...].tobytes() for rows in arrays)
            groups.setdefault(contents, []).append(position)
        if len(groups) > 1:
            raise SamplesDisagree(UNLIKE, list(groups.values()))
        return self.leaves

    def build_with(self, views: list[torch.Tensor]) -> list[Any]:
        self._views = dict(zip(self.tensors, views, strict=True))
        return self.build()

    def tensor(self, key: str, dtype: str, wants_gradient: bool) -> Any:
        if self._views:
            return self._views[key]
        stack = to_tensor(self.stacks[key], dtype)
        if wants_gradient:
            self.leaves[key] = stack.requires_grad_()
        self.tensors[key] = stack.clone()
        return stack.detach()[0]

    def _pickled_leaf(self, leaf: Leaf) -> Any:
        if isinstance(leaf, TensorLeaf) and leaf.is_parameter:
            raise CannotVectorize("each sample has parameters of its own")
        return self.leaf(leaf)
