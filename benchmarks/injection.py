"""The hand-written autograd Function that every peer sits in, and the work that a peer sends."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Ray and joblib hand out read-only views. Nothing here writes to them, so copying would be waste.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")

resolve = functools.cache(pkgutil.resolve_name)


class Chunk(NamedTuple):
    function: str  # "module:name", so that no code is pickled
    grad: str
    shared: dict[str, Any]
    pred: np.ndarray
    target: np.ndarray


# The sum of a chunk's values, and its gradients.
Answer = tuple[float, np.ndarray]
Spread = Callable[[list[Chunk]], list[Answer]]


def evaluate(chunk: Chunk) -> Answer:
    fn = functools.partial(resolve(chunk.function), **chunk.shared)
    if chunk.grad == "returned":
        total, gradients = 0.0, np.empty(chunk.pred.shape, chunk.pred.dtype)
        for index, sample in enumerate(zip(chunk.pred, chunk.target, strict=True)):
            value, gradients[index] = fn(*sample)
            total += value
        return total, gradients
    # One backward pass for the whole chunk is much cheaper than one for each small sample.
    with torch.enable_grad():
        pred = torch.from_numpy(chunk.pred).requires_grad_()
        value = torch.stack(list(map(fn, pred, torch.from_numpy(chunk.target)))).sum()
    return value.item(), torch.autograd.grad(value, pred)[0].numpy()


def evaluate_here(chunks: list[Chunk]) -> list[Answer]:
    return list(map(evaluate, chunks))


class MeanLoss(torch.autograd.Function):
    """The samples' losses over ``divisor``, evaluated as ``count`` chunks by ``spread``."""

    @staticmethod
    def forward(
        ctx: Any,
        pred: Tensor,
        target: Tensor,
        loss: tuple,
        spread: Spread,
        count: int,
        divisor: int,
    ) -> Tensor:
        preds, targets = pred.detach().numpy(), target.numpy()
        ctx.rows = [
            slice(len(preds) * i // count, len(preds) * (i + 1) // count) for i in range(count)
        ]
        answers = spread([Chunk(*loss, preds[rows], targets[rows]) for rows in ctx.rows])
        values, ctx.parts = zip(*answers, strict=True)
        ctx.shape, ctx.divisor = preds.shape, divisor
        return pred.new_tensor(sum(values) / divisor)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        # Scaling while joining the parts spares a copy of the batch.
        gradient, scale = np.empty(ctx.shape, ctx.parts[0].dtype), grad_output.item() / ctx.divisor
        for rows, part in zip(ctx.rows, ctx.parts, strict=True):
            np.multiply(part, scale, out=gradient[rows])
        return torch.from_numpy(gradient), None, None, None, None, None
