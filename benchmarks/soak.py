"""Train for a long time while workers are killed, then while nodes are killed, stopped and drained.

Each run's final weights must equal an undisturbed run's bit for bit, and nothing may leak.
"""

import argparse
import contextlib
import itertools
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from logging import ERROR, getLogger
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

import lossfleet

from .cluster import COMMAND
from .processes import DEADLINE, find_workers, memory_mb, own_processes
from .report import markdown
from .results import Figure, Result

# A kill is charged with the delay of this many steps: its worker's successor must load the code.
AFTERMATH = 5
FLAT_MB = 10
NODES = 2
# What happens to a node, in turn. None is a kill of its worker alone.
UPSETS = signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM, None

# Given the fleet, it chooses a victim and returns the blow; afterwards it repairs the damage.
Upset = Callable[["lossfleet.Fleet"], contextlib.AbstractContextManager[Callable[[], object]]]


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


def await_workers(fleet: "lossfleet.Fleet", count: int) -> None:
    deadline = time.monotonic() + DEADLINE
    while fleet.workers != count:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the fleet has {fleet.workers} workers in place of {count}")
        time.sleep(0.01)


class Nodes(contextlib.ExitStack):
    """Nodes of one worker on loopback. Those that are killed leave their announcements behind."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run([*COMMAND, "keygen", self._folder / "key"], check=True, capture_output=True)
        self._chance, self._upsets = random.Random(1), itertools.cycle(UPSETS)
        self._nodes = [self._start() for _ in range(NODES)]

    def connect(self) -> "lossfleet.Fleet":
        return lossfleet.connect(f"dir:{self._folder}", key_file=self._folder / "key")

    @contextlib.contextmanager
    def upset(self, fleet: "lossfleet.Fleet") -> Iterator[Callable[[], object]]:
        number, at = next(self._upsets), self._chance.randrange(NODES)
        node = self._nodes[at]
        if number is None:
            yield self._chance.choice(all_workers(fleet, NODES)).kill
            return
        yield lambda: node.send_signal(number)
        await_workers(fleet, NODES - 1)
        if number == signal.SIGSTOP:
            node.send_signal(signal.SIGCONT)
        elif node.wait(DEADLINE) and number == signal.SIGTERM:
            raise RuntimeError(f"a drained node exited with code {node.returncode}")
        else:
            self._nodes[at] = self._start()
        await_workers(fleet, NODES)

    def _start(self) -> subprocess.Popen:
        where = "--announce", self._folder, "--key-file", self._folder / "key"
        command = [*COMMAND, "serve", "--listen", "127.0.0.1:0", "--workers", "1", *where]
        node = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.callback(node.wait)
        self.callback(node.kill)
        return node


def train(
    fleet: "lossfleet.Fleet",
    steps: int,
    workers: int,
    upset: Upset,
    when: dict[int, float],
    label: str,
) -> Outcome:
    """``when`` maps a step to the seconds after its start at which a blow falls."""
    torch.manual_seed(0)
    front, cell, head = nn.Linear(6, 8), nn.RNNCell(8, 16), nn.Linear(16, 1)
    parameters = list(nn.ModuleList([front, cell, head]).parameters())
    optimizer = torch.optim.Adam(parameters, lr=1e-3)
    seconds, readings = [], []
    with fleet:
        await_workers(fleet, workers)
        layer, criterion = fleet.layer(noisy_recurrence), fleet.loss(head_error)
        console = Console(stderr=True)
        for step in track(range(steps), label, console=console, auto_refresh=False):
            x = torch.randn(8, 4, 6)
            with contextlib.ExitStack() as stack:
                if step in when:
                    timer = threading.Timer(when[step], stack.enter_context(upset(fleet)))
                    timer.start()
                    stack.callback(timer.join)
                began = time.perf_counter()
                optimizer.zero_grad()
                criterion(layer(front(x), cell=cell), x.mean((1, 2)), head=head).backward()
                optimizer.step()
                seconds.append(time.perf_counter() - began)
            if step + 1 in (steps // 5, steps):
                # Until every worker is back and warm, there would be less to count.
                all_workers(fleet, workers)
                readings.append(usage())
        return Outcome(parameters, seconds, *readings, fleet.stats())


def moments(calm: Outcome, count: int) -> dict[int, float]:
    """One in each window of steps, so that no blow is charged with the next one's delay."""
    chance, window = random.Random(0), len(calm.seconds) // count
    doomed = [n * window + chance.randrange(1, window - AFTERMATH) for n in range(count)]
    pace = statistics.median(calm.seconds)
    return {step: chance.uniform(0, pace) for step in doomed}


