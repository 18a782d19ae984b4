"""Time contenders against each other, and check that their gradients agree.

Each contender has a trainer process of its own, so none pays for another's threads, imports or
heap. While one is timed, every process of the others is stopped. Ray, Dask and
torch RPC all use CPU when idle. A turn opens off the clock, so that overdue timers fire first.
"""

import contextlib
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from . import rivals
from .contender import Ceiling, Contender, DataParallel, Lossfleet, Record, Seat, Setting
from .processes import CONTEXT, DEADLINE, Team
from .results import Figure, Options, Timing
from .workloads import Workload

PROCESS_PEERS: dict[str, type[Contender]] = {
    "pool": rivals.Pool,
    "joblib": rivals.Joblib,
    "ray": rivals.Ray,
    "dask": rivals.Dask,
    "rpc": rivals.Rpc,
    "rpc-uv": rivals.RpcOverSockets,
}
CONTENDERS: dict[str, type[Contender]] = {
    "loop": Contender,
    "threads": rivals.Threads,
    **PROCESS_PEERS,
    "ddp": DataParallel,
    "lossfleet": Lossfleet,
    "ceiling": Ceiling,
}

ROUNDS = 10  # with every contender, each comes first once
TURN_SECONDS = 0.08  # timed, at least one step
SETTLE_SECONDS = 0.03  # untimed, at least one step
SETTLED_SECONDS = 0.5  # a step this long needs no untimed one before it
TRIAL_SECONDS = 0.3  # for each choice
TOLERANCE = 1e-3  # of the largest entry in a fingerprint


@contextlib.contextmanager
def launch(kinds: dict[str, type[Contender]], workers: int) -> Iterator[dict[str, Team]]:
    """A started team of each kind, paused until its first turn."""
    with contextlib.ExitStack() as stack:
        teams, seats = {}, {}
        for name, kind in kinds.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lf"))
            barrier = CONTEXT.Barrier(kind.ranks(workers))
            seats[name] = [Seat(workers, rank, barrier, folder) for rank in range(barrier.parties)]
            factories = (functools.partial(kind, seat) for seat in seats[name])
            teams[name] = stack.enter_context(Team(*factories))
            teams[name].send("start")
        # Each is paused once it is up, since some would spin and slow the others' start.
        starting, deadline = list(teams.values()), time.monotonic() + DEADLINE
        while starting:
            team = starting.pop(0)
            if team.answered(0.02) or time.monotonic() > deadline:
                team.receive()
                team.pause()
            else:
                starting.append(team)
        yield teams


def line_up(names: list[str], options: Options) -> AbstractContextManager[dict[str, Team]]:
    """Teams for those of the named contenders that the options select."""
    kinds = {name: CONTENDERS[name] for name in names if name in options.contenders}
    return launch(kinds, options.workers)


@dataclass
class Entrant:
    """A team with a workload loaded."""

    team: Team
    setting: Setting = field(default_factory=dict)
    runner_up: Setting | None = None
    pace: float = math.inf  # seconds a step, roughly
    fingerprints: dict[int, np.ndarray] = field(default_factory=dict)
    timed: dict[str, list[Record]] = field(default_factory=dict)  # by the setting's repr

    @property
    def settings(self) -> list[Setting]:
        return [self.setting, *([self.runner_up] if self.runner_up else [])]

    def run(self, numbers: range, setting: Setting) -> list[Record]:
        """A step lasts as long as its slowest rank."""
        steps = []
        for number, *ranks in zip(numbers, *self.team.call("run", numbers, setting), strict=True):
            seconds, cpu_seconds, fingerprints = zip(*ranks, strict=True)
            self.fingerprints[number] = sum(fingerprints)
            steps.append(Record(max(seconds), max(cpu_seconds), self.fingerprints[number]))
        return steps

    def steps_in(self, seconds: float) -> int:
        return max(1, min(200, round(seconds / self.pace)))

    def take_turn(self, first: int) -> None:
        """Time each setting, on steps numbered from ``first``."""
        with self.team.turn():
            if self.pace < SETTLED_SECONDS:
                self.run(range(first - self.steps_in(SETTLE_SECONDS), first), self.setting)
            count = self.steps_in(TURN_SECONDS / len(self.settings))
            for index, setting in enumerate(self.settings):
                numbers = range(first + index * count, first + (index + 1) * count)
                self.timed.setdefault(repr(setting), []).extend(self.run(numbers, setting))
        self.pace = self.timing(self.setting).median_ms / 1e3

    def timing(self, setting: Setting) -> Timing:
        seconds, cpu_seconds, _ = zip(*self.timed[repr(setting)], strict=True)
        cpu_ms = 1e3 * statistics.median(cpu_seconds)
        return replace(summarise(seconds), setting=setting, cpu_ms=cpu_ms)

    def keep_the_better_setting(self) -> None:
        self.setting = min(self.settings, key=lambda setting: self.timing(setting).median_ms)
        self.runner_up = None


