"""Indexing by a tensor with no dimensions, such as `table[label]`.

Torch turns such an index into a Python number, which would tie a tape to one label. While
recording, the index gets a dimension instead, so that it stays a tensor. The result is then a copy
where torch gives a view, and the shadows refuse the run if a write could show the difference.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....protocol.torch_internals import without_dispatch_modes
from ..obstacles import CannotRecord, NoRule
from .state import RecordingState

Items = tuple[Any, ...]
# For each scalar index that may differ in a replay: its place among the items, and its dimension.
Places = dict[int, int]


@dataclass(frozen=True)
class StandIn:
    """A copy that fn takes for the view `viewed[items]`. `key` tells equal items."""

    copy: Tensor
    viewed: Tensor
    key: list[Any]


class ScalarIndexing:
    """Does `x[index]` and `x[index] = value` for a recording."""

    def __init__(self, state: RecordingState) -> None:
        self._state, self._shadows = state, state.trace.shadows
        self._stand_ins: dict[int, StandIn] = {}  # The latest of each viewed tensor, by its id.

    def get(self, x: Tensor, index: Any) -> Tensor:
        items = items_of(index)
        places = self._places(x, items)
        if not places:
            return Tensor.__getitem__(x, index)
        if any(map(_is_advanced, items)):
            rest = list(items)
            for place, dim in places.items():
                x, rest[place] = x[(slice(None),) * dim + (items[place].view(1),)], 0
            return x[tuple(rest)]
        view, indices = _split(x, items, places)
        copy = view[indices][0]
        self._state.attempt(self._shadows.note_stand_in, copy, x)
        self._stand_ins[id(x)] = StandIn(copy, x, self._key(items, places))
        return copy

    def set(self, x: Tensor, index: Any, value: Any) -> None:
        items = items_of(index)
        places = self._places(x, items)
        is_same_dtype = not isinstance(value, Tensor) or value.dtype is x.dtype
        if not places or any(map(_is_advanced, items)) or not is_same_dtype:
            Tensor.__setitem__(x, index, value)
            return
        # `x[i] += 1` gets the item, changes it, and sets it.
        stand_in = self._stand_ins.get(id(x))
        if stand_in and stand_in.copy is value and stand_in.key == self._key(items, places):
            self._state.attempt(self._shadows.note_write_back, value)
        view, indices = _split(x, items, places)
        # The value may be a view of x, which `index_put_` refuses.
        view[indices] = value.clone() if isinstance(value, Tensor) else value

    def _places(self, x: Tensor, items: Items) -> Places:
        if type(x) not in (Tensor, torch.nn.Parameter) or not any(map(_is_scalar_index, items)):
            return {}
        widths = [_width(item) for item in items]
        indexed = sum(filter(None, widths))
        if None in widths or indexed > x.dim():
            return {}
        places, dim = {}, 0
        for place, (item, width) in enumerate(zip(items, widths, strict=True)):
            if _is_scalar_index(item) and self._varying_row(item) is not None:
                places[place] = dim
            dim += x.dim() - indexed if item is Ellipsis else width or 0
        return places

    def _varying_row(self, index: Tensor) -> int | None:
        """The index's row in the table. None if it is constant, or is better left to a guard."""
        with without_dispatch_modes():
            try:
                row = self._shadows.read(index)
            except (NoRule, CannotRecord, RuntimeError):
                return None
        return None if self._shadows.table.are_constant(row) else int(row)

    def _key(self, items: Items, places: Places) -> list[Any]:
        return [
            (place in places, self._varying_row(item) if place in places else _plain(item))
            for place, item in enumerate(items)
        ]


def items_of(index: object) -> Items:
    return index if isinstance(index, tuple) else (index,)


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own turns the smallest and the largest label into Python numbers, to check them."""
    if num_classes < 1 or input.dtype is not torch.int64 or not input.numel():
        return torch.nn.functional.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


def _split(x: Tensor, items: Items, places: Places) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Applies all but the varying indices, whose dimensions go to the front of the view."""
    dims, front = list(places.values()), list(range(len(places)))
    if dims != front:
        x = x.movedim(dims, front)
    rest = tuple(item for place, item in enumerate(items) if place not in places)
    view = x[(slice(None),) * len(dims) + rest] if rest else x
    return view, tuple(items[place].view(1) for place in places)


def _is_scalar_index(item: object) -> bool:
    return isinstance(item, Tensor) and not item.dim() and item.dtype in (torch.int64, torch.int32)


def _is_advanced(item: object) -> bool:
    return isinstance(item, Tensor) and not _is_scalar_index(item)


def _plain(item: object) -> Any:
    """The item with numbers for its tensors. Torch has read those, so they are guarded already."""
    if isinstance(item, slice):
        return [_plain(part) for part in (item.start, item.stop, item.step)]
    return int(item) if isinstance(item, Tensor) else item


def _width(item: object) -> int | None:
    """How many dimensions the item indexes, if that is known."""
    if item is None or item is Ellipsis:
        return 0
    if isinstance(item, Tensor):
        return (item.dim() or None) if item.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(item) in (int, slice) else None
