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
    pred: np.ndarray | list[np.ndarray]  # a list if the samples differ in shape
    target: np.ndarray


# The sum of a chunk's values, and its gradients.
Answer = tuple[float, np.ndarray | list[np.ndarray]]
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
    ragged = isinstance(chunk.pred, list)
    arrays = chunk.pred if ragged else [chunk.pred]
    leaves = [torch.from_numpy(array).requires_grad_() for array in arrays]
    with torch.enable_grad():
        values = map(fn, leaves if ragged else leaves[0], torch.from_numpy(chunk.target))
        value = torch.stack(list(values)).sum()
    gradients = [gradient.numpy() for gradient in torch.autograd.grad(value, leaves)]
    return value.item(), gradients if ragged else gradients[0]


def evaluate_here(chunks: list[Chunk]) -> list[Answer]:
    return list(map(evaluate, chunks))


def cut(samples: int, count: int) -> list[slice]:
    return [slice(samples * i // count, samples * (i + 1) // count) for i in range(count)]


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
        ctx.rows = cut(len(preds), count)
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


class RaggedMeanLoss(torch.autograd.Function):
    """The same for a list of predictions, which autograd must see as separate inputs."""

    @staticmethod
    def forward(
        ctx: Any, target: Tensor, loss: tuple, spread: Spread, count: int, *pred: Tensor
    ) -> Tensor:
        preds, targets = [each.detach().numpy() for each in pred], target.numpy()
        chunks = [Chunk(*loss, preds[rows], targets[rows]) for rows in cut(len(preds), count)]
        values, parts = zip(*spread(chunks), strict=True)
        ctx.gradients = [gradient for part in parts for gradient in part]
        return target.new_tensor(sum(values) / len(preds))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad_output.item() / len(ctx.gradients)
        return None, None, None, None, *(torch.from_numpy(each * scale) for each in ctx.gradients)
