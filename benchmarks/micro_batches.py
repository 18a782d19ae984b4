"""Micro-batches with `submit`, which overlap a model's time with its loss's."""

import statistics
import time
from collections.abc import Iterator

import torch

import lossfleet

from .results import Figure, Options, Result

NAMES = ("micro-batches",)
MICRO_BATCHES = 4


class Waits(torch.autograd.Function):
    """Takes time as a GPU does: the host only waits, and backward takes twice forward's time."""

    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds * len(x)
        time.sleep(ctx.seconds / 3)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(2 * ctx.seconds / 3)
        return gradient, None


def waiting_loss(x, seconds):
    time.sleep(seconds)
    return x.square().sum()


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    x = torch.randn(16 * options.workers, 8, requires_grad=True)
    seconds = options.size(400, 4) / 1000 / len(x)  # of the model, for each sample
    with lossfleet.Fleet(options.workers) as fleet:
        criterion = fleet.loss(waiting_loss, reduction="sum")

        def step(parts: int) -> float:
            began = time.perf_counter()
            pending = [
                criterion.submit(Waits.apply(part, seconds), seconds=seconds * options.workers)
                for part in x.chunk(parts)
            ]
            for each in pending:
                each.result().backward()
            return 1000 * (time.perf_counter() - began)

        laps = [(step(1), step(MICRO_BATCHES)) for _ in range(1 + options.laps(7))]
    whole, overlapped = map(statistics.median, zip(*laps[1:], strict=True))
    figures = [
        Figure("a step with one batch", whole, "ms"),
        Figure("with four micro-batches", overlapped, "ms"),
        Figure("four over one", overlapped / whole, "x", at_most=0.65),
    ]
    description = "a model that waits 400 ms as a GPU would, and a loss that waits as long"
    yield Result(NAMES[0], description, figures)
