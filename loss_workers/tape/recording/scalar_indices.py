"""Indexing by a tensor with no dimensions, such as `table[label]`.

Torch turns such an index into a Python number, which would tie a tape to one label. While
recording, the index gets a dimension instead, so that it stays a tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_INTEGERS = (torch.int64, torch.int32)


def items_of(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def is_scalar_index(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.dim() and item.dtype in _INTEGERS


def places_of_varying(
    x: Tensor, items: tuple[Any, ...], is_constant: Callable[[Tensor], bool]
) -> dict[int, int]:
    """For each scalar index that may differ in a replay, its place in `items` and its dimension."""
    widths = [_width(item) for item in items]
    if None in widths or sum(filter(None, widths)) > x.dim():
        return {}
    places, dim = {}, 0
    for place, (item, width) in enumerate(zip(items, widths, strict=True)):
        if is_scalar_index(item) and not is_constant(item):
            places[place] = dim
        dim += x.dim() - sum(filter(None, widths)) if item is Ellipsis else width or 0
    return places


def get_item(x: Tensor, items: tuple[Any, ...], places: dict[int, int]) -> Tensor:
    """A copy of `x[items]`."""
    if not any(_is_advanced(item) for item in items):
        view, indices = _split(x, items, places)
        return view[indices][0]
    rest = list(items)
    for place, dim in places.items():
        x = x[(slice(None),) * dim + (items[place].view(1),)]
        rest[place] = 0
    return x[tuple(rest)]


def set_item(x: Tensor, items: tuple[Any, ...], places: dict[int, int], value: Any) -> None:
    """Does `x[items] = value`."""
    is_same_dtype = not isinstance(value, Tensor) or value.dtype is x.dtype
    if any(_is_advanced(item) for item in items) or not is_same_dtype:
        x[items] = value
        return
    view, indices = _split(x, items, places)
    # The value may be a view of x, which `index_put_` refuses.
    view[indices] = value.clone() if isinstance(value, Tensor) else value


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own turns the smallest and the largest label into Python numbers, to check them."""
    if num_classes < 1 or input.dtype is not torch.int64 or not input.numel():
        return torch.nn.functional.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


def _split(
    x: Tensor, items: tuple[Any, ...], places: dict[int, int]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Applies all but the varying indices, whose dimensions go to the front of the view."""
    dims = list(places.values())
    if dims != list(range(len(dims))):
        x = x.movedim(dims, list(range(len(dims))))
    rest = tuple(item for place, item in enumerate(items) if place not in places)
    view = x[(slice(None),) * len(dims) + rest] if rest else x
    return view, tuple(items[place].view(1) for place in places)


def _is_advanced(item: Any) -> bool:
    return isinstance(item, (Tensor, list)) and not is_scalar_index(item)


def _width(item: Any) -> int | None:
    """How many dimensions the item indexes, if that is known."""
    if item is None or item is Ellipsis:
        return 0
    if isinstance(item, Tensor):
        return item.dim() or None if item.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(item) in (int, slice) else None
