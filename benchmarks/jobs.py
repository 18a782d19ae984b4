"""Layers, whole models, overlap and finite differences."""

import statistics
import time
from collections.abc import Iterator

import psutil
import torch

from . import losses, workloads
from .calibration import sized
from .contender import Lossfleet
from .processes import memory_mb
from .race import launch, line_up, race, speed, standing, summarise
from .results import FLAT_MB, LEVEL, Figure, Options, Result, Timing

RACES = ("layer", "model", "finite-differences")
NAMES = (*RACES, "overlap", "layer-memory")


def run(names: list[str], options: Options) -> Iterator[Result]:
    if raced := [name for name in names if name in RACES]:
        yield from _races(raced, options)
    if "lossfleet" not in options.contenders:
        return
    if probes := [name for name in names if name in ("overlap", "layer-memory")]:
        with launch({"probe": Probe}, options.workers) as teams, teams["probe"].turn():
            for name in probes:
                yield teams["probe"].call(name.replace("-", "_"), options)[0]


def _races(names: list[str], options: Options) -> Iterator[Result]:
    size = options.size
    cases = {
        "layer": (
            "a sequential layer over 16 x 4 slices of about 2 ms, forward plus backward",
            sized(
                lambda n: workloads.Layer(samples=16, shape=(4, n, 8), target_shape=(4, 8)),
                60,
                64 * 2,
                options,
            ),
            85,
        ),
        "model": (
            "100,501 parameters, 64 ragged samples of about 3 ms, with Adam",
            sized(
                lambda n: workloads.WholeModel(samples=size(64, 4), length=n), 20, 64 * 3, options
            ),
            80,
        ),
        "finite-differences": (
            "central differences for one sample of 32 numbers, about 2 ms an evaluation",
            sized(
                lambda n: workloads.BlackBox(samples=1, shape=(32,), steps=n),
                14_000,
                65 * 2,
                options,
            ),
            85,
        ),
    }
    wanted = ["loop", *(["ddp"] if "model" in names else []), "lossfleet", "ceiling"]
    with line_up(wanted, options) as teams:
        for name in names:
            description, workload, of_ceiling = cases[name]
            racing = {key: team for key, team in teams.items() if key != "ddp" or name == "model"}
            timings = race(racing, workload, options)
            figures = standing(timings, of_ceiling)
            if name == "model":
                figures.append(Figure("speed over DDP on gloo", speed(timings, "ddp"), "x", LEVEL))
            yield Result(name, description, figures, timings)


class Probe(Lossfleet):
    """Measurements that the trainer takes of itself."""

    def overlap(self, options: Options) -> Result:
        workload = workloads.sequential(options.size(100, 2))
        criterion = self.fleet.loss(losses.recurrence_error)

        def step(number: int, pause: float) -> tuple[float, float]:
            batch = workload.inputs(number)
            began = time.perf_counter()
            pending = criterion.submit(batch.pred, batch.target)
            submitted = time.perf_counter()
            time.sleep(pause)
            slept = time.perf_counter() - submitted
            pending.result().backward()
            return time.perf_counter() - began, slept

        pause = statistics.median(step(number, 0)[0] for number in range(5))
        laps = [(step(2 * n, 0)[0], *step(2 * n + 1, pause)) for n in range(options.size(12, 1))]
        call, both, work = (summarise(list(column)) for column in zip(*laps, strict=True))
        timings: dict[str, Timing] = {"call alone": call, "work alone": work, "overlapped": both}
        ratio = both.median_ms / max(call.median_ms, pause * 1e3)
        figure = Figure("time over the longer of the two", ratio, "x", at_most=1.25)
        description = "the trainer sleeps, between submit and result, as long as the call takes"
        return Result("overlap", description, [figure], timings)

    def layer_memory(self, options: Options) -> Result:
        workload = workloads.Loss(samples=8, shape=(4096,))
        layer = self.fleet.layer(lambda sample: torch.tanh(sample) * sample)

        def memory_after(calls: int) -> tuple[float, float]:
            for number in range(calls):
                output = layer(workload.inputs(number).pred)
                if number % 2:
                    output.sum().backward()
            trainer = psutil.Process()
            return memory_mb([trainer]), memory_mb(trainer.children(recursive=True))

        before, after = memory_after(options.size(200, 4)), memory_after(options.size(2000, 10))
        figures = [
            Figure(f"growth of the {side} after warm-up", end - start, "MB", at_most=FLAT_MB)
            for side, start, end in zip(("trainer", "fleet"), before, after, strict=True)
        ]
        description = "2,000 layer calls of 128 KiB, half of them never followed by backward"
        return Result("layer-memory", description, figures)
