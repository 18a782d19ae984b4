"""Nodes over encrypted TCP on loopback: rates, bandwidth, and what they cost the trainer."""

import contextlib
import functools
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import lossfleet

from . import workloads
from .contender import Lossfleet
from .meter import Reading, measure, share_of_ideal
from .peers import RETURNED
from .processes import DEADLINE, Team, find_workers
from .race import launch, race
from .relay import Relay
from .results import Figure, Options, Result

COMMAND = [sys.executable, "-m", "lossfleet"]
WAIT = 0.05  # seconds a sample


@dataclass(frozen=True)
class Cluster:
    ports: list[int]
    workers: int  # on each node
    key_file: str

    @contextlib.contextmanager
    def connect(self, ports: list[int]) -> Iterator["lossfleet.Fleet"]:
        """A fleet in which every worker of these nodes has answered."""
        addresses = [f"127.0.0.1:{port}" for port in ports]
        with lossfleet.connect(*addresses, key_file=self.key_file) as fleet:
            find_workers(fleet, len(ports) * self.workers)
            yield fleet

    def measure(self, ports: list[int], workload: workloads.Loss, calls: int) -> Reading:
        with self.connect(ports) as fleet:
            return measure(fleet, workload, calls)

    def rate(self, ports: list[int], target: float, options: Options) -> tuple[list[Figure], dict]:
        reading = self.measure(ports, _waiting(options), options.size(9, 1))
        figure = share_of_ideal(reading, _waiting(options), len(ports) * self.workers, target)
        return [figure], {"lossfleet": reading.timing}


def _waiting(options: Options) -> workloads.Loss:
    return workloads.waiting(options.size(256, 4), WAIT)


@contextlib.contextmanager
def serve(workers: int, slowdowns: tuple[int, ...]) -> Iterator[Cluster]:
    """One node for each factor, by which it stretches ``losses.waiting_on_a_node``."""
    with contextlib.ExitStack() as stack:
        key_file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/key"
        subprocess.run([*COMMAND, "keygen", key_file], check=True, capture_output=True, timeout=60)
        flags = ["--listen", "127.0.0.1:0", "--workers", str(workers), "--key-file", key_file]
        nodes = []
        for slowdown in slowdowns:
            environment = {**os.environ, "BENCHMARK_SLOWDOWN": str(slowdown)}
            command = [*COMMAND, "serve", *flags]
            nodes.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
            stack.callback(_stop, nodes[-1])
        yield Cluster([_port(node) for node in nodes], workers, key_file)


def _port(node: subprocess.Popen) -> int:
    line = node.stdout.readline() if select.select([node.stdout], [], [], DEADLINE)[0] else b""
    if not (ready := re.match(rb"lossfleet node listening on \S+:(\d+) with", line)):
        raise RuntimeError(f"a node printed {line!r} in place of its address")
    return int(ready[1])


def _stop(node: subprocess.Popen) -> None:
    with node:
        node.terminate()
        try:
            node.wait(15)
        except subprocess.TimeoutExpired:
            node.kill()


def _nodes(cluster: Cluster, options: Options) -> Result:
    description = "4 nodes of 8 workers over TCP, 256 samples that wait 50 ms"
    return Result("nodes", description, *cluster.rate(cluster.ports, 85, options))


def _delayed(cluster: Cluster, options: Options) -> Result:
    with Team(functools.partial(Relay, 0.010)) as relay:
        ports = [relay.call("forward", port)[0] for port in cluster.ports]
        description = "the same, with a 10 ms round trip"
        return Result("nodes-delayed", description, *cluster.rate(ports, 75, options))


def _bandwidth(cluster: Cluster, options: Options) -> Result:
    workload = workloads.large(options.size(64, 2), **RETURNED)
    figures = []
    for label, ports in (("one node", cluster.ports[:1]), ("all nodes", cluster.ports)):
        reading = cluster.measure(ports, workload, options.size(5, 1))
        rate = reading.bytes / 1e3 / reading.timing.median_ms
        figures.append(Figure(f"encrypted bytes, both ways added, {label}", rate, "MB/s"))
    description = "a 64 MiB batch out and its gradient back; both ends share this machine's cores"
    return Result("bandwidth", description, figures)


