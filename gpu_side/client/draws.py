"""Gathers `Perturbed`'s outputs by sample. Each draw has run as a unit of its own."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ...protocol import trees
from ...protocol.codec import Array
from ...protocol.errors import SampleError
from ...protocol.trees import Tree
from .results import Results


class _UnitOutput(NamedTuple):
    """A layer's output for one draw."""

    tree: Tree
    arrays: dict[str, Array]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.arrays.values()]


def average_draws(results: Results, count: int, failed: Collection[int], is_loss: bool) -> None:
    """Turns the units into samples, whose outputs are the means of their draws'."""
    if results.draws is not None:
        return  # `result()` may be called again after an error or Ctrl-C.
    plan, pieces = results.plan, results.plan.pieces
    rows = {
        form.key: np.concatenate(results.rows(form.key)).reshape(count, pieces, *form.shape)
        for form in plan.rows
    }
    with_records = {unit // pieces for unit in results.trees}
    draws, sample_trees = {}, {}
    for index in range(count):
        if index in failed:
            continue
        if index in with_records:
            sample_trees[index], draws[index] = _stacked(results, index)
        else:
            sample_trees[index] = plan.output
            draws[index] = {key: each[index] for key, each in rows.items()}
    with np.errstate(all="ignore"):
        means = {
            index: {key: np.asarray(each.mean(0)) for key, each in arrays.items()}
            for index, arrays in draws.items()
        }
    results.replace_units(draws, means, None if is_loss else sample_trees)


def _stacked(results: Results, index: int) -> tuple[Tree, dict[str, Array]]:
    """The tree of a sample's output, and for each of its keys all the draws."""
    pieces = results.plan.pieces
    outputs = [_output_of(results, unit) for unit in range(index * pieces, (index + 1) * pieces)]
    first = outputs[0]
    for other in outputs:
        if other.tree != first.tree or other.shapes != first.shapes:
            raise SampleError(
                f"sample {index}'s draws cannot be averaged: their outputs differ in structure, "
                f"dtype or shape ({first.shapes} and {other.shapes}). Under Perturbed, return the "
                "same form for any input, such as a mask in place of a list of indices.",
                index,
            )
    stacked = {key: np.stack([each.arrays[key] for each in outputs]) for key in first.arrays}
    return first.tree, stacked


def _output_of(results: Results, unit: int) -> _UnitOutput:
    tree = results.trees.get(unit, results.plan.output)
    keys = [leaf.key for leaf in trees.leaves(tree)]
    return _UnitOutput(tree, {key: np.asarray(results.array(key, unit)) for key in keys})
