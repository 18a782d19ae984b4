"""The noise of `Perturbed`. The trainer draws it, and it travels beside the inputs that it moves.

It follows from the call's seed alone, so backward and the plain loop draw it again.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...protocol.codec import Array
from ...protocol.plans import noise_key
from .argnums import MAX_EVALUATIONS
from .batch.split import Batch
from .specs import CPU, ROWS, SHARED, TensorSpec


def noise_specs(
    argnums: int | tuple[int, ...],
    draws: int,
    batch: Batch,
    specs: Sequence[TensorSpec],
    values: Sequence[object],
) -> list[TensorSpec]:
    """The specs of the draws for each floating-point tensor or array in those arguments."""
    if batch.count * draws > MAX_EVALUATIONS:
        raise ValueError(
            f"Perturbed would need {batch.count * draws:,} evaluations of fn; the limit is "
            f"{MAX_EVALUATIONS:,} a call. Pass fewer draws, or fewer samples."
        )
    chosen = set(argnums if isinstance(argnums, tuple) else (argnums,))
    found, sample, holders = [], None, {}
    for spec, value in zip(specs, values, strict=True):
        if spec.owner == SHARED or not (dtype := _noise_dtype(value)):
            continue
        if sample != max(0, spec.owner):
            sample = max(0, spec.owner)
            holders = batch.holders(sample)
        if chosen.intersection(holders[spec.key]):
            leading = 1 if spec.owner == ROWS else 0
            shape = (*spec.shape[:leading], draws, *spec.shape[leading:])
            found.append(TensorSpec(noise_key(spec.key), spec.owner, shape, CPU, dtype))
    if not found:
        raise ValueError(
            f"Perturbed adds its noise to the floating-point tensors and arrays of argnums="
            f"{argnums}, but there are none. Convert them with .float(), or pass another argnums."
        )
    return found


def draw_noise(specs: Sequence[TensorSpec], sigma: float, seed: int) -> list[Array]:
    """An array for each of `noise_specs`. Both parts of a complex number have deviation `sigma`."""
    generator, arrays = np.random.default_rng(seed), []
    for spec in specs:
        array = np.empty(spec.shape, np.complex64 if spec.dtype is torch.complex64 else np.float32)
        generator.standard_normal(dtype=np.float32, out=array.view(np.float32))
        array *= sigma
        arrays.append(array)
    return arrays


def _noise_dtype(value: Any) -> torch.dtype | None:
    if isinstance(value, torch.Tensor):
        is_real, is_complex = value.is_floating_point(), value.is_complex()
    else:
        is_real, is_complex = value.dtype.kind == "f", value.dtype.kind == "c"
    return torch.float32 if is_real else torch.complex64 if is_complex else None
