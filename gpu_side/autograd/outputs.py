"""Turns the results of a call's first request into what the caller gets."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...protocol import trees
from ...protocol.codec import Array
from ...protocol.errors import ProtocolError, SampleError
from ...protocol.leaves import ArrayLeaf, TensorLeaf
from ...protocol.plans import AUTOGRAD, LAYER, LOSS, TASK, VALUE, Form
from ...protocol.tensors import dtype_named, is_inexact, to_tensor
from ...protocol.trees import Tree
from ...protocol.work import ATTACHED, DOUBLE, SINGLE
from ..client.planning import LayerOutput
from ..client.request import Request
from ..client.results import Results
from ..inputs import staging
from ..inputs.buffer_pool import BufferPool
from ..inputs.call import Call
from ..inputs.specs import ROWS, SHARED, TensorSpec
from .collate import collate


class Outputs(NamedTuple):
    """Flat tensors for autograd to attach, and the way from those to the call's result."""

    specs: list[TensorSpec]
    tensors: list[Any]
    differentiable: list[bool]
    build: Callable[[Sequence[Any]], Any]
    divisor: int = 1


def outputs_of(request: Request, pool: BufferPool) -> Outputs:
    options = request.call.options
    if options.kind == TASK:
        results = _task(request)
        return Outputs([], [], [], lambda _: results)
    outputs = _loss(request, pool) if options.kind == LOSS else _layer(request)
    if not options.has_aux:
        return outputs
    aux = _aux(request)
    return outputs._replace(build=lambda tensors: (outputs.build(tensors), aux))


def of_no_samples(call: Call, values: list[Any]) -> Any:
    result = _empty(call, values)
    return (result, {}) if call.options.has_aux else result


def _empty(call: Call, values: list[Any]) -> Any:
    options = call.options
    if options.kind == LAYER and options.stack:
        raise ValueError(
            "the batch is empty, so the shape of the layer's output is unknown. Pass stack=False "
            "to get an empty list."
        )
    if options.kind != LOSS:
        return []
    found = torch.zeros(
        0, dtype=staging.dtype_on(call.device, call.number_dtype), device=call.device
    )
    trainable = [at for at in call.trainable if call.specs[at].owner != SHARED]
    for at in trainable or call.trainable:
        found = found + values[at].sum().real.to(found)
    return found if options.reduction == "none" else getattr(found, options.reduction)()


def _loss(request: Request, pool: BufferPool) -> Outputs:
    call, results = request.call, request.exchange.results
    reduction, marks = call.options.reduction, _any_of(results.marks(VALUE))
    values = np.concatenate(results.rows(VALUE)).tolist()
    for index in request.skipped:
        values[index] = math.nan if reduction == "none" else 0.0
    divisor = call.count - len(request.skipped) if reduction == "mean" else 1
    numbers = np.array(values if reduction == "none" else sum(values) / divisor)
    dtype = loss_dtype(call, results)

    def fill(into: Array) -> None:
        with np.errstate(over="ignore"):
            into[...] = numbers

    tensors = staging.deliver([staging.Delivery(numbers.shape, dtype, call.device, fill)], pool)
    spec = TensorSpec(VALUE, ROWS if numbers.ndim else SHARED, numbers.shape, call.device, None)
    attached = call.options.source != AUTOGRAD or bool(marks & ATTACHED)
    return Outputs([spec], tensors, [attached], operator.itemgetter(0), divisor)


def loss_dtype(call: Call, results: Results) -> np.dtype[Any]:
    """That of the widest tensor that fn returned; for plain numbers, the call's own."""
    marks = _any_of(results.marks(VALUE))
    is_double = marks & DOUBLE or (not marks & SINGLE and call.number_dtype is torch.float64)
    return np.dtype(np.float64 if is_double else np.float32)


def _any_of(marks: bytes) -> int:
    return functools.reduce(operator.or_, set(marks), 0)


def _task(request: Request) -> list[Any]:
    call, results, skipped = request.call, request.exchange.results, request.skipped
    return [
        skipped.get(index) or _plain(call, results.trees[index], results.arrays[index])
        for index in range(call.count)
    ]


def _aux(request: Request) -> Any:
    call, found = request.call, request.exchange.results.aux
    samples = [
        None if index in request.skipped else _plain(call, *found[index])
        for index in range(call.count)
    ]
    return collate(samples, call.shape)


