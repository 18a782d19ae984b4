"""One sample's arguments, made of the user's own objects, and the tensors in what fn returns."""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ...protocol import trees
from ...protocol.leaves import ObjectLeaf
from ...protocol.trees import Tree
from ..inputs.batch.split import Batch

_NOT_NUMBERS: frozenset[type] = frozenset({type(None), str})


class InputKey(NamedTuple):
    """Names one tensor or array that fn gets."""

    key: str  # as in the call's specs
    sample: int | None  # None for a shared one


class LoopSample:
    """One sample of a batch. `inputs` has its slices of the rows, and the tensors of its items."""

    def __init__(self, batch: Batch, index: int) -> None:
        self.index, self._batch = index, batch
        own = {key: rows[index] for key, rows in batch.rows.items()}
        own |= batch.item_tensors[index] if batch.item_tensors else {}
        self.inputs = {InputKey(key, index): value for key, value in own.items()}

    def arguments(self, change: Callable[[Any], Any] = lambda value: value) -> list[Any]:
        """The positional arguments, with `change` applied to each tensor outside an object."""
        copies: dict[int, Any] = {}
        return self._batch.arguments_of(
            self.index,
            row=lambda key: change(self.inputs[InputKey(key, self.index)]),
            item=lambda value: map_tensors(value, change, copies),
        )


def map_tensors(
    value: Any, change: Callable[[Any], Any], copies: dict[int, Any] | None = None
) -> Any:
    """A copy of the containers, with each tensor and array changed.

    `copies` has those made so far, by their originals' ids, so one that stands twice stays one.
    """
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return change(value)
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    mapped: Any
    if isinstance(value, PackedSequence):
        mapped = PackedSequence(change(value.data), *value[1:])
    elif isinstance(value, (dict, UserDict)):
        mapped = copy.copy(value)
        mapped.update({key: map_tensors(item, change, copies) for key, item in value.items()})
    elif type(value) in (list, tuple) or trees.fields_of(value):
        items = [map_tensors(item, change, copies) for item in value]
        mapped = getattr(value, "_make", type(value))(items)
    else:
        return value
    copies[id(value)] = mapped
    return mapped


def flatten(output: object, number_dtype: torch.dtype) -> tuple[Tree, list[torch.Tensor]]:
    """The form of one sample's output, and its numbers as CPU tensors, in a worker's order."""
    tensors: list[torch.Tensor] = []

    def leaf(value: object) -> Tree:
        if type(value) is float:
            value = torch.tensor(value, dtype=number_dtype)
        tensors.append(value.cpu() if torch.is_tensor(value) else torch.tensor(np.array(value)))
        return ObjectLeaf(len(tensors) - 1)

    return trees.lift(output, leaf, scalars=_NOT_NUMBERS), tensors


def unflatten(tree: Tree, values: Sequence[object]) -> Any:
    """An output of the form that `flatten` gave, with other values."""
    return trees.fill(tree, lambda leaf: values[leaf.position])
