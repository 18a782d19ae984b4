"""How closely two tensors agree, and how closely rounding lets them."""

import math
from collections.abc import Iterable

import torch

from ...protocol.tensors import is_inexact
from ..inputs.specs import HALVES


def eps_of(dtypes: Iterable[torch.dtype]) -> float:
    """The precision of the coarsest among them."""
    inexact = (dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    return max((torch.finfo(dtype).eps for dtype in inexact), default=2.0**-52)


def tolerance_for(dtypes: list[torch.dtype]) -> float:
    """Half of the digits. Half types are computed in float32, so they are rounded once or twice."""
    halves = [dtype for dtype in dtypes if dtype in HALVES]
    return 4 * eps_of(halves) if halves else float(eps_of(dtypes) ** 0.5)


def largest(tensor: torch.Tensor) -> float:
    """The size of its largest finite number."""
    if not tensor.numel() or tensor.dtype is torch.bool:
        return float(tensor.any())
    return float(tensor.detach().abs().nan_to_num(0, 0).max())


def difference(found: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    """Relative to the largest finite value, or to `floor`. It is 1 if they cannot be compared."""
    gap = distance(found, expected)
    if gap == math.inf:
        return 1.0
    return gap and gap / max(largest(expected), largest(found), floor)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference between their elements. It is infinite if they cannot be compared."""
    if found.shape != expected.shape:
        return math.inf
    wide = torch.complex128 if found.is_complex() or expected.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    if torch.equal(found, expected):
        return 0.0
    if not torch.equal(_non_finite(found), _non_finite(expected)):
        return math.inf
    return largest(found - expected)


def rounded(tensor: torch.Tensor, lost_bits: int) -> torch.Tensor:
    """Rounds off that many of each number's last bits. Equal numbers and labels stay so."""
    scaled = tensor * (2**lost_bits + 1)
    head: torch.Tensor = scaled - (scaled - tensor)  # Veltkamp's splitting
    return head.where(head.isfinite(), tensor)


def _non_finite(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor.isnan(), tensor.isinf(), tensor.real.isneginf()])


def random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Normal draws on the CPU; zeros for a dtype that has no gradient."""
    if not is_inexact(tensor):
        return torch.zeros_like(tensor, device="cpu")
    drawn = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device="cpu")
    # A weight near zero would hide its sample.
    return drawn if tensor.numel() > 1 else (drawn.abs() + 0.5).to(drawn)


def weighed(outputs: list[torch.Tensor], weights: list[torch.Tensor]) -> float:
    """One number that depends on all of a sample's output; NaN if its form has changed."""
    if [each.shape for each in outputs] != [each.shape for each in weights]:
        return math.nan
    total = 0.0
    for output, weight in zip(outputs, weights, strict=True):
        # An infinite output, such as a masked log-probability, has no slope.
        terms = weight.conj().to(torch.complex128) * output.masked_fill(output.isinf(), 0)
        total += float(terms.real.sum())
    return total
