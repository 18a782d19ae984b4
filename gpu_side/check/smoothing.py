"""`Perturbed` as a plain loop: each sample under each draw of the call's own noise."""

from collections.abc import Sequence

import torch

from ...protocol.plans import noise_key
from ...protocol.tensors import is_inexact
from ..inputs.noise import draw_noise
from ..inputs.specs import ROWS
from .fleet_run import FleetRun, Gradients, Outputs
from .samples import InputKey
from .tolerances import weighed


def noise_of(run: FleetRun, keys: Sequence[InputKey]) -> dict[InputKey, torch.Tensor]:
    """For those of the inputs that have noise, all their draws."""
    specs = run.call.noise
    arrays = draw_noise(specs, run.options.sigma, run.seed)
    drawn = {(spec.key, spec.owner): each for spec, each in zip(specs, arrays, strict=True)}
    found = {}
    for key in keys:
        assert key.sample is not None
        if (rows := drawn.get((noise_key(key.key), ROWS))) is not None:
            found[key] = torch.from_numpy(rows[key.sample])
        elif (own := drawn.get((noise_key(key.key), key.sample))) is not None:
            found[key] = torch.from_numpy(own)
    return found


def mean_outputs(run: FleetRun, draws: list[Outputs]) -> Outputs:
    def mean(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        stacked = torch.stack(list(tensors))
        return (stacked if is_inexact(stacked) else stacked.to(run.call.number_dtype)).mean(0)

    return {
        index: [mean(each) for each in zip(*(draw[index] for draw in draws), strict=True)]
        for index in draws[0]
    }


def estimate(
    run: FleetRun, draws: list[Outputs], noise: dict[InputKey, torch.Tensor], weights: Outputs
) -> Gradients:
    """Each draw's noise times its weighed output, less the mean of the other draws' outputs."""
    count, gradients = len(draws), {}
    for key, drawn in noise.items():
        if key.sample is None or not run.is_trainable(key):
            continue
        scores = [weighed(draw[key.sample], weights[key.sample]) for draw in draws]
        if count > 1:
            # First from one draw, so that equal outputs give exactly zero.
            scores = [score - scores[0] for score in scores]
            total = sum(scores)
            scores = [score - (total - score) / (count - 1) for score in scores]
        wide = drawn.to(torch.promote_types(drawn.dtype, torch.float64))
        terms = [score * each for score, each in zip(scores, wide, strict=True)]
        gradients[key] = torch.stack(terms).mean(0) / run.options.sigma**2
    return gradients
