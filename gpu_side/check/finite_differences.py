"""Holds a gradient against finite differences of the plain loop, at a step that suits fn's noise.

Along a line through a sample's inputs, the gradient claims a slope. Most functions confirm it at
once, by a central difference with a short step. For any other sample, a cubic is fitted to its
values in windows of several widths. The fit gives a slope, and its residual says how far to trust
that. So a solver with a tolerance is judged in a wide window, and a kink in a narrow one.
"""

import collections
import enum
import statistics
from dataclasses import dataclass, field

import numpy as np
import torch

from ...protocol.codec import Array
from .fleet_run import Gradients, Outputs
from .loop import Loop
from .samples import InputKey
from .tolerances import eps_of, random_like, weighed

_LINES = 3  # for each sample
# Times the cube root of the precision. Kinks spoil a long step, and rounding a short one.
_SHORT_STEPS = (1, 0.1, 0.01, 10)
_WINDOWS = (1e-2, 1e-1, 1e-3, 1e-4, 1e-5)  # half widths, relative to the inputs' size
# Uneven, since evenly spaced values that are rounded can fall on a straight line.
_POINTS = np.array([-1, -0.87, -0.61, -0.43, -0.17, 0, 0.23, 0.37, 0.67, 0.83, 1])
_NOISY_TOLERANCE = 0.03  # where fn is noisy, its own gradient is rarely exact
_PRECISE = 0.01  # a standard error of a slope that can confirm a gradient


class SlopeVerdict(enum.Enum):
    """What finite differences say of a claimed slope."""

    RIGHT = enum.auto()
    WRONG = enum.auto()
    INCONCLUSIVE = enum.auto()


@dataclass(frozen=True)
class Fit:
    """What a sample's values in one window say of its slope."""

    width: float
    slope: float = 0.0
    standard_error: float = np.inf  # infinite if the values are too few or not finite
    bend: float = 0.0  # how much the slope changes across the window
    is_smooth: bool = False  # only rounding keeps the values off a polynomial
    is_flat: bool = False
    glaring_slope: float = np.inf  # if it is flat, one that would change the values by their size


@dataclass
class Line:
    """A line through one sample's inputs, and what has been measured along it."""

    sample: int
    direction: dict[InputKey, torch.Tensor]
    claimed: float  # the slope that the gradient gives
    size: float  # of the slopes that it gives along such lines
    negligible: float = 1e-300  # a slope that counts as zero beside the other samples'
    noise_scale: float = 0.0  # an error within the tolerance of this slope may be a solver's
    measured: float = float("nan")
    error: float = float("inf")  # relative
    verdict: SlopeVerdict = SlopeVerdict.INCONCLUSIVE
    fits: list[Fit] = field(default_factory=list)

    def error_of(self, gradients: Gradients) -> float:
        """That of some other gradient, against the slope that has been measured."""
        terms = _terms(self.direction, gradients)
        scale = max(float(terms.norm()), abs(self.measured), self.negligible)
        return float(np.nan_to_num(abs(float(terms.sum()) - self.measured) / scale, nan=np.inf))

    def scale(self, slope: float, bend: float) -> float:
        """At a minimum the slope is zero, and its error is judged by the curvature."""
        return max(self.size, abs(slope), bend, self.negligible)

    def note(self, slope: float, bend: float) -> None:
        error = abs(slope - self.claimed) / self.scale(slope, bend)
        if error < self.error or np.isnan(self.measured):
            self.measured, self.error = slope, float(np.nan_to_num(error, nan=np.inf))


def measure(loop: Loop, weights: Outputs, gradients: Gradients, tolerance: float) -> list[Line]:
    """Lines through each sample's own inputs. `gradients` are those of the weighed outputs."""
    inputs = {index: own for index in weights if (own := loop.inputs(index))}
    dtypes = [tensor.dtype for own in inputs.values() for tensor in own.values()]
    meter = _LineProbe(loop, weights, eps_of(map(_widened, dtypes)), tolerance)
    generator, found = torch.Generator().manual_seed(0), []
    scales = _scales(inputs)
    for number in range(_LINES if inputs else 0):
        lines = []
        for index, own in inputs.items():
            direction = {
                key: _direction(tensor, gradients.get(key), generator, number == 0) * scales[key]
                for key, tensor in own.items()
            }
            terms = _terms(direction, gradients)
            lines.append(Line(index, direction, float(terms.sum()), float(terms.norm())))
        meter.judge(lines)
        found += lines
    return found


