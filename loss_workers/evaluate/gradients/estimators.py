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
    """One central difference, and how far to trust it."""

    slopes: Array
    noise: Array  # how far rounding may have moved them
    is_blind: bool  # nothing changed, and fn need only have added 1 to lose the step
    is_coarse: bool  # half of the digits, or more, were lost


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
        self.steps: Array  # for each coordinate
        self.widest: Array  # to which a step may grow, if rounding swallows it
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
        """The vector as arrays like the inputs."""
        return {
            key: vector[own].astype(like.real.dtype).view(like.dtype).reshape(like.shape)
            for (key, like), own in zip(self._like.items(), self._slices, strict=True)
        }

    def move(self, where: slice, offsets: Array) -> Array:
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


class _Meter:
    """Measures slopes of one sample's output, weighed by its cotangents."""

    def __init__(
        self, call: CallPlan, point: _Point, weights: dict[str, Array], run: Callable[[], Output]
    ) -> None:
        self._call, self._point, self._run, self._keys = call, point, run, list(weights)
        every = np.concatenate([array.reshape(-1) for array in weights.values()]).conj()
        # An output that nothing reads may be infinite, as a masked log-probability is.
        self._is_read = every != 0
        self._weights = every[self._is_read]

    def slopes(self, where: slice, signs: Array | float) -> Array:
        """For those coordinates, which move together, each in the direction of its sign."""
        steps, widest = self._point.steps[where], self._point.widest[where]
        found = self._difference(where, signs * steps)
        # The step may have left fn's domain, as that of log(1 - p) does at p = 0.999.
        if self._call.eps is None and not np.isfinite(found.slopes).all():
            return self._difference(where, signs * steps / 100).slopes
        # A tiny input need not be of a tiny scale: widen a step that rounding swallowed.
        while found.is_coarse and np.all(_FAR * steps <= widest):
            steps = widest if found.is_blind else np.minimum(100 * steps, widest)
            wider = self._difference(where, signs * steps)
            # What rounding cannot explain is a curve or a kink: the step has outgrown fn's scale.
            agrees = found.is_blind or np.all(np.abs(wider.slopes - found.slopes) <= found.noise)
            if not (agrees and np.isfinite(wider.slopes).all()):
                break
            found = wider
        return found.slopes

    def _difference(self, where: slice, steps: Array) -> _Difference:
        weights, rounding = self._weights, self._point.rounding
        ahead, above = self._point.move(where, steps), self._outputs()
        behind, below = self._point.move(where, -steps), self._outputs()
        with np.errstate(all="ignore"):
            change, width = above.astype(np.result_type(above, np.float64)) - below, ahead - behind
            if not width.all():
                raise Misuse(
                    f"the step, {np.abs(steps).min():.1e}, is lost in the rounding of an input. "
                    "Leave eps to its default, raise it, or pass float64 inputs."
                )
            size, moved = np.abs(weights) @ np.abs(above), np.abs(weights) @ np.abs(change)
            return _Difference(
                # No step moves an infinite bound, or a NaN that pads.
                slopes=np.where(np.isfinite(width), (weights @ change).real / width, 0),
                noise=8 * rounding * size / np.abs(width),
                is_blind=not moved and np.abs(steps).max() < 8 * rounding,
                is_coarse=moved <= rounding**0.5 * size,
            )

    def _outputs(self) -> Array:
        """Runs fn where the sample now is. Returns the numbers that a cotangent reads."""
        try:
            output = self._run()
        except Exception as error:
            error.add_note(_MOVED)
            raise
        if self._call.kind == LOSS:
            return np.array([output.tree]).compress(self._is_read)
        outputs = [to_array(output.values[key]).reshape(-1) for key in self._keys]
        return np.concatenate(outputs).compress(self._is_read)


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
    meter = _Meter(call, point, cotangents[0] if cotangents else {VALUE: np.ones(())}, run)
    gradient = np.zeros_like(point.at)
    if call.source == FINITE:
        for coordinate in range(piece, len(gradient), pieces):
            where = slice(coordinate, coordinate + 1)
            gradient[where] = meter.slopes(where, 1.0)
    elif len(gradient):
        for draw in range(piece, call.draws, pieces):
            generator = np.random.default_rng([sample.seed, sample.index, draw])
            signs = generator.choice([-1.0, 1.0], len(gradient))
            gradient += meter.slopes(slice(None), signs) / call.draws
    return point.shaped(gradient)
