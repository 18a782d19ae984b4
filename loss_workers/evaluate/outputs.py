"""Checks what fn returned, and takes it apart into a tree and its tensors."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...protocol import trees
from ...protocol.tensors import dtype_name, dtype_named
from ...protocol.trees import ARRAY, SPARSE, TENSOR, Tree
from ...protocol.work import LAYER, LOSS, RETURNED, VALUE, CallSpec
from .tracebacks import Misuse, describe

_NOT_STACKED: frozenset[type] = frozenset({type(None), str})
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(slots=True)
class Output:
    returned: Any
    tree: Tree  # for a loss, its value
    values: dict[str, Any]  # tensors, still attached; a task's may be arrays
    gradient: Any = None  # what came with the value under grad="returned"


def take_apart(call: CallSpec, returned: Any) -> Output:
    if call.kind == LOSS:
        return _loss(call, returned)
    values: dict[str, Any] = {}
    if call.kind == LAYER:
        leaf, scalars = functools.partial(_layer_leaf, call, values), _NOT_STACKED
    else:
        leaf, scalars = functools.partial(_task_leaf, values), trees.SCALARS
    try:
        return Output(returned, trees.lift(returned, leaf, scalars=scalars), values)
    except trees.TooDeep as error:
        raise Misuse(f"fn's result cannot travel: {error}.") from None


def _layer_leaf(call: CallSpec, values: dict[str, Any], value: Any) -> Tree:
    key, tensor = f"o{len(values)}", _as_tensor(value, call)
    # The trainer narrows it again, where autograd can see that.
    values[key] = tensor.float() if tensor.dtype in _HALVES else tensor
    return [TENSOR, key, dtype_name(tensor.dtype)]


def _task_leaf(values: dict[str, Any], value: Any) -> Tree:
    key = f"o{len(values)}"
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            sparse = value.detach().to_sparse_coo().coalesce()
            pieces = [_task_leaf(values, piece) for piece in (sparse.indices(), sparse.values())]
            return [SPARSE, pieces, list(value.shape)]
        values[key] = value
        return [TENSOR, key, dtype_name(value.dtype)]
    if trees.is_plain_array(value):
        values[key] = value
        return [ARRAY, key]
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    raise Misuse(
        f"fn returned a value of type {_full_name(value)}, which is not plain data. Return "
        "numbers, strings, bytes, None, arrays, tensors, and lists, tuples and dicts of them."
    )


def _loss(call: CallSpec, returned: Any) -> Output:
    value, gradient = returned, None
    if call.source == RETURNED:
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise Misuse(
                f'fn returned {describe(returned)}; with grad="returned" it must return '
                "(value, gradient)."
            )
        value, gradient = returned
    if type(value) is float:
        return Output(returned, value, {}, gradient)
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            scalar = value.reshape(()) if value.ndim else value
            return Output(returned, float(value.item()), {VALUE: scalar}, gradient)
    elif isinstance(value, (numbers.Real, np.bool_)):
        return Output(returned, float(value), {}, gradient)
    elif isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return Output(returned, float(value.item()), {}, gradient)
    pair = isinstance(value, tuple) and len(value) == 2 and call.source != RETURNED
    hint = 'For (value, gradient), pass grad="returned".' if pair else "Sum it, or use fleet.layer."
    raise Misuse(f"fn returned {describe(value)}; a loss must be one real scalar. {hint}")


def _as_tensor(value: Any, call: CallSpec) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value
    if type(value) is float:
        return torch.tensor(value, dtype=dtype_named(call.dtype))
    if isinstance(value, (np.ndarray, np.generic, numbers.Number)):
        array = np.array(value, order="C")
        if array.dtype.kind in "biufc":
            return torch.from_numpy(array)
    raise Misuse(
        f"fn returned a value of type {_full_name(value)}; a layer must return dense tensors, "
        "arrays or numbers, or a tuple or dict of them."
    )


def _full_name(value: Any) -> str:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return f"{name} of dtype {value.dtype}" if isinstance(value, np.ndarray) else name
