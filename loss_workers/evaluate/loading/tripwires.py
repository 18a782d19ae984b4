"""Tells which of many shared modules a sample has used, so that only those need a look.

Code gets at a module's tensors through its two tables, of parameters and of buffers. A tripwire
stands in for such a table until its first use, and then gives it back. That misses a tensor which
anything else refers to, such as a list or a graph, so the module of such a tensor gets none.
"""

import collections
import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ....protocol.torch_internals import buffers_of, parameters_of
from .baseline import Baseline, Binding
from .slots import Slot


class _Tripwire(MutableMapping[str, Any]):
    """Acts as the table that `trip` returns."""

    def __init__(self, trip: Callable[[], dict[str, Any]]) -> None:
        self._trip = trip

    def __getitem__(self, name: str) -> Any:
        return self._trip()[name]

    def __setitem__(self, name: str, tensor: object) -> None:
        self._trip()[name] = tensor

    def __delitem__(self, name: str) -> None:
        del self._trip()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._trip()

    def __iter__(self) -> Iterator[str]:
        return iter(self._trip())

    def __len__(self) -> int:
        return len(self._trip())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._trip(),)

    def copy(self) -> dict[str, Any]:
        return self._trip().copy()


@dataclass(eq=False)
class _Wired:
    """A module that has tensors, and that may get tripwires."""

    attributes: dict[str, Any]  # its `__dict__`
    tables: dict[str, dict[str, Any]]  # by their names there
    baseline: Baseline
    references: list[int] = field(default_factory=list)  # to each tensor, if fn holds none
    is_armed: bool = False

    def is_unreferenced(self) -> bool:
        return list(map(sys.getrefcount, self.baseline.tensors)) == self.references


class Tripwires:
    """The tripwires of a program's modules. They keep `in_reach` up to date.

    `holders` are the worker's own containers that refer to the tensors. One that is left out of
    them only costs time.
    """

    def __init__(
        self, everything: Baseline, modules: list[torch.nn.Module], holders: Iterable[object]
    ) -> None:
        self._modules = _with_baselines(everything, modules)
        wired = {slot for module in self._modules for slot in module.baseline.slots}
        others = [slot for slot in everything.slots if slot not in wired]
        self._rest = _part_of(everything, others, [])  # what no module holds
        self.in_reach: list[Baseline] = []
        self._unarmed: list[_Wired] = self._modules.copy()
        own = [each for module in self._modules for each in module.baseline.holders]
        tables = [table for module in self._modules for table in module.tables.values()]
        distinct = {id(each): each for each in (*holders, *everything.holders, *own, *tables)}
        counts = collections.Counter(map(id, gc.get_referents(*distinct.values())))
        for module in self._modules:
            # One more is `getrefcount`'s own.
            module.references = [counts[id(tensor)] + 1 for tensor in module.baseline.tensors]

    @property
    def share_in_reach(self) -> float:
        return len(self._unarmed) / len(self._modules)

    def arm(self) -> None:
        """Between samples: lays tripwires in the modules that have none, and can have them."""
        for module in filter(_Wired.is_unreferenced, self._unarmed):
            module.is_armed = True
            for name in module.tables:
                module.attributes[name] = _Tripwire(self._trip_for(module, name))
        self._unarmed = [module for module in self._unarmed if not module.is_armed]
        self.in_reach[:] = self._rest, *(module.baseline for module in self._unarmed)

    def disarm(self) -> None:
        for module in self._modules:
            self._give_back(module)

    def _trip_for(self, module: _Wired, name: str) -> Callable[[], dict[str, Any]]:
        def trip() -> dict[str, Any]:
            self._give_back(module)
            return module.tables[name]

        return trip

    def _give_back(self, module: _Wired) -> None:
        if module.is_armed:
            module.is_armed = False
            module.attributes.update(module.tables)
            self._unarmed.append(module)
            self.in_reach.append(module.baseline)


def _with_baselines(everything: Baseline, modules: list[torch.nn.Module]) -> list[_Wired]:
    slots = {id(slot.value): slot for slot in everything.slots}
    found = []
    for position, group in itertools.groupby(everything.bindings, lambda each: each.module):
        bindings, attributes = list(group), vars(modules[position])
        own = {slots[id(each.tensor)] for each in bindings if id(each.tensor) in slots}
        ids = id(parameters_of(modules[position])), id(buffers_of(modules[position]))
        tables = {name: table for name, table in attributes.items() if id(table) in ids}
        found.append(_Wired(attributes, tables, _part_of(everything, list(own), bindings)))
    return found


def _part_of(everything: Baseline, slots: list[Slot], bindings: list[Binding]) -> Baseline:
    keys = (slot.leaf.key for slot in slots)
    leaves = {key: everything.leaves[key] for key in keys if key in everything.leaves}
    return Baseline(slots, bindings, leaves)
