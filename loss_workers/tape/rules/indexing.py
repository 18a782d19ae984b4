"""Rules for indexing by a tensor's values.

An element is picked by testing its index against every place that it could name. That suits the
small tables of a sequential loss. With a large one the operation is wide, and goes to torch, unless
its indices are the same in every replay: then it only moves elements.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..native import opcodes as op
from ..scalars.expressions import Scalars, positions, where
from .operation import Operation, only_if, rule
from .reductions import MEAN, NO_REDUCTION, total

_OUT_OF_RANGE = "uses an index that is out of range"


@dataclass(frozen=True)
class Candidates:
    """The elements of a tensor that an operation may pick for each element of its result.

    Both have the shape (choices, *result). `elements` are places in the flattened tensor, and
    `is_chosen` holds for exactly one choice; it is None if there is only one.
    """

    elements: np.ndarray[Any, np.dtype[np.int64]]
    is_chosen: Scalars | None

    def take(self, x: Scalars) -> Scalars:
        choices = x.reshape(-1)[self.elements]
        return choices[0] if self.is_chosen is None else choices.last_where(self.is_chosen)

    def put(self, x: Scalars, values: Scalars, *, accumulate: bool) -> Scalars:
        """A copy of `x` with the values written or added in order, as one thread of torch does."""
        result = x.copy().reshape(-1)
        shape = self.elements.shape
        # With the choices last, the flattened arrays are in the order of the writes.
        elements = np.moveaxis(self.elements, 0, -1).ravel()
        written = values[..., None].copy((*shape[1:], shape[0])).reshape(-1)
        is_chosen = self.is_chosen and self.is_chosen.copy(shape).move(0, -1).reshape(-1)
        if accumulate and is_chosen:
            written = where(is_chosen, written, -0.0)
        for turn in _turns(elements):
            new, old = written[turn], result[elements[turn]]
            if accumulate:
                new = old + new
            elif is_chosen:
                new = where(is_chosen[turn], new, old)
            result[elements[turn]] = new
        return result.reshape(*x.shape)


def _turns(elements: np.ndarray[Any, Any]) -> list[Any]:
    """Splits writes into turns, in order, so that no turn names an element twice."""
    order = elements.argsort(kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(elements[order], elements[order])
    only_if(len(order) and ranks.max() < 64)
    return [order[ranks == rank] for rank in range(ranks.max() + 1)]


def select(
    operation: Operation,
    base: Tensor,
    varying: Sequence[tuple[Scalars, int, int]],
) -> Candidates:
    """`base` has the picked places if all varying indices were 0. Those are (index, size, stride).

    Each index already has as many dimensions as `base`.
    """
    only_if(base.numel())
    elements, is_chosen = base.numpy()[None], None
    for index, size, stride in varying:
        only_if(0 < elements.size * size <= operation.table.allowance)
        operation.require((index >= 0) & (index < size), _OUT_OF_RANGE)
        matches = positions(operation.table, size, base.dim()).eq(index)
        steps = np.arange(size).reshape(size, *[1] * elements.ndim) * stride
        elements = (steps + elements).reshape(-1, *base.shape)
        if is_chosen is not None:
            both = matches[:, None] & is_chosen
            matches = both.reshape(-1, *both.shape[2:])
        is_chosen = matches
    return Candidates(elements, is_chosen)


def _places(operation: Operation, x: Tensor) -> Tensor:
    """Each element's place in the flattened tensor."""
    # A tensor that is too wide to read is turned away first.
    operation.read(x)
    return torch.arange(x.numel()).view(x.shape)


def _stride(x: Tensor, dim: int) -> int:
    return math.prod(x.shape[dim + 1 :])


