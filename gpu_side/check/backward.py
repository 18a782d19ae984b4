"""The plain loop's gradients for one sample: what reaches `.grad`, or what the user wrote."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction

from ...protocol import torch_internals
from ...protocol.tensors import nodes_behind
from .samples import InputKey
from .stand_ins import cpu_copy, is_link


class GradCounter:
    """Counts what reaches the `.grad` of one sample's stand-ins.

    Each starts with a copy of the user's `.grad`, which fn may read. `originals` has the user's
    tensors by their stand-ins' ids.
    """

    def __init__(
        self, leaves: Mapping[InputKey, torch.Tensor], originals: Mapping[int, torch.Tensor]
    ) -> None:
        # A tensor that has several keys is counted under one.
        self._leaves = dict({id(leaf): (key, leaf) for key, leaf in leaves.items()}.values())
        self._counted: dict[InputKey, torch.Tensor] = {}  # what `.grad` held before the sample
        for key, leaf in self._leaves.items():
            original, leaf.grad = originals[id(leaf)], None
            if original.is_leaf and original.grad is not None:
                self._counted[key] = cpu_copy(original.grad).to_dense()
                leaf.grad = cpu_copy(original.grad)

    def take(self) -> Iterator[tuple[InputKey, torch.Tensor]]:
        """What has arrived so far. It empties `.grad`, whose size would blur what comes later."""
        for key, leaf in self._leaves.items():
            gradient, leaf.grad = leaf.grad, None
            before = self._counted.pop(key, None)
            if gradient is not None and before is None:
                yield key, gradient
            elif gradient is not None and before is not None:
                now = gradient.to_dense()
                # An overflow under GradScaler leaves infinities, which cannot be subtracted.
                yield key, torch.where(before.isfinite(), now - before, 0)


class Graph:
    """The autograd graph behind one sample's outputs."""

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        self._outputs = outputs
        nodes = list(nodes_behind(outputs))
        self._ends = [node.variable for node in nodes if hasattr(node, "variable")]
        custom = (node for node in nodes if isinstance(node, BackwardCFunction))
        self.has_own_backward = not all(map(is_link, custom))

    def backward(self, weights: list[torch.Tensor], leaves: list[torch.Tensor]) -> None:
        """Fills the `.grad` of the leaves, and leaves that of any other tensor as it was."""
        pairs = zip(self._outputs, weights, strict=True)
        weighed = [(output, weight.to(output)) for output, weight in pairs if output.requires_grad]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]  # fn may have frozen one.
        if not weighed or not leaves:
            return
        outputs, seeds = zip(*weighed, strict=True)
        known = set(map(id, leaves))
        with contextlib.ExitStack() as stack:
            for end in self._ends:
                if id(end) not in known:
                    stack.callback(setattr, end, "grad", end.grad)
                    end.grad = None
            # A custom Function may run a backward pass of its own, as a checkpoint does, which
            # naming the inputs would prevent. The graph stays for what fn has cached of it.
            inputs = () if self.has_own_backward else tuple(leaves)
            # `torch.autograd.backward` would import sympy, which takes longer than all the audits.
            torch_internals.run_backward(
                outputs, seeds, True, False, inputs, allow_unreachable=True, accumulate_grad=True
            )


def written(
    arguments: Sequence[object], argnums: int | tuple[int, ...], gradient: object
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each trainable tensor among the `argnums` arguments, with the gradient written for it."""
    if isinstance(argnums, int):
        return _paired(arguments[argnums], gradient)
    return _paired([arguments[number] for number in argnums], gradient)


def _paired(value: object, gradient: object) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if gradient is None:
        return
    if isinstance(value, torch.Tensor):
        if value.requires_grad:
            gradient = gradient if torch.is_tensor(gradient) else torch.tensor(np.array(gradient))
            yield value, gradient.to(value, copy=True)
    elif isinstance(value, (list, tuple)) and isinstance(gradient, (list, tuple)):
        for item, its_gradient in zip(value, gradient, strict=False):
            yield from _paired(item, its_gradient)
    else:
        gradients = _fields(gradient)
        for name, item in _fields(value).items():
            yield from _paired(item, gradients.get(name))


def _fields(value: object) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}
