"""Five sequential losses in plain torch, each written for one sample, and inputs for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchcrf import CRF
from torchdiffeq import odeint

# Constants, so that a pool sends nothing but the samples.
TRANSITION, EMISSION = 0.9 * torch.eye(4), torch.arange(8.0).view(2, 4).cos()
TAGGER = CRF(8).requires_grad_(False)
for table in TAGGER.parameters():
    table.copy_(0.1 * torch.arange(table.numel()).sin().view_as(table))


def rotation_chain(angles: Tensor, distances: Tensor) -> Tensor:
    """Places a point after each bend and twist, and compares the points' distances."""
    frame, point, points = torch.eye(3), torch.zeros(3), []
    for bend, twist in angles:
        a, b, c, d = bend.cos(), bend.sin(), twist.cos(), twist.sin()
        turn = torch.stack([a, -b, torch.zeros_like(a), b * c, a * c, -d, b * d, a * d, c])
        frame = frame @ turn.view(3, 3)
        point = point + frame[:, 0]
        points.append(point)
    placed = torch.stack(points)
    squares = (placed[:, None] - placed[None]).square().sum(-1)
    return ((squares + 1e-6).sqrt() - distances).square().mean()


def kalman_likelihood(
    controls: Tensor,
    observations: Tensor,
    *,
    transition: Tensor = TRANSITION,
    emission: Tensor = EMISSION,
) -> Tensor:
    """The negative log-likelihood of a linear Gaussian model, up to a constant."""
    outputs, states = emission.shape
    mean, covariance, total = torch.zeros(states), torch.eye(states), torch.zeros(())
    drift, noise = 0.1 * torch.eye(states), 0.5 * torch.eye(outputs)
    for control, observed in zip(controls, observations, strict=True):
        mean = transition @ mean + control
        covariance = transition @ covariance @ transition.T + drift
        residual = observed - emission @ mean
        spread = emission @ covariance @ emission.T + noise
        precision = torch.linalg.inv(spread)
        total = total + 0.5 * (residual @ precision @ residual + torch.logdet(spread))
        gain = covariance @ emission.T @ precision
        mean = mean + gain @ residual
        covariance = covariance - gain @ emission @ covariance
    return total


def soft_dtw(series: Tensor, target: Tensor, *, gamma: float = 0.1) -> Tensor:
    """Soft dynamic time warping, with its table filled in place."""
    cost = (series[:, None] - target[None]).square().sum(-1)
    table = torch.full((len(series) + 1, len(target) + 1), 1e6)
    table[0, 0] = 0
    for i in range(len(series)):
        for j in range(len(target)):
            before = torch.stack([table[i, j], table[i, j + 1], table[i + 1, j]])
            table[i + 1, j + 1] = cost[i, j] - gamma * torch.logsumexp(-before / gamma, 0)
    return table[-1, -1]


def predator_prey(rates: Tensor, populations: Tensor) -> Tensor:
    """Fits the Lotka-Volterra equations, solved by torchdiffeq with fixed steps."""

    def slope(time: Tensor, state: Tensor) -> Tensor:
        prey, predators = state
        return state * torch.stack([rates[0] - rates[1] * predators, rates[2] * prey - rates[3]])

    times = torch.linspace(0, 2, len(populations))
    return (odeint(slope, populations[0], times, method="rk4") - populations).square().mean()


def crf_likelihood(emissions: Tensor, tags: Tensor, *, crf: CRF = TAGGER) -> Tensor:
    """The negative log-likelihood of a sequence of tags, by pytorch-crf."""
    return -crf(emissions[:, None], tags[:, None], torch.ones(len(tags), 1, dtype=torch.bool))


def reservoir(inflow: Tensor, gauge: Tensor) -> Tensor:
    """The README's loss."""
    level, error = torch.ones(()), torch.zeros(())
    for day in range(len(gauge)):
        level = level + inflow[day].sigmoid() - level.tanh()
        error += (level - gauge[day]) ** 2
    return error / len(gauge)


class Problem(NamedTuple):
    """Only the first of `batch` requires grad. `shared` are the keyword arguments."""

    fn: Callable[..., Tensor]
    batch: list[Tensor]
    shared: dict[str, Any]


def problems(samples: int, steps: int = 40) -> dict[str, Problem]:
    def trainable(*shape: int) -> Tensor:
        return torch.rand(samples, *shape, requires_grad=True)

    model = {"transition": torch.eye(4) * 0.9, "emission": torch.randn(2, 4)}
    side, days = steps // 2, 5 * steps // 2
    return {
        "reservoir": Problem(reservoir, [trainable(days), 1 + torch.rand(samples, days)], {}),
        "rotations": Problem(
            rotation_chain, [trainable(steps, 2), torch.rand(samples, steps, steps)], {}
        ),
        "kalman": Problem(
            kalman_likelihood,
            [trainable(steps, 4), torch.rand(samples, steps, 2)],
            {name: matrix.requires_grad_() for name, matrix in model.items()},
        ),
        "soft_dtw": Problem(soft_dtw, [trainable(side, 2), torch.rand(samples, side, 2)], {}),
        "ode": Problem(predator_prey, [trainable(4), torch.rand(samples, steps, 2) + 0.5], {}),
        "crf": Problem(
            crf_likelihood,
            [trainable(steps, 8), torch.randint(8, (samples, steps))],
            {"crf": CRF(8)},
        ),
    }