def _trainer_cost(cluster: Cluster, options: Options) -> Result:
    waiting, cheap = _waiting(options), workloads.Loss(samples=options.size(8192, 64))
    figures = []
    for label, workload in (("50 ms samples", waiting), ("cheap samples", cheap)):
        reading = cluster.measure(cluster.ports, workload, options.size(5, 1))
        cpu_us, samples = 1e6 * reading.cpu_seconds, workload.samples
        figures += [
            Figure(f"{label}: samples a chunk", samples / reading.chunks, "samples"),
            Figure(f"{label}: CPU time a chunk", cpu_us / reading.chunks, "us"),
            Figure(f"{label}: CPU time a sample", cpu_us / samples, "us"),
            Figure(f"{label}: bytes a sample, both ways", reading.bytes / samples, "B"),
        ]
    description = (
        "all the trainer's CPU time in a call, encryption included, divided by its chunks or by "
        "its samples; 256 samples that wait, or 8,192 cheap ones, of 100 floats"
    )
    return Result("trainer-cost", description, figures)


class OneNode(Lossfleet):
    """A fleet of nodes that belong to the team, and so pause with it."""

    slowdowns: ClassVar[tuple[int, ...]] = (1,)

    def start(self) -> None:
        cluster = self.enter_context(serve(self.seat.workers, self.slowdowns))
        self.fleet = self.enter_context(cluster.connect(cluster.ports))

    def bytes_moved(self, number: int) -> int:
        """Both ways, in one step."""
        before = self.fleet.stats()
        self.step(self.inputs(number))
        after = self.fleet.stats()
        return sum(after[key] - before[key] for key in ("bytes_sent", "bytes_received"))


class BesideASlowNode(OneNode):
    slowdowns = (1, 50)


def _node_model(options: Options) -> Result:
    workers = options.size(24, 2)
    workload = workloads.WholeModel(samples=2 * workers, length=1, width=options.size(1000, 50))
    with launch({"local": Lossfleet, "node": OneNode}, workers) as teams:
        timings = race(teams, workload, options)
        with teams["node"].turn():
            moved = statistics.median(teams["node"].call("bytes_moved", n)[0] for n in range(3))
    ratio = timings["node"].median_ms / timings["local"].median_ms
    figures = [
        Figure(
            "copies of the weights on the network", moved / workload.model_bytes, "x", at_most=3
        ),
        Figure("time over a local fleet's", ratio, "x", at_most=1.25),
    ]
    description = "a step of a 4 MB model on 48 short samples, on one node of 24 workers"
    return Result("node-model", description, figures, timings)


def _slow_node(options: Options) -> Result:
    workload = workloads.waiting(options.size(32, 4), 0.005, "waiting_on_a_node")
    kinds = {"alone": OneNode, "beside a slow one": BesideASlowNode}
    with launch(kinds, options.size(4, 1)) as teams:
        timings = race(teams, workload, options)
    ratio = timings["beside a slow one"].median_ms / timings["alone"].median_ms
    figure = Figure("time over the fast node's alone", ratio, "x", at_most=1.5)
    description = "32 samples that wait 5 ms on a node of 4 workers, and 50 times that on another"
    return Result("slow-node", description, [figure], timings)


ON_FOUR_NODES = {
    "nodes": _nodes,
    "nodes-delayed": _delayed,
    "bandwidth": _bandwidth,
    "trainer-cost": _trainer_cost,
}
RACES = {"node-model": _node_model, "slow-node": _slow_node}
NAMES = (*ON_FOUR_NODES, *RACES)


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    if wanted := [name for name in names if name in ON_FOUR_NODES]:
        with serve(options.size(8, 2), (1,) * options.size(4, 2)) as cluster:
            for name in wanted:
                yield ON_FOUR_NODES[name](cluster, options)
    yield from (RACES[name](options) for name in names if name in RACES)
