"""``compile=True`` beside the plain fleet, on shared networks, layers, lengths and branches."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import lossfleet

from . import losses
from .compiled import COMPILE, Warm
from .contender import Contender, Lossfleet
from .race import launch, race, speed
from .results import Figure, Options, Result
from .vectorize import PLAIN, SmallModel
from .workloads import Batch, Layer, Loss, Ragged, Step, drift, noise

NAMES = (
    *("compiled-network-32", "compiled-network-512", "compiled-layer"),
    *("compiled-lengths", "compiled-rounds", "compiled-refused"),
)
LENGTHS = 20
_ROUNDS = 6
_NO_SLOWER = 0.95  # where no tape is used, both fleets do the same work
_SHARES = (2, 16)  # samples a worker


def rollout(state: Tensor, target: Tensor, model: nn.Module, steps: int) -> Tensor:
    for _ in range(steps):
        state = state + 0.1 * model(state)
    return (state - target).square().mean()


@dataclass(frozen=True, kw_only=True)
class Rollout(SmallModel):
    steps: int
    guards: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def model(self) -> Any:
        return nn.Sequential(nn.Linear(16, self.width), nn.Tanh(), nn.Linear(self.width, 16))

    def loss(self, batch: Batch) -> Tensor:
        error = functools.partial(rollout, model=self.model, steps=self.steps)
        return torch.stack(list(map(error, batch.pred, batch.target))).mean()

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        criterion = fleet.loss(rollout, **self.guards)
        shared = {"model": self.model, "steps": self.steps}
        return lambda batch: self.descend(criterion(batch.pred, batch.target, **shared))


@dataclass(frozen=True, kw_only=True)
class Recurrences(Layer):
    """One channel, so that a sample is a slice."""

    guards: dict[str, Any] = field(default_factory=dict)

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        layer = fleet.layer(losses.recurrence, batch_dims=2, **self.guards)
        return lambda batch: losses.squared_error(layer(batch.pred), batch.target).backward()


@dataclass(frozen=True, kw_only=True)
class Lengths(Ragged):
    """Each sample's length is drawn from the 20 that end at `shape[0]`."""

    function: str = f"{__name__}:storage"

    def inputs(self, step: int) -> Batch:
        dense = Loss.inputs(self, step)
        cuts = np.random.default_rng(step).integers(LENGTHS, size=self.samples)
        rows = (row[: len(row) - cut] for row, cut in zip(dense.pred.detach(), cuts, strict=True))
        return Batch([row.clone().requires_grad_() for row in rows], dense.target)


def storage(inflow: Tensor, gauge: Tensor) -> Tensor:
    level = torch.ones(())
    for day in inflow:
        level = level + day.sigmoid() - level.tanh()
    return (level - gauge).square().sum()


def to_a_tolerance(forcing: Tensor, start: Tensor) -> Tensor:
    """Sweeps until a residual, which starts at `start` and halves, is below 1."""
    state, residual = torch.zeros(8), start[0]
    while residual > 1:
        for step in forcing:
            state = torch.tanh(step + 0.5 * state)
        residual = residual / 2 + 1e-6 * state.abs().mean()
    return state.square().sum()


@dataclass(frozen=True, kw_only=True)
class Rounds(Loss):
    """Each sample stops after 5 to 15 rounds, all equally likely."""

    function: str = f"{__name__}:to_a_tolerance"

    def inputs(self, step: int) -> Batch:
        rounds = np.random.default_rng(step).integers(5, 16, (self.samples, 1))
        pred = noise(self.samples, *self.shape, seed=0) + drift(step)
        return Batch(pred.requires_grad_(), 0.75 * 2.0 ** torch.from_numpy(rounds))


def _cases(options: Options) -> dict[str, tuple[str, Any, float]]:
    """By name: a description, the workload without the option, and the target."""
    size = options.size
    refused = Loss(
        function="benchmarks.vectorize:reads_numpy", shape=(size(200, 2), 8), target_shape=(8,)
    )
    return {
        "compiled-network-32": (
            "a rollout of 100 steps through a shared trainable network 32 wide, with Adam",
            Rollout(width=32, steps=size(100, 2)),
            5,
        ),
        "compiled-network-512": (
            "the same, 512 wide",
            Rollout(width=512, steps=size(100, 2)),
            _NO_SLOWER,
        ),
        "compiled-layer": (
            "a recurrence of 400 steps as a layer, forward and backward",
            Recurrences(shape=(1, size(400, 2), 8), target_shape=(1, 8)),
            5,
        ),
        "compiled-lengths": (
            "sequences of 20 lengths, from 181 to 200",
            Lengths(shape=(size(200, LENGTHS + 1),)),
            5,
        ),
        "compiled-rounds": (
            "a loop that stops at a tolerance after 5 to 15 rounds of 30 steps",
            Rounds(shape=(size(30, 1), 8)),
            5,
        ),
        "compiled-refused": (
            "a recurrence that ends in NumPy, and has no tape",
            refused,
            _NO_SLOWER,
        ),
    }


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    kinds = {"loop": Contender, PLAIN: Lossfleet, "lossfleet": Warm}
    with launch(kinds, options.workers) as teams:
        for name in names:
            description, workload, target = _cases(options)[name]
            for share in _SHARES:
                plain = replace(workload, samples=options.size(share, 1) * options.workers)
                sides = dict.fromkeys(teams, plain) | {"lossfleet": replace(plain, guards=COMPILE)}
                timings = race(teams, sides, options, _ROUNDS)
                with teams["lossfleet"].turn():
                    [replayed] = teams["lossfleet"].call("share_replayed")
                figures = [
                    Figure(f"speed over {PLAIN}", speed(timings, PLAIN), "x", target),
                    Figure("speed over loop", speed(timings, "loop"), "x"),
                    Figure("samples replayed", replayed, "%"),
                ]
                label = name + "-16" * (share == 16)
                yield Result(label, f"{share} samples a worker: {description}", figures, timings)
