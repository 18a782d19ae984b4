"""The exact sources of a sample's gradients: autograd, fn's own result, and a vjp.

A source takes the forward pass and one dict of cotangents for each order, keyed like the results
that they weigh. No dict at all means a loss with a cotangent of 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from ..protocol import seeding, trees
from ..protocol.codec import Array
from ..protocol.tensors import to_array
from ..protocol.trees import DICT, LIST, NAMED, TUPLE, Tree
from ..protocol.work import VALUE, cotangent_key
from .complaint import Complaint, describe
from .outputs import Output
from .sample import Sample
from .session import Loaded

Cotangents: TypeAlias = list[dict[str, Array]]
Gradients: TypeAlias = dict[str, Any]  # tensors or arrays

# `torch.autograd.grad` costs several times this much for a small graph, and imports sympy.
_run_backward: Callable[..., Any] = torch.autograd.Variable._execution_engine.run_backward


@dataclass(slots=True)
class Forward:
    """One sample's forward pass; this is what a worker keeps for backward."""

    output: Output
    leaves: dict[str, torch.Tensor]  # trainable inputs, shared ones included


def by_autograd(
    loaded: Loaded, sample: Sample, forward: Forward, cotangents: Cotangents
) -> Gradients:
    outputs, inputs, call = forward.output.values, forward.leaves, loaded.call
    if not cotangents:
        value = outputs.get(VALUE)
        if value is None or not value.requires_grad:
            return {}
        return _differentiate([value], [torch.ones_like(value)], inputs, False, False)
    for order, given in enumerate(cotangents, 1):
        further = order < len(cotangents)
        weighed = [key for key in given if key in outputs and outputs[key].requires_grad]
        seeds = {
            key: torch.from_numpy(given[key]).clone().requires_grad_(further) for key in weighed
        }
        seeding.seed(call.seed, sample.index, order)
        outputs = _differentiate(
            [outputs[key] for key in weighed],
            [seed.to(outputs[key].dtype) for key, seed in seeds.items()],
            inputs,
            call.keep or len(cotangents) > 1,
            further,
        )
        inputs = inputs | {cotangent_key(order, key): seed for key, seed in seeds.items()}
    return outputs


def _differentiate(
    outputs: list[torch.Tensor],
    seeds: list[torch.Tensor],
    inputs: dict[str, torch.Tensor],
    retain: bool,
    create: bool,
) -> Gradients:
    if not outputs or not inputs:
        return {}
    found = _run_backward(
        tuple(outputs), tuple(seeds), retain, create, tuple(inputs.values()), True, False
    )
    return {key: grad for key, grad in zip(inputs, found, strict=True) if grad is not None}


def reached(forward: Forward, keys: set[str]) -> list[str]:
    """Those of the keys whose tensors the output depends on."""
    sought = {id(forward.leaves[key]): key for key in keys}
    values = forward.output.values.values()
    found = [sought.pop(id(value)) for value in values if id(value) in sought]
    nodes = [value.grad_fn for value in values]
    seen = {None}
    while nodes and sought:
        node = nodes.pop()
        if node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if key := sought.pop(id(getattr(node, "variable", None)), None):
                found.append(key)
    return found


def as_returned(
    loaded: Loaded, sample: Sample, forward: Forward, cotangents: Cotangents
) -> Gradients:
    found = _by_argument(loaded, sample, forward.output.gradient, "fn")
    if cotangents:
        return {key: gradient * cotangents[0][VALUE] for key, gradient in found.items()}
    return found


def by_vjp(loaded: Loaded, sample: Sample, forward: Forward, cotangents: Cotangents) -> Gradients:
    output, call = forward.output, loaded.call

    def cotangent(leaf: Tree) -> Any:
        value, given = output.values[leaf[1]], cotangents[0].get(leaf[1])
        tensor = (
            torch.zeros_like(value) if given is None else torch.tensor(given, dtype=value.dtype)
        )
        return to_array(tensor) if call.numpy else tensor

    seeding.seed(call.seed, sample.index, 1)
    grad_output = trees.fill(output.tree, cotangent)
    returned = loaded.vjp(grad_output, output.returned, *sample.build(), **loaded.keywords)
    return _by_argument(loaded, sample, returned, "the vjp")


def _by_argument(loaded: Loaded, sample: Sample, given: Any, who: str) -> Gradients:
    """Files hand-written gradients under their inputs' keys. Autograd takes a wrong shape."""
    call = loaded.call
    argnums, trainable = call.settings["argnums"], sample.trainable()
    if type(argnums) is int:
        argnums, given = [argnums], [given]
    elif not isinstance(given, (tuple, list)) or len(given) != len(argnums):
        raise Complaint(
            f"{who} gave {describe(given)} as its gradients; argnums={tuple(argnums)} needs a "
            f"tuple of {len(argnums)}."
        )
    found: Gradients = {}

    def match(tree: Tree, gradient: Any, name: str) -> None:
        tree = sample.tree(tree)
        if type(tree) is not list:
            return
        if tree[0] in (LIST, TUPLE, NAMED, DICT):
            if any(key in trainable for key in sample.keys(tree)):
                for place, item in _places(tree, gradient, f"{who} gave", name):
                    match(item, gradient[place], f"{name}[{place!r}]")
        elif tree[1] in trainable:
            array = _as_array(gradient, sample.arrays[tree[1]], f"{who} gave", name)
            found[tree[1]] = found[tree[1]] + array if tree[1] in found else array

    for number, gradient in zip(argnums, given, strict=True):
        match(call.arguments[number], gradient, f"argument {number}")
    return found


def _places(tree: Tree, gradient: Any, who: str, name: str) -> list[tuple[Any, Tree]]:
    if tree[0] != DICT:
        if isinstance(gradient, (list, tuple)) and len(gradient) == len(tree[1]):
            return list(enumerate(tree[1]))
        expected = f"a sequence of {len(tree[1])}"
    elif isinstance(gradient, dict):
        keys = [trees.fill(key, repr) for key in tree[2]]
        gradient.update({key: None for key in keys if key not in gradient})
        return list(zip(keys, tree[1], strict=True))
    else:
        expected = "a dict"
    raise Complaint(f"{who} {describe(gradient)} as the gradient of {name}; expected {expected}.")


def _as_array(gradient: Any, like: Array, who: str, name: str) -> Array:
    if isinstance(gradient, torch.Tensor):
        dense = gradient.to_dense()
        array = to_array(dense.float() if dense.dtype is torch.bfloat16 else dense)
    else:
        array = np.asarray(gradient)
    kinds = "biufc" if like.dtype.kind == "c" else "biuf"
    if array.shape != like.shape or array.dtype.kind not in kinds:
        came = describe(gradient) + (" that is complex" if array.dtype.kind == "c" else "")
        raise Complaint(f"{who} {came} as the gradient of {name}; expected shape {like.shape}.")
    return array.astype(like.dtype, copy=False)
