"""Holds a group against some of its samples run alone, which shows state that fn keeps."""

import torch
from torch import Tensor

from ....protocol.tensors import is_inexact
from ..gradients.autograd import Forward, Gradients, differentiate


def agrees(group: Forward, alone: dict[int, Forward], own: set[str]) -> bool:
    """`alone` is by position in the group. The leaves that are not in `own` are shared."""
    values = group.output.values
    for at, forward in alone.items():
        expected = forward.output.values
        if expected.keys() != values.keys():
            return False
        if not all(_close([values[key][at]], [expected[key]], group) for key in values):
            return False
    # Equal weights would give a gradient of 0 after a softmax.
    generator = torch.Generator().manual_seed(0)
    weights = {key: torch.zeros_like(value) for key, value in values.items() if value.requires_grad}
    totals: Gradients = {}
    for at, forward in alone.items():
        for weight in weights.values():
            weight[at].uniform_(0.5, 1.5, generator=generator)
        found = _gradients(forward, {key: weight[at] for key, weight in weights.items()})
        for key, gradient in found.items():
            place = f"{key} {at}" if key in own else key
            totals[place] = totals.get(place, 0) + gradient
    got: Gradients = {}
    for key, gradient in _gradients(group, weights).items():
        if key in own:
            got |= {f"{key} {at}": gradient[at] for at in alone}
        else:
            # Another sample's infinity, times its weight of 0, says nothing about these.
            got[key] = gradient.where(gradient.isfinite(), totals.get(key, 0))
    return got.keys() == totals.keys() and _close(
        [got[k] for k in totals], [*totals.values()], group
    )


def _gradients(forward: Forward, weights: dict[str, Tensor]) -> Gradients:
    values = forward.output.values
    keys = [key for key in weights if values[key].requires_grad]
    outputs, seeds = [values[key] for key in keys], [weights[key] for key in keys]
    found = differentiate(outputs, seeds, forward.leaves, True, False)
    return {key: gradient.to_dense() for key, gradient in found.items()}


def _close(got: list[Tensor], expected: list[Tensor], group: Forward) -> bool:
    """To half the digits of the coarsest type, and of the largest of them."""
    if [(each.shape, each.dtype) for each in got] != [
        (each.shape, each.dtype) for each in expected
    ]:
        return False
    tensors = *expected, *group.leaves.values()
    types = {each.dtype for each in tensors if is_inexact(each)}
    precision = max((torch.finfo(dtype).eps for dtype in types), default=0.0)
    sizes = [each.detach()[each.isfinite()] for each in expected if each.dtype in types]
    scale = max((float(each.abs().max()) for each in sizes if len(each)), default=0.0)
    # A function of doubles may well compute in float32.
    margin = max(precision**0.5, 1e-5) * scale + 16 * precision
    return all(
        torch.allclose(a, b, 0, margin, equal_nan=True) if b.dtype in types else torch.equal(a, b)
        for a, b in zip(got, expected, strict=True)
    )
