"""Runs one operation for each sample in turn, outside vmap, and joins the results."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....protocol.torch_internals import is_batched, outside_innermost_transform, storage_id
from .checked_rules import name_of
from .draws import Draws
from .operations import Kind, look_up
from .signals import CannotVectorize, require_agreement
from .tensors import GroupTensors, tensors_in


class Operand(NamedTuple):
    """A tensor that an operation was given."""

    whole: Tensor  # as fn has it
    last: Tensor  # what the last sample got for it


def run_per_sample(
    tensors: GroupTensors,
    draws: Draws,
    func: Callable[..., Any],
    args: tuple[object, ...],
    kwargs: dict[str, Any],
    written: list[Tensor],
) -> Any:
    """The samples must agree on whether it fails, on its shapes, and on any Python value."""
    for target in written:
        tensors.prepare_write(target, differs=True)
    operands, count = tensors_in((*args, *kwargs.values())), tensors.count
    results: list[Any] = []
    errors: dict[int, Exception] = {}
    with outside_innermost_transform():
        slices = {
            id(operand): _split(tensors.rows(operand), any(operand is each for each in written))
            for operand in filter(is_batched, operands)
        }
        may_draw = look_up(func).kind is not Kind.VALUE
        for position in draws.turns() if may_draw else range(count):
            own_kwargs = {key: _own(value, slices, position) for key, value in kwargs.items()}
            try:
                results.append(func(*_own(args, slices, position), **own_kwargs))
            except Exception as error:
                errors[position] = error
        if errors:
            require_agreement([position in errors for position in range(count)], name_of(func))
            raise errors[0]
        if any(_own(target, slices, -1).shape != target.shape for target in written):
            raise CannotVectorize(f"{name_of(func)} changes a tensor's shape")
        require_agreement(list(map(_outline, results)), name_of(func))
        return _join(tensors, results, [Operand(each, _own(each, slices, -1)) for each in operands])


def _split(rows: Tensor, is_written: bool) -> Sequence[Tensor]:
    if not is_written:
        return rows.unbind()
    if rows.stride(0) == 0:
        raise CannotVectorize("it writes into a tensor that the samples share")
    return [rows[position] for position in range(len(rows))]  # unbind's views are read-only.


def _own(value: Any, slices: dict[int, Sequence[Tensor]], position: int) -> Any:
    """An argument as one sample has it. `slices` is by the id of a batched tensor."""
    if type(value) in (list, tuple):
        return type(value)([_own(item, slices, position) for item in value])
    return slices[id(value)][position] if id(value) in slices else value


def _outline(result: object) -> Hashable:
    """All of a result but the contents of its tensors."""
    if isinstance(result, (list, tuple)):
        return tuple(map(_outline, result))
    if isinstance(result, Tensor) and result.is_nested:
        raise CannotVectorize("it makes a nested tensor, as a padded encoder does in eval mode")
    # repr tells -0.0 from 0.0, and finds NaN equal to NaN.
    return (result.shape, result.dtype) if isinstance(result, Tensor) else repr(result)


def _join(tensors: GroupTensors, results: Sequence[Any], operands: list[Operand]) -> Any:
    """One result for the group, from the samples' results of equal outline."""
    last = results[-1]
    if isinstance(last, (list, tuple)):
        return type(last)([_join(tensors, each, operands) for each in zip(*results, strict=True)])
    if not isinstance(last, Tensor):
        return last
    for operand in operands:
        if last is operand.last:
            return operand.whole
    joined = tensors.wrap(_stack_in_memory_order(results))
    for operand in operands:
        if storage_id(last) == storage_id(operand.last):
            tensors.record_false_copy(joined, operand.whole)
    return joined


def _stack_in_memory_order(results: Sequence[Tensor]) -> Tensor:
    """The order of the strides is kept: it decides where the numbers of a later draw land."""
    strides = results[-1].stride()
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    if order == sorted(order):
        return torch.stack(list(results))
    rows = torch.stack([result.permute(order) for result in results])
    return rows.movedim(tuple(range(1, rows.ndim)), tuple(dim + 1 for dim in order))