class _LineProbe:
    """Runs the loop along lines, all samples' at once. `eps` is the inputs' precision."""

    def __init__(self, loop: Loop, weights: Outputs, eps: float, least_tolerance: float) -> None:
        self._loop, self._weights, self._eps = loop, weights, eps
        self._tolerance = max(10 * eps ** (1 / 3), least_tolerance)
        self._is_noisy = False  # as far as any window has shown

    def judge(self, lines: list[Line]) -> None:
        centres = dict(zip((line.sample for line in lines), self._values(lines, 0), strict=True))
        steepest = max((line.size for line in lines if np.isfinite(line.size)), default=0.0)
        for line in lines:
            line.negligible = max(line.negligible, 1e-3 * steepest)
            # A solution at a vertex has no slope, but its error has, which grows with these two.
            line.noise_scale = max(0.03 * steepest, 3e-4 * abs(centres[line.sample]))
        for factor in _SHORT_STEPS:
            if doubtful := _doubtful(lines):
                self._try_short_step(doubtful, factor * self._eps ** (1 / 3), centres)
        for width in _WINDOWS:
            if doubtful := _doubtful(lines):
                self._try_window(doubtful, width)

    def _try_window(self, lines: list[Line], width: float) -> None:
        values = np.stack([self._values(lines, width * at) for at in _POINTS], axis=1)
        for line, along in zip(lines, values, strict=True):
            line.fits.append(_fit(along, width, self._eps))
            self._is_noisy |= not line.fits[-1].is_smooth
        tolerance = max(self._tolerance, _NOISY_TOLERANCE if self._is_noisy else 0.0)
        for line in lines:
            _judge_by_fits(line, tolerance)

    def _try_short_step(self, lines: list[Line], step: float, centres: dict[int, float]) -> None:
        pairs = zip(self._values(lines, step), self._values(lines, -step), strict=True)
        for line, (above, below) in zip(lines, pairs, strict=True):
            centre = centres[line.sample]
            # A value that did not move may only be too coarse to show it.
            if not above == centre == below:
                line.note((above - below) / (2 * step), abs(above + below - 2 * centre) / step)
            if line.error <= self._tolerance:
                line.verdict = SlopeVerdict.RIGHT

    def _values(self, lines: list[Line], step: float) -> list[float]:
        """For each line, the weighed output of its sample at that step; NaN outside fn's domain."""
        offsets = {key: step * each for line in lines for key, each in line.direction.items()}
        try:
            outputs = self._loop.run([line.sample for line in lines], offsets=offsets).outputs
        except Exception:
            if len(lines) == 1:
                return [np.nan]
            return [value for line in lines for value in self._values([line], step)]
        return [weighed(outputs[line.sample], self._weights[line.sample]) for line in lines]