def _by_indices(operation: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> Candidates:
    """What `x[indices]` picks."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    varying = [(dim, index) for dim, index in given if not operation.is_constant(index)]
    has_mask = any(index.dtype in (torch.bool, torch.uint8) for _, index in given)
    only_if(x.numel() and not (varying and has_mask))
    at_zero = list(indices)
    for dim, index in varying:
        at_zero[dim] = torch.zeros_like(index)
    base = torch.ops.aten.index.Tensor(_places(operation, x), at_zero)
    # The indices' dimensions take the place of the indexed ones if those are neighbours.
    first, last = given[0][0], given[-1][0]
    trailing = x.dim() - 1 - last if last - first + 1 == len(given) else x.dim() - len(given)
    choices = []
    for dim, index in varying:
        values = operation.read(index)
        values = where(values < 0, values + x.shape[dim], values)
        leading = base.dim() - trailing - index.dim()
        values = values.reshape(*[1] * leading, *index.shape, *[1] * trailing)
        choices.append((values, x.shape[dim], _stride(x, dim)))
    return select(operation, base, choices)


def _along(operation: Operation, x: Tensor, dim: int, index: Tensor) -> Candidates:
    """What `x.gather(dim, index)` picks."""
    only_if(x.dim() and x.dim() == index.dim() and x.numel())
    dim %= x.dim()
    places = _places(operation, x)
    if operation.is_constant(index):
        return select(operation, places.gather(dim, index), [])
    choice = operation.read(index), x.shape[dim], _stride(x, dim)
    return select(operation, places.gather(dim, torch.zeros_like(index)), [choice])


def _slices(operation: Operation, x: Tensor, dim: int, index: Tensor) -> Candidates:
    """What `x.index_select(dim, index)` picks."""
    only_if(x.dim() and index.dim() == 1)
    dim %= x.dim()
    shape = [*x.shape[:dim], len(index), *x.shape[dim + 1 :]]
    return _along(operation, x, dim, index.view(-1, *[1] * (x.dim() - 1 - dim)).expand(shape))


@rule("index.Tensor")
def index(operation: Operation, x: Tensor, indices: Sequence[Tensor | None]) -> Scalars:
    return _by_indices(operation, x, indices).take(operation.read(x))


@rule("index_put _index_put_impl")
def index_put(
    operation: Operation,
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    *_: object,
) -> Scalars:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is torch.bool and not values.dim():
        only_if(not accumulate)
        is_set = operation.read(mask).reshape(*mask.shape, *[1] * (x.dim() - mask.dim()))
        return where(is_set, operation.operand(values), operation.read(x))
    selection = _by_indices(operation, x, indices)
    only_if(values.dim() < selection.elements.ndim)
    return selection.put(operation.read(x), operation.operand(values), accumulate=accumulate)


@rule("gather")
def gather(operation: Operation, x: Tensor, dim: int, index: Tensor, **_: object) -> Scalars:
    return _along(operation, x, dim, index).take(operation.read(x))


def scatter(names: str, *, accumulate: bool) -> None:
    @rule(names)
    def apply(
        operation: Operation, x: Tensor, dim: int, index: Tensor, source: Tensor | float
    ) -> Scalars:
        selection, values = _along(operation, x, dim, index), operation.operand(source)
        if values.shape:
            values = values[tuple(slice(size) for size in index.shape)]
        return selection.put(operation.read(x), values, accumulate=accumulate)


scatter("scatter.src scatter.value", accumulate=False)
scatter("scatter_add", accumulate=True)


@rule("index_select")
def index_select(operation: Operation, x: Tensor, dim: int, index: Tensor) -> Scalars:
    return _slices(operation, x, dim, index).take(operation.read(x))


@rule("index_add")
def index_add(
    operation: Operation, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1
) -> Scalars:
    only_if(alpha == 1)
    selection = _slices(operation, x, dim, index)
    return selection.put(operation.read(x), operation.read(source), accumulate=True)


@rule("embedding")
def embedding(operation: Operation, weight: Tensor, indices: Tensor, *_: object) -> Scalars:
    only_if(indices.is_contiguous())
    return index_select(operation, weight, 0, indices.view(-1))


def _labels(operation: Operation, x: Tensor, target: Tensor, ignored: int) -> tuple[Scalars, ...]:
    """Whether each label counts; and, by class and label, whether it counts as that class."""
    only_if(x.numel() and target.dtype is torch.int64)
    labels, classes = operation.read(target).reshape(-1), x.shape[-1]
    counts = labels.ne(ignored)
    operation.require(((labels >= 0) & (labels < classes)) | counts.eq(0), _OUT_OF_RANGE)
    return counts, positions(operation.table, classes, 1).eq(labels) & counts


@rule("nll_loss_forward")
def nll_loss(
    operation: Operation, x: Tensor, target: Tensor, weight: None, reduction: int, ignored: int
) -> tuple[Scalars, Scalars]:
    only_if(weight is None)
    counts, matches = _labels(operation, x, target, ignored)
    losses = (-operation.read(x)).reshape(-1, x.shape[-1]).transposed.last_where(matches)
    if reduction == NO_REDUCTION and x.dim() == 2:
        return losses, operation.operand(0)
    count = counts.reduce(op.ADD).to(operation.rounding)
    return total(losses) / (count if reduction == MEAN else 1), count


@rule("nll_loss_backward")
def nll_loss_backward(
    operation: Operation,
    grad_output: Tensor,
    x: Tensor,
    target: Tensor,
    weight: None,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Scalars:
    only_if(weight is None)
    _, matches = _labels(operation, x, target, ignored)
    grad = operation.read(grad_output)
    grad = grad / operation.read(count) if reduction == MEAN else grad
    return where(matches, -grad, 0).transposed
