"""Holds a loss or a layer against the plain loop, and its gradient against finite differences."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ..protocol.errors import FleetError, SampleError
from ..protocol.work import AUTOGRAD, RETURNED, SPSA
from . import inline
from .calls import Layer, Loss
from .capture import Capture
from .handles import Handle
from .loop import Loop, flatten, map_tensors, samples_of
from .ports import HALVES, widened
from .run import draw_seed

Outputs: TypeAlias = list[list[torch.Tensor]]

_DIRECTIONS = 3


@dataclass(frozen=True)
class Report:
    """Errors are relative to the largest value. The gradient's is None if none was checked."""

    samples: int
    value_error: float
    gradient_error: float | None
    loop_seconds: float
    fleet_seconds: float

    @property
    def speedup(self) -> float:
        return self.loop_seconds / self.fleet_seconds

    def __str__(self) -> str:
        gradient = "not checked" if self.gradient_error is None else f"{self.gradient_error:.1e}"
        verdict = (
            f"The fleet is {self.speedup:.2f} times as fast as the plain loop."
            if self.speedup >= 1
            else f"The fleet is slower than the plain loop: {self.speedup:.2f} times its speed. "
            "Samples this cheap do not pay for the round trip, or the cores are busy."
        )
        return (
            f"{self.samples} samples agree with the plain loop.\n"
            f"value error:    {self.value_error:.1e}\n"
            f"gradient error: {gradient}\n"
            f"plain loop:     {1000 * self.loop_seconds:.2f} ms\n"
            f"fleet:          {1000 * self.fleet_seconds:.2f} ms\n{verdict}"
        )


