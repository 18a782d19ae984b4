"""Batches whose samples take different times. The samples wait, so a few cores stand for many."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import lossfleet

from .injection import Chunk, Spread, cut
from .losses import squared_error
from .race import line_up, race, speed
from .results import LEVEL, Figure, Options, Result
from .workloads import Batch, Loss, Ragged, Step, Workload, drift, noise

SLOW, FAST, BACKWARD = 0.1, 0.002, 0.02  # seconds


def wait_each_step(pred: Tensor, target: Tensor, seconds: float) -> Tensor:
    time.sleep(seconds * len(pred))
    return squared_error(pred, target)


def wait_as_told(pred: Tensor, seconds: Tensor) -> Tensor:
    time.sleep(seconds.item())
    return pred.square().sum()


def solve(pred: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    time.sleep(float(seconds[0]))
    return np.tanh(pred)


def solve_vjp(grad_output: np.ndarray, output: np.ndarray, *sample: np.ndarray) -> np.ndarray:
    time.sleep(BACKWARD)
    return grad_output * (1 - output**2)


def solve_for_a_peer(pred: np.ndarray, seconds: np.ndarray) -> tuple[float, np.ndarray]:
    """A peer's workers return a number and an array for each sample."""
    return 0.0, solve(pred, seconds)


def solve_vjp_for_a_peer(grad_output: np.ndarray, output: np.ndarray) -> tuple[float, np.ndarray]:
    return 0.0, solve_vjp(grad_output, output)


def seconds_with_slow(samples: int, slow: tuple[int, ...]) -> Tensor:
    return torch.tensor([[SLOW if index in slow else FAST] for index in range(samples)])


@dataclass(frozen=True, kw_only=True)
class Sequences(Ragged):
    """Lengths of 10 to 200, drawn anew for every step."""

    function: str = "benchmarks.uneven:wait_each_step"
    shape: tuple[int, ...] = (200,)

    def inputs(self, step: int) -> Batch:
        lengths = np.random.default_rng(step).integers(10, 201, self.samples)
        dense = noise(self.samples, *self.shape, seed=0) + drift(step)
        rows = [row[:n].clone().requires_grad_() for row, n in zip(dense, lengths, strict=True)]
        return Batch(rows, noise(self.samples, 1, seed=1))


@dataclass(frozen=True, kw_only=True)
class SlowFirst(Loss):
    """Samples of one size, of which the first three are slow."""

    function: str = "benchmarks.uneven:wait_as_told"

    def inputs(self, step: int) -> Batch:
        return Batch(super().inputs(step).pred, seconds_with_slow(self.samples, (0, 1, 2)))


class PeerSolver(torch.autograd.Function):
    """The solver as a layer, with each direction spread by a peer in ``count`` chunks."""

    @staticmethod
    def forward(ctx: Any, pred: Tensor, seconds: Tensor, spread: Spread, count: int) -> Tensor:
        def each(function: str, first: Tensor, second: Tensor) -> Tensor:
            name, arrays = f"{__name__}:{function}", (first.detach().numpy(), second.numpy())
            parts = ([array[rows] for array in arrays] for rows in cut(len(first), count))
            answers = spread([Chunk(name, "returned", {}, *part) for part in parts])
            return torch.from_numpy(np.concatenate([rows for _, rows in answers]))

        ctx.each, ctx.output = each, each("solve_for_a_peer", pred, seconds)
        return ctx.output.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.each("solve_vjp_for_a_peer", grad_output, ctx.output), None, None, None


@dataclass(frozen=True, kw_only=True)
class UnevenSolver(Workload):
    """A layer with a vjp. Three samples are slow in forward, and all are alike in backward."""

    def inputs(self, step: int) -> Batch:
        return Batch(super().inputs(step).pred, seconds_with_slow(self.samples, (0, 11, 22)))

    def plain(self, batch: Batch) -> None:
        batch.pred.tanh().sum().backward()

    def injected(self, batch: Batch, spread: Callable, chunks: int) -> None:
        PeerSolver.apply(batch.pred, batch.target, spread, chunks).sum().backward()

    def through(self, fleet: lossfleet.Fleet) -> Step:
        layer = fleet.layer(solve, grad=solve_vjp, numpy=True)
        return lambda batch: layer(batch.pred, batch.target).sum().backward()


@dataclass(frozen=True)
class Case:
    description: str
    workload: Workload
    workers: int
    target: float


CASES = {
    "uneven-sequences": Case(
        "32 sequences of 10 to 200 steps that wait 1 ms each",
        Sequences(shared={"seconds": 0.001}),
        16,
        1.2,
    ),
    "uneven-slow-first": Case("3 samples that wait 100 ms, then 29 of 2 ms", SlowFirst(), 4, LEVEL),
    "uneven-vjp": Case(
        "a layer's 32 samples, of which 3 wait 100 ms and the rest 2 ms; then a vjp of 20 ms each",
        UnevenSolver(),
        4,
        LEVEL,
    ),
}
NAMES = tuple(CASES)


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    for name in names:
        case = CASES[name]
        workload = replace(case.workload, samples=options.size(32, 4))
        seated = replace(options, workers=options.size(case.workers, 2))
        with line_up(["pool", "lossfleet"], seated) as teams:
            timings = race(teams, workload, options)
        figure = Figure("speed over Pool", speed(timings, "pool"), "x", case.target)
        yield Result(name, f"{case.workers} workers; {case.description}", [figure], timings)
