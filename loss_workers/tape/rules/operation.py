"""What a rule is given, and the table of rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ....protocol.torch_internals import current_backward
from ..native import opcodes as op
from ..obstacles import NoRule
from ..scalars.expressions import Scalars
from ..scalars.shadows import Shadows
from ..scalars.table import Table

# The dtypes that rules compute in.
ROUNDINGS = {
    torch.float64: op.TO_FLOAT64,
    torch.float32: op.TO_FLOAT32,
    torch.int64: op.TO_INTEGER,
    torch.bool: op.TO_BOOL,
}

Rule = Callable[..., Scalars | tuple[Scalars, ...] | None]
AnyRule = TypeVar("AnyRule", bound=Rule)

# By the operator's name, such as "add.Tensor" or "neg". A rule serves the in-place form too.
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[AnyRule], AnyRule]:
    """Makes a function the rule of those operators, whose names are separated by spaces."""

    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@dataclass(slots=True)
class Operation:
    """One operation of the run, which torch has just carried out."""

    operator: Callable[..., Any]
    result: Any
    rounding: int  # That of the first result's dtype, unless the rule chooses another.
    is_in_place: bool
    table: Table
    shadows: Shadows
    guard: Callable[[Scalars, Scalars, str], None]

    @property
    def is_floating(self) -> bool:
        return self.rounding in (op.TO_FLOAT32, op.TO_FLOAT64)

    @property
    def is_in_backward(self) -> bool:
        return bool(current_backward() >= 0)

    def read(self, tensor: Tensor) -> Scalars:
        """The tensor's values before this operation, in its own dtype. Do not write into them."""
        rounding = ROUNDINGS.get(tensor.dtype, op.TO_INTEGER)
        return Scalars(self.table, self.shadows.read(tensor), rounding)

    def operand(self, value: Tensor | float) -> Scalars:
        """A tensor or a number, in the dtype that the operation computes in."""
        if not isinstance(value, Tensor):
            return Scalars(self.table, self.table.constant(value, self.rounding), self.rounding)
        scalars = self.read(value)
        return scalars if scalars.rounding == self.rounding else scalars.to(self.rounding)

    def compute_in(self, dtype: torch.dtype) -> None:
        if dtype not in ROUNDINGS:
            raise NoRule
        self.rounding = ROUNDINGS[dtype]

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the tensor has the values that it has now in every replay."""
        return self.table.are_constant(self.shadows.read(tensor))

    def require(self, condition: Scalars, cause: str) -> None:
        """Stops any replay in which the condition fails for an element."""
        self.guard(condition, condition.with_rows(condition.rows_of(1)), cause)


def only_if(is_covered: object) -> None:
    """Leaves the operation to torch unless the rule covers it."""
    if not is_covered:
        raise NoRule
