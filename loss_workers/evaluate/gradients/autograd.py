"""A sample's gradients by autograd, and what every source of gradients has in common.

A source takes the forward pass and one dict of cotangents for each order, keyed like the results
that they weigh. No dict at all means a loss with a cotangent of 1.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ....protocol import seeding
from ....protocol.codec import Array
from ....protocol.plans import VALUE, cotangent_key
from ....protocol.torch_internals import gradient_of, run_backward, set_gradient
from ..chunk import OpenChunk
from ..graphs import KeptForward, Leaves
from ..sample import Sample
from ..tracebacks import Misuse
from .observer import OBSERVER, leaves_behind

Cotangents: TypeAlias = list[dict[str, Array]]
Gradients: TypeAlias = dict[str, Any]  # tensors or arrays

_LEAVES = operator.attrgetter("leaves")
_NOT_TWICE = (
    "a backward inside fn's graph writes to .grad itself, as a reversible block or a fused kernel "
    "does, so that gradient cannot be differentiated again. Return it from the Function's backward."
)


def by_autograd(
    chunk: OpenChunk, sample: Sample, forward: KeptForward, cotangents: Cotangents
) -> Gradients:
    loaded = chunk.loaded
    if not cotangents:
        value = forward.output.values.get(VALUE)
        if value is None or not value.requires_grad:
            return {}
        # Read only after the backward, which may bring more shared tensors into reach.
        in_reach = itertools.chain([forward.leaves], map(_LEAVES, loaded.watch.in_reach))
        weight = torch.ones_like(value)
        return backward((value,), (weight,), in_reach, forward.clones)
    outputs, leaves = forward.output.values, [forward.leaves, forward.shared]
    for order, given in enumerate(cotangents[:-1], 1):
        weights = _weights(outputs, given)
        for each in weights.values():
            each.requires_grad_()
        seeding.seed(sample.seed, sample.index, order)
        outputs = _with_graph(*weighed(outputs, weights), leaves)
        leaves.append({cotangent_key(order, key): each for key, each in weights.items()})
    if forward.shared is not loaded.leaves:
        # A kept graph may be older than the tensors that fn's globals hold now.
        leaves.append(loaded.leaves)
    seeding.seed(sample.seed, sample.index, len(cotangents))
    weights = _weights(outputs, cotangents[-1])
    return backward(*weighed(outputs, weights), leaves, forward.clones)


def backward(
    outputs: tuple[torch.Tensor, ...],
    weights: tuple[torch.Tensor, ...],
    leaves: Iterable[Leaves],
    clones: Mapping[str, torch.Tensor] = {},
) -> Gradients:
    """Runs the backward() that the plain loop would, and takes the leaves' `.grad`s away.

    `torch.autograd.grad` would miss what a reversible block, a reentrant checkpoint or a fused
    kernel adds to `.grad` itself.
    """
    found: Gradients = {}
    try:
        if outputs:
            # The graph is retained: later samples may use a piece of it that fn has cached.
            # The flags are retain_graph, create_graph, inputs, allow_unused and accumulate_grad.
            run_backward(outputs, weights, True, False, (), True, True)
    finally:
        for some in leaves:
            _take_gradients(some, found)
        if OBSERVER.assigned:
            _take_gradients(_assigned_to(clones), found)
    return found


def differentiate(
    outputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    inputs: Leaves,
    retain: bool,
    create: bool,
) -> Gradients:
    """As `torch.autograd.grad`, which costs several times this much and imports sympy."""
    if not outputs or not inputs:
        return {}
    found = run_backward(
        tuple(outputs), tuple(weights), retain, create, tuple(inputs.values()), True, False
    )
    return {key: each for key, each in zip(inputs, found, strict=True) if each is not None}


def drop_gradients(tensors: Iterable[torch.Tensor]) -> bool:
    """Clears the `.grad`s of those leaves. Returns whether there were any."""
    holders = [tensor for tensor in tensors if gradient_of(tensor) is not None]
    for tensor in holders:
        set_gradient(tensor, None)
    return bool(holders)


def reached(forward: KeptForward, keys: list[str]) -> list[str]:
    """Those of the shared tensors' keys that the output depends on."""
    return leaves_behind(forward.output.values.values(), {key: forward.shared[key] for key in keys})


def _take_gradients(leaves: Leaves, into: Gradients) -> None:
    for key, leaf in leaves.items():
        if (gradient := gradient_of(leaf)) is not None:
            set_gradient(leaf, None)
            into[key] = into[key] + gradient if key in into else gradient


def _assigned_to(clones: Mapping[str, torch.Tensor]) -> Leaves:
    """The clones whose `.grad` the user's code has set, as if they were the leaves themselves."""
    return {
        key: clone
        for key, clone in clones.items()
        if id(clone) in OBSERVER.assigned and not clone.retains_grad
    }


def _weights(outputs: Gradients, cotangents: dict[str, Array]) -> Leaves:
    return {
        key: torch.from_numpy(cotangent).clone()
        for key, cotangent in cotangents.items()
        if key in outputs and outputs[key].requires_grad
    }


def weighed(
    outputs: Gradients, weights: Leaves
) -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
    """The outputs that have a weight, and the weights in their shapes and dtypes."""
    chosen = tuple(map(outputs.__getitem__, weights))
    return chosen, tuple(map(_like, weights.values(), chosen))


def _like(weight: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """The losses of a group have one weight for all, if they are summed."""
    return (weight if weight.ndim == output.ndim else weight.expand_as(output)).to(output.dtype)


def _with_graph(
    outputs: tuple[torch.Tensor, ...], weights: tuple[torch.Tensor, ...], leaves: Sequence[Leaves]
) -> Gradients:
    """Gradients that can be differentiated again."""
    inputs = {key: leaf for some in leaves for key, leaf in some.items()}
    try:
        found = differentiate(outputs, weights, inputs, retain=True, create=True)
    finally:
        has_lost_some = drop_gradients(inputs.values())
    if has_lost_some or OBSERVER.assigned:
        raise Misuse(_NOT_TWICE)
    return found
