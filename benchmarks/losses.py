"""The per-sample functions that the benchmarks time. Every contender's workers run these."""

import math
import os
import time

import numpy as np
import torch
from torch import Tensor, nn


def squared_error(pred: Tensor, target: Tensor) -> Tensor:
    return (pred - target).square().sum()


def squared_error_returned(pred: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray]:
    error = pred - target
    value = float(np.vdot(error, error))
    error *= 2
    return value, error


def integration(pred: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray]:
    """Integrate an ODE and its sensitivity in pure Python. ``target`` is (goal, step count)."""
    goal, steps = target.tolist()
    state, slope, dt = float(pred @ pred) / len(pred), 1.0, 1 / steps
    for _ in range(int(steps)):
        slope += dt * math.cos(state) * slope
        state += dt * math.sin(state)
    return (state - goal) ** 2, pred * (4 * (state - goal) * slope / len(pred))


def black_box(pred: np.ndarray, target: np.ndarray) -> float:
    return integration(pred, target)[0]


def recurrence(inputs: Tensor) -> Tensor:
    state = torch.zeros_like(inputs[0])
    for row in inputs:
        state = torch.tanh(0.9 * state + row)
    return state


def recurrence_error(pred: Tensor, target: Tensor) -> Tensor:
    return squared_error(recurrence(pred), target)


def waiting(pred: Tensor, target: Tensor, seconds: float) -> Tensor:
    """Take time but no core, so that a few cores can stand for many."""
    time.sleep(seconds)
    return squared_error(pred, target)


class Waiting:
    """``waiting`` as a callable object with a setting of its own."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def __call__(self, pred: Tensor, target: Tensor, seconds: float) -> Tensor:
        return waiting(pred, target, self.weight * seconds)


waiting_object = Waiting(1.0)


def waiting_on_a_node(pred: Tensor, target: Tensor, seconds: float) -> Tensor:
    """Wait longer on a node whose environment says that it is slow."""
    return waiting(pred, target, seconds * float(os.environ["BENCHMARK_SLOWDOWN"]))


class SequenceRegressor(nn.Module):
    """A recurrent model that reads one sequence of any length."""

    FEATURES = 32

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.RNNCell(self.FEATURES, width)
        self.head = nn.Linear(width, 1)

    def forward(self, sequence: Tensor) -> Tensor:
        state = None
        for row in sequence:
            state = self.cell(row, state)
        return self.head(state)


def model_error(sequence: Tensor, target: Tensor, model: nn.Module) -> Tensor:
    return squared_error(model(sequence), target)
