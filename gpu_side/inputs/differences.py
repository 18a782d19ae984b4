"""Warns where a call is seen to differ from the plain loop because workers get copies."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ...protocol.tensors import to_array
from ...protocol.work import ChangedBuffer, Differences
from . import autograd_in_fn
from .specs import ROWS, SHARED, TensorSpec
from .user_warnings import Once

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def of_generator(name: str, holder: str, once: Once) -> None:
    once.warn(
        "generator",
        f"{holder} holds a random generator ({name}). Workers get copies and yours never "
        "advances, so its numbers repeat. Draw from the global generators of torch, NumPy or "
        "random, which are seeded for each sample, or make one inside fn from a seed.",
    )


def of_tensors(specs: Iterable[TensorSpec], values: Iterable[object], once: Once) -> None:
    for spec, value in zip(specs, values, strict=True):
        if spec.dtype is None or (type(value) in _PLAIN and not value.__dict__):
            continue
        # Libraries leave private marks, and `nn.Buffer` one more. A row never had any.
        names = () if spec.owner == ROWS else vars(value).keys() - {"persistent"}
        lost = [f"its attribute {name!r}" for name in sorted(names) if not name.startswith("_")]
        if type(value) not in _PLAIN:
            lost.append(f"its class {type(value).__name__}")
        if lost:
            once.warn(
                "tensor attributes",
                f"a tensor of shape {spec.shape} reaches fn as a plain tensor, without "
                f"{' and '.join(lost)}. Pass what fn needs of that beside it; "
                "`.as_subclass(torch.Tensor)` passes it without this warning.",
            )


def of_results(
    specs: Sequence[TensorSpec],
    values: Sequence[object],
    reports: list[tuple[int, Differences]],
    buffers: list[ChangedBuffer],
    once: Once,
) -> None:
    """`reports` has some samples' indices, each with what its worker found."""
    autograd_in_fn.judge(specs, values, reports, once)
    written = {(SHARED, buffer.key) for buffer in buffers if buffer.key}
    for index, found in reports:
        written.update((index, key) for key in found.written)
        for topic, text in found.warnings.items():
            once.warn(topic, text)
    owners = {owner for owner, _ in written}
    arrays = [
        (spec, _memory(value))
        for spec, value in zip(specs, values, strict=True)
        if spec.owner in owners and spec.device.type == "cpu" and "overlap" not in once
    ]
    for spec, array in (each for each in arrays if (each[0].owner, each[0].key) in written):
        for other, others in arrays:
            if other is not spec and other.owner == spec.owner and _overlap(array, others):
                once.warn(
                    "overlap",
                    f"fn wrote into an array of shape {spec.shape} that shares memory with one of "
                    f"shape {other.shape}, but on a worker they are separate copies. Keep one "
                    "array, and take the view inside fn or in a property.",
                )


def _memory(value: object) -> Any:
    return to_array(value) if isinstance(value, torch.Tensor) else value


def _overlap(one: object, other: object) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False