def _judge_by_fits(line: Line, tolerance: float) -> None:
    def relative(fit: Fit, amount: float) -> float:
        return amount / line.scale(fit.slope, fit.bend)

    def is_within(fit: Fit, standard_errors: float) -> bool:
        beyond = abs(fit.slope - line.claimed) - standard_errors * fit.standard_error
        return relative(fit, beyond) <= tolerance

    def refutes(fit: Fit) -> bool:
        # Between its jumps a solver's error is smooth, and has a slope that no residual shows.
        rough = [each for each in sound if each.width > fit.width and not each.is_smooth]
        noise = 8 * rough[0].standard_error if rough and fit.is_smooth else 0.0
        gap = abs(fit.slope - line.claimed)
        return not (is_within(fit, 8) or gap <= max(noise, tolerance * line.noise_scale))

    is_zero = line.size <= _NOISY_TOLERANCE * line.negligible
    sound = [fit for fit in line.fits if np.isfinite(fit.standard_error)]
    sound.sort(key=lambda fit: fit.standard_error)
    flat = [fit for fit in line.fits if fit.is_flat]
    precise = [fit for fit in sound if relative(fit, fit.standard_error) <= _PRECISE]
    if agreeing := [fit for fit in precise if is_within(fit, 3)]:
        line.verdict, best = SlopeVerdict.RIGHT, agreeing[0]
    elif sound and refutes(witness := _best_witness(sound)):
        line.verdict, best = SlopeVerdict.WRONG, witness
    elif flat and len(line.fits) == len(_WINDOWS) and is_zero:
        line.verdict, best = SlopeVerdict.RIGHT, flat[0]
    elif any(not abs(line.claimed) <= 0.2 * fit.glaring_slope for fit in flat):
        line.verdict, best = SlopeVerdict.WRONG, flat[0]
    else:
        line.verdict = SlopeVerdict.INCONCLUSIVE
        return
    line.measured = np.nan
    line.note(best.slope, best.bend)


def _best_witness(fits: list[Fit]) -> Fit:
    """The fit that can refute a gradient. `fits` are in the order of their standard errors.

    Where a window is noisier than a wider one, the values jump. An iteration that stops at a
    tolerance is smooth between its jumps, but its slope there is not the solution's.
    """
    noisiest = fits[-1]
    wider = [fit for fit in fits if fit.width > noisiest.width]
    return (wider or fits)[0]


def _fit(values: Array, width: float, eps: float) -> Fit:
    magnitude, distinct = float(np.abs(values).max()), len(set(values.tolist()))
    if not np.isfinite(magnitude):
        return Fit(width, is_smooth=True)
    # A staircase of a few steps has no slope to fit.
    if distinct <= len(_POINTS) // 2:
        return Fit(width, is_flat=distinct == 1, glaring_slope=magnitude / (2 * width))
    changes = values - values.mean()
    cubic, covariance = np.polyfit(_POINTS, changes, 3, cov=True)
    roughness = np.abs(np.polyval(np.polyfit(_POINTS, changes, 6), _POINTS) - changes).max()
    return Fit(
        width,
        slope=float(cubic[2]) / width,
        standard_error=float(np.sqrt(covariance[2, 2])) / width,
        bend=2 * abs(float(cubic[1])) / width,
        is_smooth=bool(roughness <= 1e-7 * np.ptp(values) + 100 * eps * magnitude),
    )


def _doubtful(lines: list[Line]) -> list[Line]:
    return [line for line in lines if line.verdict is not SlopeVerdict.RIGHT]


def _direction(
    tensor: torch.Tensor, gradient: torch.Tensor | None, generator: torch.Generator, uphill: bool
) -> torch.Tensor:
    """Uphill, the slope is steep, so it stands out of noise and shows a wrong factor."""
    like = torch.empty(tensor.shape, dtype=_widened(tensor.dtype), device="cpu")
    drawn = random_like(like, generator)
    if not uphill or gradient is None:
        return drawn
    return torch.where((gradient.conj() * drawn).real < 0, -drawn, drawn)


def _scales(inputs: dict[int, dict[InputKey, torch.Tensor]]) -> dict[InputKey, float]:
    """The mean size of each input's elements. One that may be small by chance takes the median."""
    own = {key: mean_size(tensor) for each in inputs.values() for key, tensor in each.items()}
    alike = collections.defaultdict[str, list[float]](list)
    for key, size in own.items():
        alike[key.key].append(size)
    usual = {name: statistics.median(sizes) for name, sizes in alike.items()}
    return {key: max(size, usual[key.key]) or 1.0 for key, size in own.items()}


def mean_size(tensor: torch.Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0, 0).mean().nan_to_num())


def _terms(direction: dict[InputKey, torch.Tensor], gradients: Gradients) -> torch.Tensor:
    """What each element adds to the slope."""
    terms = [
        (gradients[key].conj() * along).real.double().flatten()
        for key, along in direction.items()
        if key in gradients
    ]
    return torch.cat([torch.zeros(0, dtype=torch.float64, device="cpu"), *terms])


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
