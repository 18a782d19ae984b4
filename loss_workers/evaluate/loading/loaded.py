"""A call's function and shared values, ready to use."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..graphs import GraphStore, Leaves
from .program import Program
from .slots import Slot
from .watch import Watch


@dataclass(eq=False)
class Loaded:
    """A call's code and shared values, for one plan and one version of the shared tensors.

    What fn has cached on its objects may come from any of those, so it lasts only as long as this.
    """

    fn: Callable[..., Any]
    vjp: Callable[..., Any]
    keywords: dict[str, Any]
    programs: list[Program]  # those of its handles, then its own
    slots: dict[str, Slot]
    leaves: Leaves  # the shared tensors that want a gradient
    watch: Watch
    graphs: GraphStore

    def key_of(self, tensor: torch.Tensor) -> str | None:
        """The key of a shared tensor; None for any other."""
        return self._keys.get(id(tensor))

    def undo_writes(self) -> None:
        """Puts back the shared tensors and constants that the watch has found changed."""
        # Graphs have saved these very tensors, and autograd would find their versions changed.
        self.graphs.forget(None if self.watch.constant_changed else self.programs[-1])
        self.watch.restore()

    @functools.cached_property
    def _keys(self) -> dict[int, str]:
        return {id(slot.value): key for key, slot in self.slots.items()}
