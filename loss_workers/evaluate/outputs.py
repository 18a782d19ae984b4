"""Checks what fn returned, and takes it apart into a tree and its tensors."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...protocol import trees
from ...protocol.leaves import ArrayLeaf, TensorLeaf
from ...protocol.plans import LAYER, LOSS, PERTURBED, RETURNED, VALUE, CallPlan
from ...protocol.tensors import dtype_name, dtype_named, is_inexact, to_array
from ...protocol.trees import SparseNode, Tree
from ...protocol.work import AuxRecord
from .tracebacks import Misuse, describe

NOT_STACKED: frozenset[type] = frozenset({type(None), str})
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(slots=True)
class Output:
    """What fn returned for one sample, taken apart."""

    returned: Any
    tree: Tree  # for a loss, its value
    values: dict[str, Any]  # tensors, still attached; a task's may be arrays
    gradient: Any = None  # what came with the value under grad="returned"
    aux: AuxRecord | None = None
    aux_values: dict[str, Any] | None = None  # by key, the tensors and arrays that `aux` copied


def take_apart(call: CallPlan, returned: object) -> Output:
    gradient = aux = aux_values = None
    if call.source == RETURNED:
        form = "((value, aux), gradient)" if call.has_aux else "(value, gradient)"
        returned, gradient = _pair(returned, 'grad="returned"', form)
    if call.has_aux:
        form = "((value, aux), gradient)" if call.source == RETURNED else "(result, aux)"
        returned, aux = _pair(returned, "has_aux=True", form)
        aux, aux_values = _aux(aux)
    if call.kind == LOSS:
        return Output(returned, *_loss(call, returned), gradient, aux, aux_values)
    values: dict[str, Any] = {}
    if call.kind == LAYER:
        leaf, scalars = functools.partial(_layer_leaf, call, values), NOT_STACKED
    else:
        leaf, scalars = functools.partial(_task_leaf, values), trees.SCALARS
    try:
        tree = trees.lift(returned, leaf, scalars=scalars)
    except trees.TooDeep as error:
        raise Misuse(f"fn's result cannot travel: {error}.") from None
    return Output(returned, tree, values, None, aux, aux_values)


def converted(value: object) -> Any:
    """Another library's array as NumPy's; anything else as it is."""
    # A Series or a data frame converts too, but would lose its labels.
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic, type)) or hasattr(value, "keys"):
        return value
    if not hasattr(value, "__array__"):
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else value
    array = np.asarray(value)
    # Such as JAX's bfloat16, which NumPy knows only as bytes that can be cast.
    is_foreign = array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32) if is_foreign else array


def _pair(returned: object, option: str, form: str) -> Any:
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise Misuse(f"fn returned {describe(returned)}; with {option} it must return {form}.")
    return returned


def _aux(aux: object) -> tuple[AuxRecord, dict[str, Any]]:
    values: dict[str, Any] = {}
    try:
        tree = trees.lift(aux, functools.partial(_task_leaf, values))
    except trees.TooDeep as error:
        raise Misuse(f"fn's aux cannot travel: {error}.") from None
    # Copies: an estimator runs fn again before they are written.
    arrays = (to_array(each) if torch.is_tensor(each) else each for each in values.values())
    return AuxRecord(tree, dict(zip(values, map(np.array, arrays), strict=True))), values


def _layer_leaf(call: CallPlan, values: dict[str, Any], value: object) -> Tree:
    key, tensor = f"o{len(values)}", _as_tensor(value, call)
    if call.source == PERTURBED and not is_inexact(tensor):
        tensor = tensor.to(dtype_named(call.dtype))  # The trainer takes the mean of the draws.
    # The trainer narrows it again, where autograd can see that.
    values[key] = tensor.float() if tensor.dtype in _HALVES else tensor
    return TensorLeaf(key, dtype_name(tensor.dtype))


def _task_leaf(values: dict[str, Any], value: object) -> Tree:
    key = f"o{len(values)}"
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            sparse = value.detach().to_sparse_coo().coalesce()
            pieces = [_task_leaf(values, piece) for piece in (sparse.indices(), sparse.values())]
            return SparseNode(pieces, list(value.shape))
        values[key] = value
        return TensorLeaf(key, dtype_name(value.dtype))
    if trees.is_plain_array(array := converted(value)):
        values[key] = array
        return ArrayLeaf(key)
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    raise Misuse(
        f"fn returned a value of type {_full_name(value)}, which is not plain data. Return "
        "numbers, strings, bytes, None, arrays, tensors, and lists, tuples and dicts of them."
    )


def _loss(call: CallPlan, value: object) -> tuple[float, dict[str, Any]]:
    if type(value) is float:
        return value, {}
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            scalar = value.reshape(()) if value.ndim else value
            return float(value.item()), {VALUE: scalar}
    elif isinstance(value, (numbers.Real, np.bool_)):
        return float(value), {}
    array = converted(value)
    if isinstance(array, np.ndarray) and array.size == 1 and array.dtype.kind in "biuf":
        return float(array.item()), {}
    hint = "Sum it, or use fleet.layer."
    if isinstance(value, tuple) and len(value) == 2:
        hint = 'For (value, aux), pass has_aux=True; for (value, gradient), pass grad="returned".'
    raise Misuse(f"fn returned {describe(value)}; a loss must be one real scalar. {hint}")


def _as_tensor(value: object, call: CallPlan) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value
    if type(value) is float:
        return torch.tensor(value, dtype=dtype_named(call.dtype))
    if isinstance(array := converted(value), (np.ndarray, np.generic, numbers.Number)):
        array = np.array(array, order="C")
        if array.dtype.kind in "biufc":
            return torch.from_numpy(array)
    raise Misuse(
        f"fn returned a value of type {_full_name(value)}; a layer must return dense tensors, "
        "arrays or numbers, or a tuple or dict of them."
    )


def _full_name(value: object) -> str:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return f"{name} of dtype {value.dtype}" if isinstance(value, np.ndarray) else name
