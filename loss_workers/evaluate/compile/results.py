"""One sample's result, how it lies among a tape's arrays, and whether two results agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ....protocol import codec, trees
from ....protocol.codec import Array
from ....protocol.plans import VALUE
from ....protocol.trees import Tree
from ....protocol.work import AuxRecord
from ..gradients.autograd import Gradients
from ..outputs import Output
from ..writer import as_array

# How far a tape may stray from a plain run, as a share of an array's largest element. A long
# recurrence magnifies rounding, and a result in double precision may have steps in single.
_TOLERANCE = {4: 1e-3, 8: 1e-5}  # by the bytes of a real number


class Result(NamedTuple):
    """What the writer takes for one sample."""

    output: Output | None  # None for a derivative
    gradients: Gradients
    fields: dict[str, Any]  # the rest of its record


class Layout(NamedTuple):
    """What is constant about a tape's samples, and the names of its inputs and outputs.

    The inputs are the sample's `tensors`, the shared tensors, and the cotangents. The outputs are
    those of `values`, `aux_tensors` and `gradients`.
    """

    tensors: list[str]
    has_output: bool
    tree: Tree  # as in `Output`
    values: dict[str, bool]  # by key, whether it depends on a trainable input
    has_aux: bool
    aux_tree: Tree
    aux_arrays: dict[str, Array]
    aux_tensors: list[str]  # the keys of those among them that the tape computes
    gradients: dict[str, bool]  # by key, whether it is that of a shared tensor
    fields: dict[str, Any]
    recorded_sample: int = 0  # its index
    recorded_seed: int = 0  # that of its call
    recorded_weights: Sequence[int] = ()  # as `OpenChunk.weights`
    recorded_inputs: bytes = b""  # their hash
    plain_seconds: float = 0.0  # of a sample that runs as it is
    replay_seconds: float = 0.0

    def pack(self) -> bytes:
        return codec.pack(self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        layout = cls(*codec.decode([data]))
        return layout._replace(tree=trees.read(layout.tree), aux_tree=trees.read(layout.aux_tree))

    def result(self, arrays: Sequence[Array], is_loss: bool) -> Result:
        """The result that a replay's arrays stand for."""
        remaining, output = iter(arrays), None
        if self.has_output:
            values = {
                key: torch.from_numpy(next(remaining)).requires_grad_(is_attached)
                for key, is_attached in self.values.items()
            }
            tree = float(arrays[0]) if is_loss and VALUE in values else self.tree
            output = Output(None, tree, values)
            if self.has_aux:
                computed = {key: next(remaining) for key in self.aux_tensors}
                output.aux = AuxRecord(self.aux_tree, self.aux_arrays | computed)
        # The writer copies a sample's own gradient as an array, and sums a shared one as a tensor.
        gradients = {
            key: torch.from_numpy(array) if is_shared else array
            for (key, is_shared), array in zip(self.gradients.items(), remaining, strict=True)
        }
        return Result(output, gradients, dict(self.fields))


def difference(replayed: Result, plain: Result, is_loss: bool) -> str:
    """How the two differ beyond rounding, as a phrase; or "" if they agree."""
    ours, theirs = _arrays(replayed, is_loss), _arrays(plain, is_loss)
    if _structure(replayed, ours, is_loss) != _structure(plain, theirs, is_loss):
        return "the form of its result"
    inexact = [array for array in theirs.values() if array.dtype.kind in "fc"]
    width = min((array.real.itemsize for array in inexact), default=8)
    tolerance = _TOLERANCE.get(width, _TOLERANCE[4] if width < 4 else _TOLERANCE[8])
    # An array that should be zero holds nothing but the rounding of larger terms.
    floor = tolerance * max(map(_largest, inexact), default=0.0)
    for (name, _), expected, found in zip(theirs, theirs.values(), ours.values(), strict=True):
        if expected.dtype.kind not in "fc":
            if not np.array_equal(found, expected):
                return name
            continue
        allowed = tolerance * max(_largest(expected), floor)
        with np.errstate(all="ignore"):
            if not np.allclose(found, expected, 0, allowed, equal_nan=True):
                return f"{name}, by {np.max(np.abs(found - expected)):.3g}"
    return ""


def _arrays(result: Result, is_loss: bool) -> dict[tuple[str, str], Array]:
    """By what the user would call each, and its key."""
    groups: dict[str, dict[str, Any]] = {"a gradient": result.gradients}
    if output := result.output:
        values = output.values or ({VALUE: output.tree} if is_loss else {})
        groups = {"its value": values, "its aux": output.aux.arrays if output.aux else {}, **groups}
    return {
        (name, key): as_array(group[key]) for name, group in groups.items() for key in sorted(group)
    }


def _structure(result: Result, arrays: dict[tuple[str, str], Array], is_loss: bool) -> bytes:
    """All of a result but its arrays' elements."""
    described: list[Any] = [[*name, each.dtype.str, each.shape] for name, each in arrays.items()]
    if output := result.output:
        attached = [value.requires_grad for value in output.values.values()]
        described += attached, None if is_loss else output.tree, output.aux and output.aux.tree
    return codec.pack(described)


def _largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
