"""Runs one operation for each sample in turn, outside vmap, and joins the results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack

from .checked_rules import name_of
from .draws import Draws
from .operations import Kind, look_up
from .signals import CannotVectorize, require_agreement
from .tensors import Tensors, storage_id, tensors_in


def run_apart(
    tensors: Tensors,
    draws: Draws,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    written: list[Tensor],
) -> Any:
    """The samples must agree on whether it fails, on its shapes, and on any Python value."""
    for target in written:
        tensors.prepare_write(target, differs=True)
    operands = tensors_in((*args, *kwargs.values()))
    results, errors = [], {}

    def own(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(own, value))
        return columns[id(value)][position] if id(value) in columns else value

    with temporarily_pop_interpreter_stack():
        columns = {
            id(operand): _split(tensors.rows(operand), any(operand is t for t in written))
            for operand in filter(is_batchedtensor, operands)
        }
        for position in range(tensors.count) if look_up(func).kind is Kind.VALUE else draws.turns():
            try:
                results.append(func(*map(own, args), **{k: own(v) for k, v in kwargs.items()}))
            except Exception as error:
                errors[position] = error
        if errors:
            require_agreement([at in errors for at in range(tensors.count)], name_of(func))
            raise errors[0]
        if any(own(target).shape != target.shape for target in written):
            raise CannotVectorize(f"{name_of(func)} changes a tensor's shape")
        require_agreement(list(map(_outline, results)), name_of(func))
        return _join(tensors, results, list(zip(operands, own(operands), strict=True)))


def _split(rows: Tensor, written: bool) -> Sequence[Tensor]:
    if not written:
        return rows.unbind()
    if rows.stride(0) == 0:
        raise CannotVectorize("it writes into a tensor that the samples share")
    return [rows[position] for position in range(len(rows))]  # unbind's views are read-only.


def _outline(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_outline, value))
    # repr tells -0.0 from 0.0, and finds NaN equal to NaN.
    return (value.shape, value.dtype) if isinstance(value, Tensor) else repr(value)


def _join(tensors: Tensors, results: Sequence[Any], operands: list[tuple[Tensor, Tensor]]) -> Any:
    """`operands` pairs each operand with what the last sample got for it."""
    last = results[-1]
    if isinstance(last, (list, tuple)):
        return type(last)([_join(tensors, each, operands) for each in zip(*results, strict=True)])
    if not isinstance(last, Tensor):
        return last
    for operand, own in operands:
        if last is own:
            return operand
    # The order of the strides is kept: it decides where the numbers of a later draw land.
    order = sorted(range(last.ndim), key=last.stride().__getitem__, reverse=True)
    if order == sorted(order):
        rows = torch.stack(list(results))
    else:
        rows = torch.stack([result.permute(order) for result in results])
        rows = rows.movedim(tuple(range(1, rows.ndim)), tuple(dim + 1 for dim in order))
    joined = tensors.wrap(rows)
    for operand, own in operands:
        if storage_id(last) == storage_id(own):
            tensors.record_false_copy(joined, operand)
    return joined
