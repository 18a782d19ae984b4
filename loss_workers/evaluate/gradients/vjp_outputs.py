"""What fn returned, described so that any worker can hand it to the vjp.

A vjp needs no graph, only the sample and its output. The trainer has the output's arrays. With a
description of the rest, it can send backward to whichever worker is free. An output that a copy
would not stand for, such as an object of the user's class, stays on the worker that made it.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ....protocol import trees
from ....protocol.codec import Array
from ....protocol.leaves import ArrayLeaf, TensorLeaf
from ....protocol.plans import CallPlan
from ....protocol.tensors import dtype_name, dtype_named, to_tensor
from ....protocol.trees import SCALARS, Tree
from ..graphs import KeptForward
from ..outputs import NOT_STACKED, take_apart


def can_be_rebuilt(returned: Any) -> bool:
    kind = type(returned)
    if kind is dict:
        return SCALARS.issuperset(map(type, returned)) and can_be_rebuilt(list(returned.values()))
    if kind in (list, tuple):
        return all(map(can_be_rebuilt, returned))
    if kind is torch.Tensor:
        return not returned.requires_grad
    return kind is np.ndarray or kind in SCALARS


def describe(returned: Any) -> Tree:
    """The tree of what fn returned, with the same keys as the layer's outputs."""
    numbers = itertools.count()

    def leaf(value: Any) -> Tree:
        key = f"o{next(numbers)}"
        if type(value) is torch.Tensor:
            return TensorLeaf(key, dtype_name(value.dtype))
        if type(value) is np.ndarray:
            return ArrayLeaf(key, is_fortran=np.isfortran(value))
        scalar: Tree = value
        return scalar

    return trees.lift(returned, leaf, scalars=NOT_STACKED)


def rebuild(call: CallPlan, tree: Tree, arrays: Mapping[str, Array]) -> KeptForward:
    """A forward pass with no graph, whose output is a private copy of what was described."""

    def leaf(leaf: TensorLeaf | ArrayLeaf) -> Any:
        if isinstance(leaf, ArrayLeaf):
            return arrays[leaf.key].copy("F" if leaf.is_fortran else "C")
        array = arrays[leaf.key].copy()
        if array.dtype.kind == "f":
            # Half precision has travelled as float32.
            return to_tensor(array).to(dtype_named(leaf.dtype))
        return to_tensor(array, leaf.dtype)

    return KeptForward(take_apart(call._replace(has_aux=False), trees.fill(tree, leaf)), {}, {})
