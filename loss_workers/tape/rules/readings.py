"""Rules for operations that give a tensor's value to Python. They become guards."""

from torch import Tensor

from .operation import Operation, only_if, rule


@rule("_local_scalar_dense")
def item(operation: Operation, x: Tensor) -> None:
    only_if(x.numel() == 1)
    value = operation.read(x)
    cause = (
        "takes another branch than it did when it was recorded"
        if isinstance(operation.result, bool)
        else "turns a tensor into a Python number that differs from sample to sample"
    )
    operation.guard(value, value.with_rows(value.rows_of(operation.result)), cause)
