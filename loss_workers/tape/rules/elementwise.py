"""Rules for operations that treat each element alone. The formulas are those of torch's kernels."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..native import opcodes as op
from ..scalars.expressions import Operand, Scalars, where
from .operation import Operation, only_if, rule

Formula = TypeVar("Formula", bound=Callable[..., Scalars])

# From this size on, a sum of gradients looks for the zeros that the backward of `x[i]` is full of.
_SPARSE_SIZE = 4


def formula(names: str) -> Callable[[Formula], Formula]:
    """Makes a rule of a function that takes each positional tensor or number as `Scalars`."""

    def register(function: Formula) -> Formula:
        @rule(names)
        def apply(operation: Operation, *arguments: object, **keywords: object) -> Scalars:
            return function(*_operands(operation, arguments), **keywords)

        return function

    return register


def comparison(name: str, compare: Callable[[Scalars, Scalars], Scalars]) -> None:
    @rule(f"{name}.Tensor {name}.Scalar")
    def apply(operation: Operation, x: Tensor, y: Tensor | float) -> Scalars:
        dtype = torch.result_type(x, y)
        # The error codes of linear algebra are int32.
        is_small = dtype is torch.int32 and isinstance(y, int) and abs(y) < 2**31
        operation.compute_in(torch.int64 if is_small else dtype)
        return compare(operation.operand(x), operation.operand(y))


def _operands(operation: Operation, arguments: tuple[Any, ...]) -> list[Any]:
    if operation.is_in_place and operation.rounding == op.TO_FLOAT32:
        # Torch would compute in float64, and round only the result.
        only_if(all(getattr(each, "dtype", None) is not torch.float64 for each in arguments))
    return [None if each is None else operation.operand(each) for each in arguments]


def _function(name: str, code: int) -> None:
    formula(name)(lambda x: x.apply(code))


for _name in [
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sqrt",
    "floor",
    "ceil",
    "round",
    "erf",
    "lgamma",
]:
    _function(_name, getattr(op, _name.upper()))
for _name in ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"]:
    _function(_name, getattr(op, _name.upper()))

comparison("eq", Scalars.eq)
comparison("ne", Scalars.ne)
comparison("lt", Scalars.__lt__)
comparison("le", Scalars.__le__)
comparison("gt", Scalars.__gt__)
comparison("ge", Scalars.__ge__)

formula("mul.Tensor mul.Scalar")(Scalars.__mul__)
formula("div.Tensor div.Scalar")(Scalars.__truediv__)
formula("neg")(Scalars.__neg__)
formula("abs")(Scalars.__abs__)
formula("atan2")(Scalars.atan2)
formula("maximum clamp_min clamp_min.Tensor")(Scalars.maximum)
formula("minimum clamp_max clamp_max.Tensor")(Scalars.minimum)
formula("reciprocal")(lambda x: 1 / x)
formula("rsqrt")(lambda x: 1 / x.sqrt())
formula("sgn sign")(lambda x: (x > 0) - (x < 0))
formula("relu")(lambda x: x.maximum(0))
formula("addcmul")(lambda x, a, b, value=1: x + value * a * b)
formula("addcdiv")(lambda x, a, b, value=1: x + value * a / b)
formula("tanh_backward")(lambda grad, y: grad * (1 - y * y))
formula("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
formula("threshold_backward")(lambda grad, x, threshold: where(x <= threshold, 0, grad))
formula("silu")(lambda x: x / (1 + (-x).exp()))
formula("leaky_relu")(lambda x, slope=0.01: where(x > 0, x, x * slope))
formula("leaky_relu_backward")(lambda grad, x, slope, _: where(x > 0, grad, grad * slope))


@rule("add.Tensor add.Scalar")
def add(operation: Operation, x: Tensor, y: Tensor | float, alpha: float = 1) -> Scalars:
    if alpha == 1 and _sums_gradients(operation, x, y):
        assert isinstance(y, Tensor)
        return _add_sparsely(operation, x, y)
    a, b = _operands(operation, (x, y))
    total: Scalars = a + (b if alpha == 1 else b * alpha)
    return total


def _sums_gradients(operation: Operation, x: object, y: object) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.numel() >= _SPARSE_SIZE):
        return False
    return x.dtype is y.dtype and x.shape == y.shape and operation.is_in_backward


def _add_sparsely(operation: Operation, x: Tensor, y: Tensor) -> Scalars:
    """Adds no instruction where one side is known to be zero, so a loop over `x[i]` stays linear.

    A gradient of -0.0 then keeps its sign, which torch's sum would drop.
    """
    shadows = operation.shadows
    # The right side is the new gradient. If it is sparse, more of its kind are likely to follow.
    b = shadows.read(y).ravel()
    places = b.nonzero()[0]
    total = shadows.read(x, any_size=4 * len(places) < len(b)).flatten()
    a, b = total[places], b[places]
    are_sums = a != 0
    if are_sums.any():
        b[are_sums] = operation.table.emit(op.ADD + operation.rounding, a[are_sums], b[are_sums])
    total[places] = b
    return Scalars(operation.table, total.reshape(x.shape), operation.rounding)


@formula("sub.Tensor sub.Scalar")
def subtract(x: Scalars, y: Scalars, alpha: Operand | None = None) -> Scalars:
    return x - (y if alpha is None else y * alpha)


@formula("rsub.Tensor rsub.Scalar")
def subtract_from(x: Scalars, y: Scalars, alpha: Operand | None = None) -> Scalars:
    return subtract(y, x, alpha)


@formula("sigmoid")
def sigmoid(x: Scalars) -> Scalars:
    return 1 / (1 + (-x).exp())


@formula("clamp clamp.Tensor")
def clamp(x: Scalars, low: Operand | None = None, high: Operand | None = None) -> Scalars:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@formula("softplus")
def softplus(x: Scalars, beta: Operand = 1, threshold: Operand = 20) -> Scalars:
    scaled = x * beta
    return where(scaled > threshold, x, scaled.exp().apply(op.LOG1P) / beta)


@formula("softplus_backward")
def softplus_backward(grad: Scalars, x: Scalars, beta: Scalars, threshold: Scalars) -> Scalars:
    scaled = x * beta
    grown = scaled.exp()
    return where(scaled > threshold, grad, grad * grown / (grown + 1))


@formula("silu_backward")
def silu_backward(grad: Scalars, x: Scalars) -> Scalars:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@formula("logaddexp")
def logaddexp(x: Scalars, y: Scalars) -> Scalars:
    total = x.maximum(y) + (-abs(x - y)).exp().apply(op.LOG1P)
    return where(abs(x).eq(math.inf) & x.eq(y), x, total)


@formula("lerp.Scalar lerp.Tensor")
def lerp(start: Scalars, end: Scalars, weight: Scalars) -> Scalars:
    is_near_start = abs(weight) < 0.5
    factor = where(is_near_start, weight, weight - 1)
    return factor * (end - start) + where(is_near_start, start, end)


@rule("pow.Tensor_Scalar")
def power_of_number(operation: Operation, tensor: Tensor, exponent: float) -> Scalars:
    """Torch has kernels of their own for these exponents, which differ from `pow` at the edges."""
    only_if(operation.is_floating or exponent in (1, 2, 3))
    x = operation.operand(tensor)
    match exponent:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return x.sqrt()
        case -0.5:
            return 1 / x.sqrt()
        case -1:
            return 1 / x
        case -2:
            return 1 / (x * x)
    return x**exponent


@rule("pow.Tensor_Tensor pow.Scalar")
def power(operation: Operation, base: Tensor | float, exponent: Tensor) -> Scalars:
    only_if(operation.is_floating)
    x, y = _operands(operation, (base, exponent))
    result: Scalars = x**y
    return result


@rule("remainder.Scalar remainder.Tensor")
def remainder(operation: Operation, dividend: Tensor, divisor: Tensor | float) -> Scalars:
    x, y = _operands(operation, (dividend, divisor))
    if not operation.is_floating:
        operation.require(y.ne(0), "divides an integer by zero")
    rest = x.fmod(y)
    return where(rest.ne(0) & (y < 0).ne(rest < 0), rest + y, rest)


@rule("floor_divide")
def floor_divide(operation: Operation, dividend: Tensor, divisor: Tensor | float) -> Scalars:
    only_if(operation.rounding == op.TO_INTEGER)
    rest = remainder(operation, dividend, divisor)
    return (operation.operand(dividend) - rest) / operation.operand(divisor)


@rule("where.self")
def choose(operation: Operation, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Scalars:
    return where(operation.read(condition), *_operands(operation, (chosen, otherwise)))


@rule("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(operation: Operation, x: Tensor, mask: Tensor, value: Tensor | float) -> Scalars:
    # Torch raises if a tensor's value overflows the other dtype.
    only_if(not isinstance(value, Tensor) or value.dtype is x.dtype)
    return where(operation.read(mask), operation.operand(value), operation.read(x))


def _logical(names: str, combine: Callable[..., Scalars]) -> None:
    @rule(names)
    def apply(operation: Operation, *tensors: Tensor | float) -> Scalars:
        only_if(operation.rounding == op.TO_BOOL)
        return combine(*map(operation.operand, tensors))


_logical("logical_and bitwise_and.Tensor", Scalars.__and__)
_logical("logical_or bitwise_or.Tensor", lambda x, y: x | y)
_logical("logical_xor bitwise_xor.Tensor", Scalars.ne)
_logical("logical_not bitwise_not", lambda x: x.eq(0))


@rule("isnan")
def isnan(operation: Operation, x: Tensor) -> Scalars:
    return operation.read(x).isnan()


@rule("isinf")
def isinf(operation: Operation, x: Tensor) -> Scalars:
    return abs(operation.read(x).to(op.TO_FLOAT64)).eq(np.inf)
