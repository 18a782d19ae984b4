"""The trainer's share of estimated gradients: `Perturbed`'s backward, and a warning for zeros."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ...protocol.codec import Array
from ...protocol.plans import FINITE, PERTURBED, SPSA, noise_key
from ..client.request import Request
from ..inputs.noise import draw_noise
from ..inputs.specs import ROWS, SHARED, TensorSpec, widened

ESTIMATORS = (FINITE, SPSA, PERTURBED)
_LOOKED_AT = "first estimate"  # a topic among those that a history has warned of


def perturbed_gradients(
    forward_pass: Request,
    inputs: Sequence[TensorSpec | None],
    outputs: Iterable[TensorSpec],
    weights: Sequence[torch.Tensor],
) -> list[torch.Tensor | None]:
    """The inputs' gradients for those weights of the outputs, from the forward's own draws.

    For noise z of deviation s, the gradient of E[f(x + z)] is E[f(x + z) z] / s². Each draw's
    value is taken relative to the mean of the sample's other draws. That removes most of the
    variance, and adds no bias, since those do not depend on this draw's noise.
    """
    call = forward_pass.call
    sigma, draws = call.options.sigma, call.options.draws
    scores = _scores(forward_pass, outputs, weights)
    if draws > 1:
        # First from one draw, so that equal values give exactly zero.
        scores -= scores[:, :1].copy()
        scores -= scores.mean(axis=1, keepdims=True)
    scores /= max(1, draws - 1) * sigma**2
    arrays = draw_noise(call.noise, sigma, forward_pass.seed)
    noise = {(spec.key, spec.owner): each for spec, each in zip(call.noise, arrays, strict=True)}

    def gradient(spec: TensorSpec) -> torch.Tensor:
        drawn = noise[noise_key(spec.key), spec.owner]
        if spec.owner == ROWS:
            total = np.einsum("sd,sd...->s...", scores, drawn)
        else:
            total = np.einsum("d,d...->...", scores[spec.owner], drawn)
        return torch.from_numpy(np.asarray(total)).to(spec.dtype).to(spec.device)

    return [spec and gradient(spec) for spec in inputs]


def _scores(
    forward_pass: Request, outputs: Iterable[TensorSpec], weights: Sequence[torch.Tensor]
) -> Array:
    """For each sample and draw, the output as one number. A skipped sample's are zero."""
    count, drawn = forward_pass.call.count, forward_pass.exchange.results.draws
    assert drawn is not None
    scores = np.zeros((count, forward_pass.call.options.draws))
    for spec, weight in zip(outputs, weights, strict=True):
        array = widened(weight).numpy(force=True).conj()
        for index in range(count) if spec.owner in (ROWS, SHARED) else [spec.owner]:
            if index not in forward_pass.skipped:
                own = (array[index] if spec.owner == ROWS else array).reshape(-1)
                # An output that nothing reads may be infinite.
                is_read = own != 0
                values = drawn[index][spec.key].reshape(scores.shape[1], -1)[:, is_read]
                scores[index] += (values * own[is_read]).real.sum(axis=1, dtype=np.float64)
    return scores


def is_first_estimate(forward_pass: Request) -> bool:
    """Whether the call's gradient is estimated, and no estimate of its loss or layer was seen."""
    return (
        forward_pass.call.options.source in ESTIMATORS
        and _LOOKED_AT not in forward_pass.history.warned
    )


def warn_if_all_zero(forward_pass: Request, gradients: Iterable[torch.Tensor | None]) -> None:
    """Looks at the first estimate of a loss or layer."""
    call, warned = forward_pass.call, forward_pass.history.warned
    if len(forward_pass.skipped) == call.count:
        return
    if any(gradient is not None and gradient.any() for gradient in gradients):
        warned.add(_LOOKED_AT)
        return
    which = "; lossfleet.check reports which" if call.options.source == FINITE else ""
    advice = (
        f"If its values are coarse, pass a larger eps{which}. If it is discrete, as a solver's "
        "choice is, pass grad=lossfleet.Perturbed(sigma)."
    )
    if call.options.source == PERTURBED:
        advice = "Pass Perturbed a larger sigma, near the size of the inputs, or more draws."
    warned.warn(
        _LOOKED_AT,
        f"the estimated gradient of {call.name} is zero throughout this call, so nothing will "
        f"train through it: moving the inputs did not change its result. {advice}",
    )
