"""``audit=True``: a few calls also run one sample in the trainer, and a difference warns."""

import contextlib
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass

from ...protocol.torch_internals import parametrize_cache
from ..autograd.result import Forward
from ..client.client import Client
from ..client.history import keep_latest
from ..client.request import Request
from ..client.surroundings import set_aside_surroundings
from ..inputs import user_warnings
from ..inputs.handles import Handle
from . import comparison
from .fleet_run import FleetRun
from .loop import Loop, roots_of
from .state import State

_EVERY = 256  # calls, once the doubling has reached this
# An audit that finds no sample, or no values as submitted, waits for the next call. Remembering
# the values costs a copy of them, so after this many calls it waits for the schedule.
_TRIES = 8
_REMEMBERED_FUNCTIONS = 1024


@dataclass
class _Progress:
    """How far the audit of one function on one fleet has come."""

    calls: int = 0
    tries_left: int = 0  # the calls that may yet take up the audit that is due
    is_due: bool = False
    has_ended: bool = False  # with a warning


# By fleet, and then by the function's code.
_RECORDS = weakref.WeakKeyDictionary[Client, dict[Hashable, _Progress]]()
# An audit puts stand-ins in the place of tensors, which another must not take for the originals.
_TURN = threading.RLock()


def audit_if_due(
    forward: Forward, request: Request, code: Hashable, is_deferred: bool
) -> "Audit | None":
    """Counts a call that is being submitted. `code` is equal for functions that count together."""
    records = _RECORDS.setdefault(forward.client, {})
    if not (record := records.get(code)):
        keep_latest(records, code, record := _Progress(), _REMEMBERED_FUNCTIONS)
    record.calls += 1
    if record.calls.bit_count() == 1 or record.calls % _EVERY == 0:
        record.is_due, record.tries_left = True, _TRIES
    if not record.tries_left or record.has_ended:
        return None
    record.tries_left -= 1
    return Audit(record, FleetRun(forward, request), is_deferred)


class Audit:
    """The audit of one call. It is made at submit, and `finish` runs it when the call has ended.

    With `is_deferred`, the user's code runs between the two, and may change the inputs.
    """

    def __init__(self, record: _Progress, run: FleetRun, is_deferred: bool) -> None:
        self._record, self._run, self._number = record, run, record.calls
        self._as_submitted, self._parametrized = None, parametrize_cache()
        if is_deferred:
            roots = roots_of(run.originals) | {"items": run.originals.batch.lists}
            self._as_submitted = State(roots, run.originals.values)

    def finish(self) -> None:
        """Call this before the call's changes to buffers are written back."""
        record, run = self._record, self._run
        if record.has_ended or not record.is_due:
            return
        if obstacle := _obstacle(run):
            self._end(f"audit=True does nothing for {run.call.name}: {obstacle}.")
            return
        succeeded = run.succeeded()
        if not succeeded or self._values_are_gone():
            return
        record.is_due, record.tries_left = False, 0
        index = succeeded[run.seed % len(succeeded)]
        where = f"call {self._number} of {run.call.name}, sample {index}"
        try:
            with _TURN, set_aside_surroundings(), contextlib.ExitStack() as handles:
                found = _difference(run, Loop(run, [index], handles), index, succeeded)
        except Exception as error:
            found = f"it succeeded on a worker, but in the trainer it raised {error!r}"
        if found:
            self._end(
                f"the fleet differs from the plain loop in {where}: {found}. Run lossfleet.check "
                "on this call for the likely cause. The audit stops here."
            )

    def _values_are_gone(self) -> bool:
        # The end of `parametrize.cached()` puts a new cache in the place of the old.
        if self._parametrized is not parametrize_cache():
            return True
        return bool(self._as_submitted and self._as_submitted.has_changed())

    def _end(self, warning: str) -> None:
        self._record.has_ended = True
        user_warnings.warn(warning)


def _obstacle(run: FleetRun) -> str | None:
    """Why the trainer cannot run this call's samples, if it cannot."""
    given = run.originals
    if isinstance(given.fn, str) or isinstance(given.vjp, str):
        return "a function that is given by name is imported on the workers alone"
    if run.uses_per_worker:
        return "it uses per_worker, whose object is built on the workers alone"
    among_keywords = {each for each in given.keywords.values() if isinstance(each, Handle)}
    if not among_keywords.issuperset(run.handles):
        return "it holds a handle from fleet.share elsewhere than in a keyword"
    return None


def _difference(run: FleetRun, loop: Loop, index: int, succeeded: list[int]) -> str | None:
    """Words what differs in that sample, if anything does."""
    # A few other samples say what size of value is usual.
    outputs = run.outputs([index, *succeeded[:4]])
    weights = gradients = None
    if run.wanted and run.options.source in comparison.LOOPED_SOURCES:
        weights = comparison.weights_for(run, {index: outputs[index]})
        gradients = run.gradients_of_one(index, weights[index])
    weights = None if gradients is None else weights
    looped = loop.run(weights=weights)
    tolerance = comparison.tolerance_of(run, looped)
    rounded = comparison.rounded_runs(loop, looped, weights, tolerance)
    value = comparison.compare_values(outputs, looped.outputs, tolerance, rounded)
    if value.is_beyond_rounding:
        numbers = ""
        if [each.numel() for each in (*outputs[index], *looped.outputs[index])] == [1, 1]:
            ours, theirs = outputs[index][0].item(), looped.outputs[index][0].item()
            numbers = f" ({ours:.6g} on the worker, {theirs:.6g} in the trainer)"
        return f"its value has a relative error of {value.error:.1e}{numbers}"
    if gradients is None:
        return None
    gradient = comparison.compare_gradients(run, gradients, looped.gradients, tolerance, rounded)
    if not gradient.is_beyond_rounding:
        return None
    whose = "a shared tensor" if gradient.sample is None else "the input"
    return (
        f"the gradient of {whose} of shape {gradient.shape} has a relative error of "
        f"{gradient.error:.1e}"
    )
