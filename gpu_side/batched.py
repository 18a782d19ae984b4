"""Backward under vmap, as in ``autograd.grad(is_grads_batched=True)``: one trip for each row."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import VmapInterpreter, retrieve_current_functorch_interpreter

Tensors: TypeAlias = Sequence[torch.Tensor | None]


def is_batched(cotangents: Tensors) -> bool:
    return torch._C._are_functorch_transforms_active() or any(map(_is_legacy, cotangents))


def row_by_row(backward: Callable[[Tensors], Tensors], cotangents: Tensors) -> Tensors:
    if any(map(_is_legacy, cotangents)):
        # torch.autograd has a vmap of its own, older than torch.func's, and does not nest it.
        found = _map(backward, cotangents, lambda each: torch._remove_batch_dim(each, 1, 1, 0))
        return [None if each is None else torch._add_batch_dim(each, 0, 1) for each in found]
    vmap = retrieve_current_functorch_interpreter()
    if not isinstance(vmap, VmapInterpreter):
        raise NotImplementedError(
            "torch.func cannot differentiate the backward of a call that was made outside of it. "
            "Make the call inside the function that is transformed."
        )
    level, size = vmap.level(), vmap.batch_size()
    with vmap.lower():
        found = _map(
            lambda row: row_by_row(backward, row) if is_batched(row) else backward(row),
            cotangents,
            lambda each: _functorch._remove_batch_dim(each, level, size, 0),
        )
    return [None if each is None else _functorch._add_batch_dim(each, 0, level) for each in found]


def _is_legacy(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and _functorch.is_legacy_batchedtensor(tensor)


def _map(
    backward: Callable[[Tensors], Tensors],
    cotangents: Tensors,
    expose: Callable[[torch.Tensor], torch.Tensor],
) -> Tensors:
    """`expose` makes the hidden dimension the first. It may have length 1 if there was none."""
    exposed = [None if each is None else expose(each) for each in cotangents]
    rows = [
        backward([None if each is None else each[at % len(each)] for each in exposed])
        for at in range(max(len(each) for each in exposed if each is not None))
    ]
    columns = [[each for each in column if each is not None] for column in zip(*rows, strict=True)]
    return [torch.stack(column) if column else None for column in columns]
