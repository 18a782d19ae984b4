"""Forms of a call that must all be fast: on many workers, on busy cores, and built in the loop."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import replace

from . import workloads
from .contender import Lossfleet
from .processes import Team
from .race import launch, line_up, race, speed
from .results import LEVEL, Figure, Options, Result
from .workloads import Loss, Ragged, WholeModel

# Samples that wait let a few cores stand for many.
WAITING = workloads.waiting(128, 0.002)
CROWD = {
    "crowd-function": ("a plain function", WAITING, LEVEL),
    "crowd-object": ("a callable object", workloads.waiting(128, 0.002, "waiting_object"), LEVEL),
    "crowd-guarded": (
        "with a timeout and skipping, which Pool goes without",
        replace(WAITING, guards={"timeout": 60, "on_error": "skip"}),
        LEVEL,
    ),
    "crowd-ragged": (
        "a ragged list",
        Ragged(function=WAITING.function, samples=WAITING.samples, shared=WAITING.shared),
        0.8,
    ),
    "crowd-slow": ("a plain function", workloads.waiting(256, 0.05), LEVEL),
}
REBUILT = {
    "rebuilt-function": ("tiny, from the same function", Loss(built="function")),
    "rebuilt-lambda": ("tiny, from a new lambda", Loss(built="lambda")),
    "rebuilt-model": (
        "8 short samples of the model, from a new lambda",
        WholeModel(samples=8, length=2, built="lambda"),
    ),
}
NAMES = (*CROWD, "crowd-cpu", "sixteen", "spinning", *REBUILT)
REBUILT_ROUNDS = 24  # the differences are small, and the steps short


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    if crowded := [name for name in names if name.startswith("crowd-")]:
        yield from _crowd(crowded, options)
    if "sixteen" in names:
        yield _sixteen(options)
    if "spinning" in names:
        yield _spinning(options)
    if rebuilt := [name for name in names if name in REBUILT]:
        yield from _rebuilt(rebuilt, options)


def _crowd(names: list[str], options: Options) -> Iterator[Result]:
    with line_up(["pool", "lossfleet"], replace(options, workers=options.size(64, 8))) as teams:
        for name in (name for name in names if name in CROWD):
            form, workload, target = CROWD[name]
            timings = race(teams, workload, options)
            figure = Figure("speed over Pool", speed(timings, "pool"), "x", target)
            samples = (
                f"{workload.samples} samples that wait {1000 * workload.shared['seconds']:g} ms"
            )
            yield Result(name, f"64 workers, {samples}; {form}", [figure], timings)
        if "crowd-cpu" in names:
            yield _trainer_cpu(teams["lossfleet"], options)


def _trainer_cpu(crowd: Team, options: Options) -> Result:
    with launch({"4 workers": Lossfleet}, 4) as teams:
        timings = race({**teams, "64 workers": crowd}, WAITING, options)
    few, many = (timing.cpu_ms for timing in timings.values())
    figures = [
        Figure("the trainer's CPU time, 4 workers", few, "ms"),
        Figure("the trainer's CPU time, 64 workers", many, "ms"),
        Figure("64 workers over 4", many / few, "x", at_most=1.5),
    ]
    description = "what the call with a plain function costs the trainer, all its threads"
    return Result("crowd-cpu", description, figures, timings)


def _sixteen(options: Options) -> Result:
    """The usual batch on the usual machine, with a solver that lossfleet cannot shorten."""
    with line_up(["pool", "lossfleet"], replace(options, workers=options.size(16, 2))) as teams:
        timings = race(teams, workloads.waiting(options.size(32, 4), 0.02), options)
    figure = Figure("speed over Pool", speed(timings, "pool"), "x", LEVEL)
    return Result("sixteen", "16 workers, 32 samples that wait 20 ms", [figure], timings)


@contextlib.contextmanager
def _spin() -> Iterator[None]:
    """Wait as OpenMP and torch RPC do: always ready to run, and always giving way."""

    def forever() -> None:
        while True:
            os.sched_yield()

    threading.Thread(target=forever, daemon=True).start()
    yield


def _spinning(options: Options) -> Result:
    workload, cores = workloads.sequential(options.size(100, 2)), len(os.sched_getaffinity(0))
    with line_up(["pool", "lossfleet"], options) as teams, Team(*[_spin] * cores):
        timings = race(teams, workload, options)
    figure = Figure("speed over Pool", speed(timings, "pool"), "x", LEVEL)
    description = "the sequential loss, beside one process a core that spins with sched_yield"
    return Result("spinning", description, [figure], timings)


def _rebuilt(names: list[str], options: Options) -> Iterator[Result]:
    with launch({"kept": Lossfleet, "rebuilt": Lossfleet}, options.workers) as teams:
        for name in names:
            form, workload = REBUILT[name]
            sides = {"kept": replace(workload, built="once"), "rebuilt": workload}
            timings = race(teams, sides, options, REBUILT_ROUNDS)
            ratio = timings["kept"].median_ms / timings["rebuilt"].median_ms
            figure = Figure("speed over a kept criterion", ratio, "x", LEVEL)
            yield Result(name, f"a criterion built in every step; {form}", [figure], timings)
