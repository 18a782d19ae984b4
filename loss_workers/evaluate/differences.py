"""Looks at one finished sample for effects that the plain loop would have and a worker loses."""

import gc
from collections.abc import Iterator
from typing import Any

import torch

from ...protocol.plans import AUTOGRAD, TASK
from ...protocol.tensors import nodes_behind, to_array
from ...protocol.torch_internals import (
    buffers_of,
    forward_pre_hooks_of,
    number_of_node,
    parameters_of,
)
from ...protocol.work import Differences
from .graphs import KeptForward
from .sample import Sample

_READS_GRADIENTS = frozenset({"grad", "step", "clip_grad_norm_"})


def find(
    sample: Sample, forward: KeptForward, since: int, has_dropped_gradient: bool
) -> Differences | None:
    """Autograd's nodes from `since` on are this sample's."""
    chunk, loaded = sample.chunk, sample.chunk.loaded
    texts, program = {}, chunk.values.program
    codes = [*program.scope.codes, *filter(None, [getattr(loaded.fn, "__code__", None)])]
    if has_dropped_gradient:  # noqa: SIM102
        if not any(_READS_GRADIENTS.intersection(code.co_names) for code in codes):
            texts["backward"] = (
                "fn called backward(), but the gradient stays on the worker and is dropped. Return "
                "the loss through fleet.loss, and call backward() on its result."
            )
    if chunk.call.kind != TASK and chunk.call.source == AUTOGRAD and torch.is_grad_enabled():
        graph = set(nodes_behind(forward.output.values.values()))
        # What the result depends on has done its work: a cache, or a weight that a hook computed.
        if left := {
            name
            for name, node in _left_on(program.modules)
            if node not in graph and number_of_node(node) >= since
        }:
            texts["attribute"] = (
                f"fn left a tensor on {', '.join(sorted(left))}, but only on the worker's copy of "
                "the module. If it is a term of the loss, return it from fn."
            )
        if made := _parameters_made_here(graph, forward):
            texts["parameters"] = (
                f"the result depends on parameters that were made on the worker ({made}), behind "
                "a cache or per_worker, and so never train. Make the module in the trainer and "
                "pass it as a keyword, or freeze it with requires_grad_(False)."
            )
    written = [key for key, value in sample.made.items() if _differs(value, sample.arrays[key])]
    return Differences(texts, written) if texts or written else None


def _left_on(modules: list[torch.nn.Module]) -> Iterator[tuple[str, Any]]:
    for module in modules:
        # Pruning's and weight norm's hooks derive `weight` from `weight_orig` or `weight_v`.
        derived = {name.rpartition("_")[0] for name in parameters_of(module)}
        for name, value in vars(module).items():
            if value is buffers_of(module) or (name in derived and forward_pre_hooks_of(module)):
                continue
            value = list(value.values()) if type(value) is dict else value
            for item in value if type(value) in (list, tuple) else [value]:
                if isinstance(item, torch.Tensor) and item.grad_fn:
                    yield f"{type(module).__name__}.{name}", item.grad_fn


def _parameters_made_here(graph: set[Any], forward: KeptForward) -> str:
    """Describes the parameters that fn has made and kept, which the plain loop would train."""
    sent = set(map(id, (forward.leaves | forward.shared).values()))
    variables = (getattr(node, "variable", None) for node in graph)
    made = [each for each in variables if type(each) is torch.nn.Parameter and id(each) not in sent]
    ids = set(map(id, made))
    names = {
        f"{name if isinstance(name, str) else 'one'} of shape {tuple(value.shape)}"
        for holder in (gc.get_referrers(*made) if made else ())
        if isinstance(holder, dict)
        for name, value in holder.items()
        if id(value) in ids
    }
    return ", ".join(sorted(names)[:4])


def _differs(value: Any, sent: Any) -> bool:
    array = to_array(value) if isinstance(value, torch.Tensor) else value
    return bool(array.tobytes() != sent.tobytes())
