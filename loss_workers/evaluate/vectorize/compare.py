"""Holds a group against some of its samples run alone, which shows state that fn keeps."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....protocol.tensors import is_inexact
from ..gradients.autograd import Gradients, differentiate
from ..graphs import KeptForward


class GradientName(NamedTuple):
    """Names a gradient: that of one sample's own input, or the sum for a shared one."""

    key: str
    position: int | None  # in the group; None for a shared input


def agrees(group: KeptForward, alone: dict[int, KeptForward]) -> bool:
    """Whether the values and gradients are equal, to rounding. `alone` is by position."""
    return _values_agree(group, alone) and _gradients_agree(group, alone)


def _values_agree(group: KeptForward, alone: dict[int, KeptForward]) -> bool:
    values = group.output.values
    for position, forward in alone.items():
        expected = forward.output.values
        if expected.keys() != values.keys():
            return False
        if not all(_close([values[key][position]], [expected[key]], group) for key in values):
            return False
    return True


def _gradients_agree(group: KeptForward, alone: dict[int, KeptForward]) -> bool:
    # The other samples weigh 0. Equal weights would give a gradient of 0 after a softmax.
    generator, values = torch.Generator().manual_seed(0), group.output.values
    weights = {key: torch.zeros_like(value) for key, value in values.items() if value.requires_grad}
    expected: dict[GradientName, Tensor] = {}
    for position, forward in alone.items():
        own_weights = {
            key: weight[position].uniform_(0.5, 1.5, generator=generator)
            for key, weight in weights.items()
        }
        for key, gradient in _gradients(forward, own_weights).items():
            place = GradientName(key, position if key in forward.leaves else None)
            expected[place] = expected.get(place, 0) + gradient
    got: dict[GradientName, Tensor] = {}
    for key, gradient in _gradients(group, weights).items():
        if key in group.leaves:
            got |= {GradientName(key, position): gradient[position] for position in alone}
        else:
            # Another sample's infinity, times its weight of 0, says nothing about these samples.
            place = GradientName(key, None)
            got[place] = gradient.where(gradient.isfinite(), expected.get(place, 0))
    if got.keys() != expected.keys():
        return False
    return _close([got[place] for place in expected], list(expected.values()), group)


def _gradients(forward: KeptForward, weights: dict[str, Tensor]) -> Gradients:
    values = forward.output.values
    keys = [key for key in weights if values[key].requires_grad]
    outputs, seeds = [values[key] for key in keys], [weights[key] for key in keys]
    inputs = forward.leaves | forward.shared
    found = differentiate(outputs, seeds, inputs, retain=True, create=False)
    return {key: gradient.to_dense() for key, gradient in found.items()}


def _close(got: list[Tensor], expected: list[Tensor], group: KeptForward) -> bool:
    """To half the digits of the coarsest type in play, relative to the largest expected value."""
    pairs = list(zip(got, expected, strict=True))
    if any((ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) for ours, theirs in pairs):
        return False
    in_play = *expected, *group.leaves.values(), *group.shared.values()
    dtypes = {tensor.dtype for tensor in in_play if is_inexact(tensor)}
    precision = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
    finite = [each.detach()[each.isfinite()] for each in expected if each.dtype in dtypes]
    scale = max((float(each.abs().max()) for each in finite if len(each)), default=0.0)
    # A function of doubles may well compute in float32.
    margin = max(precision**0.5, 1e-5) * scale + 16 * precision
    return all(
        torch.allclose(ours, theirs, rtol=0, atol=margin, equal_nan=True)
        if theirs.dtype in dtypes
        else torch.equal(ours, theirs)
        for ours, theirs in pairs
    )
