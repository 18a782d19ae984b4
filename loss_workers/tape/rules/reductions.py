"""Rules for operations that combine many elements: reductions, products of matrices, losses."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..native import opcodes as op
from ..scalars.expressions import Scalars, positions, where
from .operation import Operation, only_if, rule

Dims = int | Sequence[int] | None

# Torch adds in a tree, which loses less than a running sum. A longer sum runs in float64 instead.
_LONGEST_ROUNDED_SUM = 8
# The values of a loss's argument `reduction`.
NO_REDUCTION, MEAN, SUM = 0, 1, 2


def gather_dims(x: Scalars, dims: Dims) -> Scalars:
    """Merges `dims`, or all if there are none, into dimension 0. Each stays behind with size 1."""
    only_if(x.rows.size)
    shape = x.shape
    listed = [dims] if isinstance(dims, int) else dims
    chosen = sorted(dim % len(shape) for dim in listed) if listed and shape else range(len(shape))
    kept = [dim for dim in range(len(shape)) if dim not in chosen]
    left = [1 if dim in chosen else size for dim, size in enumerate(shape)]
    return x.with_rows(
        x.rows.transpose(*chosen, *kept).reshape(-1, *left) if shape else x.rows[None]
    )


def total(terms: Scalars, initial: float | None = 0) -> Scalars:
    """The sum along dimension 0. From an `initial` of 0, a sum of -0.0 is 0.0, as in torch."""
    if terms.rounding != op.TO_FLOAT32 or len(terms.rows) <= _LONGEST_ROUNDED_SUM:
        return terms.reduce(op.ADD, initial)
    return terms.to(op.TO_FLOAT64).reduce(op.ADD, initial).to(op.TO_FLOAT32)


def first_position(values: Scalars, wanted: Scalars) -> Scalars:
    """Where along dimension 0 the first NaN is, or else the first value that equals `wanted`."""
    places = positions(values.table, len(values.rows), values.rows.ndim - 1)
    return places[::-1].last_where((values.eq(wanted) | values.isnan())[::-1])


def reduction(names: str, reduce: Callable[[Scalars], Scalars]) -> None:
    @rule(names)
    def apply(
        operation: Operation, x: Tensor, dims: Dims = None, *_: object, **__: object
    ) -> Scalars:
        return reduce(gather_dims(operation.operand(x), dims))


reduction("mean mean.dim", lambda x: total(x) / len(x.rows))
reduction("amax max", lambda x: x.reduce(op.MAXIMUM))
reduction("amin min", lambda x: x.reduce(op.MINIMUM))
reduction("all all.dim _is_all_true", lambda x: x.reduce(op.AND))
reduction("any any.dim _is_any_true", lambda x: x.reduce(op.OR))


@rule("sum sum.dim_IntList")
def sum_of(operation: Operation, x: Tensor, dims: Dims = None, *_: object, **__: object) -> Scalars:
    terms = gather_dims(operation.operand(x), dims)
    return total(terms, None if operation.is_in_backward else 0)


@rule("prod prod.dim_int")
def prod(operation: Operation, x: Tensor, dims: Dims = None, *_: object, **__: object) -> Scalars:
    result = gather_dims(operation.operand(x), dims).reduce(op.MULTIPLY)
    # While it is recorded, the backward takes a formula that spreads NaN otherwise.
    only_if(operation.result.isfinite().all())
    operation.require(result.isfinite(), "computes a product that is not finite")
    return result


def extreme(name: str, code: int) -> None:
    @rule(f"{name}.dim")
    def with_position(
        operation: Operation, x: Tensor, dim: Dims, *_: object
    ) -> tuple[Scalars, ...]:
        values = gather_dims(operation.read(x), dim)
        best = values.reduce(code)
        return best, first_position(values, best)

    @rule(f"arg{name}")
    def position(operation: Operation, x: Tensor, dim: Dims = None, *_: object) -> Scalars:
        return with_position(operation, x, dim)[1]


extreme("max", op.MAXIMUM)
extreme("min", op.MINIMUM)


@rule("logsumexp")
def logsumexp(operation: Operation, x: Tensor, dims: Dims, *_: object) -> Scalars:
    values = gather_dims(operation.operand(x), dims)
    largest = values.reduce(op.MAXIMUM)
    shift = where(abs(largest).eq(math.inf), 0, largest)
    return total((values - shift).exp(), None).log() + shift


@rule("linalg_vector_norm")
def norm(
    operation: Operation, x: Tensor, order: float = 2, dims: Dims = None, *_: object, **__: object
) -> Scalars:
    only_if(order in (1, 2))
    values = gather_dims(operation.operand(x), dims)
    if order == 1 or len(values.rows) == 1:
        return total(abs(values), None)
    return total(values * values, None).sqrt()


def _along(operation: Operation, x: Tensor, dim: int) -> Scalars:
    """The tensor with `dim` in front."""
    only_if(x.dim() and x.numel())
    return operation.operand(x).move(dim, 0)


def running(name: str, code: int, initial: int) -> None:
    @rule(name)
    def apply(operation: Operation, x: Tensor, dim: int, **_: object) -> Scalars:
        values = _along(operation, x, dim)
        # Torch keeps the running value in float64.
        wide = values.to(op.TO_FLOAT64) if operation.is_floating else values
        return wide.scan(code, initial).to(operation.rounding).move(0, dim)


running("cumsum", op.ADD, 0)
running("cumprod", op.MULTIPLY, 1)


@rule("_softmax")
def softmax(operation: Operation, x: Tensor, dim: int, _: bool) -> Scalars:
    values = _along(operation, x, dim)
    weights = (values - values.reduce(op.MAXIMUM)).exp()
    return (weights / total(weights, None)).move(0, dim)


@rule("_log_softmax")
def log_softmax(operation: Operation, x: Tensor, dim: int, _: bool) -> Scalars:
    values = _along(operation, x, dim)
    shifted = values - values.reduce(op.MAXIMUM)
    return (shifted - total(shifted.exp(), None).log()).move(0, dim)


@rule("_softmax_backward_data")
def softmax_backward(
    operation: Operation, grad_output: Tensor, output: Tensor, dim: int, _: torch.dtype
) -> Scalars:
    grad, y = _along(operation, grad_output, dim), _along(operation, output, dim)
    return (y * (grad - grad.dot(y))).move(0, dim)


@rule("_log_softmax_backward_data")
def log_softmax_backward(
    operation: Operation, grad_output: Tensor, output: Tensor, dim: int, _: torch.dtype
) -> Scalars:
    grad, y = _along(operation, grad_output, dim), _along(operation, output, dim)
    return (grad - y.exp() * total(grad)).move(0, dim)


@rule("mm bmm mv dot")
def product(operation: Operation, left: Tensor, right: Tensor) -> Scalars:
    return _product(operation, left, right)


@rule("addmm addmv")
def add_product(
    operation: Operation, x: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Scalars:
    only_if(beta == 1 and alpha == 1)
    return _product(operation, left, right, x)


def _product(
    operation: Operation, left: Tensor, right: Tensor, addend: Tensor | None = None
) -> Scalars:
    # A wide product is turned away before its operands are loaded.
    only_if(operation.is_floating)
    only_if(0 < operation.result.numel() * left.shape[-1] <= operation.table.allowance)
    a, b = operation.read(left).move(-1, 0), operation.read(right)
    initial = 0 if addend is None else operation.read(addend)
    if right.dim() == 1:
        return a.dot(b[:, None] if left.dim() == 2 else b, initial)
    return a[..., None].dot(b.move(-2, 0)[..., None, :], initial)


@rule("linalg_cross")
def cross(operation: Operation, left: Tensor, right: Tensor, dim: int = -1) -> Scalars:
    a, b = _along(operation, left, dim), _along(operation, right, dim)
    after, before = [1, 2, 0], [2, 0, 1]
    return (a[after] * b[before] - a[before] * b[after]).move(0, dim)


@rule("trace")
def trace(operation: Operation, x: Tensor) -> Scalars:
    values = operation.operand(x)
    return total(values.with_rows(values.rows.diagonal()))


@rule("mse_loss")
def mse_loss(operation: Operation, x: Tensor, target: Tensor, reduction: int = MEAN) -> Scalars:
    error = operation.operand(x) - operation.operand(target)
    return reduce_loss(error * error, reduction)


def reduce_loss(losses: Scalars, reduction: int) -> Scalars:
    if reduction == NO_REDUCTION:
        return losses
    return total(losses.reshape(-1)) / (losses.rows.size if reduction == MEAN else 1)


@rule("mse_loss_backward")
def mse_loss_backward(
    operation: Operation, grad: Tensor, x: Tensor, target: Tensor, reduction: int
) -> Scalars:
    only_if(x.numel())
    error = operation.operand(x) - operation.operand(target)
    return error * (2 / x.numel() if reduction == MEAN else 2) * operation.operand(grad)
