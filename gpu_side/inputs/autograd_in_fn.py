"""Judges what fn did with autograd on a worker, by the graph and the `.grad`s that stayed here."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from ...protocol.errors import SampleError
from ...protocol.tensors import nodes_behind
from ...protocol.work import Differences
from .specs import ROWS, SHARED, TensorSpec
from .user_warnings import Once


def judge(
    specs: Sequence[TensorSpec],
    values: Sequence[object],
    reports: list[tuple[int, Differences]],
    once: Once,
) -> None:
    """Raises for a derivative that workers cannot know, and warns of a `.grad` that they lack."""
    if not any(found.derivatives or found.read for _, found in reports):
        return
    inputs = {(spec.owner, spec.key): value for spec, value in zip(specs, values, strict=True)}

    def input_of(index: int, key: str) -> Any:
        return next(inputs[at, key] for at in (index, ROWS, SHARED) if (at, key) in inputs)

    _refuse_derivatives_between_inputs(
        [
            (index, input_of(index, variable), input_of(index, other))
            for index, found in reports
            for variable, other in found.derivatives
        ]
    )
    for index, found in reports:
        # A row is a slice, which has no `.grad` in the plain loop either.
        for tensor in (input_of(index, key) for key in found.read if (ROWS, key) not in inputs):
            if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
                once.warn(
                    "existing gradient",
                    f"fn read the .grad of a tensor of shape {tuple(tensor.shape)}. It is None on "
                    "the workers, though the trainer's tensor has one. Pass what fn needs of it as "
                    "a keyword, such as grads=[p.grad for p in model.parameters()].",
                )
                return


def _refuse_derivatives_between_inputs(
    derivatives: list[tuple[int, torch.Tensor, torch.Tensor]],
) -> None:
    """Each has a sample, the input that it differentiated by, and another that the value used."""
    # One walk serves all the samples, unless it finds something.
    behind_any = _sources(other for _, _, other in derivatives)
    for index, variable, other in sorted(derivatives, key=lambda each: each[0]):
        if _place(variable) in behind_any and _place(variable) in _sources([other]):
            raise SampleError(
                f"sample {index} failed: fn differentiates by an input of shape "
                f"{tuple(variable.shape)}, from which another of its inputs, of shape "
                f"{tuple(other.shape)}, was computed. The trainer's graph does not travel, so that "
                "part of the derivative would be missing. Call the model inside fn, and pass it as "
                "a keyword.",
                index,
            )


def _place(tensor: torch.Tensor) -> Hashable:
    """What stands for a tensor in the graph: a leaf's id, or else an output of a node."""
    return id(tensor) if tensor.is_leaf else (tensor.grad_fn, tensor.output_nr)


def _sources(tensors: Iterable[torch.Tensor]) -> set[Hashable]:
    """The places of all the tensors that those were computed from."""
    return {
        id(source.variable) if hasattr(source, "variable") else (source, output)
        for node in nodes_behind(tensors)
        for source, output in node.next_functions
    }
