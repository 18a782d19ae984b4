"""Holds a loss or a layer against the plain loop, and its gradient against finite differences."""

import contextlib
import dataclasses
import functools
import time
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...protocol import seeding
from ...protocol.errors import FleetError, SampleError
from ...protocol.plans import AUTOGRAD, RETURNED, SPSA
from ..client import inline
from ..client.client import Client
from ..client.history import History
from ..inputs.call import Options
from ..inputs.code.capture import Capture
from ..inputs.handles import Handle
from ..inputs.parts import Store
from .finite_differences import has_own_backward, slope_error
from .loop import Loop, Outputs, flatten, map_tensors, on_the_cpu
from .report import Report, listed
from .state import State
from .tolerances import difference, largest, random_like, tolerance_for, weighed

_DIRECTIONS = 3
_TIMINGS = 3

_UNSEEN = "a generator made with no seed, the clock, a cache, or state inside a library"
_OF_THE_PROCESS = (
    "fn reads something that only this process has: a setting made by a module's top-level "
    "statements, a patch, a registry, or its process id. Repeat the set-up with initializer="
)
_OF_THE_COPY = (
    "the copy of an object that fn uses is not like the original: its pickle drops some state, or "
    "fn relies on its id or on memory that two arrays share. Build it with fleet.per_worker"
)


