"""Sizes the workloads that are defined by a sample's time, which differs between machines."""

import statistics
import time
from collections.abc import Callable

from .results import Options
from .workloads import Workload

_SECONDS = 0.5


def sized(
    build: Callable[[int], Workload], guess: int, milliseconds: float, options: Options
) -> Workload:
    """The workload whose plain loop takes about this long. Its time must grow with its size."""
    if options.quick:
        return build(2)
    size = guess
    for _ in range(2):
        size = max(1, round(size * milliseconds / _loop_milliseconds(build(size))))
    return build(size)


def _loop_milliseconds(workload: Workload) -> float:
    laps: list[float] = []
    while len(laps) < 3 or sum(laps[1:]) < _SECONDS:
        batch, began = workload.inputs(len(laps)), time.perf_counter()
        workload.plain(batch)
        laps.append(time.perf_counter() - began)
    return 1e3 * statistics.median(laps)
