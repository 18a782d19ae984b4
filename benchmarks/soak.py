"""Train for a long time while workers are killed: ``python -m benchmarks.soak``.

The final weights must equal an undisturbed run's bit for bit, and nothing may leak.
"""

import argparse
import random
import statistics
import sys
import threading
import time
from logging import ERROR, getLogger
from typing import NamedTuple

import psutil
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

import lossfleet

from .processes import find_workers, memory_mb, own_processes
from .report import markdown
from .results import Figure, Result

# A kill is charged with the delay of this many steps: its worker's successor must load the code.
AFTERMATH = 5
FLAT_MB = 10


class Usage(NamedTuple):
    """Of the trainer and all its descendants."""

    megabytes: float
    descriptors: int
    threads: int


class Outcome(NamedTuple):
    weights: list[Tensor]
    seconds: list[float]
    early: Usage
    late: Usage
    stats: dict


def noisy_recurrence(sequence: Tensor, cell: nn.Module) -> Tensor:
    state = None
    for row in nn.functional.dropout(sequence, 0.1):
        state = cell(row, state)
    return state


def head_error(state: Tensor, target: Tensor, head: nn.Module) -> Tensor:
    return (head(state) - target).square().sum()


def usage() -> Usage:
    processes = own_processes()
    return Usage(
        memory_mb(processes),
        sum(process.num_fds() for process in processes),
        sum(process.num_threads() for process in processes),
    )


def all_workers(fleet: "lossfleet.Fleet", count: int) -> list[psutil.Process]:
    """Wait for every worker. The calls that this takes must not shift the run's random draws."""
    with torch.random.fork_rng([]):
        return find_workers(fleet, count)


def train(steps: int, workers: int, kills: dict[int, float], label: str) -> Outcome:
    """``kills`` maps a step to the seconds after its start at which a worker dies."""
    torch.manual_seed(0)
    front, cell, head = nn.Linear(6, 8), nn.RNNCell(8, 16), nn.Linear(16, 1)
    parameters = list(nn.ModuleList([front, cell, head]).parameters())
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    chance, seconds, readings = random.Random(1), [], []
    with lossfleet.Fleet(workers) as fleet:
        layer, criterion = fleet.layer(noisy_recurrence), fleet.loss(head_error)
        console = Console(stderr=True)
        for step in track(range(steps), label, console=console, auto_refresh=False):
            x = torch.randn(8, 4, 6)
            if step in kills:
                victim = chance.choice(all_workers(fleet, workers))
                killer = threading.Timer(kills[step], victim.kill)
                killer.start()
            began = time.perf_counter()
            optimizer.zero_grad()
            criterion(layer(front(x), cell=cell), x.mean((1, 2)), head=head).backward()
            optimizer.step()
            seconds.append(time.perf_counter() - began)
            if step in kills:
                killer.join()
            if step + 1 in (steps // 5, steps):
                # Until every worker is back and warm, there would be less to count.
                all_workers(fleet, workers)
                readings.append(usage())
        return Outcome(parameters, seconds, *readings, fleet.stats())


def soak(steps: int, count: int, workers: int) -> Result:
    calm = train(steps, workers, {}, "undisturbed")
    chance, window, pace = random.Random(0), steps // count, statistics.median(calm.seconds)
    # One in each window, so that no kill is charged with the next one's delay.
    doomed = [n * window + chance.randrange(1, window - AFTERMATH) for n in range(count)]
    hit = train(steps, workers, {step: chance.uniform(0, pace) for step in doomed}, "with kills")

    usual = statistics.median(hit.seconds)
    costs = [sum(hit.seconds[step : step + AFTERMATH]) - AFTERMATH * usual for step in doomed]
    differing = sum(int((a != b).sum()) for a, b in zip(calm.weights, hit.weights, strict=True))
    memory, descriptors, threads = (b - a for a, b in zip(hit.early, hit.late, strict=True))
    figures = [
        Figure("weights that differ from the undisturbed run's", differing, "values", at_most=0),
        Figure("workers restarted", hit.stats["restarts"], "workers", at_least=count),
        Figure("chunks run again", hit.stats["retries"], "chunks"),
        Figure("median step", 1e3 * usual, "ms"),
        Figure("median cost of a kill", 1e3 * statistics.median(costs), "ms", at_most=500),
        Figure("largest cost of a kill", 1e3 * max(costs), "ms"),
        Figure("growth in memory after the first fifth", memory, "MB", at_most=FLAT_MB),
        Figure("growth in descriptors", descriptors, "files", at_most=0),
        Figure("growth in threads", threads, "threads", at_most=0),
    ]
    description = f"{steps:,} steps of a random layer and a loss with shared parameters, "
    return Result("soak", f"{description}while {count} workers are killed", figures)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    if args.workers < 1 or not 0 < 2 * AFTERMATH * args.kills <= args.steps:
        parser.error(f"it needs a worker, a kill, and {2 * AFTERMATH} steps for each kill")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    getLogger("lossfleet").setLevel(ERROR)
    result = soak(args.steps, args.kills, args.workers)
    print(markdown("soak", [result]))
    return int(any(figure.met is False for figure in result.figures))


if __name__ == "__main__":
    sys.exit(main())
