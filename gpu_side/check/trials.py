"""Times a loss or layer as it is, and with each option that might make it faster.

To try another option, add a row to `_OPTIONS`.
"""

import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...protocol.errors import FleetError
from ...protocol.plans import AUTOGRAD
from ...protocol.work import COMPARED, NEEDS_NUMBA, NEW, UNIQUE, WAITING
from ..client.compiling import DETERMINISTIC
from ..client.history import History
from ..inputs.call import Options
from .report import Trial

_TIMED_STEPS = 3
_MOST_WARMING_STEPS = 20
_NOTHING_RECURS = (
    "most of them differ from all others in a shape, a Python value, a NumPy array or a number "
    "taken from a tensor. Only what recurs tens of times in a run gets a tape"
)

# Runs the call, with its backward, under those options and with that history.
Step = Callable[[Options, History], object]


class _Option(NamedTuple):
    """A flag of `Options`. It needs autograd, and excludes the others."""

    name: str
    without_it: str  # what the samples do where the option cannot serve them
    obstacle: Callable[[History], str]  # why that is so, after some calls; or ""
    is_warming: Callable[[History], bool] = lambda history: False


def _obstacle_to_compiling(history: History) -> str:
    if torch.are_deterministic_algorithms_enabled():
        return DETERMINISTIC
    states = [each.compiling for each in history.requests.values()]
    if causes := [each.cause for each in states if each.cause]:
        return causes[0]
    # A trial repeats one batch, so even a tape that fits only its own sample is replayed.
    is_unique = any(each.not_replayed.get(UNIQUE, 0) > max(1, each.replayed) for each in states)
    return _NOTHING_RECURS if is_unique else ""


def _is_recording(history: History) -> bool:
    states = [each.compiling for each in history.requests.values() if not each.compiling.cause]
    return any(each.not_replayed.keys() & {NEW, WAITING, COMPARED} for each in states)


def _obstacle_to_vectorizing(history: History) -> str:
    return history.vectorizing.cause if history.vectorizing else ""


_OPTIONS = (
    _Option("compile", "run as they are", _obstacle_to_compiling, _is_recording),
    _Option("vectorize", "run one at a time", _obstacle_to_vectorizing),
)


def time_with_each_option(step: Step, options: Options) -> tuple[float, tuple[Trial, ...]]:
    """The seconds of a step as it is, and a trial for the option that is set, or for each."""
    for option in _OPTIONS:
        if getattr(options, option.name):
            seconds, history = _timed(step, options, option)
            return seconds, (Trial(option.name, None, option.obstacle(history), option.without_it),)
    trials = tuple(_try(step, options, each) for each in _OPTIONS if options.source == AUTOGRAD)
    return _timed(step, options, None)[0], trials


def _try(step: Step, options: Options, option: _Option) -> Trial:
    flag: dict[str, Any] = {option.name: True}
    try:
        seconds, history = _timed(step, dataclasses.replace(options, **flag), option)
    except FleetError as error:
        if NEEDS_NUMBA not in str(error):
            raise
        return Trial(option.name, None, NEEDS_NUMBA, "cannot run")
    return Trial(option.name, seconds, option.obstacle(history), option.without_it)


def _timed(step: Step, options: Options, option: _Option | None) -> tuple[float, History]:
    """The best of a few steps. What they learn of this batch never reaches the user's own calls."""
    history, times = History(records_at_once=True), []
    with warnings.catch_warnings(record=True, action="always"):
        for _ in range(_MOST_WARMING_STEPS):
            step(options, history)
            if not (option and option.is_warming(history)):
                break
        for _ in range(_TIMED_STEPS):
            began = time.perf_counter()
            step(options, history)
            times.append(time.perf_counter() - began)
    return min(times), history
