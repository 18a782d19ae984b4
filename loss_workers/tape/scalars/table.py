"""The growing table of a recording. Row n is (code, a, b, c), and defines the value n."""

import array
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..native import opcodes as op
from ..native.kernels import load_kernels
from ..obstacles import CannotRecord, NoRule

Rows = NDArray[np.int32]  # Numbers of rows, in the shape of a tensor.

ZERO: Rows = np.zeros((), np.int32)
ZERO.flags.writeable = False

# An operation that needs more instructions, or more loads, is faster as a call of torch.
WIDE = 4200
# Once half of the table is used, operations must be this small, so that a long sample still fits.
WIDE_WHEN_CROWDED = 500

_ROW_BYTES = 16
_SLOW_COST = 4
_RECENT_ROWS = 1 << 15


class Table:
    """Scalar instructions in the order of the run.

    `allowance` is what the current operation may still cost, in quick instructions. One that needs
    more is wide: `NoRule` is raised, and nothing will read the rows that it has left.
    """

    def __init__(self, max_bytes: int) -> None:
        self.too_long = f"is too long to record in {max_bytes / 2**20:.3g} MiB"
        # The system lends these pages only as they are written.
        self.rows = np.empty((min(max_bytes // _ROW_BYTES + 1, op.MOST_REGISTERS), 4), np.int32)
        self.values = self.rows.view(np.float64)
        self.rows[0] = 0
        self.count = 1
        self.allowance = 0
        self._simplified = 1
        self._recent = np.zeros(_RECENT_ROWS, np.int32)
        self._constants: dict[tuple[float, float, int], Rows] = {}

    @property
    def widest(self) -> int:
        """The cost of the widest operation that should become instructions."""
        return WIDE if 2 * self.count < len(self.rows) else WIDE_WHEN_CROWDED

    def emit(self, code: int, a: Rows, b: Rows = ZERO, c: Rows = ZERO) -> Rows:
        """Adds one instruction for each element of the operands, which broadcast."""
        if not (a.ndim or b.ndim or c.ndim):
            start = self._reserve(1)
            self.rows[start] = code, a, b, c
            return np.array(start, np.int32)
        broadcast = np.broadcast(a, b, c)
        self.spend(
            broadcast.size * (_SLOW_COST if code & op.OPERATION_BITS >= op.FIRST_SLOW else 1)
        )
        return self.append(broadcast.shape, code, a, b, c)

    def scan(self, code: int, initial: Rows, *operands: Rows) -> Rows:
        """Runs along dimension 0. An instruction's last operand is the result before it."""
        shape = np.broadcast(*operands, initial[None]).shape
        size = math.prod(shape)
        self.spend(size)
        step = size // shape[0] if size else 0
        first = self.count - step
        previous = np.arange(first, first + size, dtype=np.int32).reshape(shape)
        previous[:1] = initial
        return self.append(shape, code, *(*operands, previous))

    def append(self, shape: tuple[int, ...], code: int, a: Any, b: Any = 0, c: Any = 0) -> Rows:
        """Adds rows without counting their cost."""
        size = math.prod(shape)
        start = self._reserve(size)
        rows = self.rows[start : start + size].reshape(*shape, 4)
        rows[..., 0], rows[..., 1], rows[..., 2], rows[..., 3] = code, a, b, c
        return np.arange(start, start + size, dtype=np.int32).reshape(shape)

    def spend(self, cost: int) -> None:
        self.allowance -= cost
        if self.allowance < 0:
            raise NoRule

    def constant(self, number: float, rounding: int) -> Rows:
        """The row of a Python number, as a tensor with that rounding would hold it."""
        if isinstance(number, complex):
            raise NoRule
        key = number, math.copysign(1, number), rounding
        if key not in self._constants:
            self._constants[key] = self.constants(np.array(_rounded(number, rounding), np.float64))
        return self._constants[key]

    def constants(self, values: NDArray[Any]) -> Rows:
        if values.dtype == np.int64 and not fits_registers(values):
            raise NoRule
        start = self.count
        rows = self.append(values.shape, op.CONSTANT, 0)
        self.values[start : self.count, 1] = values.ravel()
        rows[(values == 0) & ~np.signbit(values)] = 0
        return rows

    def are_constant(self, rows: Rows) -> bool:
        """Whether those values are the same for all inputs."""
        self.simplify()
        found = self.rows[rows.ravel()]
        codes = np.where(found[:, 0] == op.ALIAS, self.rows[found[:, 1], 0], found[:, 0])
        return bool((codes == op.CONSTANT).all())

    def simplify(self) -> None:
        load_kernels().simplify(self.rows, self.values, self._recent, self._simplified, self.count)
        self._simplified = self.count

    def _reserve(self, size: int) -> int:
        start = self.count
        if start + size > len(self.rows):
            raise CannotRecord(self.too_long)
        self.count = start + size
        return start


def fits_registers(integers: NDArray[Any]) -> bool:
    if integers.size == 1:
        return bool(abs(integers.item()) < op.INTEGER_LIMIT)
    return not integers.size or max(-int(integers.min()), int(integers.max())) < op.INTEGER_LIMIT


def _rounded(number: float, rounding: int) -> float:
    if rounding == op.TO_BOOL:
        return float(number != 0)
    if rounding == op.TO_INTEGER and not abs(number) < op.INTEGER_LIMIT:
        raise NoRule
    if rounding == op.TO_INTEGER:
        return int(number)
    # Unlike NumPy, `array` overflows to infinity without a warning.
    return array.array("f", [number])[0] if rounding == op.TO_FLOAT32 else number
