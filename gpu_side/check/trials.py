"""Times a loss or layer as it is, and with each option that might make it faster.

To try another option, add a row to `_OPTIONS`.
"""

import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ...protocol.plans import AUTOGRAD
from ..client.history import History
from ..inputs.call import Options
from .report import Trial

_TIMED_STEPS = 3

# Runs the call, with its backward, under those options and with that history.
Step = Callable[[Options, History], object]


class _Option(NamedTuple):
    """A flag of `Options`. It needs autograd, and excludes the others."""

    name: str
    without_it: str  # what the samples do where the option cannot serve them
    obstacle: Callable[[History], str]  # why that is so, after some calls; or ""
    warm_up_steps: int = 1


def _obstacle_to_vectorizing(history: History) -> str:
    return history.vectorizing.cause if history.vectorizing else ""


_OPTIONS = (_Option("vectorize", "run one at a time", _obstacle_to_vectorizing),)


def time_with_each_option(step: Step, options: Options) -> tuple[float, tuple[Trial, ...]]:
    """The seconds of a step as it is, and a trial for the option that is set, or for each."""
    for option in _OPTIONS:
        if getattr(options, option.name):
            seconds, history = _timed(step, options, option.warm_up_steps)
            return seconds, (Trial(option.name, None, option.obstacle(history), option.without_it),)
    trials = []
    for option in _OPTIONS if options.source == AUTOGRAD else ():
        flag: dict[str, Any] = {option.name: True}
        seconds, history = _timed(step, dataclasses.replace(options, **flag), option.warm_up_steps)
        trials.append(Trial(option.name, seconds, option.obstacle(history), option.without_it))
    return _timed(step, options, 1)[0], tuple(trials)


def _timed(step: Step, options: Options, warm_up_steps: int) -> tuple[float, History]:
    """The best of a few steps. What they learn of this batch never reaches the user's own calls."""
    history, times = History(), []
    with warnings.catch_warnings(record=True, action="always"):
        for _ in range(warm_up_steps + _TIMED_STEPS):
            began = time.perf_counter()
            step(options, history)
            times.append(time.perf_counter() - began)
    return min(times), history
