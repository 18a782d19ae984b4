"""Turns the replies of a call's first trip into what the caller gets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..protocol import trees
from ..protocol.errors import ProtocolError, SampleError
from ..protocol.tensors import dtype_named, to_tensor
from ..protocol.trees import TENSOR, Tree
from ..protocol.work import AUTOGRAD, LAYER, LOSS, VALUE
from . import staging
from .plan import Plan
from .ports import ROWS, SHARED, Port
from .replies import Replies
from .run import Run


@dataclass
class Outputs:
    """Flat tensors for autograd to attach, and the way from those to the call's result."""

    ports: list[Port]
    tensors: list[torch.Tensor]
    differentiable: list[bool]
    build: Callable[[Sequence[torch.Tensor]], Any]


def outputs_of(run: Run, replies: Replies) -> Outputs:
    kind = run.plan.options.kind
    if kind == LOSS:
        return _loss(run, replies)
    if kind == LAYER:
        found = replies.outputs()
        return _stacked(run.plan, replies, found) or _separate(run.plan, replies, found)
    results = _task(run, replies)
    return Outputs([], [], [], lambda _: results)


def of_no_samples(plan: Plan) -> Any:
    options = plan.options
    if options.kind == LAYER and options.stack:
        raise ValueError(
            "the batch is empty, so the shape of the layer's output is unknown. Pass stack=False "
            "to get an empty list."
        )
    if options.kind != LOSS:
        return []
    values = torch.zeros(0, dtype=plan.number_dtype, device=plan.device)
    trainable = [at for at in plan.trainable if plan.ports[at].owner != SHARED]
    for at in trainable or plan.trainable:
        values = values + plan.originals[at].sum().real.to(values)
    return values if options.reduction == "none" else getattr(values, options.reduction)()


def _loss(run: Run, replies: Replies) -> Outputs:
    plan, reduction = run.plan, run.plan.options.reduction
    dtypes = {dtype_named(name) for block in replies.blocks for name in block.results.dtypes}
    if floating := {dtype for dtype in dtypes if dtype.is_floating_point}:
        run.dtype = torch.float64 if torch.float64 in floating else torch.float32
    values = replies.outputs()
    for index in run.skipped:
        values[index] = math.nan if reduction == "none" else 0.0
    if set(map(type, values)) != {float}:
        raise ProtocolError("a worker's reply lacks a sample's value")
    divisor = plan.count - len(run.skipped) if reduction == "mean" else 1
    if run.eager:
        # That saves autograd a node, which a small call would notice.
        run.divisor, divisor = divisor, 1
    total = values if reduction == "none" else sum(values) / run.divisor
    tensor = staging.deliver_numbers(total, run.dtype, plan.device)
    port = Port(VALUE, ROWS if reduction == "none" else SHARED, tuple(tensor.shape), plan.device)
    attached = (
        any(replies.has(plan.ports[at]) for at in plan.trainable)
        if run.eager
        else plan.options.source != AUTOGRAD
        or any(block.results.attached for block in replies.blocks)
    )

    def build(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[0] / divisor if divisor > 1 else tensors[0]

    return Outputs([port], [tensor], [attached], build)


def _task(run: Run, replies: Replies) -> list[Any]:
    def result(index: int, tree: Tree) -> Any:
        def leaf(leaf: Tree) -> Any:
            array = _array(replies, leaf[1], index).copy()
            return to_tensor(array, leaf[2]) if leaf[0] == TENSOR else array

        return trees.fill(tree, leaf, run.plan.named_tuples)

    results = [
        result(index, tree) if type(tree) is list else tree
        for index, tree in enumerate(replies.outputs())
    ]
    for index, error in run.skipped.items():
        results[index] = error
    return results


def _stacked(plan: Plan, replies: Replies, found: list[Tree]) -> Outputs | None:
    """The usual case: the samples agree in everything, and the workers have stacked them."""
    blocks = [block.results for block in replies.blocks]
    layouts = [{key: (a.shape[1:], a.dtype) for key, a in each.rows.items()} for each in blocks]
    if not (
        plan.options.stack
        and found.count(found[0]) == len(found)
        and layouts.count(layouts[0]) == len(layouts)
        and not any(each.singles for each in blocks)
    ):
        return None
    ports, tensors, differentiable = [], [], []
    for key, (shape, _) in layouts[0].items():
        ports.append(Port(key, ROWS, (plan.count, *shape), plan.device))
        tensor = replies.tensor(ports[-1])
        assert tensor is not None
        tensors.append(tensor)
        attached = any(key in each.attached for each in blocks)
        differentiable.append(_is_differentiable(plan, tensor, attached))

    def build(tensors: Sequence[torch.Tensor]) -> Any:
        by_key = {port.key: tensor for port, tensor in zip(ports, tensors, strict=True)}
        return trees.fill(
            found[0],
            lambda leaf: _batched(plan, _narrowed(plan, by_key[leaf[1]], leaf[2])),
            plan.named_tuples,
        )

    return Outputs(ports, tensors, differentiable, build)


def _separate(plan: Plan, replies: Replies, found: list[Tree]) -> Outputs:
    attached = {
        (key, block.start + position)
        for block in replies.blocks
        for key, positions in block.results.attached.items()
        for position in positions
    }
    ports, tensors, differentiable = [], [], []
    for index, tree in enumerate(found):
        for _, key, _ in trees.leaves(tree):
            array = _array(replies, key, index)
            ports.append(Port(key, index, array.shape, plan.device))
            tensors.append(staging.deliver_copy(array, plan.device))
            differentiable.append(_is_differentiable(plan, tensors[-1], (key, index) in attached))

    def build(tensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        samples = [
            trees.fill(
                tree, lambda leaf: _narrowed(plan, next(remaining), leaf[2]), plan.named_tuples
            )
            for tree in found
        ]
        return _stack(plan, samples) if plan.options.stack else samples

    return Outputs(ports, tensors, differentiable, build)


def _stack(plan: Plan, samples: list[Any]) -> Any:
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
        return _batched(plan, torch.stack(samples))
    if isinstance(first, dict):
        return {key: _stack(plan, [sample[key] for sample in samples]) for key in first}
    if isinstance(first, (list, tuple)):
        stacked = [_stack(plan, list(column)) for column in zip(*samples, strict=True)]
        return getattr(first, "_make", type(first))(stacked)
    return first


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, dict):
        return f"a dict with the keys {sorted(value, key=repr)}"
    return f"a sequence of {len(value)}" if isinstance(value, (list, tuple)) else repr(value)


def _array(replies: Replies, key: str, index: int) -> Any:
    array = replies.array(key, index)
    if type(array) is not np.ndarray:
        raise ProtocolError(f"a worker's reply lacks an output of sample {index}")
    return array


def _is_differentiable(plan: Plan, tensor: torch.Tensor, attached: bool) -> bool:
    if plan.options.source == AUTOGRAD:
        return attached
    return tensor.is_floating_point() or tensor.is_complex()


def _narrowed(plan: Plan, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return tensor.to(plan.half if plan.half and tensor.is_floating_point() else dtype_named(dtype))


def _batched(plan: Plan, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unflatten(0, plan.shape) if len(plan.shape) > 1 else tensor
