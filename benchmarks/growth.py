"""How a fleet's time and memory change when its workload grows tenfold."""

from typing import NamedTuple

from .contender import Lossfleet
from .processes import Team, memory_mb
from .race import Entrant, enter, interleave, launch
from .results import Figure, Options, Timing
from .workloads import Loss, Workload


class Growth(NamedTuple):
    timings: dict[str, Timing]
    before_mb: float
    after_mb: float

    def time_figure(self) -> Figure:
        ratio = self.timings["10x"].median_ms / self.timings["1x"].median_ms
        return Figure("time, ten times the work over one", ratio, "x", at_most=11)

    def memory_figures(self) -> list[Figure]:
        return [
            Figure("peak memory above an idle fleet, 1x", self.before_mb, "MB"),
            Figure("peak memory above an idle fleet, 10x", self.after_mb, "MB"),
        ]


def grow(small: Workload, big: Workload, options: Options) -> Growth:
    """Run each workload on a fresh trainer and fleet, so that neither inherits buffers."""
    with launch({"1x": Lossfleet, "10x": Lossfleet}, options.workers) as teams:
        sides = {"1x": (teams["1x"], small), "10x": (teams["10x"], big)}
        # Both are warm before either is measured: a new process takes a part of shared pages.
        for team, _ in sides.values():
            enter(team, Loss(), options)
        before, after = (_peak_mb(*side) for side in sides.values())
        entrants = {name: Entrant(team) for name, team in teams.items()}  # loaded and warm by now
        return Growth(interleave(entrants, options.size(7, 1)), before, after)


def _peak_mb(team: Team, workload: Workload) -> float:
    """The rise in memory of the trainer and its fleet, inputs included, polled over two steps.

    Polling takes a core, so these steps are not timed.
    """
    with team.turn():
        team.call("load", workload)
        processes = team.processes()
        peak = idle = memory_mb(processes)
        team.send("run", range(2), {})
        for _ in range(20_000):
            done = team.answered(0.01)
            peak = max(peak, memory_mb(processes))
            if done:
                break
        team.receive()
    return peak - idle
