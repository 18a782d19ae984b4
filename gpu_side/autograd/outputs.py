"""Turns the results of a call's first request into what the caller gets."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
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
from ..inputs.batch.containers import as_it_is_now
from ..inputs.buffer_pool import BufferPool
from ..inputs.call import NO_DEFAULT, Call
from ..inputs.specs import ROWS, SHARED, TensorSpec
from .collate import collate
from .defaults import check_fit, form_of, layer_outputs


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
    stand_in, counted = call.options.default, call.count
    if stand_in is NO_DEFAULT:
        stand_in = math.nan if reduction == "none" else 0.0
        counted -= len(request.skipped)
    for index in request.skipped:
        values[index] = stand_in
    divisor = counted if reduction == "mean" else 1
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
    """The dtype of the widest tensor that fn returned; for plain numbers, the call's own."""
    marks = _any_of(results.marks(VALUE))
    is_double = marks & DOUBLE or (not marks & SINGLE and call.number_dtype is torch.float64)
    return np.dtype(np.float64 if is_double else np.float32)


def _any_of(marks: bytes) -> int:
    return functools.reduce(operator.or_, set(marks), 0)


def _task(request: Request) -> list[Any]:
    call, results, skipped = request.call, request.exchange.results, request.skipped
    default = call.options.default
    if default is not NO_DEFAULT:
        skipped = {index: as_it_is_now(default) for index in skipped}
    return [
        skipped[index]
        if index in skipped
        else _plain(call, results.trees[index], results.arrays[index])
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
    call, results = request.call, request.exchange.results
    common = request.last.output = _common_output(request)
    if common and call.options.stack and not request.skipped:
        outputs = _outputs_as_rows(call, results, common)
    else:
        outputs = _outputs_by_sample(call, results, request.skipped)
    if call.options.source != AUTOGRAD:
        return outputs._replace(differentiable=list(map(is_inexact, outputs.tensors)))
    return outputs


def _common_output(request: Request) -> LayerOutput | None:
    """The form of output that all the samples that succeeded have, if they agree.

    Samples whose outputs are as the last call's were have rows; the others have records.
    """
    results = request.exchange.results
    forms: list[Any] = []
    for index, tree in results.trees.items():
        if index not in request.skipped:
            keys = (leaf.key for leaf in trees.leaves(tree))
            arrays = {key: layer_array(results, key, index) for key in keys}
            rows = [Form(key, array.dtype.str, list(array.shape)) for key, array in arrays.items()]
            forms.append((tree, rows))
    if len(forms) + len(request.skipped) < request.call.count:
        forms.append((results.plan.output, results.plan.rows))
    if not forms or forms.count(forms[0]) < len(forms):
        return None
    return LayerOutput(request.snapshots[0].layout.rows, *forms[0])


def _outputs_as_rows(call: Call, results: Results, common: LayerOutput) -> Outputs:
    """One tensor for each leaf of the output, with a row for each sample."""
    specs = [
        TensorSpec(form.key, ROWS, (call.count, *form.shape), call.device, None)
        for form in common.rows
    ]
    attached = {key for keys in results.attached.values() for key in keys}
    flags = [
        spec.key in attached or bool(_any_of(results.marks(spec.key)) & ATTACHED) for spec in specs
    ]

    def build(tensors: Sequence[torch.Tensor]) -> Any:
        if call.options.default is not NO_DEFAULT:
            first_rows = (tensor.detach()[0] for tensor in tensors)
            check_fit(call, _filled(call, common.tree, first_rows))
        return _filled(call, common.tree, (_batched(call, tensor) for tensor in tensors))

    return Outputs(specs, results.tensors(specs), flags, build)


def _outputs_by_sample(call: Call, results: Results, skipped: Collection[int]) -> Outputs:
    """One tensor for each leaf of each sample's output. Skipped samples get the default."""
    found = {
        index: results.trees.get(index, results.plan.output)
        for index in range(call.count)
        if index not in skipped
    }
    specs, flags, marks = [], [], functools.cache(results.marks)
    for index, tree in found.items():
        for leaf in trees.leaves(tree):
            shape = layer_array(results, leaf.key, index).shape
            specs.append(TensorSpec(leaf.key, index, shape, call.device, None))
            if index in results.trees:
                flags.append(leaf.key in results.attached[index])
            else:
                flags.append(bool(marks(leaf.key)[index] & ATTACHED))

    def build(tensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        outputs = {index: _filled(call, tree, remaining) for index, tree in found.items()}
        if skipped:
            stand_ins = layer_outputs(call, list(outputs.values()), len(skipped))
            outputs.update(zip(skipped, stand_ins, strict=True))
        samples = [outputs[index] for index in range(call.count)]
        return _stack(call, samples) if call.options.stack else samples

    return Outputs(specs, results.tensors(specs), flags, build)


def _filled(call: Call, tree: Tree, tensors: Iterator[torch.Tensor]) -> Any:
    """The output that the tree describes, with the next of the tensors at its leaves."""

    def leaf(leaf: TensorLeaf) -> torch.Tensor:
        tensor = next(tensors)
        dtype = (tensor.is_floating_point() and call.half) or dtype_named(leaf.dtype)
        return tensor.to(staging.dtype_on(call.device, dtype))

    return trees.fill(tree, leaf, call.named_tuples)


def _stack(call: Call, samples: list[Any]) -> Any:
    """Stacks outputs that differ only in dtype or in the order of keys; else says how they do."""
    first, form = samples[0], form_of(samples[0])
    for index, sample in enumerate(samples):
        if form_of(sample) != form:
            raise SampleError(
                f"the outputs cannot be stacked: sample 0 gave {form}, but sample {index} gave "
                f"{form_of(sample)}. Pass stack=False to get a list with one output a sample.",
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


def layer_array(results: Results, key: str, index: int) -> Array:
    array = results.array(key, index)
    if type(array) is not np.ndarray:
        raise ProtocolError(f"a worker's reply lacks an output of sample {index}")
    return array


def _batched(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unflatten(0, call.shape) if len(call.shape) > 1 else tensor
