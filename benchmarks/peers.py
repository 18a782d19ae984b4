"""Forward plus backward of a per-sample loss, for lossfleet and everything it stands beside."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from . import workloads
from .calibration import sized
from .processes import Team, idle_percent
from .race import CONTENDERS, PROCESS_PEERS, ROUNDS, line_up, race, speed, standing
from .results import LEVEL, Figure, Options, Result
from .workloads import Integration, Loss

NAMES = (
    *(
        "demo-few",
        "tiny-few",
        "demo",
        "tiny",
        "tiny-returned",
        "tiny-other",
        "fine",
        "skewed",
        "sequential",
    ),
    *("large", "large-returned", "large-other"),
)
# Targets for speed over Pool. It runs one backward pass for a chunk, and guards no sample.
OVER_POOL = {"tiny": 0.6, "tiny-returned": 0.6, "tiny-other": 0.6, "fine": LEVEL}
LARGE_ROUNDS = 6
RETURNED: dict[str, Any] = {
    "function": "benchmarks.losses:squared_error_returned",
    "grad": "returned",
}


class Case(NamedTuple):
    description: str
    workload: Loss
    over_peer: float | None = (
        None  # targets: speed over the fastest process peer, percent of the ceiling
    )
    of_ceiling: float | None = None
    rounds: int = ROUNDS


def cases(options: Options) -> dict[str, Case]:
    from soft_dtw import BATCH, HORIZON

    size, mebibytes = options.size, options.size(64, 4)
    demo = Loss(
        function="soft_dtw:soft_dtw",
        grad="returned",
        shared={"gamma": 0.1},
        samples=BATCH,
        shape=(size(HORIZON, 8),),
    )
    images = Loss(samples=size(256, 8), shape=(3, 64, 64))
    few = 2 * options.workers
    return {
        "demo-few": Case(
            "2 samples a worker of soft-DTW in numba", replace(demo, samples=few), LEVEL
        ),
        "tiny-few": Case("2 samples a worker of 100 floats, squared error", Loss(samples=few)),
        "demo": Case(f"{BATCH} samples of soft-DTW in numba, horizon {HORIZON}", demo, 1, 90),
        "tiny": Case("32 samples of 100 floats, squared error by autograd", Loss()),
        "tiny-returned": Case("tiny, with a returned gradient", Loss(**RETURNED)),
        "tiny-other": Case("128 samples of 4 x 8 floats", Loss(samples=128, shape=(4, 8))),
        "fine": Case(
            "64 samples of about 0.15 ms in pure Python",
            sized(lambda n: Integration(samples=64, median_steps=n), 1000, 64 * 0.15, options),
        ),
        "skewed": Case(
            "32 samples of log-normal cost, mean 2.5 ms, in pure Python",
            sized(lambda n: Integration(median_steps=n, sigma=1), 10_000, 32 * 2.5, options),
            1.05,
        ),
        "sequential": Case(
            "32 samples of a 100-step torch recurrence", workloads.sequential(size(100, 2)), 1, 95
        ),
        "large": Case(
            "64 MiB in 32 samples, squared error by autograd",
            workloads.large(mebibytes),
            2,
            rounds=LARGE_ROUNDS,
        ),
        "large-returned": Case(
            "large, with a returned gradient",
            workloads.large(mebibytes, **RETURNED),
            2,
            rounds=LARGE_ROUNDS,
        ),
        "large-other": Case(
            "256 images of 3 x 64 x 64 and as many targets", images, LEVEL, rounds=LARGE_ROUNDS
        ),
    }


def run(names: list[str], options: Options) -> Iterator[Result]:
    known = cases(options)
    with line_up([name for name in CONTENDERS if name != "ddp"], options) as teams:
        absent = [name for name in PROCESS_PEERS if name not in teams]
        caveat = f"; without {', '.join(absent)}" if absent else ""
        for name in names:
            case = known[name]
            timings = race(teams, case.workload, options, case.rounds)
            present = [peer for peer in PROCESS_PEERS if peer in timings]
            fastest = min(present, key=lambda peer: timings[peer].median_ms, default=None)
            measure = f"speed over the fastest process peer ({fastest or 'none'}{caveat})"
            lead = Figure(measure, speed(timings, fastest), "x", case.over_peer)
            figures = [lead, *standing(timings, case.of_ceiling)]
            if name in OVER_POOL:
                figures.append(
                    Figure("speed over Pool", speed(timings, "pool"), "x", OVER_POOL[name])
                )
            yield Result(name, case.description, figures, timings)
        if (idle := _idle(teams, options)).figures:
            yield idle


def _idle(teams: dict[str, Team], options: Options) -> Result:
    figures = []
    for name, team in teams.items():
        if name in PROCESS_PEERS or name == "lossfleet":
            with team.turn():
                time.sleep(0 if options.quick else 0.2)  # overdue timers fire first
                used = idle_percent(team.processes(), options.size(1000, 50) / 1000)
            figures.append(Figure(f"share of a core, {name}", used, "%"))
    description = "what each pool uses between calls; it is stopped while another is timed"
    return Result("between-calls", description, figures)
