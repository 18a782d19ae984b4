"""Moves tensors between their devices and host memory: one copy for each device and dtype.

Copies run on the caller's current stream, behind whatever computes their source.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...protocol import torch_internals
from ...protocol.codec import Array
from ...protocol.errors import FleetError
from ...protocol.tensors import to_array
from . import device_events
from .buffer_pool import BufferPool
from .specs import CPU

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def fetch(values: Sequence[Any]) -> tuple[list[Array], list[Callable[[], None]]]:
    """Tensors and arrays as host arrays, and what to wait for before those are read.

    With nothing to wait for, they may be the values' own memory.
    """
    arrays: list[Any] = []
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for value in values:
        if not isinstance(value, torch.Tensor):
            arrays.append(np.asarray(value))
        elif value.is_cpu:
            arrays.append(to_array(value))
        else:
            groups.setdefault((value.device, value.dtype), []).append(len(arrays))
            arrays.append(None)
    if not groups:
        return arrays, []
    arrays = [array if array is None else np.array(array) for array in arrays]
    for (device, dtype), places in groups.items():
        shapes = [values[at].shape for at in places]
        host, views = _host_buffer(shapes, dtype, device)
        flat = torch_internals.flatten_dense_tensors([values[at].detach() for at in places])
        # A copy that does not block loses these two flags: pytorch issue 146286.
        host.copy_(flat.resolve_conj().resolve_neg(), non_blocking=_has_streams(device))
        for at, view in zip(places, views, strict=True):
            arrays[at] = view
    devices = {device for device, _ in groups if _has_streams(device)}
    return arrays, list(map(device_events.record, devices))


class Delivery(NamedTuple):
    """A tensor to be made, with the contents that `fill` writes into an array."""

    shape: Sequence[int]
    dtype: np.dtype[Any]
    device: torch.device
    fill: Callable[[Array], Any]


def deliver(deliveries: Sequence[Delivery | None], pool: BufferPool) -> list[Any]:
    """New tensors, each in memory of its own that no other process sees."""
    tensors: list[Any] = [None] * len(deliveries)
    groups: dict[tuple[torch.device, np.dtype[Any]], dict[int, Delivery]] = {}
    # An overflow in scaling or narrowing is for GradScaler to find.
    with np.errstate(all="ignore"):
        for at, each in enumerate(deliveries):
            if each and each.device == CPU:
                # NumPy asks for huge pages, which saves most of the faults of a large fresh tensor.
                each.fill(array := pool.empty(each.shape, each.dtype))
                tensors[at] = torch.from_numpy(array)
            elif each:
                groups.setdefault((each.device, each.dtype), {})[at] = each
        for (device, dtype), group in groups.items():
            for at, tensor in zip(group, _send(list(group.values()), dtype, device), strict=True):
                tensors[at] = tensor
    return tensors


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A small CPU tensor on the device. A plain `to` would wait for all the work queued there."""
    if _has_streams(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Single precision in place of double, on a device that has none, as Apple's."""
    if dtype in _SINGLE and device != CPU:
        try:
            torch.empty(0, dtype=dtype, device=device)
        except TypeError:
            return _SINGLE[dtype]
    return dtype


def _send(group: list[Delivery], dtype: np.dtype[Any], device: torch.device) -> list[torch.Tensor]:
    shapes, wanted = [each.shape for each in group], torch.from_numpy(np.empty(0, dtype)).dtype
    host, views = _host_buffer(shapes, dtype_on(device, wanted), device)
    for each, view in zip(group, views, strict=True):
        each.fill(view)
    if len(group) == 1:
        return [host.view(shapes[0]).to(device, non_blocking=_has_streams(device))]
    flat = host.to(device, non_blocking=_has_streams(device))
    # Views would share one version counter, and each would keep all the others alive.
    tensors = [flat.new_empty(shape) for shape in shapes]
    pieces = flat.split_with_sizes([view.size for view in views])
    torch_internals.copy_each([tensor.view(-1) for tensor in tensors], list(pieces))
    return tensors


def _host_buffer(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, list[Array]]:
    """Flat memory for one copy from or to the device, and its piece for each shape."""
    # torch 2.11 has no Stream.is_capturing.
    if getattr(getattr(torch, device.type, None), "is_current_stream_capturing", bool)():
        raise FleetError(
            "a lossfleet call runs Python in other processes, so a CUDA graph cannot capture it. "
            "Capture the parts before and after the call, and make the call between their replays."
        )
    edges = [0, *itertools.accumulate(map(math.prod, shapes))]
    # torch reuses pinned memory, but not before its copies have ended.
    host = torch.empty(edges[-1], dtype=dtype, device=CPU, pin_memory=_has_streams(device))
    array = to_array(host)
    return host, [array[edges[at] : edges[at + 1]].reshape(each) for at, each in enumerate(shapes)]


@functools.cache
def _has_streams(device: torch.device) -> bool:
    """Otherwise its copies block. On MPS, pinned memory is no CPU tensor: pytorch issue 181374."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type != "mps"
