"""How a fleet's time and memory change when its job grows tenfold."""

import time
from collections.abc import Iterator
from dataclasses import replace

from . import growing, workloads
from .contender import Lossfleet
from .growing import Job
from .peers import RETURNED
from .processes import DEADLINE, Team, memory_mb
from .race import Entrant, enter, interleave, launch
from .results import FLAT_MB, Figure, Options, Result, Timing
from .workloads import Loss, WholeModel, Workload

Pair = tuple[Workload | Job, Workload | Job]

LINEAR = 11  # times the cost, at ten times the size
ROUNDS = 7
SECONDS = 5  # after which no round starts, so a cost that explodes is timed once

# Too little memory to measure: the job, its smaller size, and what the size counts.
TIMED = {
    "more-calls": (growing.calls_in_flight, 500, "calls in flight"),
    "more-tensors": (
        growing.tensors_in_a_sample,
        300,
        "tensors in a sample that returns gradients",
    ),
    "more-modules": (growing.shared_modules, 100, "shared modules, each used by two samples"),
    "more-nesting": (growing.nested_tuple, 2, "levels of a tuple that holds the one below twice"),
}
# Memory should hardly grow. Also what might pile up, its megabytes, and how many of it may.
PILES = {
    "more-sums": (
        (growing.ordered_sums, 50, "samples of a deterministic sum behind one slow sample"),
        ("copies of the weights' gradient", 4 * growing.WEIGHTS / 1e6, 25),
    ),
    "more-errors": (
        (growing.caught_errors, 8, "caught errors, with the cycle collector off"),
        ("batches", growing.BATCH_MB, 8),
    ),
}
NAMES = (*TIMED, *PILES, "more-samples", "more-bytes", "model-growth")


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    # Where memory counts, trainers and fleets are fresh, so that none inherits buffers.
    together = [name for name in names if name in TIMED or options.quick]
    for group in filter(None, [together, *([name] for name in names if name not in together)]):
        with launch({"1x": Lossfleet, "10x": Lossfleet}, options.workers) as teams:
            for name in group:
                measure = _time if name in TIMED else _pile if name in PILES else _time_and_memory
                yield measure(name, teams, options)


def _jobs(build: growing.Build, size: int, counts: str, options: Options) -> tuple[str, Pair]:
    small = options.size(size, 1)
    return f"{size:,} and {10 * size:,} {counts}", (Job(build, small), Job(build, 10 * small))


def _time(name: str, teams: dict[str, Team], options: Options) -> Result:
    description, (small, big) = _jobs(*TIMED[name], options)
    # Both sides warm up on the smaller job, since one step of the larger may take very long.
    for team in teams.values():
        enter(team, small, options)
    with teams["10x"].turn():
        teams["10x"].call("load", big)
    timings = _rounds(teams, options)
    return Result(name, description, [_time_figure(timings)], timings)


def _pile(name: str, teams: dict[str, Team], options: Options) -> Result:
    job, (things, megabytes, most) = PILES[name]
    description, pair = _jobs(*job, options)
    before, after = _peaks(teams, pair, 1, options)
    held = Figure(f"the larger peak, in {things}", after / megabytes, "x", at_most=most)
    return Result(name, description, [*_memory_figures(before, after), held])


def _time_and_memory(name: str, teams: dict[str, Team], options: Options) -> Result:
    description, small = {
        # The cheapest loss, so that computation does not hide what the bookkeeping costs.
        "more-samples": (
            "10,000 and 100,000 samples of 100 floats",
            Loss(samples=options.size(10_000, 20), **RETURNED),
        ),
        "more-bytes": ("batches of 64 and 640 MiB", workloads.large(options.size(64, 2))),
        "model-growth": (
            "the model on 64 and 640 samples; a gradient kept for each would add 230 MB",
            WholeModel(samples=options.size(64, 2)),
        ),
    }[name]
    pair = small, replace(small, samples=10 * small.samples)
    before, after = _peaks(teams, pair, 2, options)
    timings = _rounds(teams, options)  # loaded and warm by now
    figures = [_time_figure(timings), *_memory_figures(before, after)]
    if name == "model-growth":
        figures.append(Figure("rise in that peak", after - before, "MB", at_most=FLAT_MB))
    return Result(name, description, figures, timings)


def _time_figure(timings: dict[str, Timing]) -> Figure:
    ratio = timings["10x"].median_ms / timings["1x"].median_ms
    return Figure("time, ten times the work over one", ratio, "x", at_most=LINEAR)


def _memory_figures(before: float, after: float) -> list[Figure]:
    ratio = after / before if before > 0 else None
    return [
        Figure("peak memory above an idle fleet, 1x", before, "MB"),
        Figure("peak memory above an idle fleet, 10x", after, "MB"),
        Figure("memory, ten times the work over one", ratio, "x", at_most=LINEAR),
    ]


def _rounds(teams: dict[str, Team], options: Options) -> dict[str, Timing]:
    entrants = {side: Entrant(team) for side, team in teams.items()}
    return interleave(entrants, options.laps(ROUNDS), DEADLINE if options.rounds else SECONDS)


def _peaks(teams: dict[str, Team], pair: Pair, steps: int, options: Options) -> list[float]:
    # Both are warm before either is measured: a new process takes a part of shared pages.
    for team in teams.values():
        enter(team, Loss(), options)
    return [_peak_mb(team, job, steps) for team, job in zip(teams.values(), pair, strict=True)]


def _peak_mb(team: Team, workload: Workload | Job, steps: int) -> float:
    """The rise in memory of the trainer and its fleet, inputs included.

    Polling takes a core, so these steps are not timed.
    """
    with team.turn():
        team.call("load", workload)
        processes = team.processes()
        peak = idle = memory_mb(processes)
        team.send("run", range(steps), {})
        done, deadline = False, time.monotonic() + DEADLINE
        while not done and time.monotonic() < deadline:
            done = team.answered(0.01)
            peak = max(peak, memory_mb(processes))
        team.receive()
    return peak - idle
