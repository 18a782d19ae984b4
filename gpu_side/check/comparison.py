"""Holds what the fleet computed against the plain loop. `check` and the audit share this."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from ...protocol.plans import AUTOGRAD, LOSS, PERTURBED, RETURNED, VJP
from .fleet_run import FleetRun, Gradients, Outputs
from .loop import Loop, LoopRun
from .samples import InputKey
from .tolerances import difference, distance, largest, random_like, tolerance_for

# The sources whose gradients the loop computes too.
LOOPED_SOURCES = (AUTOGRAD, RETURNED, VJP, PERTURBED)
# A number that is zero but for rounding is judged by this share of the others' size.
_FLOOR = 1e-2
# Several, since one rounding of the inputs may leave a result where it was by chance.
_LOST_BITS = (6, 7, 8)
_MARGIN = 4  # times the effect of such a rounding

# Gives passes of the loop on rounded inputs. It runs them when it is first called.
RoundedRuns: TypeAlias = Callable[[], list[LoopRun]]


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


def rounded_runs(
    loop: Loop, looped: LoopRun, weights: Outputs | None, tolerance: float
) -> RoundedRuns:
    """Shows how far rounding can move the results of `looped`.

    No fixed tolerance can: near a good fit, a residual is the small difference of large numbers,
    and another order of additions changes its first digits.
    """

    @functools.cache
    def runs() -> list[LoopRun]:
        try:
            # If fn does not repeat itself, what moves its results is not rounding.
            again = loop.run(lost_bits=0)
            if compare_values(again.outputs, looped.outputs, tolerance).is_beyond_rounding:
                return []
            return [loop.run(weights=weights, lost_bits=bits) for bits in _LOST_BITS]
        except Exception:  # A rounded input may lie outside fn's domain.
            return []

    return runs


def compare_values(
    found: Outputs, expected: Outputs, tolerance: float, rounded: RoundedRuns = list
) -> Difference:
    """Compares the samples of `expected`. Any others in `found` only say what size is usual."""
    # Each of a sample's outputs may have a scale of its own.
    floors = [_floor_of(alike, tolerance) for alike in itertools.zip_longest(*found.values())]

    def of_output(index: int, number: int) -> Difference:
        ours, theirs = found[index][number], expected[index][number]
        error = difference(ours, theirs, floors[number])
        if error <= tolerance:
            return Difference(error, False, index)
        moved = [each for run in rounded() for each in run.outputs[index][number : number + 1]]
        return Difference(error, not _is_as_close(ours, moved, theirs), index)

    def of_sample(index: int) -> Difference:
        if len(found[index]) != len(expected[index]):
            return Difference(1.0, True, index)
        return _first_or_largest(of_output(index, number) for number in range(len(found[index])))

    return _first_or_largest(map(of_sample, sorted(expected)))


def compare_gradients(
    run: FleetRun, found: Gradients, expected: Gradients, tolerance: float, rounded: RoundedRuns
) -> Difference:
    """A gradient that one side lacks counts as zero."""
    ours, theirs = _by_tensor(run, found), _by_tensor(run, expected)
    floor = _FLOOR * max(map(largest, expected.values()), default=0.0)
    moved = functools.cache(lambda: [_by_tensor(run, each.gradients) for each in rounded()])

    def of_input(key: InputKey, like: torch.Tensor) -> Difference:
        tensor, zeros = run.identity(key), torch.zeros_like(like)
        fleets, loops = ours.get(tensor, zeros), theirs.get(tensor, zeros)
        error = difference(fleets, loops, floor)
        is_beyond_rounding = error > tolerance and not _is_as_close(
            fleets, [each.get(tensor, zeros) for each in moved()], loops
        )
        return Difference(error, is_beyond_rounding, key.sample, run.shape_of(key))

    return _first_or_largest(of_input(*each) for each in (found | expected).items())


def _is_as_close(found: torch.Tensor, moved: list[torch.Tensor], expected: torch.Tensor) -> bool:
    """Whether `found` is about as close to `expected` as some result from rounded inputs is."""
    gap = distance(found, expected)
    return any(gap <= _MARGIN * distance(each, expected) < math.inf for each in moved)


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
