"""Moves tensors between their devices and host memory. Every CUDA call is in `Cuda`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..protocol.codec import INLINE_BYTES, Array
from ..protocol.memory import aligned
from ..protocol.tensors import to_array
from .copying import copy
from .parts import Part, Store
from .ports import CPU, ROWS, SHARED, Port
from .spares import Spares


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


class Snapshot:
    """The values behind some ports, as they were when this was made.

    It is complete once `finish` has run, which waits if `in_transit`.
    """

    def __init__(self, ports: Sequence[Port], values: Sequence[Any], count: int, store: Store):
        self.rows: dict[str, Array] = {}
        self.singles: list[dict[str, Array]] | None = None
        self.shared: dict[str, Part] = {}
        self.bytes = 0  # of rows and singles
        self._count, self._store = count, store
        here, self._fetched = [], []
        for port, value in zip(ports, values, strict=True):
            if not isinstance(value, torch.Tensor):
                here.append((port, np.asarray(value)))
            elif cuda.serves(port.device):
                pinned = cuda.pinned(port.shape, value.dtype)
                cuda.fetch(value.detach(), pinned)
                self._fetched.append((port, to_array(pinned)))
            else:
                here.append((port, to_array(value)))
        self._waits = [cuda.mark(device) for device in {port.device for port, _ in self._fetched}]
        self._take(here)

    @property
    def in_transit(self) -> bool:
        return bool(self._fetched)

    @property
    def in_arena(self) -> bool:
        return self._store.arena is not None and self.bytes > INLINE_BYTES

    def finish(self) -> None:
        if self._fetched:
            for wait in self._waits:
                wait()
            self._take(self._fetched)
            self._fetched = []

    def _take(self, arrays: list[tuple[Port, Array]]) -> None:
        size = sum(aligned(array.nbytes) for port, array in arrays if port.owner != SHARED)
        block, offset = self._store.allocate(size), 0
        self.bytes += size
        for port, array in arrays:
            if port.owner == SHARED:
                self.shared[port.key] = self._store.array(array)
                continue
            kept: Array = np.ndarray(array.shape, array.dtype, block, offset)
            offset += aligned(array.nbytes)
            copy(kept, array)
            if port.owner == ROWS:
                self.rows[port.key] = kept
            else:
                self.singles = self.singles or [{} for _ in range(self._count)]
                self.singles[port.owner][port.key] = kept


def deliver(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    device: torch.device,
    fill: Callable[[Array], Any],
    spares: Spares | None = None,
) -> torch.Tensor:
    """A new tensor on the device, with the contents that `fill` writes into an array."""
    if cuda.serves(device):
        host = cuda.pinned(shape, torch.from_numpy(np.empty(0, dtype)).dtype)
        fill(host.numpy())
        return cuda.send(host, device)
    # NumPy asks for huge pages, which saves most of the faults of a large fresh tensor.
    array = spares.empty(shape, dtype) if spares else np.empty(shape, dtype)
    fill(array)
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device)


def deliver_numbers(numbers: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.tensor(numbers, dtype=dtype, device=CPU)
    return deliver_copy(tensor.numpy(), device) if cuda.serves(device) else tensor.to(device)


def deliver_copy(array: Array, device: torch.device) -> torch.Tensor:
    return deliver(array.shape, array.dtype, device, lambda into: copy(into, array))
