"""``vectorize=True`` beside the loop, ``torch.vmap`` and the plain fleet.

The suite ``compiled`` times it on the six sequential losses.
"""

import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lossfleet

from .contender import Choices, Contender, Lossfleet
from .injection import resolve
from .race import launch, race, speed
from .results import LEVEL, Figure, Options, Result
from .workloads import Batch, Loss, Step, WholeModel, Workload, drift, noise

NAMES = ("small-model", "computing", "refused", "group-memory")
ROUNDS = 6
PLAIN = "lossfleet, no option"


@dataclass(frozen=True, kw_only=True)
class Vectorized(Loss):
    guards: dict[str, Any] = field(default_factory=lambda: {"vectorize": True})

    def by_vmap(self, batch: Batch) -> None:
        torch.vmap(resolve(self.function))(batch.pred, batch.target).mean().backward()


@dataclass(frozen=True, kw_only=True)
class Sequential(Vectorized):
    name: str
    steps: int

    @functools.cached_property
    def _batch(self) -> list[Tensor]:
        from .sequential_losses import problems

        torch.manual_seed(0)
        return problems(self.samples, self.steps)[self.name].batch

    def inputs(self, step: int) -> Batch:
        pred, target = self._batch
        return Batch((pred.detach() + 0.1 * drift(step)).requires_grad_(), target)


def model_error(x: Tensor, y: Tensor, model: nn.Module) -> Tensor:
    return (model(x) - y).square().mean()


@dataclass(frozen=True, kw_only=True)
class SmallModel(WholeModel):
    vectorize: bool = True

    @functools.cached_property
    def model(self) -> Any:
        layers = nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
        return nn.Sequential(*layers)

    def inputs(self, step: int) -> Batch:
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.copy_(0.1 * noise(*parameter.shape, seed=3) + 0.01 * drift(step))
        self.optimizer.zero_grad()
        return Batch(noise(self.samples, 16, seed=0) + drift(step), noise(self.samples, 1, seed=1))

    def loss(self, batch: Batch) -> Tensor:
        error = functools.partial(model_error, model=self.model)
        return torch.stack(list(map(error, batch.pred, batch.target))).mean()

    def by_vmap(self, batch: Batch) -> None:
        self.descend(torch.vmap(model_error)(batch.pred, batch.target, model=self.model).mean())

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        criterion = fleet.loss(model_error, vectorize=self.vectorize)
        return lambda batch: self.descend(criterion(batch.pred, batch.target, model=self.model))


def matrix_recurrence(pred: Tensor, target: Tensor) -> Tensor:
    state = target
    for _ in range(20):
        state = torch.tanh(0.1 * pred @ state)
    return (state - target).square().mean()


def from_vectors(pred: Tensor, target: Tensor) -> Tensor:
    """Its inputs are small, because a worker's resident memory counts the shared batch too."""
    return matrix_recurrence(pred.outer(pred) / len(pred), target.outer(target))


def reads_numpy(pred: Tensor, target: Tensor) -> Tensor:
    state = torch.zeros_like(target)
    for step in pred:
        state = torch.tanh(step + 0.5 * state)
    return (state - target).square().sum() * float(target.numpy().std())


class Vmap(Contender):
    """``torch.vmap`` in the trainer, on one thread or on as many as the others have workers."""

    def load(self, workload: Workload) -> Choices:
        return super().load(workload) | {"threads": sorted({1, self.seat.workers})}

    def step(self, batch: Batch, threads: int = 1) -> None:
        torch.set_num_threads(threads)
        self.workload.by_vmap(batch)


class Fleet(Lossfleet):
    def load(self, workload: Workload) -> Choices:
        refusal = "ignore" if "reads_numpy" in getattr(workload, "function", "") else "error"
        warnings.filterwarnings(refusal, ".*one at a time")
        return super().load(workload)

    def peak_mb(self, workload: Workload) -> float:
        """How far a worker's resident memory has risen at most, in three steps."""

        def read(name: str) -> list[int]:
            texts = (Path(f"/proc/{worker.pid}/status").read_text() for worker in self.workers)
            return [int(re.search(rf"{name}:\s*(\d+)", text)[1]) for text in texts]

        self.load(replace(workload, samples=2 * self.seat.workers))
        self.run(range(1), {})
        before = read("VmRSS")
        self.load(workload)
        self.run(range(3), {})
        return max(peak - start for peak, start in zip(read("VmHWM"), before, strict=True)) / 1e3


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    if timed := [name for name in names if name != "group-memory"]:
        kinds = {"loop": Contender, "vmap": Vmap, PLAIN: Fleet, "lossfleet": Fleet}
        with launch(kinds, options.workers) as teams:
            yield from (_time(name, teams, options) for name in timed)
    if "group-memory" in names:
        yield _memory(options)


def _time(name: str, teams: dict[str, Any], options: Options) -> Result:
    workload: Any
    racing, targets = {"loop", "vmap", PLAIN, "lossfleet"}, {}
    if name == "small-model":
        workload, targets = SmallModel(samples=256), {PLAIN: 5}
        description = "a model of three small layers on 256 samples, with model= and Adam"
    elif name == "computing":
        function, side = f"{__name__}:matrix_recurrence", options.size(96, 8)
        workload, targets = Vectorized(function=function, shape=(side, side)), {"vmap": 1}
        description = "32 samples of 20 products of 96 x 96 matrices"
    else:
        function, shape = f"{__name__}:reads_numpy", (options.size(40, 2), 8)
        workload = Vectorized(function=function, shape=shape, target_shape=(8,))
        description = "32 samples of a recurrence that ends in NumPy, so it cannot be vectorized"
        racing, targets = racing - {"vmap"}, {PLAIN: LEVEL}
    off = {"vectorize": False} if name == "small-model" else {"guards": {}}
    sides = dict.fromkeys(teams, workload) | {PLAIN: replace(workload, **off)}
    timings = race({key: teams[key] for key in teams if key in racing}, sides, options, ROUNDS)
    figures = [
        Figure(f"speed over {other}", speed(timings, other), "x", targets.get(other))
        for other in ("loop", "vmap", PLAIN)
        if other in timings
    ]
    return Result(name, description, figures, timings)


def _memory(options: Options) -> Result:
    peaks, workload = [], Vectorized(function=f"{__name__}:from_vectors", shape=(96,))
    for samples in options.size(128, 8), options.size(1280, 80):
        with launch({"fleet": Fleet}, options.workers) as teams, teams["fleet"].turn():
            peaks += teams["fleet"].call("peak_mb", replace(workload, samples=samples))
    figures = [
        Figure("rise of a worker's peak memory, 128 samples", peaks[0], "MB"),
        Figure("rise of a worker's peak memory, 1,280 samples", peaks[1], "MB"),
        Figure("1,280 samples over 128", peaks[1] / max(1, peaks[0]), "x", at_most=2),
    ]
    return Result("group-memory", "the products of matrices, at ten times the samples", figures)
