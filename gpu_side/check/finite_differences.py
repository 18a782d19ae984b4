"""Holds a gradient against finite differences of the plain loop, along one random direction."""

import torch
from torch.autograd.function import BackwardCFunction

from ...protocol.errors import SampleError
from ..inputs.specs import widened
from .loop import Loop, Outputs, arrays_in
from .tolerances import eps_of, random_like, weighed

# Kinks spoil a long step and rounding a short one, so each sample is judged by its best.
_STEP_FACTORS = (1, 0.1, 0.01, 10)


def has_own_backward(outputs: Outputs) -> bool:
    """Whether a custom `autograd.Function` lies behind them."""
    layer = {tensor.grad_fn for output in outputs for tensor in output}
    seen = layer.copy()
    while layer:
        if any(isinstance(node, BackwardCFunction) for node in layer):
            return True
        layer = {below for node in layer if node for below, _ in node.next_functions} - seen
        seen |= layer
    return False


def slope_error(
    loop: Loop,
    inputs: list[torch.Tensor],
    gradients: list[torch.Tensor],
    weights: Outputs,
    generator: torch.Generator,
    least_tolerance: float,
) -> float:
    """`gradients` claim to be those of the weighed outputs. Raises if a sample's is not."""
    points = {id(tensor): widened(tensor.detach()) for tensor in inputs}
    direction = {key: random_like(at, generator) * _scale(at) for key, at in points.items()}
    pairs = zip(direction.items(), gradients, strict=True)
    claimed, size = _by_sample(loop, {key: (g.conj() * along).real for (key, along), g in pairs})

    def values_at(step: float) -> torch.Tensor:
        moved = {key: at + step * direction[key] for key, at in points.items()}
        return weighed(loop.run(swap=moved), weights).detach().reshape(len(claimed), -1)

    eps = eps_of(points.values())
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


def _by_sample(loop: Loop, terms: dict[int, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sample's sum of the terms, and their norm. One total if samples share a tensor."""
    # After the split, requiring grad is what tells a term from the other arguments.
    marked = {key: term.double().requires_grad_() for key, term in terms.items()}
    shared = sum(id(tensor) in terms for tensor in arrays_in(loop.batch)) > len(terms)
    sums, norms = [], []
    for sample in [list(marked.values())] if shared else loop.samples(marked):
        own = [each for each in arrays_in(sample) if getattr(each, "requires_grad", False)]
        flat = [each.detach().cpu().flatten() for each in own]
        joined = torch.cat([torch.zeros(0, dtype=torch.float64), *flat])
        sums.append(joined.sum())
        norms.append(joined.norm())
    return torch.stack(sums), torch.stack(norms)
