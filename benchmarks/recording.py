"""What recording a tape costs under ``compile=True``: its time, its memory, and how often."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

import lossfleet
from lossfleet.loss_workers.tape import Tape

from .calibration import sized
from .compiled import COMPILE, SAMPLE_MS, sequential
from .compiled_cases import LENGTHS, Lengths
from .injection import resolve
from .processes import find_workers
from .results import Figure, Options, Result
from .workloads import Step, Workload

NAMES = ("recording-payback", "recording-long", "recording-once")
_MANY_WORKERS = 16


def run(names: list[str], options: Options) -> Iterator[Result]:
    measures = dict(zip(NAMES, (_payback, _long_sample, _once_a_node), strict=True))
    if "lossfleet" in options.contenders:
        yield from (measures[name](options) for name in names)


def _reservoir(milliseconds: float, options: Options) -> Any:
    guess = round(5 * milliseconds)
    return sized(lambda steps: sequential("reservoir", steps, 1), guess, milliseconds, options)


def _seconds(workload: Workload, step: Step, number: int) -> float:
    batch, began = workload.inputs(number), time.perf_counter()
    step(batch)
    return time.perf_counter() - began


def _mapped_tapes(workers: list[psutil.Process]) -> set[str]:
    maps = (each.path for worker in workers for each in worker.memory_maps())
    return {path for path in maps if path.endswith(".tape")}


def _payback(options: Options) -> Result:
    """Two new fleets take turns, step by step. Loading numba counts against the option."""
    plain = replace(_reservoir(SAMPLE_MS, options), samples=2 * options.workers)
    with lossfleet.Fleet(options.workers) as without, lossfleet.Fleet(options.workers) as fleet:
        for each in without, fleet:
            find_workers(each, options.workers)
        steps = plain.through(without), replace(plain, guards=COMPILE).through(fleet)
        times = [[_seconds(plain, step, n) for step in steps] for n in range(options.size(100, 2))]
    totals = [itertools.accumulate(column) for column in zip(*times, strict=True)]
    ratios = [ours / theirs for theirs, ours in zip(*totals, strict=True)]
    last_behind = max((number for number, ratio in enumerate(ratios, 1) if ratio > 1), default=0)
    figures = [
        Figure("until it has paid", last_behind + 1, "steps", at_most=100),
        Figure(
            "time so far over no option's, at its worst after step 10",
            max(ratios[9:] or ratios),
            "x",
        ),
        Figure("the same after 100 steps", ratios[-1], "x"),
    ]
    description = f"2 samples a worker of the reservoir, {SAMPLE_MS} ms each, from the first step"
    return Result("recording-payback", description, figures)


def _long_sample(options: Options) -> Result:
    """A timeout of three plain runs is on, so a recording that counted against it would raise."""
    longest, costs = _reservoir(1000, options), []
    with lossfleet.Fleet(1) as fleet:
        workers = find_workers(fleet, 1)
        for steps in 4, longest.steps // 4, longest.steps:
            workload = sequential("reservoir", steps, 1)
            plain = min(_seconds(workload, workload.through(fleet), number) for number in range(2))
            criterion = fleet.loss(resolve(workload.function), timeout=max(1, 3 * plain), **COMPILE)
            pred, target, _ = workload.inputs(0)
            criterion(pred, target)
            # Waiting until a recording would pay takes half a minute here.
            criterion.history.records_at_once = True
            began = time.perf_counter()
            criterion(pred, target)
            costs.append((time.perf_counter() - began) / plain)
        megabytes = max(
            (Tape.load(path).nbytes / 1e6 for path in _mapped_tapes(workers)), default=None
        )
    figures = [
        Figure("the call that records, in plain runs, for 0.25 s", costs[1], "x"),
        Figure("the same for 1 s", costs[2], "x"),
        Figure(
            "the second over the first, which is 1 in linear time",
            costs[2] / costs[1],
            "x",
            at_most=1.5,
        ),
        Figure("tape and registers", megabytes, "MB", at_most=200),
    ]
    return Result("recording-long", "one sample of 1 s, with a timeout of 3 s", figures)


def _once_a_node(options: Options) -> Result:
    count = options.size(_MANY_WORKERS, 2)
    workload = Lengths(shape=(LENGTHS + 5,), samples=2 * count, guards=COMPILE)
    with lossfleet.Fleet(count, preload=["numba"]) as fleet:
        workers, step, warm_steps = find_workers(fleet, count), workload.through(fleet), 0
        for number in range(options.size(2000, 2)):
            before = fleet.stats()["replayed"]
            step(workload.inputs(number))
            warm_steps += fleet.stats()["replayed"] - before == workload.samples
            if warm_steps == 50:
                break
        mapped = _mapped_tapes(workers)
        # Each recording leaves a file, whether or not a worker maps it.
        recorded = {file for path in mapped for file in Path(path).parents[1].rglob("*.tape")}
    figures = [
        Figure("recordings", len(recorded) or None, "tapes", at_most=1.2 * LENGTHS),
        Figure("files that the workers map", len(mapped) or None, "tapes", at_most=LENGTHS),
    ]
    description = f"{count} workers with 2 samples each, on sequences of {LENGTHS} lengths"
    return Result("recording-once", description, figures)
