"""Holds a gradient against finite differences of the plain loop, along one random direction."""

import torch
from torch.autograd.function import BackwardCFunction

from ...protocol.errors import SampleError
from ...protocol.tensors import nodes_behind
from ..inputs.specs import requires_grad
from .loop import Loop, Moves, Outputs
from .tolerances import eps_of, random_like, weighed

# Kinks spoil a long step and rounding a short one, so each sample is judged by its best.
_STEP_FACTORS = (1, 0.1, 0.01, 10)


def has_own_backward(outputs: Outputs) -> bool:
    """Whether a custom `autograd.Function` lies behind them."""
    nodes = nodes_behind(tensor for output in outputs for tensor in output)
    return any(isinstance(node, BackwardCFunction) for node in nodes)


def slope_error(
    loop: Loop,
    inputs: list[torch.Tensor],
    gradients: list[torch.Tensor],
    weights: Outputs,
    generator: torch.Generator,
    least_tolerance: float,
) -> float:
    """`gradients` claim to be those of the weighed outputs. Raises if a sample's is not.

    It leaves the inputs moved.
    """
    points = [tensor.detach().clone() for tensor in inputs]
    direction = [random_like(at, generator) * _scale(at) for at in points]
    terms = zip(inputs, direction, gradients, strict=True)
    claimed, size = _by_sample(loop, [(at, (g.conj() * along).real) for at, along, g in terms])

    def values_at(step: float) -> torch.Tensor:
        moved = (at + step * along for at, along in zip(points, direction, strict=True))
        outputs = loop.run(moves=list(zip(inputs, moved, strict=True)))
        return weighed(outputs, weights).detach().reshape(len(claimed), -1)

    eps = eps_of(points)
    unit, centre = eps ** (1 / 3), values_at(0)
    tolerance = max(10 * unit, least_tolerance)
    # A slope that rounding hides even from the longest step is no evidence either way.
    hidden = centre.abs().sum(1) * eps / (max(_STEP_FACTORS) * unit)
    best, measured = torch.full_like(claimed, torch.inf), torch.full_like(claimed, torch.nan)
    for factor in _STEP_FACTORS:
        step = factor * unit
        above, below = values_at(step), values_at(-step)
        slope = (above - below).sum(1) / (2 * step)
        # At a minimum the slope is zero, and its error is judged by the curvature.
        bend = (above + below - 2 * centre).sum(1).abs() / step
        scale = torch.stack([size, slope.abs(), bend, hidden / tolerance]).amax(0).clamp(min=1e-300)
        error = ((slope - claimed).abs() / scale).nan_to_num(torch.inf, torch.inf)
        measured, best = slope.where(error < best, measured), best.minimum(error)
        if best.max() <= tolerance:
            return float(best.max())
    index = int(best.argmax())
    raise SampleError(
        f"sample {index}'s gradient is wrong: along a random direction it gives a slope of "
        f"{claimed[index]:.6g}, but finite differences give {measured[index]:.6g}. A "
        "surrogate gradient, or a deliberate detach, fails this test by design.",
        index,
    )


def _scale(point: torch.Tensor) -> float:
    return float(point.abs().nan_to_num(0, 0).mean().nan_to_num()) or 1.0


def _by_sample(loop: Loop, terms: Moves) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sample's sum of the terms, and their norm. One total if samples share a tensor."""
    # Each term takes its tensor's place, so that it is split as that is.
    batch = loop.split(terms)[0]
    singles = batch.singles or [{}] * batch.count
    samples = [
        [rows[at] for rows in batch.rows.values() if requires_grad(rows)]
        + list(filter(requires_grad, singles[at].values()))
        for at in range(batch.count)
    ]
    joined = list(map(_joined, samples))
    if sum(map(len, joined)) != sum(term.numel() for _, term in terms):
        joined = [_joined([term for _, term in terms])]
    return torch.stack(list(map(torch.sum, joined))), torch.stack(list(map(torch.norm, joined)))


def _joined(terms: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.zeros(0).double(), *(each.detach().real.flatten() for each in terms)])
