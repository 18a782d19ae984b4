"""Repeat a workload on one fleet, and read what a call costs from the clocks and its counters."""

import time
from typing import NamedTuple

import lossfleet

from .race import check_agreement, summarise
from .results import Figure, Timing
from .workloads import Loss


class Reading(NamedTuple):
    """The median time, and means a call."""

    timing: Timing
    cpu_seconds: float  # of the trainer, all its threads
    chunks: float
    bytes: float  # sent and received


def measure(fleet: "lossfleet.Fleet", workload: Loss, calls: int) -> Reading:
    """Time forward plus backward of a squared error, waiting or not, and check its gradient."""
    step, seconds, cpu = workload.through(fleet), [], 0.0
    # Two calls bring every worker up, and tell the scheduler what a sample costs.
    for number in (-2, -1):
        step(workload.inputs(number))
    before = fleet.stats()
    for number in range(calls):
        batch = workload.inputs(number)
        began, cpu_began = time.perf_counter(), time.process_time()
        step(batch)
        seconds.append(time.perf_counter() - began)
        cpu += time.process_time() - cpu_began
    after = fleet.stats()

    found = workload.fingerprint(batch)
    batch.pred.grad = 2 * (batch.pred.detach() - batch.target) / workload.samples
    check_agreement({"the formula": {0: workload.fingerprint(batch)}, "lossfleet": {0: found}})

    chunks, sent, received = (
        (after[key] - before[key]) / calls for key in ("chunks", "bytes_sent", "bytes_received")
    )
    return Reading(summarise(seconds), cpu / calls, chunks, sent + received)


def share_of_ideal(reading: Reading, workload: Loss, workers: int, target: float) -> Figure:
    """The ideal is that every worker waits out samples for the whole call."""
    ideal_ms = 1e3 * workload.samples * workload.shared["seconds"] / workers
    return Figure("share of the ideal rate", 100 * ideal_ms / reading.timing.median_ms, "%", target)
