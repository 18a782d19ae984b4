"""Holds a loss or a layer against the plain loop, and its gradient against finite differences."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...protocol.errors import FleetError, SampleError
from ...protocol.work import AUTOGRAD, RETURNED, SPSA
from ..client import inline
from ..inputs.call import Options
from ..inputs.capture import Capture
from ..inputs.handles import Handle
from .finite_differences import has_own_backward, slope_error
from .loop import Loop, Outputs, arrays_in, flatten, map_tensors
from .tolerances import difference, largest, random_like, tolerance_for, weighed

_DIRECTIONS = 3
_TIMINGS = 3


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
        gradient = "not checked (no input requires grad, or SPSA estimates it)"
        if self.gradient_error is not None:
            gradient = f"{self.gradient_error:.1e}"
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


def check(x: torch.nn.Module, /, *batch: Any, **shared: Any) -> Report:
    """Runs a loss or a layer on a batch, and compares it with the plain loop in this process.

    A gradient from ``grad="returned"``, a vjp or a custom ``autograd.Function`` is compared with
    finite differences along random directions of the positional tensors that require grad. float64
    inputs make that test much sharper, and a surrogate gradient fails it. No ``.grad``, buffer or
    random generator is left changed. The modules that ``fn`` uses must be on the CPU.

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
    if not (isinstance(x, torch.nn.Module) and isinstance(vars(x).get("options"), Options)):
        raise TypeError("check takes what fleet.loss or fleet.layer returned, and then a batch.")
    return _check(x, batch, shared)


def _check(x: Any, batch: tuple[Any, ...], shared: dict[str, Any]) -> Report:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        batch = _cut_from_their_graph(batch)
        capture = Capture(x.fleet._running().store)
        for value, name in ((batch, "an argument"), (shared, "a keyword"), (x.fn, "fn")):
            capture.tree(value, name)
        capture.program()
        fn, keywords = _without_handles(x, shared, stack)
        loop = Loop(fn, x.options, batch, keywords, capture.modules)
        stack.callback(loop.reset)
        tensors = [each for each in capture.tensors.values() if isinstance(each, torch.Tensor)]
        return _Checker(x, batch, shared, loop, tensors).report()


