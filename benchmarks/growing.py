"""Jobs of any size, each shaped so that a cost which grows faster than the job would show.

Each takes a fleet and a size, and returns a step that checks its own result.
"""

import contextlib
import gc
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import lossfleet

from .workloads import Batch, Step

Build = Callable[["lossfleet.Fleet", int], Step]

WEIGHTS = 1_000_000  # floats
BATCH_MB = 8


@dataclass(frozen=True)
class Job:
    """One of the jobs below, in the form in which a contender loads a workload."""

    build: Build
    size: int

    def inputs(self, step: int) -> Batch:
        return Batch(float(step + 1), None)

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        return self.build(fleet, self.size)

    def fingerprint(self, batch: Batch) -> np.ndarray:
        return np.zeros(0)


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise RuntimeError(f"the fleet gave {found!r:.100} in place of {expected!r:.100}")


def _hold(flag: Path) -> None:
    while flag.exists():
        time.sleep(0.002)


def calls_in_flight(fleet: "lossfleet.Fleet", count: int) -> Step:
    hold, task = fleet.task(_hold), fleet.task(abs)

    def step(batch: Batch) -> None:
        # The workers are held until the last call is submitted, so all of them queue.
        with tempfile.NamedTemporaryFile() as flag:
            held = [hold.submit([Path(flag.name)]) for _ in range(fleet.workers)]
            calls = [task.submit([-index]) for index in range(count)]
        _expect([call.result() for call in held + calls][len(held) :], [[i] for i in range(count)])

    return step


def _sum_returned(sample: list[np.ndarray]) -> tuple[float, list[np.ndarray]]:
    return float(np.sum(sample)), [np.ones_like(array) for array in sample]


def tensors_in_a_sample(fleet: "lossfleet.Fleet", count: int) -> Step:
    criterion = fleet.loss(_sum_returned, grad="returned", numpy=True)
    sample = [torch.zeros(2, requires_grad=True) for _ in range(count)]

    def step(batch: Batch) -> None:
        gradients = torch.autograd.grad(batch.pred * criterion([sample]), sample)
        _expect(torch.cat(gradients).unique().tolist(), [batch.pred])

    return step


def _apply(module: nn.Module, x: Tensor) -> Tensor:
    return module(x).sum()


def shared_modules(fleet: "lossfleet.Fleet", count: int) -> Step:
    criterion = fleet.loss(_apply, reduction="sum")
    modules = [nn.Linear(1, 1) for _ in range(count)]

    def step(batch: Batch) -> None:
        loss = criterion(2 * modules, torch.full((2 * count, 1), batch.pred))
        gradients = torch.autograd.grad(loss, [module.weight for module in modules])
        _expect(torch.cat(gradients).unique().tolist(), [2 * batch.pred])

    return step


def _depth(tree: object) -> int:
    return 1 + _depth(tree[1]) if isinstance(tree, tuple) else 0


def nested_tuple(fleet: "lossfleet.Fleet", levels: int) -> Step:
    def step(batch: Batch) -> None:
        tree = batch.pred
        for _ in range(levels):
            tree = (tree, tree)
        _expect(fleet.map(_depth, [tree]), [levels])

    return step


def _first_is_slow(index: Tensor, weights: Tensor, seconds: float) -> Tensor:
    time.sleep(0 if index else seconds)
    return weights[0] * index


def ordered_sums(fleet: "lossfleet.Fleet", count: int) -> Step:
    criterion = fleet.loss(_first_is_slow, reduction="sum")
    weights = torch.ones(WEIGHTS, requires_grad=True)
    torch.use_deterministic_algorithms(True)  # this trainer measures nothing else

    def step(batch: Batch) -> None:
        # Long enough for all the other samples to finish first.
        loss = criterion(torch.arange(float(count)), weights=weights, seconds=0.005 * count)
        _expect(torch.autograd.grad(loss, weights)[0].sum().item(), sum(range(count)))

    return step


def _refuse(sample: Tensor) -> Tensor:
    raise ArithmeticError


def caught_errors(fleet: "lossfleet.Fleet", count: int) -> Step:
    criterion = fleet.loss(_refuse)
    samples = torch.ones(BATCH_MB, 250_000, requires_grad=True)
    gc.disable()  # when it runs is chance; this trainer measures nothing else

    def step(batch: Batch) -> None:
        for _ in range(count):
            with contextlib.suppress(lossfleet.SampleError):
                _expect(criterion(samples), "an error")

    return step
