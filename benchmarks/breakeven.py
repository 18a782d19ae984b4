"""The cost of a sample at which the fleet starts to beat the plain loop."""

import math
from collections.abc import Iterator

from . import workloads
from .race import line_up, race, speed
from .results import Figure, Options, Result

SWEEPS = {
    "breakeven-returned": (
        "32 samples in pure Python with a returned gradient, of rising cost",
        [workloads.Integration(median_steps=50 * 2**n) for n in range(9)],
    ),
    "breakeven-autograd": (
        "32 samples of a torch recurrence, of rising length",
        [workloads.sequential(2**n) for n in range(7)],
    ),
}
NAMES = tuple(SWEEPS)
ROUNDS = 6  # at each point of a sweep


def crossing(points: list[tuple[float, float]]) -> float | None:
    """The cost above which the speed-up stays over 1, from (cost, speed-up) in rising cost.

    Interpolates on logarithmic axes. None if the sweep does not bracket it.
    """
    slower = [index for index, (_, gain) in enumerate(points) if gain < 1]
    if not slower or slower[-1] == len(points) - 1:
        return None
    (cost, gain), (next_cost, next_gain) = points[slower[-1] : slower[-1] + 2]
    return cost * (next_cost / cost) ** (math.log(1 / gain) / math.log(next_gain / gain))


def run(names: list[str], options: Options) -> Iterator[Result]:
    if not {"loop", "lossfleet"} <= set(options.contenders):
        return
    with line_up(["loop", "lossfleet"], options) as teams:
        for name in names:
            description, sweep = SWEEPS[name]
            points = []
            for workload in sweep[: options.size(len(sweep), 2)]:
                timings = race(teams, workload, options, ROUNDS)
                cost = 1e3 * timings["loop"].median_ms / workload.samples
                points.append((cost, speed(timings, "loop")))
            figures = [
                Figure(f"speed over the loop at {cost:,.0f} us a sample", gain, "x")
                for cost, gain in points
            ]
            found = crossing(points)
            measure = "break-even cost of a sample" + ("" if found else " (outside the sweep)")
            yield Result(name, description, [*figures, Figure(measure, found, "us")])
