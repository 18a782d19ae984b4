"""Gradients from values alone: central differences along each coordinate, or along random signs.

A sample's evaluations are dealt out to `pieces` units of work, whose gradients add up.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....protocol.codec import Array
from ....protocol.plans import FINITE, LOSS, VALUE, CallPlan
from ....protocol.tensors import to_array
from ..outputs import Output
from ..sample import Sample
from ..tracebacks import Misuse
from .autograd import Cotangents, Gradients

# How far below its neighbours a coordinate must lie to count as being of another scale.
_FAR = 30
_MOVED = (
    "The gradient estimator had moved the inputs by a small step. If that left fn's domain, clip "
    "them inside fn or pass a smaller eps."
)


class _Difference(NamedTuple):
    slopes: Array
    noise: Array  # how far rounding may have moved them
    blind: bool  # nothing changed, and fn need only have added 1 to lose the step
    coarse: bool  # half of the digits, or more, were lost


class _Point:
    """A sample's trainable inputs as one vector of real coordinates."""

    def __init__(self, sample: Sample, eps: float | None, together: bool) -> None:
        """`together`: all coordinates move at once."""
        self._sample = sample
        self._like = {key: sample.arrays[key] for key in sample.trainable()}
        reals = _reals(self._like)
        edges = itertools.accumulate(map(len, reals), initial=0)
        self._slices = list(itertools.starmap(slice, itertools.pairwise(edges)))
        self.at = np.concatenate(reals, dtype=np.float64)
        self.rounding = max(float(np.finfo(real.dtype).eps) for real in reals)
        self.steps: Array
        self.widest: Array
        if eps is not None:
            self.steps = self.widest = np.full(len(self.at), eps)
            return
        sizes = [np.where(np.isfinite(real), np.abs(real, dtype=np.float64), 0) for real in reals]
        own, usual = np.concatenate(sizes), np.concatenate(list(map(_among_neighbours, sizes)))
        # A rate of 0.001 beside a mass of 1000 needs its own step. Where all move together,
        # though, a short step would divide the others' effects, and drown in them.
        apart = (own > 0) & (_FAR * own < usual) & (not together)
        # The cube root balances rounding against curvature in a central difference.
        relative = self.rounding ** (1 / 3)
        self.steps = relative * np.where(apart, own, usual)
        self.widest = relative * np.maximum(usual, 1)

    def shaped(self, vector: Array) -> dict[str, Array]:
        return {
            key: vector[own].astype(like.real.dtype).view(like.dtype).reshape(like.shape)
            for (key, like), own in zip(self._like.items(), self._slices, strict=True)
        }

    def move(self, where: Array | slice, offsets: Array) -> Array:
        """Moves the sample there. Returns those coordinates as their dtypes rounded them."""
        vector = self.at.copy()
        vector[where] += offsets
        moved = self.shaped(vector)
        self._sample.arrays.update(moved)
        rounded: Array = np.concatenate(_reals(moved), dtype=np.float64)[where]
        return rounded


def _reals(arrays: dict[str, Array]) -> list[Array]:
    return [array.reshape(-1).view(array.real.dtype) for array in arrays.values()]


def _among_neighbours(sizes: Array) -> Array:
    """Each coordinate's own size; but one that may be small by chance takes the median."""
    nonzero = sizes[sizes > 0]
    middle = (len(nonzero) - 1) // 2
    typical = np.partition(nonzero, middle)[middle] if len(nonzero) else 1.0
    scale: Array = np.maximum(sizes, typical)
    return scale


def estimate(
    call: CallPlan,
    sample: Sample,
    piece: int,
    pieces: int,
    cotangents: Cotangents,
    run: Callable[[], Output],
) -> Gradients:
    """`run` evaluates fn at the sample's current arrays, always with the sample's seed."""
    if not sample.trainable():
        return {}
    point = _Point(sample, call.eps, together=call.source != FINITE)
    weights = cotangents[0] if cotangents else {VALUE: np.ones(())}
    every = np.concatenate([array.reshape(-1) for array in weights.values()]).conj()
    # An output that nothing reads may be infinite, as a masked log-probability is.
    used = every != 0
    weight = every[used]

    def measure() -> Array:
        try:
            output = run()
        except Exception as error:
            error.add_note(_MOVED)
            raise
        if call.kind == LOSS:
            return np.array([output.tree]).compress(used)
        outputs = [to_array(output.values[key]).reshape(-1) for key in weights]
        return np.concatenate(outputs).compress(used)

    def difference(where: Array | slice, steps: Array) -> _Difference:
        ahead, above = point.move(where, steps), measure()
        behind, below = point.move(where, -steps), measure()
        with np.errstate(all="ignore"):
            change, width = above.astype(np.result_type(above, np.float64)) - below, ahead - behind
            if not width.all():
                raise Misuse(
                    f"the step, {np.abs(steps).min():.1e}, is lost in the rounding of an input. "
                    "Leave eps to its default, raise it, or pass float64 inputs."
                )
            # No step moves an infinite bound, or a NaN that pads.
            slopes = np.where(np.isfinite(width), (weight @ change).real / width, 0)
            size, moved = np.abs(weight) @ np.abs(above), np.abs(weight) @ np.abs(change)
            noise = 8 * point.rounding * size / np.abs(width)
            blind = not moved and np.abs(steps).max() < 8 * point.rounding
            return _Difference(slopes, noise, blind, moved <= point.rounding**0.5 * size)

    def slope(where: Array | slice, signs: Array | float) -> Array:
        steps, widest = point.steps[where], point.widest[where]
        found = difference(where, signs * steps)
        # The step may have left fn's domain, as that of log(1 - p) does at p = 0.999.
        if call.eps is None and not np.isfinite(found.slopes).all():
            return difference(where, signs * steps / 100).slopes
        # A tiny input need not be of a tiny scale: widen a step that rounding swallowed.
        while found.coarse and np.all(_FAR * steps <= widest):
            steps = widest if found.blind else np.minimum(100 * steps, widest)
            wider = difference(where, signs * steps)
            # What rounding cannot explain is a curve or a kink: the step has outgrown fn's scale.
            explained = found.blind or np.all(np.abs(wider.slopes - found.slopes) <= found.noise)
            if not (explained and np.isfinite(wider.slopes).all()):
                break
            found = wider
        return found.slopes

    gradient = np.zeros_like(point.at)
    if call.source == FINITE:
        for coordinate in range(piece, len(gradient), pieces):
            where = slice(coordinate, coordinate + 1)
            gradient[where] = slope(where, 1.0)
    elif len(gradient):
        draws = call.draws
        for draw in range(piece, draws, pieces):
            generator = np.random.default_rng([sample.seed, sample.index, draw])
            gradient += slope(slice(None), generator.choice([-1.0, 1.0], len(gradient))) / draws
    return point.shaped(gradient)
