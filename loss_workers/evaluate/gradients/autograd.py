"""A sample's gradients by autograd, and what every source of gradients has in common.

A source takes the forward pass and one dict of cotangents for each order, keyed like the results
that they weigh. No dict at all means a loss with a cotangent of 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ....protocol import seeding
from ....protocol.codec import Array
from ....protocol.plans import VALUE, cotangent_key
from ....protocol.tensors import nodes_behind
from ..chunk import Chunk
from ..outputs import Output
from ..sample import Sample

Cotangents: TypeAlias = list[dict[str, Array]]
Gradients: TypeAlias = dict[str, Any]  # tensors or arrays

# `torch.autograd.grad` costs several times this much for a small graph, and imports sympy.
_run_backward: Callable[..., Any] = torch.autograd.Variable._execution_engine.run_backward


@dataclass(slots=True)
class Forward:
    """One sample's forward pass; this is what a worker keeps for backward."""

    output: Output
    leaves: dict[str, torch.Tensor]  # trainable inputs, shared ones included


def by_autograd(
    chunk: Chunk, sample: Sample, forward: Forward, cotangents: Cotangents
) -> Gradients:
    outputs, inputs = forward.output.values, forward.leaves
    retain = chunk.values.loaded.shares_graphs
    if not cotangents:
        value = outputs.get(VALUE)
        if value is None or not value.requires_grad:
            return {}
        return differentiate([value], [torch.ones_like(value)], inputs, retain, False)
    for order, given in enumerate(cotangents, 1):
        further = order < len(cotangents)
        weighed = [key for key in given if key in outputs and outputs[key].requires_grad]
        seeds = {
            key: torch.from_numpy(given[key]).clone().requires_grad_(further) for key in weighed
        }
        seeding.seed(sample.seed, sample.index, order)
        outputs = differentiate(
            [outputs[key] for key in weighed],
            [_like(seed, outputs[key]) for key, seed in seeds.items()],
            inputs,
            retain or chunk.request.keep or len(cotangents) > 1,
            further,
        )
        inputs = inputs | {cotangent_key(order, key): seed for key, seed in seeds.items()}
    return outputs


def _like(seed: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """The losses of a group have one weight for all, if they are summed."""
    return (seed if seed.ndim == output.ndim else seed.expand_as(output)).to(output.dtype)


def differentiate(
    outputs: list[torch.Tensor],
    seeds: list[torch.Tensor],
    inputs: dict[str, torch.Tensor],
    retain: bool,
    create: bool,
) -> Gradients:
    if not outputs or not inputs:
        return {}
    found = _run_backward(
        tuple(outputs), tuple(seeds), retain, create, tuple(inputs.values()), True, False
    )
    return {key: grad for key, grad in zip(inputs, found, strict=True) if grad is not None}


def reached(forward: Forward, keys: list[str]) -> list[str]:
    """Those of the keys whose tensors the output depends on."""
    sought = {id(forward.leaves[key]): key for key in keys}
    values = forward.output.values.values()
    found = [sought.pop(id(value)) for value in values if id(value) in sought]
    for node in nodes_behind(values):
        if not sought:
            break
        if key := sought.pop(id(getattr(node, "variable", None)), None):
            found.append(key)
    return found
