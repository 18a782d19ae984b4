"""Holds what the fleet computed against the plain loop. `check` and the audit share this."""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch

from ...protocol.plans import AUTOGRAD, LOSS, PERTURBED, RETURNED, VJP
from .fleet_run import FleetRun, Gradients, Outputs
from .loop import LoopRun
from .samples import InputKey
from .tolerances import difference, largest, random_like, tolerance_for

# The sources whose gradients the loop computes too.
LOOPED_SOURCES = (AUTOGRAD, RETURNED, VJP, PERTURBED)
# A number that is zero but for rounding is judged by this share of the others' size.
_FLOOR = 1e-2


@dataclass(frozen=True)
class Difference:
    """The first difference beyond rounding; or, if there is none, the largest."""

    error: float  # relative to the largest number
    is_beyond_rounding: bool
    sample: int | None  # None for a shared tensor's gradient
    shape: tuple[int, ...] = ()  # of the input, for a gradient


def weights_for(run: FleetRun, outputs: Outputs) -> Outputs:
    """The cotangents that turn each sample's outputs into one gradient."""
    if run.options.kind == LOSS:
        return {index: [torch.ones_like(value)] for index, (value,) in outputs.items()}
    generator = torch.Generator().manual_seed(0)
    return {
        index: [random_like(tensor, generator) for tensor in tensors]
        for index, tensors in outputs.items()
    }


def tolerance_of(run: FleetRun, loop: LoopRun) -> float:
    dtypes = [spec.dtype for spec in run.call.specs if spec.dtype]
    if loop.changed or run.uses_per_worker:
        # A solver that keeps a warm start repeats its answer only to its own tolerance.
        dtypes.append(torch.float32)
    return tolerance_for([*dtypes, *(each.dtype for each in _flat(loop.outputs))])


def compare_values(found: Outputs, expected: Outputs, tolerance: float) -> Difference:
    """Compares the samples of `expected`. Any others in `found` only say what size is usual."""
    # Each of a sample's outputs may have a scale of its own.
    floors = [_floor_of(alike, tolerance) for alike in itertools.zip_longest(*found.values())]

    def error(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
        if len(ours) != len(theirs):
            return 1.0
        return max(map(difference, ours, theirs, floors), default=0.0)

    errors = {index: error(found[index], expected[index]) for index in sorted(expected)}
    return _first_or_largest(
        Difference(each, each > tolerance, index) for index, each in errors.items()
    )


def compare_gradients(
    run: FleetRun, found: Gradients, expected: Gradients, tolerance: float
) -> Difference:
    """A gradient that one side lacks counts as zero."""
    ours, theirs = _by_tensor(run, found), _by_tensor(run, expected)
    floor = _FLOOR * max(map(largest, expected.values()), default=0.0)

    def of_input(key: InputKey, like: torch.Tensor) -> Difference:
        tensor, zeros = run.identity(key), torch.zeros_like(like)
        error = difference(ours.get(tensor, zeros), theirs.get(tensor, zeros), floor)
        return Difference(error, error > tolerance, key.sample, run.shape_of(key))

    return _first_or_largest(of_input(*each) for each in (found | expected).items())


def _floor_of(outputs: Iterable[torch.Tensor | None], tolerance: float) -> float:
    """The size by which to judge those of the samples' outputs that are nearly zero."""
    sizes = sorted(largest(each) for each in outputs if each is not None)
    # The median, so that one huge value hides nothing. But most of a solver's solutions may be
    # zeros, with a noise that is below the rounding of the others.
    return max(_FLOOR * sizes[(len(sizes) - 1) // 2], tolerance * min(1.0, sizes[-1]))


def _by_tensor(run: FleetRun, gradients: Gradients) -> dict[Hashable, torch.Tensor]:
    """One tensor may reach fn in several ways. The loop knows only its total."""
    totals: dict[Hashable, torch.Tensor] = {}
    for key, gradient in gradients.items():
        tensor = run.identity(key)
        totals[tensor] = totals[tensor] + gradient if tensor in totals else gradient
    return totals


def _first_or_largest(differences: Iterable[Difference]) -> Difference:
    worst = Difference(0.0, False, None)
    for each in differences:
        if each.is_beyond_rounding:
            return each
        worst = each if each.error > worst.error else worst
    return worst


def _flat(outputs: Outputs) -> list[torch.Tensor]:
    return [tensor for tensors in outputs.values() for tensor in tensors]
