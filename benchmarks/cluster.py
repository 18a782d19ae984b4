"""Nodes over encrypted TCP on loopback: rates, bandwidth, and what they cost the trainer."""

import contextlib
import functools
import re
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import lossfleet

from . import workloads
from .meter import Reading, measure, share_of_ideal
from .peers import RETURNED
from .processes import DEADLINE, Team
from .relay import Relay
from .results import Figure, Options, Result

COMMAND = [sys.executable, "-m", "lossfleet"]
WAIT = 0.05  # seconds a sample


@dataclass(frozen=True)
class Cluster:
    ports: list[int]
    workers: int  # on each node
    key_file: str
    options: Options

    @property
    def waiting(self) -> workloads.Loss:
        return workloads.waiting(self.options.size(256, 4), WAIT)

    def measure(self, ports: list[int], workload: workloads.Loss, calls: int) -> Reading:
        addresses = [f"127.0.0.1:{port}" for port in ports]
        with lossfleet.connect(*addresses, key_file=self.key_file) as fleet:
            # Samples that wait are cheap, and reach every worker as the nodes come in.
            warm_up = workloads.waiting(len(ports) * self.workers, WAIT)
            for _ in range(100):
                warm_up.through(fleet)(warm_up.inputs(0))
                if fleet.workers == warm_up.samples:
                    return measure(fleet, workload, self.options.size(calls, 1))
            raise RuntimeError(f"only {fleet.workers} of {warm_up.samples} workers joined")

    def rate(self, name: str, description: str, ports: list[int], target: float) -> Result:
        reading = self.measure(ports, self.waiting, 9)
        figure = share_of_ideal(reading, self.waiting, len(ports) * self.workers, target)
        return Result(name, description, [figure], {"lossfleet": reading.timing})


@contextlib.contextmanager
def serve(options: Options) -> Iterator[Cluster]:
    workers = options.size(8, 2)
    with contextlib.ExitStack() as stack:
        key_file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/key"
        subprocess.run([*COMMAND, "keygen", key_file], check=True, capture_output=True, timeout=60)
        flags = ["--listen", "127.0.0.1:0", "--workers", str(workers), "--key-file", key_file]
        nodes = []
        for _ in range(options.size(4, 2)):
            nodes.append(subprocess.Popen([*COMMAND, "serve", *flags], stdout=subprocess.PIPE))
            stack.callback(_stop, nodes[-1])
        yield Cluster([_port(node) for node in nodes], workers, key_file, options)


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


def _nodes(cluster: Cluster) -> Result:
    description = "4 nodes of 8 workers over TCP, 256 samples that wait 50 ms"
    return cluster.rate("nodes", description, cluster.ports, 85)


def _delayed(cluster: Cluster) -> Result:
    with Team(functools.partial(Relay, 0.010)) as relay:
        ports = [relay.call("forward", port)[0] for port in cluster.ports]
        return cluster.rate("nodes-delayed", "the same, with a 10 ms round trip", ports, 75)


def _bandwidth(cluster: Cluster) -> Result:
    workload = workloads.large(cluster.options.size(64, 2), **RETURNED)
    figures = []
    for label, ports in (("one node", cluster.ports[:1]), ("all nodes", cluster.ports)):
        reading = cluster.measure(ports, workload, 5)
        rate = reading.bytes / 1e3 / reading.timing.median_ms
        figures.append(Figure(f"encrypted bytes, both ways added, {label}", rate, "MB/s"))
    description = "a 64 MiB batch out and its gradient back; both ends share this machine's cores"
    return Result("bandwidth", description, figures)


def _trainer_cost(cluster: Cluster) -> Result:
    waiting, cheap = cluster.waiting, workloads.Loss(samples=cluster.options.size(8192, 64))
    figures = []
    for label, workload in (("50 ms samples", waiting), ("cheap samples", cheap)):
        reading = cluster.measure(cluster.ports, workload, 5)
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


MEASUREMENTS = {
    "nodes": _nodes,
    "nodes-delayed": _delayed,
    "bandwidth": _bandwidth,
    "trainer-cost": _trainer_cost,
}
NAMES = tuple(MEASUREMENTS)


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" in options.contenders:
        with serve(options) as cluster:
            for name in names:
                yield MEASUREMENTS[name](cluster)
