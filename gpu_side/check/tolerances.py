"""How closely two runs agree, and the random weights that turn outputs into one gradient."""

from collections.abc import Iterable
from typing import Any

import torch

from ...protocol.tensors import is_inexact
from ..inputs.specs import HALVES
from .loop import Outputs


def eps_of(tensors: Iterable[torch.Tensor]) -> float:
    """The precision of the coarsest among them."""
    floating = filter(is_inexact, tensors)
    return max((torch.finfo(each.dtype).eps for each in floating), default=2.0**-52)


def tolerance_for(tensors: list[torch.Tensor]) -> float:
    """Half types are computed in float32, so they are rounded only once or twice."""
    halves = [each for each in tensors if each.dtype in HALVES]
    return 4 * eps_of(halves) if halves else float(eps_of(tensors) ** 0.5)


def largest(tensor: torch.Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def difference(found: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    """Relative to the largest finite value, or to `floor`. It is 1 if they cannot be compared."""
    if found.shape != expected.shape or not torch.equal(_kinds(found), _kinds(expected)):
        return 1.0
    wide = torch.complex128 if found.is_complex() or expected.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    return largest(found - expected) / (max(largest(expected), largest(found), floor) or 1.0)


def _kinds(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor.isnan(), tensor.isinf()])


def random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not is_inexact(tensor):
        return torch.zeros_like(tensor)
    drawn = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device="cpu")
    # A weight near zero would hide its sample.
    return (drawn if tensor.numel() > 1 else drawn.abs() + 0.5).to(tensor)


def weighed(outputs: Outputs, weights: Outputs) -> torch.Tensor:
    """For each sample, one number that depends on all of its output."""

    def of_sample(*pair: list[torch.Tensor]) -> Any:
        terms = ((w.conj() * value).real.double().sum() for value, w in zip(*pair, strict=True))
        return sum(terms, torch.zeros((), dtype=torch.float64))

    return torch.stack(list(map(of_sample, outputs, weights)))