def check(x: Loss | Layer, /, *batch: Any, **shared: Any) -> Report:
    """Runs a loss or a layer on a batch, and compares it with the plain loop in this process.

    A hand-written gradient is compared with finite differences along random directions; float64
    inputs make that test much sharper. No ``.grad``, buffer or random generator is left changed.
    The modules that ``fn`` uses must be on the CPU.

    Returns:
        A printable report, with ``value_error``, ``gradient_error`` and ``speedup``.

    Raises:
        FleetError: a value or a gradient is wrong, or the samples depend on each other. It is a
            :class:`SampleError` where one sample can be named.

    Example::

        >>> criterion = fleet.loss(lambda x: ((x**2).sum(), 2 * x), grad="returned")
        >>> report = lossfleet.check(criterion, torch.randn(4, 3, requires_grad=True))
        >>> report.gradient_error < 0.01
        True
    """
    if not isinstance(x, (Loss, Layer)):
        raise TypeError("check takes what fleet.loss or fleet.layer returned, and then a batch.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.enable_grad())
        checker = _Checker(x, batch, shared, stack)
        stack.callback(checker.reset)
        return checker.report()


class _Checker:
    def __init__(
        self,
        x: Loss | Layer,
        batch: Sequence[Any],
        shared: dict[str, Any],
        stack: contextlib.ExitStack,
    ) -> None:
        self._x, self._batch, self._shared, self._options = x, batch, shared, x.options
        apart = dataclasses.replace(x.options, reduction="none", stack=False, skip=False)
        self._apart = type(x)(x.fleet, x.fn, apart, x.vjp)
        capture = Capture(x.fleet._running().store)
        for value in (batch, shared, x.fn):
            capture.tree(value, "an argument")
        capture.program()
        tensors = [each for each in capture.tensors.values() if isinstance(each, torch.Tensor)]
        self._trainable = [tensor for tensor in tensors if tensor.requires_grad]
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in capture.modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        coarsest = max(
            (each.dtype for each in tensors if each.is_floating_point()),
            key=_eps,
            default=torch.float64,
        )
        self._tolerance = 4 * _eps(coarsest) if coarsest in HALVES else _eps(coarsest) ** 0.5
        self._state = torch.get_rng_state()
        fn, keywords = x.fn, shared
        if type(fn) is functools.partial and not fn.args:
            keywords, fn = fn.keywords | shared, fn.func
        opened = {
            name: stack.enter_context(inline.opened(value, x.options.numpy))
            for name, value in keywords.items()
            if isinstance(value, Handle)
        }
        self._loop = Loop(fn, x.options, keywords | opened, draw_seed())

    def reset(self) -> None:
        torch.set_rng_state(self._state)
        for module, name, buffer, saved in self._buffers:
            buffer.data.copy_(saved)
            setattr(module, name, buffer)

    def report(self) -> Report:
        self.reset()
        ours = [flatten(output) for output in self._apart(*self._batch, **self._shared)]
        if not ours:
            raise ValueError("check needs a batch with at least one sample.")
        theirs = self._plain()
        self._compare_values(
            self._plain(backwards=True),
            theirs,
            "changes with the order in which the plain loop runs the samples. Samples must be "
            "independent, but fn keeps state between them: a counter, a generator, a buffer",
        )
        value_error = self._compare_values(
            ours, theirs, "differs between the fleet and the plain loop. Does fn keep state?"
        )
        generator = torch.Generator().manual_seed(0)
        weights = [[_random_like(tensor, generator) for tensor in output] for output in ours]
        gradients = self._gradients(ours, weights)
        gradient_error = None
        if self._trainable and self._options.source == AUTOGRAD:
            gradient_error = self._compare_gradients(gradients, self._gradients(theirs, weights))
        elif self._trainable and self._options.source != SPSA:
            gradient_error = max(
                self._compare_slopes(gradients, weights, generator) for _ in range(_DIRECTIONS)
            )
        return Report(len(ours), value_error, gradient_error, *self._times())

    def _plain(
        self, backwards: bool = False, swap: dict[int, torch.Tensor] | None = None
    ) -> Outputs:
        self.reset()
        samples = self._samples(swap or {})
        return self._loop.run(samples, range(len(samples))[:: -1 if backwards else 1])

    def _samples(self, swap: dict[int, torch.Tensor]) -> list[tuple[Any, ...]]:
        batch = map_tensors(list(self._batch), lambda tensor: swap.get(id(tensor), tensor))
        return samples_of(batch, self._options.batch_dims)

    def _compare_values(self, found: Outputs, expected: Outputs, otherwise: str) -> float:
        errors = [
            max(map(_difference, ours, theirs), default=0.0) if len(ours) == len(theirs) else 1.0
            for ours, theirs in zip(found, expected, strict=True)
        ]
        for index, error in enumerate(errors):
            if error > self._tolerance:
                raise SampleError(f"sample {index}'s value {otherwise} (error {error:.1e}).", index)
        return max(errors)

    def _gradients(self, outputs: Outputs, weights: Outputs) -> list[torch.Tensor]:
        total = _weighed(outputs, weights).sum()
        if not total.requires_grad:
            return list(map(torch.zeros_like, self._trainable))
        found = torch.autograd.grad(
            total, self._trainable, retain_graph=True, materialize_grads=True
        )
        return [gradient.to_dense() for gradient in found]

    def _compare_gradients(self, found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
        # A gradient that is zero but for rounding is judged by the others' size.
        floor = 1e-2 * max(map(_largest, expected))
        errors = [_difference(*pair, floor) for pair in zip(found, expected, strict=True)]
        for tensor, error in zip(self._trainable, errors, strict=True):
            if error > self._tolerance:
                raise FleetError(
                    f"the gradient of the input of shape {tuple(tensor.shape)} differs between the "
                    f"fleet and the plain loop (error {error:.1e}). Is fn's backward random, or "
                    "does it keep state?"
                )
        return max(errors)

    def _compare_slopes(
        self, gradients: list[torch.Tensor], weights: Outputs, generator: torch.Generator
    ) -> float:
        """Kinks spoil a long step and rounding a short one, so each sample gets its best."""
        points = [widened(tensor.detach()) for tensor in self._trainable]
        directions = [_random_like(at, generator) * (at.abs().mean().item() or 1) for at in points]
        keys = list(map(id, self._trainable))
        terms = [(g.conj() * d).real for g, d in zip(gradients, directions, strict=True)]
        claimed, size = self._by_sample(dict(zip(keys, terms, strict=True)))
        eps = max(_eps(at.dtype) for at in points)
        best, measured = torch.full_like(claimed, torch.inf), torch.zeros_like(claimed)
        for step in (eps ** (1 / 3) * factor for factor in (1, 0.1, 0.01, 10)):
            above, below = (
                _weighed(self._plain(swap=dict(zip(keys, moved, strict=True))), weights).detach()
                for moved in (
                    [at + s * d for at, d in zip(points, directions, strict=True)]
                    for s in (step, -step)
                )
            )
            slope = ((above - below) / (2 * step)).reshape(len(claimed), -1).sum(1)
            noise = (above.abs() * eps / step).reshape(len(claimed), -1).sum(1)
            scale = size.maximum(slope.abs()).maximum(noise).clamp(min=1e-300)
            error = ((slope - claimed).abs() / scale).nan_to_num(torch.inf)
            measured, best = slope.where(error < best, measured), best.minimum(error)
            tolerance = max(10 * eps ** (1 / 3), 4 * self._tolerance)
            if best.max() <= tolerance:
                return float(best.max())
        index = int(best.argmax())
        raise SampleError(
            f"sample {index}'s gradient is wrong: along a random direction it gives a slope of "
            f"{claimed[index]:.6g}, but finite differences give {measured[index]:.6g}.",
            index,
        )

    def _by_sample(self, terms: dict[int, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Each sample's sum of the terms, and their norm. One total if samples share a tensor."""
        marked = {key: term.double().requires_grad_() for key, term in terms.items()}
        uses: list[Any] = []
        map_tensors(list(self._batch), uses.append)
        shared = sum(id(tensor) in terms for tensor in uses) > len(terms)
        sums = []
        for sample in [list(marked.values())] if shared else self._samples(marked):
            found: list[Any] = []
            map_tensors(sample, found.append)
            own = [
                each.detach().cpu().flatten() for each in found if getattr(each, "requires_grad", 0)
            ]
            joined = torch.cat([torch.zeros(0, dtype=torch.float64), *own])
            sums.append(torch.stack([joined.sum(), joined.norm()]))
        total, norm = torch.stack(sums).T
        return total, norm

    def _times(self) -> tuple[float, float]:
        """With backward wherever the plain loop has one. The least of three, taking turns."""
        source = self._options.source

        def timed(run: Callable[[], Any]) -> float:
            self.reset()
            began = time.perf_counter()
            with torch.set_grad_enabled(source in (AUTOGRAD, RETURNED)):
                outputs = [tensor.sum().real for tensor in flatten(run()) if tensor.requires_grad]
            if outputs:
                torch.autograd.grad(outputs, self._trainable, retain_graph=True, allow_unused=True)
            return time.perf_counter() - began

        turns = [
            (timed(self._plain), timed(lambda: self._x(*self._batch, **self._shared)))
            for _ in range(3)
        ]
        return min(loop for loop, _ in turns), min(fleet for _, fleet in turns)


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def _difference(found: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    if found.shape != expected.shape or not torch.equal(found.isnan(), expected.isnan()):
        return 1.0
    wide = torch.complex128 if found.is_complex() or expected.is_complex() else torch.float64
    found, expected = found.to(wide), expected.to(wide)
    return _largest(found - expected) / (max(_largest(expected), _largest(found), floor) or 1.0)


def _random_like(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.zeros_like(tensor)
    # A weight near zero would hide its sample.
    drawn = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device="cpu")
    return (drawn if tensor.numel() > 1 else drawn.abs() + 0.5).to(tensor)


def _weighed(outputs: Outputs, weights: Outputs) -> torch.Tensor:
    """For each sample, one number that depends on all of its output."""
    zero = torch.zeros((), dtype=torch.float64)
    return torch.stack(
        [
            sum(((w.conj() * v).real.double().sum() for v, w in zip(*pair, strict=True)), zero)
            for pair in zip(outputs, weights, strict=True)
        ]
    )
