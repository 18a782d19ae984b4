"""Which objects are structures of fields, and which are ordered collections of samples."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ....protocol import trees
from ....protocol.leaves import ObjectLeaf
from ..code.attributes import maker_with_attributes

_BY_POSITION = ("iloc", "num_graphs", "to_tensordict")


def fields_of(value: Any, dimensions: int, numpy: bool) -> tuple[Mapping[Any, Any], Any] | None:
    """A mapping's or a dataclass's fields, and what makes a sample from a dict of them, or None."""
    tensordict: Any = sys.modules.get("tensordict")
    if tensordict and isinstance(value, tensordict.TensorDictBase):
        is_object = tensordict.utils.is_non_tensor
        fields = {key: each.tolist() if is_object(each) else each for key, each in value.items()}
        rest = list(value.batch_size[dimensions:])
        # A TensorDict would turn arrays back into tensors.
        return fields, None if numpy else functools.partial(tensordict.TensorDict, batch_size=rest)
    if isinstance(value, Mapping):
        return value, _maker_of(value)
    # A tensorclass keeps its fields elsewhere, and is a collection of its samples.
    if dataclasses.is_dataclass(type(value)) and not hasattr(value, "to_tensordict"):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields, functools.partial(trees.with_fields, type(value))
    return None


def advice_against(value: object) -> str | None:
    """Advice for a value that can be iterated over, but whose items are not its samples."""
    if isinstance(value, (str, bytes, bytearray, memoryview)):
        return "For one a sample, pass a list of them. "
    if isinstance(value, Set):
        return "It has no order: pass sorted(it). "
    if hasattr(type(value), "columns"):
        return 'For its rows, pass frame.to_dict("records"), or a dict of its columns. '
    if hasattr(value, "tocsr"):
        return "For its rows, pass list(it.tocsr()). "
    # It is indexed by key, unless it is a Series, a graph batch or a tensorclass.
    if hasattr(value, "keys") and not any(hasattr(value, name) for name in _BY_POSITION):
        return "Pass a list with one item a sample. "
    return None


def in_order(value: Any) -> Iterable[Any]:
    """A collection's samples, by position.

    Iterating would not do: a data set may never raise IndexError, and a graph batch gives fields.
    """
    is_indexed = isinstance(value, Sized) and hasattr(value, "__getitem__")
    if not is_indexed or isinstance(value, (Sequence, IterableDataset)) or hasattr(value, "iloc"):
        return map(as_it_is_now, value)
    return map(as_it_is_now, map(value.__getitem__, range(len(value))))


def as_it_is_now(item: object) -> Any:
    """A copy of its containers and data. A reader may fill the same ones with its next sample."""
    copies: dict[int, Any] = {}

    def leaf(value: object) -> ObjectLeaf:
        if id(value) not in copies:
            copies[id(value)] = _copy_of_data(value)
        return ObjectLeaf(id(value))

    try:
        return trees.fill(trees.lift(item, leaf, leaf), lambda each: copies[each.position])
    except trees.TooDeep:
        return item  # The call refuses it, and names the sample.


def _copy_of_data(value: object) -> Any:
    """What requires grad or has attributes is no mere buffer, and keeps its identity."""
    if type(value) is torch.Tensor and not (value.requires_grad or vars(value)):
        return value.clone()
    return value.copy("K") if type(value) is np.ndarray else value


def collated_length(items: Iterable[Any], depth: int = 3) -> int | None:
    """How many samples `default_collate` would have had, if it made these of a tuple in each."""
    found = None
    for item in items if depth else ():
        if isinstance(item, torch.Tensor):
            length = item.size(0) if item.ndim else None
        elif type(item) in (list, tuple):
            is_text = item and type(item[0]) is str
            length = len(item) if is_text else collated_length(item, depth - 1)
        else:
            length = collated_length(item.values(), depth - 1) if type(item) is dict else None
        if not length or found not in (None, length):
            return None
        found = length
    return found


def _maker_of(mapping: Mapping[Any, Any]) -> Callable[[dict[Any, Any]], Any] | None:
    """What makes a sample of the mapping's class from a dict. None: samples are plain dicts."""
    cls: Any = type(mapping)
    if cls is dict or not issubclass(cls, (dict, collections.UserDict)):
        return None
    # A class with a constructor of its own may refuse a dict, or take it for its first field.
    try:
        again = cls(dict(mapping))
        rebuilds = len(again) == len(mapping) and all(
            isinstance(again[key], Mapping) == isinstance(item, Mapping)
            for key, item in mapping.items()
        )
    except Exception:
        return None
    return maker_with_attributes(mapping, again) if rebuilds else None
