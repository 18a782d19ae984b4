"""Rules for small linear systems: LU and Cholesky factors, and what is solved with them.

LAPACK rounds otherwise, so a matrix that is nearly singular here may be exactly so there. A replay
therefore stops at any such matrix, and at any result that is not finite, and leaves it to torch.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..native import opcodes as op
from ..scalars.expressions import Scalars, positions, where, zeros
from .operation import AnyRule, Operation, only_if, rule
from .reductions import first_position, total

LARGEST_MATRIX = 12
# A call of LAPACK through torch costs as much as several plain calls.
_ALLOWANCE_FACTOR = 4
# A pivot that is this small a part of the terms that made it may be their rounding error alone.
_SMALLEST_PIVOT = {op.TO_FLOAT32: 1e-5, op.TO_FLOAT64: 1e-13}
_SINGULAR = "factors or solves with a matrix that is singular, or nearly so"


def solver(names: str) -> Callable[[AnyRule], AnyRule]:
    """Makes a rule that covers small matrices whose results, and error codes, are in order."""

    def register(function: AnyRule) -> AnyRule:
        @rule(names)
        def apply(operation: Operation, *arguments: object, **keywords: object) -> Any:
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            only_if(operation.is_floating and all(tensor.numel() for tensor in tensors))
            only_if(max(max(tensor.shape[-2:]) for tensor in tensors) <= LARGEST_MATRIX)
            recorded = (
                operation.result if isinstance(operation.result, tuple) else [operation.result]
            )
            only_if(np.isfinite(recorded[0].numpy(force=True)).all())
            operation.table.allowance *= _ALLOWANCE_FACTOR
            results = function(operation, *arguments, **keywords)
            first = results[0] if isinstance(results, tuple) else results
            assert first is not None
            operation.require(first.isfinite(), _SINGULAR)
            return results

        return function

    return register


def _no_error(operation: Operation) -> Scalars:
    """The last result of an operator that ends in `_ex`, which the guards keep at zero."""
    only_if(not operation.result[-1].numpy().any())
    return zeros(operation.table, op.TO_INTEGER)


def _diagonal(matrix: Scalars) -> Scalars:
    """The diagonal, along dimension 0."""
    return matrix.with_rows(matrix.rows.diagonal(0, -2, -1)).move(-1, 0)


def _swap_rows(matrix: Scalars, row: int, other: Scalars) -> None:
    """Swaps `row` with the row `other`, which is not above it."""
    size = matrix.shape[-2]
    if row + 1 == size:
        return
    rows = matrix.move(-2, 0)
    is_other = positions(matrix.table, size, rows.rows.ndim - 1)[row + 1 :].eq(other[..., None])
    before = rows[row].copy()
    rows[row] = rows[row + 1 :].last_where(is_other, before)
    rows[row + 1 :] = where(is_other, before, rows[row + 1 :])


def factor(operation: Operation, matrix: Scalars) -> tuple[Scalars, Scalars]:
    """LU with partial pivoting. Returns both factors in one matrix, and the pivots from 0."""
    lu, size = matrix.copy(), matrix.shape[-1]
    pivots = zeros(lu.table, op.TO_INTEGER).copy(lu.shape[:-1])
    pivots[..., -1] = size - 1
    for k in range(size - 1):
        column = abs(lu[..., k:, k]).move(-1, 0)
        pivots[..., k] = first_position(column, column.reduce(op.MAXIMUM)) + k
        _swap_rows(lu, k, pivots[..., k])
        lu[..., k + 1 :, k] = lu[..., k + 1 :, k] / lu[..., k, k, None]
        below, right = lu[..., k + 1 :, k, None], lu[..., None, k, k + 1 :]
        lu[..., k + 1 :, k + 1 :] = lu[..., k + 1 :, k + 1 :] + -below * right
    # No multiplier exceeds 1, so the terms of a pivot are at most the entries above it.
    sizes = abs(lu)
    terms = sizes.with_rows(np.triu(sizes.rows)).move(-2, 0).reduce(op.MAXIMUM).move(-1, 0)
    operation.require(_diagonal(sizes) > terms * _SMALLEST_PIVOT[lu.rounding], _SINGULAR)
    return lu, pivots


def substitute(matrix: Scalars, right: Scalars, *, upper: bool, unit: bool = False) -> Scalars:
    """Solves with one triangle of the matrix. `unit` takes its diagonal to be ones."""
    if upper:
        flipped = matrix[..., ::-1, ::-1], right[..., ::-1, :]
        return substitute(*flipped, upper=False, unit=unit)[..., ::-1, :]
    x = right.copy((*np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), *right.shape[-2:]))
    size, negated = x.shape[-2], -matrix
    for k in range(size):
        if not unit:
            x[..., k, :] = x[..., k, :] / matrix[..., k, k, None]
        if k + 1 < size:
            update = negated[..., k + 1 :, k, None] * x[..., None, k, :]
            x[..., k + 1 :, :] = x[..., k + 1 :, :] + update
    return x


def solve(lu: Scalars, pivots: Scalars, right: Scalars, *, transposed: bool) -> Scalars:
    """Solves with the matrix that has these factors, or with its transpose."""
    size = lu.shape[-1]
    if transposed:
        x = substitute(lu.transposed, right, upper=False)
        x = substitute(lu.transposed, x, upper=True, unit=True)
        for k in reversed(range(size)):
            _swap_rows(x, k, pivots[..., k])
        return x
    x = right.copy((*np.broadcast_shapes(lu.shape[:-2], right.shape[:-2]), *right.shape[-2:]))
    for k in range(size):
        _swap_rows(x, k, pivots[..., k])
    return substitute(lu, substitute(lu, x, upper=False, unit=True), upper=True)


@functools.cache
def _factors_transpose(operator: Any, is_contiguous: bool, arity: int) -> bool:
    """Whether the operator returns the factors of the transpose, as its backward then expects."""
    probe = torch.tensor([[2.0, 1.0], [0.0, 3.0]], dtype=torch.float64)
    probe = probe if is_contiguous else probe.T.contiguous().T
    results = operator(*[probe] * arity)
    return bool(next(each for each in results[1:] if each.dim() == 2)[1, 0] != 0)


def _factor_as_torch(
    operation: Operation, matrix: Tensor, arity: int = 1
) -> tuple[Scalars, Scalars, bool]:
    values = operation.read(matrix)
    is_transposed = _factors_transpose(operation.operator, matrix.is_contiguous(), arity)
    return *factor(operation, values.transposed if is_transposed else values), is_transposed


def _sign_of_swaps(lu: Scalars, pivots: Scalars) -> Scalars:
    is_swap = pivots.ne(positions(lu.table, lu.shape[-1]))
    return where(is_swap, lu.with_rows(lu.rows_of(-1)), 1).move(-1, 0).reduce(op.MULTIPLY)


@solver("linalg_inv_ex")
def inverse(operation: Operation, matrix: Tensor, **_: object) -> tuple[Scalars, ...]:
    error, values = _no_error(operation), operation.read(matrix)
    identity = values.with_rows(operation.table.constants(np.eye(matrix.shape[-1])))
    return solve(*factor(operation, values), identity, transposed=False), error


@solver("_linalg_solve_ex")
def solve_system(
    operation: Operation, matrix: Tensor, right: Tensor, left: bool = True, **_: object
) -> tuple[Scalars, ...]:
    only_if(left)
    error, values = _no_error(operation), operation.read(right)
    is_vector = right.dim() == 1 or right.shape == matrix.shape[:-1]
    lu, pivots, is_transposed = _factor_as_torch(operation, matrix, arity=2)
    x = solve(lu, pivots, values[..., None] if is_vector else values, transposed=is_transposed)
    return x, lu, pivots + 1, error


@solver("linalg_lu_solve")
def solve_factored(
    operation: Operation,
    factors: Tensor,
    swaps: Tensor,
    right: Tensor,
    left: bool = True,
    adjoint: bool = False,
) -> Scalars:
    size = factors.shape[-1]
    only_if(left and (swaps.numpy() > np.arange(size)).all())
    pivots = operation.read(swaps) - 1
    operation.require((pivots >= positions(operation.table, size)) & (pivots < size), _SINGULAR)
    return solve(operation.read(factors), pivots, operation.read(right), transposed=adjoint)


@solver("_linalg_det")
def determinant(operation: Operation, matrix: Tensor) -> tuple[Scalars, ...]:
    only_if(operation.result[0].numpy(force=True).all())
    lu, pivots, _ = _factor_as_torch(operation, matrix)
    return _diagonal(lu).reduce(op.MULTIPLY) * _sign_of_swaps(lu, pivots), lu, pivots + 1


@solver("_linalg_slogdet")
def log_determinant(operation: Operation, matrix: Tensor) -> tuple[Scalars, ...]:
    only_if(np.isfinite(operation.result[1].numpy(force=True)).all())
    lu, pivots, _ = _factor_as_torch(operation, matrix)
    diagonal = _diagonal(lu)
    sign = where(diagonal < 0, -1, 1).reduce(op.MULTIPLY) * _sign_of_swaps(lu, pivots)
    return sign, total(abs(diagonal).log(), None), lu, pivots + 1


@solver("linalg_cholesky_ex")
def cholesky(
    operation: Operation, matrix: Tensor, upper: bool = False, **_: object
) -> tuple[Scalars, ...]:
    error, given = _no_error(operation), operation.read(matrix)
    lower = (given.transposed if upper else given).copy()
    for k in range(matrix.shape[-1]):
        column = lower[..., k:, k]
        if k:
            done = lower.move(-1, 0)[:k]
            column = done[..., k:].dot(-done[..., k, None], column)
        smallest = abs(given[..., k, k]) * _SMALLEST_PIVOT[given.rounding]
        operation.require(column[..., 0] > smallest, _SINGULAR)
        lower[..., k, k] = column[..., 0].sqrt()
        lower[..., k + 1 :, k] = column[..., 1:] / lower[..., k, k, None]
    lower = lower.with_rows(np.tril(lower.rows))
    return lower.transposed if upper else lower, error


@solver("linalg_solve_triangular")
def solve_triangular(
    operation: Operation,
    matrix: Tensor,
    right: Tensor,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Scalars:
    a, b = operation.read(matrix), operation.read(right)
    if left:
        return substitute(a, b, upper=upper, unit=unitriangular)
    return substitute(a.transposed, b.transposed, upper=not upper, unit=unitriangular).transposed


@solver("cholesky_solve")
def solve_cholesky(
    operation: Operation, right: Tensor, triangle: Tensor, upper: bool = False
) -> Scalars:
    lower = operation.read(triangle).transposed if upper else operation.read(triangle)
    halfway = substitute(lower, operation.read(right), upper=False)
    return substitute(lower.transposed, halfway, upper=True)


@rule("_linalg_check_errors")
def check_errors(operation: Operation, codes: Tensor, *_: object, **__: object) -> None:
    operation.require(operation.read(codes).eq(0), _SINGULAR)