def enter(team: Team, workload: Workload, options: Options) -> Entrant:
    """Load the workload, warm the workers up, and settle the team's choices one at a time."""
    with team.turn():
        choices = team.call("load", workload)[0]
        entrant = Entrant(team, {key: values[len(values) // 2] for key, values in choices.items()})
        steps = entrant.run(range(options.size(2, 1)), entrant.setting)
        if options.quick:
            return entrant
        entrant.pace, tried = steps[-1].seconds, []
        # The best style may depend on the chunks, so all but the last choice are tried again.
        for key, values in [*choices.items(), *list(choices.items())[:-1]]:
            tried += _trial(entrant, [{**entrant.setting, key: value} for value in values])
        if not choices:
            _trial(entrant, [{}])  # as warm as the others
    # A noisy trial must not handicap a peer, so the next best setting races too.
    others = [trial for trial in tried if trial[1] != entrant.setting]
    entrant.runner_up = min(others, key=lambda trial: trial[0])[1] if others else None
    return entrant


def _trial(entrant: Entrant, settings: list[Setting]) -> list[tuple[float, Setting]]:
    """Adopt the fastest setting, and give each one's best step. Clearly slower ones drop out."""
    trials: list[tuple[Setting, list[float]]] = [(setting, []) for setting in settings]
    began, leaders = time.monotonic(), trials
    for lap in range(1, 21):
        for setting, seconds in leaders:
            number = max(entrant.fingerprints) + 1
            seconds.append(entrant.run(range(number, number + 1), setting)[0].seconds)
        # Noise only adds time, so a setting is dropped for its best step and chosen for its median.
        trials.sort(key=lambda trial: min(trial[1]))
        leaders = [trial for trial in trials if min(trial[1]) < min(trials[0][1]) * (1 + 1 / lap)]
        if time.monotonic() - began > TRIAL_SECONDS:
            if lap > 1 or len(leaders) == 1:
                break
            leaders = leaders[:2]
    entrant.setting, seconds = min(leaders, key=lambda trial: statistics.median(trial[1]))
    entrant.pace = statistics.median(seconds)
    return [(min(seconds), setting) for setting, seconds in trials]


def interleave(
    entrants: dict[str, Entrant], rounds: int, seconds: float = math.inf
) -> dict[str, Timing]:
    """Give each entrant one turn a round, in an order that rotates.

    From half way each goes on with its better setting. No round starts after ``seconds``.
    """
    order, deadline = list(entrants.values()), time.monotonic() + seconds
    for lap in range(1, rounds + 1):
        for entrant in order:
            entrant.take_turn(1000 * lap)
            if 2 * lap >= rounds:
                entrant.keep_the_better_setting()
        order = order[1:] + order[:1]
        if time.monotonic() > deadline:
            break
    return {name: entrant.timing(entrant.setting) for name, entrant in entrants.items()}


def summarise(seconds: Sequence[float]) -> Timing:
    low, median, high = (1e3 * np.percentile(seconds, [25, 50, 75])).tolist()
    return Timing(median, (low, high), len(seconds))


def check_agreement(fingerprints: dict[str, dict[int, np.ndarray]]) -> None:
    """Raise unless each step's gradient is that of the first contender which ran that step."""
    first: dict[int, tuple[str, np.ndarray]] = {}
    for name, steps in fingerprints.items():
        for number, found in steps.items():
            other, expected = first.setdefault(number, (name, found))
            if not np.abs(found - expected).max() < TOLERANCE * np.abs(expected).max():
                raise RuntimeError(f"the gradients of {name} and {other} differ on step {number}")


def race(
    teams: dict[str, Team],
    workload: Workload | dict[str, Workload],
    options: Options,
    rounds: int = ROUNDS,
) -> dict[str, Timing]:
    """Time one workload, or one for each team where they are forms of the same computation."""
    each = workload if isinstance(workload, dict) else dict.fromkeys(teams, workload)
    entrants = {name: enter(team, each[name], options) for name, team in teams.items()}
    timings = interleave(entrants, options.laps(rounds))
    check_agreement({name: entrant.fingerprints for name, entrant in entrants.items()})
    return timings


def speed(timings: dict[str, Timing], other: str | None, scale: float = 1) -> float | None:
    """lossfleet's speed over another contender's, as a ratio of medians, if both ran."""
    if other not in timings or "lossfleet" not in timings:
        return None
    return scale * timings[other].median_ms / timings["lossfleet"].median_ms


def standing(timings: dict[str, Timing], ceiling_percent: float | None) -> list[Figure]:
    return [
        Figure("speed over the loop", speed(timings, "loop"), "x"),
        Figure("share of the ceiling", speed(timings, "ceiling", 100), "%", ceiling_percent),
    ]