def check(x: torch.nn.Module, /, *batch: Any, **shared: Any) -> Report:
    """Runs a loss or a layer on a batch, and compares it with the plain loop in this process.

    A gradient from ``grad="returned"``, a vjp or a custom ``autograd.Function`` is compared with
    finite differences along random directions of the positional tensors that require grad. float64
    inputs make that test much sharper, and a surrogate gradient fails it. Tensors and modules may
    be on any device; the loop runs on the CPU. What it changes in your objects is undone.

    Returns:
        A printable report, with ``value_error``, ``gradient_error`` and ``speedup``. Its
        ``changed`` names the state that the loop changes and the fleet does not. It also says
        what ``vectorize=True`` would gain, or which line prevents that.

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
    with contextlib.ExitStack() as stack, torch.enable_grad():
        return _Checker(x, _cut_from_their_graph(batch), shared, stack).report()


def _cut_from_their_graph(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """One argument may have been computed from another, but each must be moved alone."""
    leaves: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def cut(value: Any) -> Any:
        if getattr(value, "is_nested", False):
            return tuple(map(cut, value.unbind()))
        if not getattr(value, "requires_grad", False):
            return value
        return leaves.setdefault(id(value), (value, value.detach().requires_grad_()))[1]

    return tuple(map_tensors(batch, cut))


def _tensors_in(value: Any, store: Store) -> list[torch.Tensor]:
    """Wherever they hide."""
    capture = Capture(store)
    # A data set need not pickle. If anything else does not, the call itself will say so.
    with contextlib.suppress(TypeError, ValueError):
        capture.tree(value, "")
        capture.program()
    return [each for each in capture.tensors.values() if isinstance(each, torch.Tensor)]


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
        self, x: Any, batch: Sequence[Any], shared: dict[str, Any], stack: contextlib.ExitStack
    ) -> None:
        self._x, self._batch, self._shared, self._source = x, batch, shared, x.options.source
        self._store = x.fleet._running().store
        arguments = {f"argument {at}": each for at, each in enumerate(batch)}
        positional = State(arguments, _tensors_in(batch, self._store)).tensors
        self._movable = set(map(id, positional))
        self._roots = {**shared, "fn": x.fn, "grad": x.vjp, **arguments}
        hidden = _tensors_in([shared, x.fn, x.vjp], self._store)
        self._state = State(self._roots, positional + hidden)
        stack.callback(self._state.restore)
        self._tensors = self._state.tensors
        self._trainable = [tensor for tensor in self._tensors if tensor.requires_grad]
        self._fn, self._keywords = _without_handles(x, shared, stack)

    def report(self) -> Report:
        x, outside = self._x, self._state
        with on_the_cpu(self._tensors):
            self._state = State(self._roots, self._tensors)
            self._loop = Loop(
                self._fn, x.options, self._batch, self._keywords, self._state, self._store
            )
            try:
                samples, value_error, gradient_error, changed = self._compare()
                looped = self._timed(lambda: self._loop.run(afresh=False))
            finally:
                self._state.restore()
        self._state = outside
        fleet, obstacle = self._timed_call(x.options)
        vectorized = None
        if self._source == AUTOGRAD and not x.options.vectorize:
            vectorized, obstacle = self._timed_call(dataclasses.replace(x.options, vectorize=True))
        return Report(
            samples, value_error, gradient_error, looped, fleet, changed, vectorized, obstacle
        )

    def _compare(self) -> tuple[int, float, float | None, tuple[str, ...]]:
        ours = self._apart(self._x.fleet, self._x.fn, self._shared)
        if not ours:
            raise ValueError("check needs a batch with at least one sample.")
        by_the_fleet, theirs = set(self._state.restore()), self._loop.run()
        tolerance = tolerance_for([*self._tensors, *ours[0]])
        generator = torch.Generator().manual_seed(0)
        weights = [[random_like(tensor, generator) for tensor in output] for output in ours]
        value_error, index = _worst(ours, theirs, tolerance)
        # Before the restore: backward may read what forward has left on the user's objects.
        is_due = self._source == AUTOGRAD and index is None
        expected = self._gradients(theirs, weights) if is_due else []
        changed = tuple(self._state.restore())
        error, moved = _worst(self._loop.run(backwards=True), theirs, tolerance)
        self._state.restore()
        if moved is not None:
            raise SampleError(
                f"sample {moved}'s value changes with the order in which the plain loop runs the "
                f"samples (error {error:.1e}). Samples must be independent, but fn keeps state "
                f"between them. The likely cause: {listed(changed) or _UNSEEN}.",
                moved,
            )
        if index is not None:
            raise SampleError(
                f"sample {index}'s value differs between the fleet and the plain loop (error "
                f"{value_error:.1e}). The likely cause: {self._cause(theirs, tolerance)}."
                + (f" The loop also changes {listed(changed)}." if changed else ""),
                index,
            )
        errors = []
        # One SPSA estimate is meant to be far from the gradient.
        if self._trainable and self._source != SPSA:
            pairs = list(zip(self._trainable, self._gradients(ours, weights), strict=True))
            if self._source == AUTOGRAD:
                errors.append(_compare_gradients([each for _, each in pairs], expected, tolerance))
                # A wrong backward is just as wrong in the plain loop.
                movable = self._movable if has_own_backward(theirs) else ()
                pairs = [pair for pair in pairs if id(pair[0]) in movable]
            for _ in range(_DIRECTIONS if pairs else 0):
                inputs, found = map(list, zip(*pairs, strict=True))
                errors.append(
                    slope_error(self._loop, inputs, found, weights, generator, 4 * tolerance)
                )
                self._state.restore()
        lost = tuple(path for path in changed if path not in by_the_fleet)
        return len(ours), value_error, max(errors, default=None), lost

    def _apart(self, fleet: Any, fn: Any, shared: dict[str, Any]) -> Outputs:
        x = self._x
        apart = dataclasses.replace(x.options, reduction="none", stack=False, skip=False)
        return list(map(flatten, self._call(type(x)(fleet, fn, apart, x.vjp), shared)))

    def _call(self, x: Any, shared: dict[str, Any]) -> Any:
        with seeding.restored():
            result = x(*self._batch, **shared)
        return result[0] if x.options.has_aux else result

    def _cause(self, theirs: Outputs, tolerance: float) -> str:
        """`workers=0` makes the same copies as any fleet, but runs them in this process."""
        client = Client(inline.Inline(1), 0)
        try:
            here = types.SimpleNamespace(_running=lambda: client)
            _, index = _worst(self._apart(here, self._fn, self._keywords), theirs, tolerance)
        except (FleetError, TypeError, ValueError):  # such as for what a handle stands for
            return f"{_OF_THE_PROCESS}. Or {_OF_THE_COPY}"
        finally:
            client.close()
        return _OF_THE_PROCESS if index is None else _OF_THE_COPY

    def _gradients(self, outputs: Outputs, weights: Outputs) -> list[torch.Tensor]:
        total = weighed(outputs, weights).sum()
        if not (total.requires_grad and self._trainable):
            return list(map(torch.zeros_like, self._trainable))
        found = torch.autograd.grad(
            total, self._trainable, retain_graph=True, materialize_grads=True
        )
        return [gradient.to_dense() for gradient in found]

    def _timed_call(self, options: Options) -> tuple[float, str | None]:
        """With the tensors on their own devices. The text says what prevents vectorizing."""
        x = type(self._x)(self._x.fleet, self._x.fn, options, self._x.vjp)
        # What it learns from this batch must not reach the user's own calls.
        x.history = History()
        with warnings.catch_warnings(record=True, action="always") as caught:
            seconds = self._timed(lambda: self._call(x, self._shared))
        causes = (str(each.message).partition("one at a time: ")[2] for each in caught)
        return seconds, next(filter(None, causes), None)

    def _timed(self, run: Callable[[], Any]) -> float:
        """The best of a few runs, with warm caches, and backward wherever the loop has one."""
        times = []
        for _ in range(1 + _TIMINGS):
            began = time.perf_counter()
            with torch.set_grad_enabled(self._source in (AUTOGRAD, RETURNED)):
                outputs = [tensor.sum().real for tensor in flatten(run()) if tensor.requires_grad]
            if outputs and self._trainable:
                torch.autograd.grad(outputs, self._trainable, retain_graph=True, allow_unused=True)
            times.append(time.perf_counter() - began)
        return min(times)


def _worst(found: Outputs, expected: Outputs, tolerance: float) -> tuple[float, int | None]:
    """The error of the first sample beyond the tolerance, and its index; or else the largest."""
    errors = [
        max(map(difference, ours, theirs), default=0.0) if len(ours) == len(theirs) else 1.0
        for ours, theirs in zip(found, expected, strict=True)
    ]
    beyond = ((error, index) for index, error in enumerate(errors) if error > tolerance)
    return next(beyond, (max(errors), None))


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
