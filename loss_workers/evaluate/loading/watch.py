"""Gives every sample the same parameters, buffers and constants to start from."""

import operator
import resource
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from ....protocol.machine import system
from ....protocol.tensors import to_array
from ....protocol.work import ChangedBuffer
from ..tracebacks import Misuse
from .slots import Bundle, Slot

_CHANGED_PARAMETER = (
    "fn changed a shared parameter. Each worker has only a copy of it, so the change would be "
    "lost; return a loss, and call optimizer.step() in the trainer. To run a module with other "
    "weights, use torch.func.functional_call."
)
_CHANGED_CONSTANT = (
    "fn wrote into a value from fleet.share. That is undone after each sample. For a workspace or "
    "other state, use fleet.per_worker."
)

_STATE = operator.attrgetter("_version", "requires_grad", "grad")


class Watch:
    """`constants` are the bundles behind `fleet.share`."""

    def __init__(
        self, slots: Iterable[Slot], modules: list[torch.nn.Module], constants: list[Bundle]
    ) -> None:
        self._slots = list(slots)
        self._tensor_slots = [slot for slot in self._slots if slot.is_tensor]
        self._tensors = [slot.value for slot in self._tensor_slots]
        # To compare a large constant after every sample would cost more than the samples.
        self._constants = [
            bundle
            for bundle in constants
            if len(bundle.array) <= 1 << 20 or system.has_copied_pages(bundle.array[:1]) is not None
        ]
        self._bundles = [*{slot.bundle for slot in self._slots if slot.bundle}, *self._constants]
        # `self.mean = ...` in a module replaces a buffer rather than writing to it.
        self._bindings: list[Any] = [
            (table, name, tensor, None if table is module._parameters else [position, name])
            for position, module in enumerate(modules)
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
        ]
        self._tables, self._names, self._bound = (
            [each[at] for each in self._bindings] for at in range(3)
        )
        self.idle = not self._bundles and not self._bindings
        self._written: list[Bundle] = []
        self._changed: list[Slot] = []
        self._rebound: list[tuple[Any, str, Any, Any]] = []
        self._faults, self.dropped_gradient = -1, False
        self._remember()

    def inspect(self) -> bool:
        """Whether a buffer or a constant has changed. Raises if a parameter has."""
        if not self._look():
            return False
        if any(slot.is_parameter for slot in self._changed) or any(
            place is None for *_, place in self._rebound
        ):
            raise Misuse(_CHANGED_PARAMETER)
        if any(bundle in self._constants for bundle in self._written):
            warnings.warn(_CHANGED_CONSTANT, stacklevel=1)
        return True

    def buffers(self) -> list[ChangedBuffer]:
        """The buffers that fn has written into or replaced, with copies of their contents."""
        found = [ChangedBuffer(_copy(slot.value), slot.leaf.key) for slot in self._changed]
        return found + [
            ChangedBuffer(_copy(table[name]), module=place[0], name=name)
            for table, name, _, place in self._rebound
            if table.get(name) is not None
        ]

    def restore(self) -> None:
        if self.idle or not self._look():
            return
        for bundle in self._written:
            bundle.restore()
        for slot in self._changed:
            slot.reset()
        for table, name, tensor, _ in self._rebound:
            table[name] = tensor
        self._written, self._changed, self._rebound = [], [], []
        self._remember()

    def _remember(self) -> None:
        self._pointers = list(map(torch.Tensor.data_ptr, self._tensors))
        self._versions = [tensor._version for tensor in self._tensors]

    def _look(self) -> bool:
        # `.data` writes, fused optimizers and batch norm all leave a tensor's version as it was.
        # But the first write to a page is a page fault. A kernel that counts none reports 0.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults, before = usage.ru_minflt + usage.ru_majflt, self._faults
        self._faults = faults or -1
        self._written = [
            bundle
            for bundle in self._bundles
            if (faults != before or bundle.is_private or bundle in self._written)
            and bundle.written()
        ]
        pointers = list(map(torch.Tensor.data_ptr, self._tensors))
        states = list(map(_STATE, self._tensors))
        versions = [version for version, _, _ in states]
        self._changed, self._rebound = [], []
        if self._written or pointers != self._pointers or versions != self._versions:
            self._changed = self._find_changed(pointers, versions)
        if self._bindings and not all(
            map(operator.is_, map(dict.get, self._tables, self._names), self._bound)
        ):
            self._rebound = [each for each in self._bindings if each[0].get(each[1]) is not each[2]]
        # A backward() inside fn must not leave its gradient to the next sample, nor
        # requires_grad_(False) a frozen parameter.
        for slot, (_, trainable, gradient) in zip(self._tensor_slots, states, strict=True):
            if gradient is not None or trainable is not slot.requires_grad:
                self.dropped_gradient |= gradient is not None
                slot.value.grad = None
                slot.value.requires_grad_(slot.requires_grad)
        return bool(self._written or self._changed or self._rebound)

    def _find_changed(self, pointers: list[int], versions: list[int]) -> list[Slot]:
        pairs = (
            zip(pointers, versions, strict=True),
            zip(self._pointers, self._versions, strict=True),
        )
        moved = {slot for slot, a, b in zip(self._tensor_slots, *pairs, strict=True) if a != b}
        return [
            slot
            for slot in self._slots
            if slot in moved
            or (
                slot.bundle
                and slot.bundle in self._written
                and slot.bundle.differs(slot.offset, slot.array.nbytes)
            )
        ]


def _copy(value: Any) -> Any:
    return (to_array(value) if isinstance(value, torch.Tensor) else value).copy()
