"""Arithmetic that adds instructions to a table, so that a rule reads like its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..native import opcodes as op
from ..obstacles import NoRule
from .table import ZERO, Rows, Table


def _arithmetic(operation: int, *, swap: bool = False) -> Callable[[Scalars, Operand], Scalars]:
    def method(self: Scalars, other: Operand) -> Scalars:
        a, b = (self.rows_of(other), self.rows) if swap else (self.rows, self.rows_of(other))
        return Scalars(self.table, self.table.emit(operation + self.rounding, a, b), self.rounding)

    return method


def _exact(operation: int, *, swap: bool = False) -> Callable[[Scalars, Operand], Scalars]:
    def method(self: Scalars, other: Operand) -> Scalars:
        a, b = (self.rows_of(other), self.rows) if swap else (self.rows, self.rows_of(other))
        return Scalars(self.table, self.table.emit(operation, a, b), self.rounding)

    return method


class Scalars:
    """An array of values, each a row of the table. Operators broadcast, as NumPy's do.

    `rounding` stands for the dtype. A result has that of its left operand; a comparison gives 0 or
    1, and keeps the rounding too.
    """

    __slots__ = ("rounding", "rows", "table")

    def __init__(self, table: Table, rows: Rows, rounding: int) -> None:
        self.table, self.rows, self.rounding = table, rows, rounding

    __add__ = __radd__ = _arithmetic(op.ADD)
    __sub__ = _arithmetic(op.SUBTRACT)
    __rsub__ = _arithmetic(op.SUBTRACT, swap=True)
    __mul__ = __rmul__ = _arithmetic(op.MULTIPLY)
    __truediv__ = _arithmetic(op.DIVIDE)
    __rtruediv__ = _arithmetic(op.DIVIDE, swap=True)
    __pow__ = _arithmetic(op.POWER)
    fmod = _arithmetic(op.FMOD)
    atan2 = _arithmetic(op.ATAN2)
    __lt__ = _exact(op.LESS)
    __le__ = _exact(op.LESS_EQUAL)
    __gt__ = _exact(op.LESS, swap=True)
    __ge__ = _exact(op.LESS_EQUAL, swap=True)
    __and__ = _exact(op.AND)
    __or__ = _exact(op.OR)
    eq = _exact(op.EQUAL)
    ne = _exact(op.NOT_EQUAL)
    # In a tie of 0.0 and -0.0, these give the left operand.
    maximum = _exact(op.MAXIMUM, swap=True)
    minimum = _exact(op.MINIMUM, swap=True)

    def __neg__(self) -> Scalars:
        # Only an integer needs its rounding here, which turns -0.0 into 0.
        code = op.NEGATE + (op.TO_INTEGER if self.rounding == op.TO_INTEGER else 0)
        return self.with_rows(self.table.emit(code, self.rows))

    def __abs__(self) -> Scalars:
        return self.with_rows(self.table.emit(op.ABS, self.rows))

    def __getitem__(self, index: Any) -> Scalars:
        return self.with_rows(np.asarray(self.rows[index]))

    def __setitem__(self, index: Any, value: Operand) -> None:
        self.rows[index] = self.rows_of(value)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @property
    def transposed(self) -> Scalars:
        """A view with the last two dimensions swapped."""
        return self.with_rows(self.rows.swapaxes(-1, -2))

    def with_rows(self, rows: Rows) -> Scalars:
        return Scalars(self.table, rows, self.rounding)

    def rows_of(self, value: Operand) -> Rows:
        if isinstance(value, Scalars):
            return value.rows
        return self.table.constant(value, self.rounding)

    def copy(self, shape: Sequence[int] | None = None) -> Scalars:
        """An array that may be written, broadcast to `shape`. It costs no instruction."""
        rows = np.empty(self.shape if shape is None else shape, np.int32)
        rows[...] = self.rows
        return self.with_rows(rows)

    def reshape(self, *shape: int) -> Scalars:
        return self.with_rows(self.rows.reshape(shape))

    def move(self, source: int, destination: int) -> Scalars:
        """A view with one dimension moved."""
        order = list(range(self.rows.ndim))
        order.insert(destination % len(order), order.pop(source))
        return self.with_rows(self.rows.transpose(order))

    def apply(self, operation: int) -> Scalars:
        """An operation with one operand."""
        return self.with_rows(self.table.emit(operation + self.rounding, self.rows))

    def exp(self) -> Scalars:
        return self.apply(op.EXP)

    def log(self) -> Scalars:
        return self.apply(op.LOG)

    def sqrt(self) -> Scalars:
        return self.apply(op.SQRT)

    def isnan(self) -> Scalars:
        return self.ne(self)

    def isfinite(self) -> Scalars:
        return abs(self) < math.inf

    def to(self, rounding: int) -> Scalars:
        """Converts as torch's `to` does."""
        is_exact = rounding in (self.rounding, op.TO_FLOAT64) or self.rounding == op.TO_BOOL
        rows = self.rows if is_exact else self.table.emit(op.COPY + rounding, self.rows)
        return Scalars(self.table, rows, rounding)

    def scan(self, operation: int, initial: Operand) -> Scalars:
        """Each running result along dimension 0."""
        is_rounded = operation in (op.ADD, op.MULTIPLY)
        code = operation + (self.rounding if is_rounded else 0)
        return self.with_rows(self.table.scan(code, self.rows_of(initial), self.rows))

    def reduce(self, operation: int, initial: Operand | None = None) -> Scalars:
        """Reduces dimension 0, from its first element if there is no `initial`."""
        if not len(self.rows):
            raise NoRule
        if initial is not None:
            return self.scan(operation, initial)[-1]
        return self[1:].scan(operation, self[0])[-1] if len(self.rows) > 1 else self[0]

    def dot(self, other: Scalars, initial: Operand = 0) -> Scalars:
        """`initial` plus the sum of the products along dimension 0."""
        code = op.MULTIPLY_ADD + self.rounding
        sums = self.table.scan(code, self.rows_of(initial), self.rows, other.rows)
        if not len(sums):
            raise NoRule
        return self.with_rows(sums)[-1]

    def last_where(self, condition: Scalars, otherwise: Operand = 0) -> Scalars:
        """Along dimension 0, the last value whose condition holds."""
        chosen = self.table.scan(op.WHERE, self.rows_of(otherwise), condition.rows, self.rows)
        if not len(chosen):
            raise NoRule
        return self.with_rows(chosen)[-1]


Operand = Scalars | float


def where(condition: Scalars, chosen: Operand, otherwise: Operand) -> Scalars:
    typed = chosen if isinstance(chosen, Scalars) else otherwise
    typed = typed if isinstance(typed, Scalars) else condition
    b, c = typed.rows_of(chosen), typed.rows_of(otherwise)
    return typed.with_rows(typed.table.emit(op.WHERE, condition.rows, b, c))


def positions(table: Table, count: int, trailing_dims: int = 0) -> Scalars:
    """The integers below `count`, along a dimension that has `trailing_dims` after it."""
    table.spend(count)
    rows = table.constants(np.arange(count, dtype=np.float64))
    return Scalars(table, rows.reshape(count, *[1] * trailing_dims), op.TO_INTEGER)


def zeros(table: Table, rounding: int) -> Scalars:
    return Scalars(table, ZERO, rounding)
