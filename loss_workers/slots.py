"""A worker's copies of the shared tensors, and the watch on what a sample does to them."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from ..protocol.codec import Array
from ..protocol.tensors import to_array, to_tensor
from ..protocol.trees import TENSOR, Tree
from .complaint import Complaint

# Reading this many bytes after every sample costs next to nothing.
_SMALL_BYTES = 16 * 1024

_CHANGED_PARAMETER = (
    "fn changed a shared parameter. Each worker has only a copy of it, so the change would be "
    "lost; return a loss, and call optimizer.step() in the trainer."
)


class Pristine:
    """A program's dicts, lists and objects' attributes, as they were loaded.

    The program outlives its tensors' contents. What fn derived from those and left in it, as a
    distribution does with its `logits`, must not.
    """

    def __init__(self) -> None:
        self.stale = False
        self._grad_mode = torch.is_grad_enabled()
        self._copies: list[tuple[Any, Any]] = []

    def record(self, containers: Iterable[dict[Any, Any] | list[Any]]) -> None:
        self._copies = [(container, container.copy()) for container in containers]

    def refresh(self) -> None:
        # What was derived under no_grad would cut the graph of the next call.
        if not self.stale and self._grad_mode == torch.is_grad_enabled():
            return
        self.stale, self._grad_mode = False, torch.is_grad_enabled()
        for container, copy in self._copies:
            if not (container or copy):
                continue
            if isinstance(container, list):
                container[:] = copy
            elif len(container) != len(copy) or any(
                map(operator.is_not, container.values(), copy.values())
            ):
                container.clear()
                container.update(copy)


class Slot:
    """One shared tensor or array. It stays the same object while its contents follow the calls."""

    def __init__(self, leaf: Tree, part: int, source: Array, pristine: Pristine) -> None:
        self.leaf, self.pristine = leaf, pristine
        self.is_tensor = leaf[0] == TENSOR
        self.is_parameter = self.is_tensor and (leaf[3] or leaf[4])
        # `.data` writes, fused optimizers and batch norm all leave the version as it was.
        self.read_always = not self.is_parameter and source.nbytes <= _SMALL_BYTES
        self.value: Any = None
        self.part = 0
        self.hold(part, source)

    def hold(self, part: int, source: Array) -> None:
        self.part, self._source = part, source
        self.pristine.stale = True
        if self.is_tensor:
            # New memory: a kept graph may have views of the old weights.
            self._data = to_tensor(source, self.leaf[2]).clone()
            self.array = to_array(self._data)
            if self.value is None:
                plain = self._data.detach().requires_grad_(self.leaf[4])
                self.value = torch.nn.Parameter(plain, self.leaf[4]) if self.leaf[3] else plain
            self._point_at_data()
        elif self.value is None:
            self.value = self.array = source.copy()
        else:
            np.copyto(self.array, source)
        self._bytes = self.array.reshape(-1).view(np.uint8).data
        self._digest = xxh3_64_intdigest(self._bytes)

    def changed(self, read: bool) -> bool:
        value = self.value
        if self.is_tensor:
            if value._version != self._version or value.data_ptr() != self._pointer:
                return True
            if self.is_parameter:
                # A backward() inside fn must not leave its gradient to the next sample,
                # nor requires_grad_(False) a frozen parameter.
                value.grad = None
                if self.leaf[4] and not value.requires_grad:
                    value.requires_grad_()
        return read and xxh3_64_intdigest(self._bytes) != self._digest

    def restore(self) -> None:
        np.copyto(self.array, self._source)
        if self.is_tensor:
            self._point_at_data()

    def _point_at_data(self) -> None:
        self.value.data = self._data
        self._version, self._pointer = self.value._version, self.value.data_ptr()


class Watch:
    """Gives every sample the same parameters and buffers to start from."""

    def __init__(self, slots: Iterable[Slot], modules: list[torch.nn.Module]) -> None:
        self._slots = list(slots)
        if self._slots:
            self._slots[0].pristine.refresh()
        # `self.mean = ...` in a module replaces a buffer rather than writing to it.
        self._bindings = [
            (table, name, tensor, None if table is module._parameters else [position, name])
            for position, module in enumerate(modules)
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
        ]
        self._changed: list[Slot] = []
        self._rebound: list[tuple[Any, str, Any, Any]] = []
        self.idle = not self._slots and not self._bindings

    def inspect(self) -> bool:
        """Whether a buffer has changed. Raises if a parameter has."""
        self._look()
        if any(slot.is_parameter for slot in self._changed) or any(
            place is None for *_, place in self._rebound
        ):
            raise Complaint(_CHANGED_PARAMETER)
        return bool(self._changed or self._rebound)

    def buffers(self) -> list[list[Any]]:
        """The changed buffers, as `Results.buffers` has them."""
        found = [(slot.leaf[1], slot.value) for slot in self._changed]
        found += [(place, table.get(name)) for table, name, _, place in self._rebound]
        return [
            [place, (to_array(value) if isinstance(value, torch.Tensor) else value).copy()]
            for place, value in found
            if value is not None
        ]

    def restore(self, look_again: bool = False) -> None:
        if look_again:
            self._look()
        for slot in self._changed:
            slot.restore()
        for table, name, tensor, _ in self._rebound:
            table[name] = tensor
        self._changed, self._rebound = [], []

    def missed_a_change(self) -> bool:
        """Reads every slot. One that changed unseen is read after each sample from now on."""
        missed = [slot for slot in self._slots if not slot.read_always and slot.changed(True)]
        for slot in missed:
            slot.read_always = True
            slot.restore()
        return bool(missed)

    def _look(self) -> None:
        self._changed = [slot for slot in self._slots if slot.changed(slot.read_always)]
        self._rebound = [
            entry for entry in self._bindings if entry[0].get(entry[1]) is not entry[2]
        ]
