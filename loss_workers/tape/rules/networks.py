"""Rules for the activations, normalizations and losses of small networks.

Torch has several kernels for some of these, which disagree at infinities. So a replay stops at a
value that is not finite, and leaves the sample to torch.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..native import opcodes as op
from ..scalars.expressions import Scalars, where
from .operation import Operation, only_if, rule
from .reductions import MEAN, Dims, gather_dims, reduce_loss, total

_NOT_FINITE = "gives an activation, a normalization or a loss a value that is not finite"
# Beyond this, a square or a cube may overflow in one kernel and not in another.
_LARGEST = 1e12


def _moderate(operation: Operation, x: Tensor) -> Scalars:
    """The tensor's values, which must be finite and far from overflow in every replay."""
    values = operation.operand(x)
    only_if(x.numel() and (np.abs(x.numpy(force=True)) < _LARGEST).all())
    operation.require(abs(values) < _LARGEST, _NOT_FINITE)
    return values


def _normal_probability(x: Scalars) -> Scalars:
    return 0.5 * (1 + (x * math.sqrt(0.5)).apply(op.ERF))


@rule("gelu")
def gelu(operation: Operation, tensor: Tensor, approximate: str = "none") -> Scalars:
    only_if(approximate == "none")
    x = _moderate(operation, tensor)
    return x * _normal_probability(x)


@rule("gelu_backward")
def gelu_backward(
    operation: Operation, grad: Tensor, tensor: Tensor, approximate: str = "none"
) -> Scalars:
    only_if(approximate == "none")
    x = _moderate(operation, tensor)
    density = (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)
    return operation.operand(grad) * (_normal_probability(x) + x * density)


@rule("elu")
def elu(
    operation: Operation, tensor: Tensor, alpha: float = 1, scale: float = 1, rate: float = 1
) -> Scalars:
    x = _moderate(operation, tensor)
    return where(x > 0, x * scale, (x * rate).apply(op.EXPM1) * (alpha * scale))


@rule("elu_backward")
def elu_backward(
    operation: Operation,
    grad: Tensor,
    alpha: float,
    scale: float,
    rate: float,
    is_result: bool,
    tensor: Tensor,
) -> Scalars:
    x = _moderate(operation, tensor)
    below = x + alpha * scale if is_result else (x * rate).exp() * (alpha * scale)
    return operation.operand(grad) * where(x > 0, scale, below * rate)


def _log_sigmoid(x: Scalars) -> tuple[Scalars, Scalars]:
    """Also returns exp(-|x|), which torch keeps for the backward."""
    small = (-abs(x)).exp()
    return x.minimum(0) - small.apply(op.LOG1P), small


@rule("log_sigmoid_forward")
def log_sigmoid(operation: Operation, x: Tensor) -> tuple[Scalars, Scalars]:
    return _log_sigmoid(_moderate(operation, x))


@rule("log_sigmoid_backward")
def log_sigmoid_backward(operation: Operation, grad: Tensor, x: Tensor, kept: Tensor) -> Scalars:
    small = operation.operand(kept)
    share = small / (1 + small)
    return operation.operand(grad) * where(_moderate(operation, x) < 0, 1 - share, share)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    operation: Operation,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    positive_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Scalars:
    only_if(weight is None and positive_weight is None)
    x = _moderate(operation, logits)
    return reduce_loss((1 - _moderate(operation, target)) * x - _log_sigmoid(x)[0], reduction)


@rule("var.correction")
def variance(
    operation: Operation,
    x: Tensor,
    dims: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Scalars:
    values = gather_dims(_moderate(operation, x), dims).to(op.TO_FLOAT64)
    freedom = len(values.rows) - (1 if correction is None else correction)
    only_if(freedom > 0)
    centered = _centered(values)[0]
    return (centered.dot(centered) / freedom).to(operation.rounding)


@rule("std.correction")
def deviation(operation: Operation, x: Tensor, dims: Dims = None, **options: bool) -> Scalars:
    return variance(operation, x, dims, **options).sqrt()


def _centered(values: Scalars) -> tuple[Scalars, Scalars]:
    """The values less their mean along dimension 0, and that mean. Equal values give zeros."""
    shifted = values - values[0]
    offset = total(shifted, None) / len(values.rows)
    return shifted - offset, values[0] + offset


def _columns(values: Scalars, shape: Sequence[int]) -> Scalars:
    """A matrix with a column for each slice that a layer norm treats alone."""
    return values.reshape(-1, math.prod(shape)).transposed


@rule("native_layer_norm")
def layer_norm(
    operation: Operation,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> tuple[Scalars, ...]:
    centered, mean = _centered(_columns(_moderate(operation, x), shape))
    scale = 1 / (centered.dot(centered) / len(centered.rows) + epsilon).sqrt()
    output = centered * scale
    if weight is not None:
        output = output * _columns(_moderate(operation, weight), shape)
    if bias is not None:
        output = output + _columns(operation.operand(bias), shape)
    return output.transposed, mean, scale


@rule("native_layer_norm_backward")
def layer_norm_backward(
    operation: Operation,
    grad_output: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *_: object,
) -> tuple[Scalars, ...]:
    grad = _columns(_moderate(operation, grad_output), shape)
    scale = operation.operand(inverse_deviation).reshape(-1)
    normal = (
        _columns(_moderate(operation, x), shape) - operation.operand(mean).reshape(-1)
    ) * scale
    inner = grad if weight is None else grad * _columns(operation.operand(weight), shape)
    size = len(grad.rows)
    grad_input = (inner - total(inner, None) / size - normal * (inner.dot(normal) / size)) * scale
    grad_weight = grad.transposed.dot(normal.transposed)
    return grad_input.transposed, grad_weight, total(grad.transposed, None)
