"""Advice on an estimated gradient: the `eps` to pass, and the `draws` that would do."""

import dataclasses
import itertools
import math
import statistics
import warnings

import torch

from ...protocol.errors import SampleError
from ...protocol.plans import PERTURBED, SPSA
from .caller import Caller
from .finite_differences import Line, SlopeVerdict, mean_size
from .fleet_run import Gradients, Outputs
from .loop import Loop
from .report import Agreement

RANDOM_SOURCES = (SPSA, PERTURBED)
_ESTIMATES = 4  # One pair's cosine is itself too noisy to advise by.
_GOOD_COSINE = 0.9
_CLOSE = 0.01  # an error of `FiniteDifferences` that needs no advice
_STEPS = (1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)  # to try, relative to the inputs' size


def better_eps(caller: Caller, loop: Loop, weights: Outputs, lines: list[Line]) -> float | None:
    """The step with which the fleet's estimate comes closest to the slopes along the lines.

    None if the present step is close already, or no other is clearly better.
    """
    lines = [line for line in lines if line.verdict is not SlopeVerdict.INCONCLUSIVE]
    present = max((line.error for line in lines), default=0.0)
    if present <= _CLOSE:
        return None
    sizes = [mean_size(each) for index in weights for each in loop.inputs(index).values()]
    size = statistics.median(sizes) or 1.0

    def error_with(eps: float) -> float:
        try:
            with warnings.catch_warnings(record=True, action="always"):
                run = caller.run_again(dataclasses.replace(caller.options, eps=eps))
                gradients = run.gradients(weights)
        except SampleError:  # The step left fn's domain, or was lost in rounding.
            return math.inf
        return max(line.error_of(gradients) for line in lines)

    errors = {eps: error_with(eps) for eps in (_rounded(step * size) for step in _STEPS)}
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < min(present / 2, 0.1) else None


def agreement(caller: Caller, weights: Outputs, first: Gradients) -> Agreement:
    """Compares an estimate with others from other draws. The cosine is the mean over all pairs."""
    others = [caller.run_again(seed=seed).gradients(weights) for seed in range(1, _ESTIMATES)]
    keys = [key for key in first if all(key in other for other in others)]
    vectors = [_vector([each[key] for key in keys]) for each in (first, *others)]
    pairs = list(itertools.combinations((vector / vector.norm() for vector in vectors), 2))
    cosine = statistics.fmean(float(one @ other) for one, other in pairs) if keys else math.nan
    draws, numbers = caller.options.draws, len(vectors[0])
    if math.isnan(cosine):
        return Agreement(cosine, draws, draws)
    # The cosine is 1 / (1 + noise / draws), where the noise is one draw's, over the signal.
    by_chance = min(0.5, 2 / math.sqrt(numbers * len(pairs)))
    noise = draws * (1 / max(cosine, by_chance) - 1)
    if cosine < by_chance:
        # That is only a lower bound. Along random directions, the noise is the number of inputs.
        noise = max(noise, numbers / len(weights))
    enough = noise * _GOOD_COSINE / (1 - _GOOD_COSINE)
    return Agreement(cosine, draws, max(1, math.ceil(_rounded(enough, 2))))


def _vector(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = ((torch.view_as_real(each) if each.is_complex() else each).flatten() for each in tensors)
    return torch.cat([torch.zeros(0, dtype=torch.float64, device="cpu"), *flat])


def _rounded(number: float, digits: int = 1) -> float:
    return float(f"{number:.{digits}g}")