def _cut_from_their_graph(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """One argument may have been computed from another, but each must be moved alone."""
    leaves = {
        id(each): each.detach().requires_grad_()
        for each in arrays_in(batch)
        if isinstance(each, torch.Tensor) and each.requires_grad
    }
    return tuple(map_tensors(batch, lambda each: leaves.get(id(each), each)))


def _without_handles(
    x: Any, shared: dict[str, Any], stack: contextlib.ExitStack
) -> tuple[Any, dict[str, Any]]:
    """fn and its keywords for the plain loop, with each handle's value built in this process."""
    fn, keywords = x.fn, shared
    if type(fn) is functools.partial and not fn.args:
        keywords, fn = fn.keywords | shared, fn.func
    opened = {
        name: stack.enter_context(inline.opened(value, x.options.numpy))
        for name, value in keywords.items()
        if isinstance(value, Handle)
    }
    return fn, keywords | opened


class _Checker:
    def __init__(
        self,
        x: Any,
        batch: Sequence[Any],
        shared: dict[str, Any],
        loop: Loop,
        tensors: list[torch.Tensor],
    ) -> None:
        """`tensors` are all that the call reads, wherever they hide."""
        self._x, self._batch, self._shared, self._loop = x, batch, shared, loop
        self._source, self._tensors = x.options.source, tensors
        self._trainable = [tensor for tensor in tensors if tensor.requires_grad]

    def report(self) -> Report:
        ours, theirs = self._on_the_fleet(), self._loop.run()
        if not ours:
            raise ValueError("check needs a batch with at least one sample.")
        tolerance = tolerance_for([*self._tensors, *ours[0]])
        _compare_values(
            self._loop.run(backwards=True),
            theirs,
            tolerance,
            "changes with the order in which the plain loop runs the samples. Samples must be "
            "independent, but fn keeps state between them: a counter, a generator, a buffer",
        )
        value_error = _compare_values(
            ours,
            theirs,
            tolerance,
            "differs between the fleet and the plain loop, so fn keeps state or reads its process",
        )
        gradient_error = self._gradient_error(ours, theirs, tolerance)
        return Report(len(ours), value_error, gradient_error, *self._times())

    def _on_the_fleet(self) -> Outputs:
        x = self._x
        apart = dataclasses.replace(x.options, reduction="none", stack=False, skip=False)
        self._loop.reset()
        return list(
            map(flatten, type(x)(x.fleet, x.fn, apart, x.vjp)(*self._batch, **self._shared))
        )

    def _gradient_error(self, ours: Outputs, theirs: Outputs, tolerance: float) -> float | None:
        # One SPSA estimate is meant to be far from the gradient.
        if not self._trainable or self._source == SPSA:
            return None
        generator = torch.Generator().manual_seed(0)
        weights = [[random_like(tensor, generator) for tensor in output] for output in ours]
        found = self._gradients(ours, weights)
        inputs, errors = self._trainable, []
        if self._source == AUTOGRAD:
            errors.append(_compare_gradients(found, self._gradients(theirs, weights), tolerance))
            # A wrong backward is just as wrong in the plain loop.
            movable = set(map(id, arrays_in(self._batch))) if has_own_backward(theirs) else ()
            found = [each for at, each in zip(inputs, found, strict=True) if id(at) in movable]
            inputs = [each for each in inputs if id(each) in movable]
        for _ in range(_DIRECTIONS if inputs else 0):
            errors.append(slope_error(self._loop, inputs, found, weights, generator, 4 * tolerance))
        return max(errors)

    def _gradients(self, outputs: Outputs, weights: Outputs) -> list[torch.Tensor]:
        total = weighed(outputs, weights).sum()
        if not total.requires_grad:
            return list(map(torch.zeros_like, self._trainable))
        found = torch.autograd.grad(
            total, self._trainable, retain_graph=True, materialize_grads=True
        )
        return [gradient.to_dense() for gradient in found]

    def _times(self) -> tuple[float, float]:
        """The loop's and the fleet's best, taking turns so that both meet the same load."""
        runs = self._loop.run, lambda: self._x(*self._batch, **self._shared)
        loop, fleet = zip(*(map(self._timed, runs) for _ in range(_TIMINGS)), strict=True)
        return min(loop), min(fleet)

    def _timed(self, run: Callable[[], Any]) -> float:
        """With backward wherever the plain loop has one."""
        self._loop.reset()
        began = time.perf_counter()
        with torch.set_grad_enabled(self._source in (AUTOGRAD, RETURNED)):
            outputs = [tensor.sum().real for tensor in flatten(run()) if tensor.requires_grad]
        if outputs and self._trainable:
            torch.autograd.grad(outputs, self._trainable, retain_graph=True, allow_unused=True)
        return time.perf_counter() - began


def _compare_values(found: Outputs, expected: Outputs, tolerance: float, otherwise: str) -> float:
    errors = [
        max(map(difference, ours, theirs), default=0.0) if len(ours) == len(theirs) else 1.0
        for ours, theirs in zip(found, expected, strict=True)
    ]
    for index, error in enumerate(errors):
        if error > tolerance:
            raise SampleError(f"sample {index}'s value {otherwise} (error {error:.1e}).", index)
    return max(errors)


def _compare_gradients(
    found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float
) -> float:
    # A gradient that is zero but for rounding is judged by the others' size.
    floor = 1e-2 * max(map(largest, expected))
    errors = [difference(*pair, floor) for pair in zip(found, expected, strict=True)]
    for gradient, error in zip(found, errors, strict=True):
        if error > tolerance:
            raise FleetError(
                f"the gradient of the input of shape {tuple(gradient.shape)} differs between the "
                f"fleet and the plain loop (error {error:.1e}). Is fn's backward random, or does "
                "it keep state?"
            )
    return max(errors)
