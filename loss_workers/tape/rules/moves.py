"""Rules for operations that make constants or only move elements. They add no instruction."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..scalars.expressions import Scalars, zeros
from .operation import Operation, only_if, rule


@rule("zeros zeros_like new_zeros zero _efficientzerotensor")
@rule("empty.memory_format empty_like new_empty empty_strided new_empty_strided")
def make_zeros(operation: Operation, *_: object, **__: object) -> Scalars:
    return zeros(operation.table, operation.rounding)


@rule("ones ones_like new_ones full full_like new_full scalar_tensor fill.Scalar")
def make_full(operation: Operation, *_: object, **__: object) -> Scalars:
    result = operation.result
    only_if(0 < result.numel() <= operation.table.widest)
    return operation.operand(result.as_strided((), ()).item())


@rule("arange arange.start arange.start_step linspace eye eye.m")
def make_constant(operation: Operation, *_: object, **__: object) -> Scalars:
    only_if(operation.result.numel() <= operation.table.widest)
    rows = operation.table.constants(operation.result.numpy())
    return Scalars(operation.table, rows, operation.rounding)


@rule("clone _to_copy")
def clone(operation: Operation, x: Tensor, **_: object) -> Scalars:
    return operation.operand(x)


@rule("copy fill.Tensor")
def copy(operation: Operation, target: Tensor, source: Tensor, *_: object) -> Scalars:
    return operation.operand(source)


@rule("stack")
def stack(operation: Operation, tensors: Sequence[Tensor], dim: int = 0) -> Scalars:
    rows = np.array([operation.operand(tensor).rows for tensor in tensors])
    return Scalars(operation.table, rows, operation.rounding).move(0, dim)


@rule("cat")
def cat(operation: Operation, tensors: Sequence[Tensor], dim: int = 0) -> Scalars:
    # Torch skips an empty tensor of one dimension, whatever the others' shapes.
    parts = [operation.operand(tensor).rows for tensor in tensors if tensor.numel()]
    only_if(parts)
    return Scalars(operation.table, np.concatenate(parts, dim), operation.rounding)


@rule("select_backward")
def select_backward(
    operation: Operation, grad: Tensor, shape: Sequence[int], dim: int, index: int
) -> Scalars:
    values = operation.operand(grad)
    rows = np.zeros(shape, np.int32)
    rows[(slice(None),) * (dim % len(shape)) + (index,)] = values.rows
    return values.with_rows(rows)


@rule("slice_backward diagonal_backward diag_embed tril triu flip roll repeat")
def move(operation: Operation, x: Tensor, *arguments: object, **keywords: object) -> Scalars:
    """Runs the operator itself on the rows' numbers. Where it fills in zeros, row 0 is right."""
    values = operation.operand(x)
    return values.with_rows(operation.operator(as_tensor(values), *arguments, **keywords).numpy())


@rule("constant_pad_nd")
def pad(operation: Operation, x: Tensor, widths: Sequence[int], value: float = 0) -> Scalars:
    return move(operation, x, widths, int(operation.operand(value).rows))


def as_tensor(values: Scalars) -> Tensor:
    """A copy of the rows' numbers, for an operator to move."""
    return torch.from_numpy(values.rows.copy())
