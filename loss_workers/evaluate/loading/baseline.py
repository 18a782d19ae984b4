"""Notices changes in shared tensors that are no writes into their memory."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ....protocol.torch_internals import buffers_of, parameters_of, version_of
from .slots import Slot

_DATA_POINTER = torch.Tensor.data_ptr
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Binding(NamedTuple):
    """A module's entry for a parameter or a buffer. `self.mean = ...` replaces a buffer's."""

    table: dict[str, torch.Tensor | None]
    name: str
    tensor: torch.Tensor | None
    module: int  # its position among the program's modules
    is_parameter: bool


def bindings_of(modules: Iterable[torch.nn.Module]) -> Iterator[Binding]:
    for position, module in enumerate(modules):
        for table, is_parameter in (parameters_of(module), True), (buffers_of(module), False):
            for name, tensor in table.items():
                yield Binding(table, name, tensor, position, is_parameter)


class Baseline:
    """Some shared tensors and modules' entries, with the state that each sample must find."""

    def __init__(
        self, slots: list[Slot], bindings: list[Binding], leaves: dict[str, torch.Tensor]
    ) -> None:
        self.slots, self.bindings = slots, bindings
        self.leaves = leaves  # those of the tensors that want a gradient
        self.tensors: list[torch.Tensor] = [slot.value for slot in slots]
        self._tables = [binding.table for binding in bindings]
        self._names = [binding.name for binding in bindings]
        self._bound = [binding.tensor for binding in bindings]
        self._trainable = [slot.requires_grad for slot in slots]
        self.renew()

    @property
    def holders(self) -> list[Any]:
        """Its own containers that refer to the tensors."""
        return [self.leaves, self.tensors, self._bound, *self.bindings]

    def renew(self) -> None:
        """Takes the tensors' present state for the right one."""
        self._pointers = list(map(_DATA_POINTER, self.tensors))
        self._versions = list(map(version_of, self.tensors))

    def holds(self) -> bool:
        """Whether nothing has changed."""
        return (
            list(map(_DATA_POINTER, self.tensors)) == self._pointers
            and list(map(version_of, self.tensors)) == self._versions
            and list(map(_REQUIRES_GRAD, self.tensors)) == self._trainable
            and all(map(operator.is_, map(dict.get, self._tables, self._names), self._bound))
        )

    def changed_slots(self) -> set[Slot]:
        """The slots whose tensors have other memory, or have been changed in place."""
        states = zip(self.slots, self._pointers, self._versions, strict=True)
        return {
            slot
            for slot, pointer, version in states
            if _DATA_POINTER(slot.value) != pointer or version_of(slot.value) != version
        }

    def replaced_bindings(self) -> list[Binding]:
        return [each for each in self.bindings if each.table.get(each.name) is not each.tensor]
