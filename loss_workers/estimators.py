"""Gradients from values alone: central differences along each coordinate, or along random signs.

A sample's evaluations are dealt out to `pieces` units of work, whose gradients add up.
"""

from collections.abc import Callable

import numpy as np

from ..protocol.codec import Array
from ..protocol.tensors import to_array
from ..protocol.work import FINITE, LOSS, VALUE, Call
from .gradients import Cotangents, Gradients
from .outputs import Output
from .sample import Sample


class _Point:
    """A sample's trainable inputs as one vector of real coordinates."""

    def __init__(self, sample: Sample, eps: float | None) -> None:
        self._sample = sample
        self._like = {key: sample.arrays[key] for key in sample.trainable()}
        reals = [array.reshape(-1).view(array.real.dtype) for array in self._like.values()]
        self._ends = np.cumsum([len(real) for real in reals])[:-1]
        self.at = np.concatenate(reals, dtype=np.float64)
        self.rounding = max(float(np.finfo(real.dtype).eps) for real in reals)
        if eps is None:
            # The cube root balances rounding against curvature in a central difference.
            self.widest = self.rounding ** (1 / 3)
            self.steps = self.widest * np.concatenate([_scale(real) for real in reals])
        else:
            self.widest, self.steps = eps, np.full(len(self.at), eps)

    def shaped(self, vector: Array) -> dict[str, Array]:
        pieces = zip(self._like.items(), np.split(vector, self._ends), strict=True)
        return {
            key: piece.astype(like.real.dtype).view(like.dtype).reshape(like.shape)
            for (key, like), piece in pieces
        }

    def move(self, where: Array | slice, offsets: Array) -> Array:
        """Moves the sample there. Returns those coordinates as their dtypes rounded them."""
        vector = self.at.copy()
        vector[where] += offsets
        moved = self.shaped(vector)
        self._sample.arrays.update(moved)
        reals = [array.reshape(-1).view(array.real.dtype) for array in moved.values()]
        rounded: Array = np.concatenate(reals, dtype=np.float64)[where]
        return rounded


def _scale(values: Array) -> Array:
    """Each coordinate's own size; but one that is near zero by chance takes its neighbours'."""
    sizes = np.abs(values, dtype=np.float64)
    nonzero = sizes[sizes > 0]
    typical = np.quantile(nonzero, 0.5, method="lower") if len(nonzero) else 1.0
    scale: Array = np.maximum(sizes, typical)
    return scale


def estimate(
    call: Call, sample: Sample, piece: int, cotangents: Cotangents, run: Callable[[], Output]
) -> Gradients:
    """`run` evaluates fn at the sample's current arrays, always with the sample's seed."""
    if not sample.trainable():
        return {}
    point = _Point(sample, call.settings["eps"])
    weights = cotangents[0] if cotangents else {VALUE: np.ones(())}

    def measure() -> Array:
        output = run()
        if call.kind == LOSS:
            return np.array([output.tree])
        return np.concatenate([to_array(output.values[key]).reshape(-1) for key in weights])

    weight = np.concatenate([array.reshape(-1) for array in weights.values()]).conj()

    def slope(where: Array | slice, signs: Array | float) -> Array:
        steps = point.steps[where]
        while True:
            ahead, above = point.move(where, signs * steps), measure()
            behind, below = point.move(where, -signs * steps), measure()
            change = above.astype(np.result_type(above, np.float64)) - below
            # A tiny input need not be of a tiny scale: widen a step that rounding swallowed.
            lost = np.all(np.abs(change) <= 1000 * point.rounding * np.abs(above))
            if not lost or 30 * steps.max() > point.widest:
                found: Array = (weight @ change).real / (ahead - behind)
                return found
            steps = np.minimum(100 * steps, point.widest)

    gradient = np.zeros_like(point.at)
    if call.source == FINITE:
        for coordinate in range(piece, len(gradient), call.pieces):
            where = slice(coordinate, coordinate + 1)
            gradient[where] = slope(where, 1.0)
    elif len(gradient):
        draws = call.settings["draws"]
        for draw in range(piece, draws, call.pieces):
            generator = np.random.default_rng([call.seed, sample.index, draw])
            gradient += slope(slice(None), generator.choice([-1.0, 1.0], len(gradient))) / draws
    return point.shaped(gradient)
