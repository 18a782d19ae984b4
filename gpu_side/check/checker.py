"""`lossfleet.check`: holds a loss or a layer against the plain loop, and times both."""

import contextlib
import dataclasses
from typing import Any

import torch

from ...protocol import seeding
from ...protocol.errors import FleetError, SampleError
from ...protocol.plans import AUTOGRAD, FINITE
from ..client.history import History
from ..inputs.call import Options
from . import causes, comparison, estimates, finite_differences, trials
from .caller import Caller
from .comparison import RoundedRuns
from .finite_differences import Line, SlopeVerdict
from .fleet_run import Gradients
from .loop import Loop, LoopRun
from .report import Report, listed
from .state import State

_TIMED_LOOPS = 3


def check(x: torch.nn.Module, /, *batch: Any, **shared: Any) -> Report:
    """Runs a loss or a layer on a batch, and compares it with the plain loop in this process.

    A gradient from ``grad="returned"``, a vjp, a custom ``autograd.Function`` or
    :class:`FiniteDifferences` is also compared with finite differences along random directions of
    the positional tensors that require grad, at a step that suits the noise in ``fn``. float64
    inputs make that test much sharper, and a surrogate gradient does not pass it. Tensors and
    modules may be on any device; the loop runs on the CPU. What it changes in your objects is
    undone.

    Returns:
        A printable report, with ``value_error``, ``gradient_error`` and ``speedup``. Its
        ``changed`` names the state that the loop changes and the fleet does not. It also says
        what ``compile=True`` and ``vectorize=True`` would gain, or which line prevents each, and
        how good an estimated gradient is.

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
    with contextlib.ExitStack() as cleanup, seeding.restored(), torch.enable_grad():
        # Reading a data set may change it.
        batch_state = State({"batch": batch})
        cleanup.callback(batch_state.restore)
        return _Checker(Caller(x, batch, shared, batch_state), cleanup).report()


class _Checker:
    """One run of `check`. `cleanup` ends what it opens, and undoes what it changes."""

    def __init__(self, caller: Caller, cleanup: contextlib.ExitStack) -> None:
        self._caller = caller
        self._run, finish = caller.submit()
        self._indices = range(self._run.call.count)
        self._loop = Loop(self._run, self._indices, cleanup)
        cleanup.callback(self._loop.state.restore)
        try:
            finish()
        except SampleError as error:
            causes.note_race(self._run, error)
            raise
        self._changed_by_the_fleet = self._loop.state.restore()
        self._outputs = self._run.outputs(self._indices)
        self._weights = comparison.weights_for(self._run, self._outputs)

    def report(self) -> Report:
        run, loop = self._run, self._loop
        has_looped_gradients = bool(run.wanted) and run.options.source in comparison.LOOPED_SOURCES
        loop_weights = self._weights if has_looped_gradients else None
        looped = loop.run(weights=loop_weights)
        tolerance = comparison.tolerance_of(run, looped)
        self._require_independence(looped, tolerance)
        rounded = comparison.rounded_runs(loop, looped, loop_weights, tolerance)
        report = Report(
            samples=run.call.count,
            value_error=self._value_error(looped, tolerance, rounded),
            changed=tuple(
                each for each in looped.changed if each not in self._changed_by_the_fleet
            ),
        )
        if run.wanted:
            report = self._with_gradient_checked(report, looped, tolerance, rounded)
        loop_seconds = min(loop.run(weights=loop_weights).seconds for _ in range(_TIMED_LOOPS))
        fleet_seconds, tried = trials.time_with_each_option(self._step, run.options)
        return dataclasses.replace(
            report,
            loop_seconds=loop_seconds,
            fleet_seconds=fleet_seconds,
            trials=tried,
            workers=run.workers,
        )

    def _require_independence(self, looped: LoopRun, tolerance: float) -> None:
        backwards = self._loop.run(self._indices[::-1])
        found = comparison.compare_values(backwards.outputs, looped.outputs, tolerance)
        if found.is_beyond_rounding:
            assert found.sample is not None
            raise SampleError(
                f"sample {found.sample}'s value changes with the order in which the plain loop "
                f"runs the samples (error {found.error:.1e}). Samples must be independent, but fn "
                "keeps state between them. The likely cause: "
                f"{listed(looped.changed) or causes.UNSEEN_STATE}.",
                found.sample,
            )

    def _value_error(self, looped: LoopRun, tolerance: float, rounded: RoundedRuns) -> float:
        found = comparison.compare_values(self._outputs, looped.outputs, tolerance, rounded)
        if not found.is_beyond_rounding:
            return found.error
        assert found.sample is not None
        cause = causes.of_a_difference(
            self._caller, self._run, self._loop, looped.outputs, found.sample, tolerance
        )
        raise SampleError(
            f"sample {found.sample}'s value differs between the fleet and the plain loop (error "
            f"{found.error:.1e}). The likely cause: {cause}."
            + (f" The loop also changes {listed(looped.changed)}." if looped.changed else ""),
            found.sample,
        )

    def _with_gradient_checked(
        self, report: Report, looped: LoopRun, tolerance: float, rounded: RoundedRuns
    ) -> Report:
        run, source = self._run, self._run.options.source
        gradients, errors = run.gradients(self._weights), []
        if source in comparison.LOOPED_SOURCES:
            errors.append(self._gradient_error(gradients, looped, tolerance, rounded))
        if source in estimates.RANDOM_SOURCES:
            # One such estimate is meant to be far from the gradient.
            agreement = estimates.agreement(self._caller, self._weights, gradients)
            report = dataclasses.replace(report, agreement=agreement)
        elif source != AUTOGRAD or looped.has_own_backward:
            # A wrong backward is just as wrong in the plain loop.
            lines = finite_differences.measure(self._loop, self._weights, gradients, 4 * tolerance)
            eps = None
            if source == FINITE:
                eps = estimates.better_eps(self._caller, self._loop, self._weights, lines)
            _require_right_slopes(lines, source == FINITE, eps)
            doubtful = {line.sample for line in lines if line.verdict is SlopeVerdict.INCONCLUSIVE}
            errors += [line.error for line in lines if line.sample not in doubtful]
            report = dataclasses.replace(report, inconclusive=tuple(sorted(doubtful)), eps=eps)
        return dataclasses.replace(report, gradient_error=max(errors, default=None))

    def _gradient_error(
        self, gradients: Gradients, looped: LoopRun, tolerance: float, rounded: RoundedRuns
    ) -> float:
        found = comparison.compare_gradients(
            self._run, gradients, looped.gradients, tolerance, rounded
        )
        if not found.is_beyond_rounding:
            return found.error
        where = "" if found.sample is None else f" in sample {found.sample}"
        text = (
            f"the gradient of the input of shape {found.shape} differs between the fleet and the "
            f"plain loop{where} (error {found.error:.1e}). Does fn's backward keep state, or read "
            "what another sample's forward has changed? Does fn call backward() itself?"
        )
        raise FleetError(text) if found.sample is None else SampleError(text, found.sample)

    def _step(self, options: Options, history: History) -> None:
        """One call on the fleet, with backward wherever the loop has one."""
        # A loss would compute its estimate along with its value.
        with torch.set_grad_enabled(options.source in comparison.LOOPED_SOURCES):
            run = self._caller.run(options, history)
        if run.wanted:
            run.gradients(self._weights)


def _require_right_slopes(lines: list[Line], is_estimated: bool, eps: float | None) -> None:
    wrong = [line for line in lines if line.verdict is SlopeVerdict.WRONG]
    if not wrong:
        return
    line = max(wrong, key=lambda each: each.error)
    advice = (
        "A surrogate gradient, or a deliberate detach, fails this test by design. If fn calls an "
        "iterative solver, try a tighter tolerance."
    )
    if eps:
        advice = f"The estimator's step does not suit fn: pass FiniteDifferences(eps={eps:g})."
    elif is_estimated:
        advice = (
            "No eps that was tried suits fn. Make its values more precise, or smooth it with "
            "Perturbed."
        )
    raise SampleError(
        f"sample {line.sample}'s gradient is wrong: along a random direction it gives a slope of "
        f"{line.claimed:.6g}, but fn's values give {line.measured:.6g}. {advice}",
        line.sample,
    )
