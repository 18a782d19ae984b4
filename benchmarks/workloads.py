"""What one training step is: its inputs, its plain loop, and the same step through a fleet.

Inputs depend on the step's number alone, so separate processes build the same ones, and no
contender sees the same values twice in a row.
"""

import abc
import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import lossfleet

from . import losses
from .injection import MeanLoss, RaggedMeanLoss, evaluate_here, resolve


class Batch(NamedTuple):
    pred: Any
    target: Any
    rows: Any = slice(None)  # where these samples lie in the whole batch


Step = Callable[[Batch], None]


@functools.lru_cache(maxsize=4)
def noise(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def drift(step: int) -> float:
    return step * 0.618 % 1


def as_lambda(fn: Callable) -> Callable:
    return lambda pred, target, **shared: fn(pred, target, **shared)


def deal(costs: list[float], hands: int) -> list[list[int]]:
    """Split indices into hands of nearly equal cost: dearest first, each to the lightest hand."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [0.0] * hands
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        dealt[lightest].append(index)
        loads[lightest] += costs[index]
    return dealt


@dataclass(frozen=True, kw_only=True)
class Workload(abc.ABC):
    samples: int = 32
    shape: tuple[int, ...] = (100,)
    target_shape: tuple[int, ...] | None = None
    built: str = "once"  # the criterion; or in every step, from the "function" or a new "lambda"

    def inputs(self, step: int) -> Batch:
        pred = noise(self.samples, *self.shape, seed=0) + drift(step)
        target = noise(self.samples, *(self.target_shape or self.shape), seed=1) - drift(step)
        return Batch(pred.requires_grad_(), target)

    def costs(self, batch: Batch) -> list[float]:
        return [1.0] * self.samples

    def share(self, batch: Batch, rank: int, ranks: int) -> Batch:
        """One of ``ranks`` equally costly parts of the batch."""
        rows = deal(self.costs(batch), ranks)[rank]
        return Batch(batch.pred.detach()[rows].requires_grad_(), batch.target[rows], rows)

    @abc.abstractmethod
    def plain(self, batch: Batch) -> None:
        """Forward and backward in this process, for the batch or a share of it."""

    @abc.abstractmethod
    def through(self, fleet: "lossfleet.Fleet") -> Step:
        """The same step on a fleet."""

    def criterion(self, fleet: "lossfleet.Fleet", fn: Callable, **options: Any) -> Callable:
        """``fleet.loss(fn)``, built as often as ``built`` says."""
        if self.built == "once":
            return fleet.loss(fn, **options)

        def call(*batch: Any, **shared: Any) -> Tensor:
            new = fn if self.built == "function" else as_lambda(fn)
            return fleet.loss(new, **options)(*batch, **shared)

        return call

    def fingerprint(self, batch: Batch) -> np.ndarray:
        """A random projection of each sample's gradient. Shares add up to the whole batch's."""
        gradient = batch.pred.grad.flatten(1).cpu()
        projected = np.zeros(self.samples)
        projected[batch.rows] = (gradient.float() @ noise(gradient.shape[1], seed=2)).numpy()
        return projected


@dataclass(frozen=True, kw_only=True)
class Loss(Workload):
    """The mean of a per-sample loss."""

    function: str = "benchmarks.losses:squared_error"
    grad: str = "autograd"
    shared: dict[str, Any] = field(default_factory=dict)
    guards: dict[str, Any] = field(default_factory=dict)  # options that only a fleet has

    def plain(self, batch: Batch) -> None:
        if self.grad == "returned":
            return self.injected(batch, evaluate_here, 1)
        fn = functools.partial(resolve(self.function), **self.shared)
        values = torch.stack(list(map(fn, batch.pred, batch.target)))
        (values.sum() / self.samples).backward()

    def injected(self, batch: Batch, spread: Callable, chunks: int) -> None:
        loss = (self.function, self.grad, self.shared)
        MeanLoss.apply(batch.pred, batch.target, loss, spread, chunks, self.samples).backward()

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        fn, returned = resolve(self.function), self.grad == "returned"
        criterion = self.criterion(fleet, fn, grad=self.grad, numpy=returned, **self.guards)
        return lambda batch: criterion(batch.pred, batch.target, **self.shared).backward()


@dataclass(frozen=True, kw_only=True)
class Integration(Loss):
    """Pure Python, with a log-normal number of steps whose order is shuffled on every step."""

    function: str = "benchmarks.losses:integration"
    grad: str = "returned"
    median_steps: int
    sigma: float = 0.0

    def inputs(self, step: int) -> Batch:
        # Evenly spaced quantiles give every step the same total cost.
        normal = statistics.NormalDist()
        quantiles = np.array(
            [normal.inv_cdf((i + 0.5) / self.samples) for i in range(self.samples)]
        )
        steps = np.random.default_rng(step).permutation(np.exp(self.sigma * quantiles))
        target = np.stack([np.full_like(steps, -drift(step)), np.ceil(steps * self.median_steps)])
        return Batch(super().inputs(step).pred, torch.tensor(target.T.copy(), dtype=torch.float32))

    def costs(self, batch: Batch) -> list[float]:
        return batch.target[:, 1].tolist()


@dataclass(frozen=True, kw_only=True)
class Ragged(Loss):
    """A list of samples of 50 to 149 numbers, each with one number as its target."""

    shape: tuple[int, ...] = (150,)
    target_shape: tuple[int, ...] = (1,)

    def inputs(self, step: int) -> Batch:
        dense = super().inputs(step)
        rows = (row[: 50 + 37 * (i + step) % 100] for i, row in enumerate(dense.pred.detach()))
        return Batch([row.clone().requires_grad_() for row in rows], dense.target)

    def injected(self, batch: Batch, spread: Callable, chunks: int) -> None:
        loss = (self.function, self.grad, self.shared)
        RaggedMeanLoss.apply(batch.target, loss, spread, chunks, *batch.pred).backward()

    def fingerprint(self, batch: Batch) -> np.ndarray:
        direction = noise(*self.shape, seed=2)
        return np.array([float(row.grad @ direction[: len(row)]) for row in batch.pred])


def sequential(steps: int, samples: int = 32) -> Loss:
    function = "benchmarks.losses:recurrence_error"
    return Loss(function=function, samples=samples, shape=(steps, 8), target_shape=(8,))


def large(mebibytes: int, **changes: Any) -> Loss:
    """Samples of 2 MiB, each with one number as its target."""
    return Loss(samples=mebibytes // 2, shape=(2**19,), target_shape=(1,), **changes)


def waiting(samples: int, seconds: float, function: str = "waiting") -> Loss:
    function = f"benchmarks.losses:{function}"
    return Loss(function=function, samples=samples, shared={"seconds": seconds})


@dataclass(frozen=True, kw_only=True)
class Layer(Workload):
    """A recurrence over every (sample, channel) slice, with a loss after it."""

    def plain(self, batch: Batch) -> None:
        states = torch.stack(list(map(losses.recurrence, batch.pred.flatten(0, 1))))
        losses.squared_error(states.view_as(batch.target), batch.target).backward()

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        layer = fleet.layer(losses.recurrence, batch_dims=2)
        return lambda batch: losses.squared_error(layer(batch.pred), batch.target).backward()


@dataclass(frozen=True, kw_only=True)
class BlackBox(Workload):
    """One sample with no gradient of its own. Its coordinates are what the ceiling divides."""

    steps: int

    def inputs(self, step: int) -> Batch:
        pred = noise(1, *self.shape, seed=0).double() + drift(step)
        target = torch.tensor([[-drift(step), self.steps]], dtype=torch.float64)
        return Batch(pred.requires_grad_(), target)

    def share(self, batch: Batch, rank: int, ranks: int) -> Batch:
        return batch._replace(rows=slice(rank, None, ranks))

    def plain(self, batch: Batch) -> None:
        point, target, eps = batch.pred.detach().numpy()[0], batch.target.numpy()[0], 1e-5
        axes, gradient = np.eye(len(point)) * eps, np.zeros_like(point)
        coordinates = range(len(point))[batch.rows]
        if 0 in coordinates:
            losses.black_box(point, target)  # the value, which one share has to compute
        for i in coordinates:
            above, below = (losses.black_box(point + d, target) for d in (axes[i], -axes[i]))
            gradient[i] = (above - below) / (2 * eps)
        batch.pred.grad = torch.from_numpy(gradient)[None]

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        criterion = fleet.loss(losses.black_box, grad=lossfleet.FiniteDifferences(), numpy=True)
        return lambda batch: criterion(batch.pred, batch.target).backward()

    def fingerprint(self, batch: Batch) -> np.ndarray:
        return batch.pred.grad[0].numpy()


@dataclass(frozen=True, kw_only=True)
class WholeModel(Workload):
    """A recurrent model on ragged sequences, and one step of Adam."""

    length: int = 10  # on average
    width: int = 300  # 100,501 parameters

    @functools.cached_property
    def model(self) -> losses.SequenceRegressor:
        return losses.SequenceRegressor(self.width)

    @property
    def model_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.model.parameters())

    def inputs(self, step: int) -> Batch:
        # Contenders take different numbers of steps. Weights that depend on the step's number
        # keep their gradients comparable.
        generator = torch.Generator().manual_seed(step)
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.uniform_(-0.05, 0.05, generator=generator)
        self.optimizer.zero_grad()
        order = torch.randperm(self.samples, generator=generator).tolist()
        features = self.model.FEATURES
        lengths = (math.ceil(self.length * (3 + i % 16) / 10.5) for i in order)
        sequences = [torch.randn(length, features, generator=generator) for length in lengths]
        return Batch(sequences, torch.randn(self.samples, 1, generator=generator))

    def costs(self, batch: Batch) -> list[float]:
        return [len(sequence) for sequence in batch.pred]

    def share(self, batch: Batch, rank: int, ranks: int) -> Batch:
        rows = deal(self.costs(batch), ranks)[rank]
        return Batch([batch.pred[row] for row in rows], batch.target[rows], rows)

    def loss(self, batch: Batch) -> Tensor:
        error = functools.partial(losses.model_error, model=self.model)
        return torch.stack(list(map(error, batch.pred, batch.target))).sum() / self.samples

    def descend(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.step()

    def plain(self, batch: Batch) -> None:
        self.descend(self.loss(batch))

    def through(self, fleet: "lossfleet.Fleet") -> Step:
        criterion = self.criterion(fleet, losses.model_error)
        return lambda batch: self.descend(criterion(batch.pred, batch.target, model=self.model))

    def fingerprint(self, batch: Batch) -> np.ndarray:
        gradients = [parameter.grad.flatten() for parameter in self.model.parameters()]
        return np.array([float(each @ noise(len(each), seed=2)) for each in gradients])
