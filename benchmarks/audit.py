"""What ``audit=True`` costs a training run."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

import lossfleet

from .results import Figure, Options, Result

NAMES = ("audit-loss", "audit-model")
SAMPLES_A_WORKER = 2
PLAIN_EVERY = 5  # steps of the audited run
DESCRIPTIONS = {
    "audit-loss": "the quick start's loss of 20 steps behind a linear model",
    "audit-model": "the same, with the model inside fn",
}


def drift_loss(pred, target):
    state = total = 0
    for error in pred - target:
        state = 0.9 * state + error
        total = total + state**2
    return total / len(pred)


def drift_loss_of_model(x, target, model):
    return drift_loss(model(x), target)


def make_step(
    fleet: "lossfleet.Fleet", name: str, audit: bool, samples: int
) -> Callable[[], float]:
    """A training step that returns its seconds."""
    model = nn.Linear(8, 20)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    x, target = torch.randn(samples, 8), torch.randn(samples, 20)
    is_inside = name == "audit-model"
    criterion = fleet.loss(drift_loss_of_model if is_inside else drift_loss, audit=audit)

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = criterion(x, target, model=model) if is_inside else criterion(model(x), target)
        loss.backward()
        optimizer.step()
        return time.perf_counter() - began

    return step


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    steps, samples = options.size(2000, 4), SAMPLES_A_WORKER * options.workers
    with lossfleet.Fleet(options.workers) as fleet:
        for name in names:
            plain_step = make_step(fleet, name, False, samples)
            audited_step = make_step(fleet, name, True, samples)
            for _ in range(options.size(20, 1)):
                plain_step()
            audited, plain = [], []
            for step in range(steps):
                audited.append(audited_step())
                if step % PLAIN_EVERY == 0:
                    plain.append(plain_step())
            # Two runs differ by more than 2% by chance, so the audited calls are timed apart.
            usual = statistics.median(plain)
            audits = [
                seconds - usual
                for call, seconds in enumerate(audited, 1)
                if call.bit_count() == 1 or call % 256 == 0
            ]
            figures = [
                Figure("a plain step", 1000 * usual, "ms"),
                Figure("an audit", 1000 * statistics.median(audits), "ms"),
                Figure(
                    "all audits, of a plain run",
                    100 * sum(audits) / (steps * usual),
                    "%",
                    at_most=2,
                ),
                Figure("any other step over a plain one", statistics.median(audited) / usual, "x"),
            ]
            description = f"{steps:,} steps of {DESCRIPTIONS[name]}; 2 samples a worker"
            yield Result(name, description, figures)