def _plain(call: Call, tree: Tree, arrays: dict[str, Array]) -> Any:
    if not isinstance(tree, tuple):
        return tree

    def leaf(leaf: TensorLeaf | ArrayLeaf) -> Any:
        if type(array := arrays.get(leaf.key)) is not np.ndarray:
            raise ProtocolError("a worker's reply lacks an array of a result")
        return to_tensor(array.copy(), leaf.dtype) if isinstance(leaf, TensorLeaf) else array.copy()

    return trees.fill(tree, leaf, call.named_tuples)


def _layer(request: Request) -> Outputs:
    """Samples whose outputs are as the last call's were have rows; the others have records."""
    call, results = request.call, request.exchange.results
    forms: list[Any] = [
        (tree, [Form(key, array.dtype.str, list(array.shape)) for key, array in arrays])
        for index, tree in results.trees.items()
        for arrays in [
            [(leaf.key, layer_array(results, leaf.key, index)) for leaf in trees.leaves(tree)]
        ]
    ]
    if len(forms) < call.count:
        forms.append((results.plan.output, results.plan.rows))
    is_uniform = forms.count(forms[0]) == len(forms)
    input_rows = request.snapshots[0].layout.rows
    request.last.output = LayerOutput(input_rows, *forms[0]) if is_uniform else None
    if is_uniform and call.options.stack:
        found = [forms[0][0]]
        specs = [
            TensorSpec(key, ROWS, (call.count, *shape), call.device, None)
            for key, _, shape in forms[0][1]
        ]
        attached = {key for keys in results.attached.values() for key in keys}
        flags = [key in attached or _any_of(results.marks(key)) & ATTACHED for key, *_ in specs]
    else:
        found = [results.trees.get(index, results.plan.output) for index in range(call.count)]
        specs = [
            TensorSpec(
                leaf.key, index, layer_array(results, leaf.key, index).shape, call.device, None
            )
            for index, tree in enumerate(found)
            for leaf in trees.leaves(tree)
        ]
        marks = functools.cache(results.marks)
        flags = [
            key in results.attached[index]
            if index in results.trees
            else marks(key)[index] & ATTACHED
            for key, index, *_ in specs
        ]
    tensors: list[Any] = results.tensors(specs)
    if call.options.source != AUTOGRAD:
        flags = list(map(is_inexact, tensors))

    def build(tensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(tensors)

        def leaf(leaf: TensorLeaf) -> torch.Tensor:
            tensor = next(remaining)
            dtype = (tensor.is_floating_point() and call.half) or dtype_named(leaf.dtype)
            tensor = tensor.to(staging.dtype_on(call.device, dtype))
            return _batched(call, tensor) if is_uniform and call.options.stack else tensor

        samples = [trees.fill(tree, leaf, call.named_tuples) for tree in found]
        if not call.options.stack:
            return samples
        return samples[0] if is_uniform else _stack(call, samples)

    return Outputs(specs, tensors, list(map(bool, flags)), build)


def _stack(call: Call, samples: list[Any]) -> Any:
    """Stacks outputs that differ only in dtype or in the order of keys; else says how they do."""
    first, form = samples[0], _form(samples[0])
    for index, sample in enumerate(samples):
        if _form(sample) != form:
            raise SampleError(
                f"the outputs cannot be stacked: sample 0 gave {form}, but sample {index} gave "
                f"{_form(sample)}. Pass stack=False to get a list with one output a sample.",
                index,
            )
    if isinstance(first, torch.Tensor):
        return _batched(call, torch.stack(samples))
    if isinstance(first, dict):
        return {key: _stack(call, [sample[key] for sample in samples]) for key in first}
    if isinstance(first, (list, tuple)):
        stacked = [_stack(call, list(column)) for column in zip(*samples, strict=True)]
        return getattr(first, "_make", type(first))(stacked)
    return first


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, dict):
        return f"a dict with the keys {sorted(value, key=repr)}"
    return f"a sequence of {len(value)}" if isinstance(value, (list, tuple)) else repr(value)


def layer_array(results: Results, key: str, index: int) -> Array:
    array = results.array(key, index)
    if type(array) is not np.ndarray:
        raise ProtocolError(f"a worker's reply lacks an output of sample {index}")
    return array


def _batched(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unflatten(0, call.shape) if len(call.shape) > 1 else tensor
