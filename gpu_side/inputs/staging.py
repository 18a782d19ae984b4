"""Moves tensors between their devices and host memory. Every CUDA call is in `Cuda`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...protocol.codec import Array
from ...protocol.tensors import to_array
from .buffer_pool import BufferPool
from .specs import CPU


class Cuda:
    """Copies run on the caller's current stream, behind whatever computes their source."""

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        # torch's host allocator reuses these buffers, but not before their copies have ended.
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def fetch(self, tensor: torch.Tensor, into: torch.Tensor) -> None:
        into.copy_(tensor, non_blocking=True)

    def mark(self, device: torch.device) -> Callable[[], None]:
        """A function that waits for the copies begun so far."""
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(device))
        return event.synchronize

    def send(self, host: torch.Tensor, device: torch.device) -> torch.Tensor:
        return host.to(device, non_blocking=True)


cuda = Cuda()


def fetch(values: Sequence[Any]) -> tuple[list[Array], list[Callable[[], None]]]:
    """Tensors and arrays as host arrays, and what to wait for before those are read.

    With nothing to wait for, they may be the values' own memory.
    """
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    away = list(filter(cuda.serves, devices))

    def one(value: Any) -> Array:
        if not isinstance(value, torch.Tensor):
            return np.array(value) if away else np.asarray(value)
        if not away:
            return to_array(value)
        if value.device not in away:
            return to_array(value).copy()
        pinned = cuda.pinned(value.shape, value.dtype)
        cuda.fetch(value.detach().resolve_conj().resolve_neg(), pinned)
        return to_array(pinned)

    return list(map(one, values)), list(map(cuda.mark, away))


class Delivery(NamedTuple):
    """A tensor to be made, with the contents that `fill` writes into an array."""

    shape: Sequence[int]
    dtype: np.dtype[Any]
    device: torch.device
    fill: Callable[[Array], Any]


def deliver(deliveries: Sequence[Delivery | None], pool: BufferPool) -> list[Any]:
    """New tensors, in memory that no other process sees."""

    def one(shape: Any, dtype: Any, device: torch.device, fill: Any) -> torch.Tensor:
        if cuda.serves(device):
            host = cuda.pinned(shape, torch.from_numpy(np.empty(0, dtype)).dtype)
            fill(host.numpy())
            return cuda.send(host, device)
        # NumPy asks for huge pages, which saves most of the faults of a large fresh tensor.
        array = pool.empty(shape, dtype)
        fill(array)
        tensor = torch.from_numpy(array)
        return tensor if device == CPU else tensor.to(device)

    return [each and one(*each) for each in deliveries]
