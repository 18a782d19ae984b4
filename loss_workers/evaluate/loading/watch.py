"""Gives every sample the same parameters, buffers and constants to start from."""

import resource
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from ....protocol.codec import Array
from ....protocol.tensors import to_array
from ....protocol.work import ChangedBuffer
from ..tracebacks import Misuse
from .baseline import Baseline, Binding, bindings_of
from .program import Program
from .slots import Bundle, Slot
from .tripwires import Tripwires

# With fewer modules or samples than this, a look at every tensor costs less than tripwires do.
_MANY_MODULES, MANY_SAMPLES = 48, 16

_CHANGED_PARAMETER = (
    "fn changed a shared parameter. Each worker has only a copy of it, so the change would be "
    "lost; return a loss, and call optimizer.step() in the trainer. To run a module with other "
    "weights, use torch.func.functional_call."
)
_CHANGED_CONSTANT = (
    "fn wrote into a value from fleet.share. That is undone after each sample. For a workspace or "
    "other state, use fleet.per_worker."
)


class Watch:
    """Finds and undoes what fn changes in a call's shared tensors and constants.

    `leaves` are the tensors that want a gradient, and `constants` the bundles behind `fleet.share`.
    """

    def __init__(
        self,
        slots: Iterable[Slot],
        leaves: dict[str, torch.Tensor],
        program: Program,
        constants: list[Bundle],
    ) -> None:
        self._slots, self._program, self._constants = list(slots), program, constants
        self._bundles = [*{slot.bundle for slot in self._slots if slot.bundle}, *constants]
        # A write into one of these causes no page fault.
        self._private_bundles = [bundle for bundle in self._bundles if bundle.is_private]
        self._has_mappings = len(self._private_bundles) < len(self._bundles)
        tensors = [slot for slot in self._slots if slot.is_tensor]
        self._everything = Baseline(tensors, list(bindings_of(program.modules)), leaves)
        # What the running sample may have changed, but for writes into memory.
        self.in_reach = [self._everything]
        self.can_narrow = len(program.modules) >= _MANY_MODULES and bool(self._everything.bindings)
        self._tripwires: Tripwires | None = None
        self.idle = not self._bundles and not self._everything.bindings  # nothing to watch
        self.is_dirty = False  # the last look found something for `restore` to undo
        self._written: list[Bundle] = []
        self._suspect: list[Bundle] = []  # constants that are too costly to compare
        self._changed: list[Slot] = []
        self._replaced: list[Binding] = []
        self._faults = -1

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self._everything.tensors

    @property
    def constant_changed(self) -> bool:
        return bool(self._suspect) or any(bundle in self._constants for bundle in self._written)

    def inspect(self, thorough: bool = True) -> bool:
        """Whether a buffer or a constant has changed. Raises if a parameter has.

        Unless `thorough`, a large constant counts as changed where only a comparison could tell.
        """
        if not self.look(thorough):
            return False
        changed: list[Slot | Binding] = [*self._changed, *self._replaced]
        if any(each.is_parameter for each in changed):
            raise Misuse(_CHANGED_PARAMETER)
        if any(bundle in self._constants for bundle in self._written):
            warnings.warn(_CHANGED_CONSTANT, stacklevel=1)
        return True

    def look(self, thorough: bool) -> bool:
        """As `inspect`, but it neither raises nor warns."""
        if self._has_mappings and self._has_faulted():
            self._find_writes(self._bundles, thorough)
        elif self.is_dirty:
            self._find_writes({*self._private_bundles, *self._written, *self._suspect}, thorough)
        else:
            self._written = list(filter(Bundle.written, self._private_bundles))
        if self._written or self.is_dirty or not all(map(Baseline.holds, self.in_reach)):
            self._find_changes()
        self.is_dirty = bool(self._written or self._suspect or self._changed or self._replaced)
        return self.is_dirty

    def buffers(self) -> list[ChangedBuffer]:
        """The buffers that fn has written into or replaced, with copies of their contents."""
        found = [ChangedBuffer(_copy(slot.value), slot.leaf.key) for slot in self._changed]
        return found + [
            ChangedBuffer(_copy(each.table[each.name]), module=each.module, name=each.name)
            for each in self._replaced
            if each.table.get(each.name) is not None
        ]

    def restore(self) -> None:
        """Undoes what the last look has found."""
        for bundle in (*self._written, *self._suspect):
            bundle.restore()
        for slot in self._changed:
            slot.reset()
        for binding in self._replaced:
            binding.table[binding.name] = binding.tensor
        if self._changed:
            self._everything.renew()
            # The tripwires know the tensors' earlier state, and this fn will change them again.
            self.can_narrow = False
            self.widen()
        self._written, self._suspect, self._changed, self._replaced = [], [], [], []
        self.is_dirty = False

    def narrow(self) -> None:
        """Between samples: until `widen`, looks only at the modules that a sample uses."""
        # torch.compile would trace the tripwires, and compile again whenever one has gone.
        if not self.can_narrow or "torch._dynamo" in sys.modules:
            return
        if self._tripwires is None:
            program = self._program
            holders = [*self._slots, *program.initial_state.holders]
            self._tripwires = Tripwires(self._everything, program.modules, holders)
        elif self.in_reach is self._tripwires.in_reach and self._tripwires.share_in_reach > 0.25:
            self.can_narrow = False
            self.widen()
            return
        self._tripwires.arm()
        self.in_reach = self._tripwires.in_reach

    def widen(self) -> None:
        if self._tripwires and self.in_reach is self._tripwires.in_reach:
            self._tripwires.disarm()
            self.in_reach = [self._everything]

    def _has_faulted(self) -> bool:
        # `.data` writes, fused optimizers and batch norm all leave a tensor's version as it was.
        # But the first write to a page is a page fault. A kernel that counts none reports 0.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        faults, before = usage.ru_minflt + usage.ru_majflt, self._faults
        self._faults = faults or -1
        return faults != before

    def _find_writes(self, doubtful: Iterable[Bundle], thorough: bool) -> None:
        self._written, self._suspect = [], []
        for bundle in doubtful:
            if not thorough and bundle.is_costly_to_check and bundle in self._constants:
                self._suspect.append(bundle)
            elif bundle.written():
                self._written.append(bundle)

    def _find_changes(self) -> None:
        moved = self._everything.changed_slots()
        self._changed = [slot for slot in self._slots if slot in moved or self._was_written(slot)]
        self._replaced = self._everything.replaced_bindings()
        # A sample that has frozen a parameter must not leave it so.
        for slot in self._everything.slots:
            if slot.value.requires_grad is not slot.requires_grad:
                slot.value.requires_grad_(slot.requires_grad)

    def _was_written(self, slot: Slot) -> bool:
        bundle = slot.bundle
        return bool(
            bundle and bundle in self._written and bundle.differs(slot.offset, slot.array.nbytes)
        )


def _copy(value: Any) -> Array:
    array: Array = to_array(value) if isinstance(value, torch.Tensor) else value
    return array.copy()