def costs_of(hit: Outcome, when: dict[int, float]) -> list[float]:
    usual = statistics.median(hit.seconds)
    return [sum(hit.seconds[step : step + AFTERMATH]) - AFTERMATH * usual for step in when]


def difference(calm: Outcome, hit: Outcome) -> Figure:
    count = sum(int((a != b).sum()) for a, b in zip(calm.weights, hit.weights, strict=True))
    return Figure("weights that differ from the undisturbed run's", count, "values", at_most=0)


def soak(steps: int, kills: int, upsets: int, workers: int) -> list[Result]:
    chance = random.Random(1)

    def kill(fleet: "lossfleet.Fleet") -> contextlib.AbstractContextManager[Callable[[], object]]:
        return contextlib.nullcontext(chance.choice(all_workers(fleet, workers)).kill)

    calm = train(lossfleet.Fleet(workers), steps, workers, kill, {}, "undisturbed")
    when = moments(calm, kills)
    hit = train(lossfleet.Fleet(workers), steps, workers, kill, when, "with kills")
    results = [with_kills(calm, hit, when)]
    with Nodes() as nodes:
        when = moments(calm, upsets)
        hit = train(nodes.connect(), steps, NODES, nodes.upset, when, "over nodes")
    return [*results, over_nodes(calm, hit, when)]


def over_nodes(calm: Outcome, hit: Outcome, when: dict[int, float]) -> Result:
    figures = [
        difference(calm, hit),
        Figure("chunks run again", hit.stats["retries"], "chunks"),
        Figure("median step", 1e3 * statistics.median(hit.seconds), "ms"),
    ]
    costs = costs_of(hit, when)
    for at, name in enumerate(["killed node", "stopped node", "drained node", "killed worker"]):
        cost = statistics.median(costs[at :: len(UPSETS)])
        figures.append(Figure(f"median cost of a {name}", 1e3 * cost, "ms"))
    growth = hit.late.megabytes - hit.early.megabytes
    figures.append(Figure("growth in memory after the first fifth", growth, "MB", at_most=FLAT_MB))
    description = f"the same steps over {NODES} nodes, with {len(when)} kills, stops and drains"
    return Result("soak over nodes", description, figures)


def with_kills(calm: Outcome, hit: Outcome, when: dict[int, float]) -> Result:
    steps, count, costs = len(hit.seconds), len(when), costs_of(hit, when)
    memory, descriptors, threads = (b - a for a, b in zip(hit.early, hit.late, strict=True))
    figures = [
        difference(calm, hit),
        Figure("workers restarted", hit.stats["restarts"], "workers", at_least=count),
        Figure("chunks run again", hit.stats["retries"], "chunks"),
        Figure("median step", 1e3 * statistics.median(hit.seconds), "ms"),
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
    parser.add_argument("--upsets", type=int, default=40, help="in the run over nodes")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    enough = args.workers > 0 < args.kills and args.upsets >= len(UPSETS)
    if not enough or 2 * AFTERMATH * max(args.kills, args.upsets) > args.steps:
        needs = f"a worker, a kill, {len(UPSETS)} upsets, and {2 * AFTERMATH} steps for each"
        parser.error(f"it needs {needs}")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    getLogger("lossfleet").setLevel(ERROR)
    results = soak(args.steps, args.kills, args.upsets, args.workers)
    print(markdown("soak", results))
    return int(any(figure.met is False for result in results for figure in result.figures))


if __name__ == "__main__":
    sys.exit(main())
