"""Turns each operation of a run into scalar instructions, or into a call of torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..native import opcodes as op
from ..obstacles import CannotRecord, NoRule, Obstacle
from ..rules import ROUNDINGS, Operation
from ..scalars.expressions import Scalars
from ..scalars.shadows import (
    HELD_DTYPES,
    CallEvent,
    ConstantEvent,
    Shadow,
    Shadows,
    is_plain,
)
from ..scalars.table import Rows, Table, fits_registers
from ..tape import CallOperator, View, can_be_saved, flatten, numpy_dtype
from .operators import BATCH_NORMS, Operator


class Trace:
    """All that has been recorded of a run. `blame` gives a cause the line that is now running."""

    def __init__(self, max_bytes: int, blame: Callable[[str], Obstacle]) -> None:
        self.table = Table(max_bytes)
        self.shadows = Shadows(self.table)
        self.obstacles: dict[Obstacle, int] = {}  # Why a replay may stop, each with its number.
        self.guards: list[tuple[int, int]] = []  # A guard's first row, and its obstacle.
        self.draws = False
        self._blame = blame

    def add(
        self,
        operator: Operator,
        overload: object,
        arguments: tuple[object, ...],
        keywords: dict[str, Any],
        result: object,
    ) -> None:
        """Records an operation that torch has just carried out."""
        if operator.rule is not None:
            try:
                self._apply_rule(operator, overload, arguments, keywords, result)
                return
            except NoRule:
                pass
        self._add_call(operator, arguments, keywords, result)

    def _apply_rule(
        self,
        operator: Operator,
        overload: Any,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        result: Any,
    ) -> None:
        table = self.table
        first = result
        if isinstance(result, tuple):
            # A backward gives None for a gradient that nobody wants.
            first = next((tensor for tensor in result if tensor is not None), None)
        rounding = op.TO_FLOAT64
        if isinstance(first, Tensor):
            if first.dtype not in ROUNDINGS or not first.is_cpu:
                raise NoRule
            rounding = ROUNDINGS[first.dtype]
        table.allowance = table.widest
        operation = Operation(
            overload, result, rounding, operator.is_in_place, table, self.shadows, self._guard
        )
        assert operator.rule is not None
        values = operator.rule(operation, *arguments, **keywords)
        if values is None:
            return
        if rounding == op.TO_INTEGER and _overflows_registers(operator, first):
            raise NoRule
        if isinstance(values, tuple):
            for tensor, each in zip(result, values, strict=True):
                if tensor is not None:
                    self.shadows.create(tensor, _shaped_as(tensor, each.rows))
        elif operator.is_in_place:
            self.shadows.write(result, _shaped_as(result, values.rows))
        else:
            self.shadows.create(result, _shaped_as(result, values.rows))

    def _guard(self, value: Scalars, expected: Scalars, cause: str) -> None:
        self.guards.append((self.table.count, self._obstacle(cause)))
        self.table.append(value.shape, op.GUARD, value.rows, expected.rows)

    def _obstacle(self, cause: str) -> int:
        return self.obstacles.setdefault(self._blame(cause), len(self.obstacles))

    def add_constant(self, tensor: Tensor) -> None:
        """Records a tensor that was made from Python's or NumPy's values."""
        if self.shadows.is_known(tensor):
            return
        storage = tensor.untyped_storage()
        memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        # `numpy()` forbids resizing, so this is asked first.
        is_borrowed = not storage.resizable()
        contents = memory.numpy()
        values = contents.view(checked_numpy_dtype(tensor.dtype))
        is_held = tensor.dtype in HELD_DTYPES and len(values) <= self.table.widest
        if is_held and (tensor.dtype is not torch.int64 or fits_registers(values)):
            shadow = self.shadows.create(tensor, None)
            shadow.rows = self.table.constants(values)
            shadow.is_whole = shadow.has_unstored = True
        else:
            shadow = self.shadows.create(tensor, None)
            self.shadows.add_event(ConstantEvent(shadow.block, tensor.dtype, contents.tobytes()))
            self.shadows.renew(shadow)
        if is_borrowed:
            shadow.borrowed = contents, contents.copy()
            shadow.why_read_only = "writes into a tensor that shares a NumPy array's memory"

    def _add_call(
        self,
        operator: Operator,
        arguments: tuple[object, ...],
        keywords: dict[str, Any],
        result: object,
    ) -> None:
        shadows = self.shadows
        changed = [shadows.find(each) for each in _written_tensors(operator, arguments, keywords)]
        for shadow in changed:
            shadows.note_write(shadow)
        views: list[View] = []
        saved_arguments = self._saved(arguments, views)
        saved_keywords = {key: self._saved(value, views) for key, value in keywords.items()}
        made: list[Shadow] = []
        results = tuple(self._expected(each, made) for each in flatten(result))
        packet = operator.name.partition(".")[0]
        cause = f"gets an error, or a result that differs from the recorded one, from {packet}"
        call = CallOperator(
            operator.name, saved_arguments, saved_keywords, results, self._obstacle(cause)
        )
        blocks = tuple(view.block for view in views)
        shadows.add_event(CallEvent(call, blocks, tuple(shadow.block for shadow in changed)))
        for shadow in changed + made:
            shadows.renew(shadow)
        self.draws |= operator.is_random

    def _saved(self, argument: object, views: list[View]) -> Any:
        """The argument as a tape holds it."""
        if isinstance(argument, Tensor):
            views.append(self.shadows.view_in_block(argument))
            return views[-1]
        if isinstance(argument, (list, tuple)):
            return tuple(self._saved(item, views) for item in argument)
        if isinstance(argument, torch.Generator):
            raise CannotRecord("draws from a generator of its own")
        if not can_be_saved(argument):
            raise CannotRecord(f"passes a {type(argument).__name__} to an operator")
        return argument

    def _expected(self, result: object, made: list[Shadow]) -> Any:
        """One item of `CallOperator.results`."""
        if not isinstance(result, Tensor):
            return self._saved(result, [])
        if not is_plain(result):
            raise CannotRecord("makes a tensor that is sparse, nested, quantized or not on the CPU")
        if self.shadows.is_known(result):
            return None
        shadow, view = self.shadows.create_in_block(result)
        made.append(shadow)
        return view


def _overflows_registers(operator: Operator, integers: Tensor) -> bool:
    """Whether a register could not hold these results. Torch is then called in every replay."""
    return "empty" not in operator.name and not fits_registers(integers.numpy())


def checked_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return numpy_dtype(dtype)
    except TypeError:
        raise CannotRecord(f"has an input, constant or result of dtype {dtype}") from None


def _shaped_as(tensor: Tensor, rows: Rows) -> Rows:
    """A rule may leave dimensions of size 1 in or out, or return what only broadcasts."""
    return rows.reshape(tensor.shape) if rows.size == tensor.numel() else rows


def _written_tensors(
    operator: Operator, arguments: tuple[object, ...], keywords: dict[str, Any]
) -> list[Tensor]:
    written = [
        arguments[position] if position < len(arguments) else keywords.get(name)
        for position, name in operator.written
    ]
    if operator.name in BATCH_NORMS:
        is_update = len(arguments) == 4
        written += arguments[1:3] if is_update else arguments[3:5] if arguments[5] else ()
    tensors = [each for each in flatten(written) if each is not None]
    if any(name in keywords for _, name in operator.written):
        # Torch gives such a tensor new memory if it has the wrong shape.
        raise CannotRecord("passes out= to an operator")
    return tensors
