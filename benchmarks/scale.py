"""Many workers, and their start-up."""

import time
from collections.abc import Iterator

import lossfleet

from . import workloads
from .contender import Lossfleet
from .meter import measure, share_of_ideal
from .processes import cpu_seconds, idle_percent, own_processes
from .race import launch, summarise
from .results import Figure, Options, Result
from .workloads import Loss


class Crowd(Lossfleet):
    """A trainer whose only descendants are its fleet."""

    def survey(self, options: Options) -> Result:
        workers = self.seat.workers
        workload = workloads.waiting(4 * workers, 0.05)
        reading = measure(self.fleet, workload, options.size(15, 1))
        node_us, workers_us = self._cpu_a_sample(workload, options.size(15, 1))
        private = max(worker.memory_full_info().uss for worker in self.workers) / 1e6
        time.sleep(0 if options.quick else 0.5)
        idle = idle_percent(own_processes(), options.size(5000, 100) / 1000)
        figures = [
            share_of_ideal(reading, workload, workers, 90),
            Figure("the node's CPU time a sample", node_us, "us"),
            Figure("the workers' CPU time a sample", workers_us, "us"),
            Figure("private memory of the largest worker afterwards", private, "MB", at_most=30),
            Figure("share of a core when idle, trainer included", idle, "%", at_most=1),
        ]
        description = "112 workers, 448 samples that wait 50 ms, an autograd loss with backward"
        return Result("many-workers", description, figures, {"lossfleet": reading.timing})

    def _cpu_a_sample(self, workload: Loss, calls: int) -> tuple[float, float]:
        """Microseconds, of the node and of all its workers."""
        self.load(workload)
        template = self.workers[0].parent()
        sides = [template.parent()], self.workers
        before = list(map(cpu_seconds, sides))
        self.run(range(calls), {})
        node, workers = (cpu_seconds(side) - old for side, old in zip(sides, before, strict=True))
        scale = 1e6 / (calls * workload.samples)
        return scale * node, scale * workers


def _many_workers(options: Options) -> Result:
    with launch({"crowd": Crowd}, options.size(112, 4)) as teams, teams["crowd"].turn():
        return teams["crowd"].call("survey", options)[0]


def _start_up(options: Options) -> Result:
    def first_result(workers: int) -> float:
        began = time.perf_counter()
        with lossfleet.Fleet(workers) as fleet:
            workload.through(fleet)(workload.inputs(0))
            return time.perf_counter() - began

    workload = Loss()
    first_result(0)  # the trainer's own imports would count against whichever came first
    seconds: dict[int, list[float]] = {1: [], 16: []}
    for lap in range(options.size(3, 1)):
        for workers in sorted(seconds, reverse=bool(lap % 2)):
            seconds[workers].append(first_result(workers))
    one, many = summarise(seconds[1]), summarise(seconds[16])
    figure = Figure("16 workers over one", many.median_ms / one.median_ms, "x", at_most=1.5)
    description = "from Fleet() to the gradient of a first call of 32 samples"
    return Result("start-up", description, [figure], {"1 worker": one, "16 workers": many})


MEASUREMENTS = {
    "many-workers": _many_workers,
    "start-up": _start_up,
}
NAMES = tuple(MEASUREMENTS)


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" in options.contenders:
        for name in names:
            yield MEASUREMENTS[name](options)
