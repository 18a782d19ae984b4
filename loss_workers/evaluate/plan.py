"""A plan as a worker keeps it: read once, with what follows from it worked out in advance."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...protocol import trees
from ...protocol.leaves import ItemLeaf, PartLeaf, RowLeaf
from ...protocol.plans import AUTOGRAD, CallPlan, InputLayout, RequestPlan
from ...protocol.trees import Container, Tree

# Takes a `Sample`, and returns a private copy of one of its arguments.
Builder: TypeAlias = Callable[[Any], Any]


class RowInput(NamedTuple):
    """One of a chunk's inputs that has a row for each sample."""

    key: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of one row
    at: int  # where its address and size stand among a manifest's `inputs`


class ReadyPlan:
    """A plan, with a function that builds each argument and the places of a chunk's inputs."""

    def __init__(self, call: CallPlan, request: RequestPlan) -> None:
        self.call, self.request = call, request
        self.builders = [_builder(call, tree) for tree in call.arguments]
        # Keywords that hold lists or dicts. fn may change those, so each chunk builds them anew.
        self.container_keywords = {
            name: tree for name, tree in call.keywords.items() if isinstance(tree, PartLeaf)
        }
        # Where each order's bundles start among a chunk's.
        self.bundle_edges = [*itertools.accumulate(map(_bundle_count, request.inputs), initial=0)]
        self.row_inputs: list[RowInput] = []
        self.record_inputs: dict[int, int] = {}  # by order, where its records' offsets stand
        at = 0
        for order, layout in enumerate(request.inputs):
            for key, dtype, shape in layout.rows:
                self.row_inputs.append(RowInput(key, np.dtype(dtype), tuple(shape), at))
                at += 2  # the rows' address and size
            if layout.has_records:
                self.record_inputs[order] = at
                at += 4  # those of the records' offsets, and of the records


def _bundle_count(layout: InputLayout) -> int:
    return max((place.bundle + 1 for place in layout.places.values()), default=0)


def _builder(call: CallPlan, tree: Tree) -> Builder:
    if isinstance(tree, RowLeaf):
        if tree.dtype is None:
            return operator.methodcaller("array_or_scalar", tree.key)
        if call.numpy:
            return lambda sample: sample.arrays[tree.key].copy()
        wants_gradient = call.source == AUTOGRAD and tree.key in call.trainable
        return operator.methodcaller("tensor", tree.key, tree.dtype, wants_gradient)
    if isinstance(tree, ItemLeaf):
        return operator.methodcaller("item", tree.position)
    if isinstance(tree, Container):
        fields = [_builder(call, field) for field in tree.items]
        return lambda sample: trees.assemble(tree, [build(sample) for build in fields], sample.leaf)
    return lambda sample: trees.fill(tree, sample.leaf)
