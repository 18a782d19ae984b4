"""Describes nested Python values as trees that msgpack can carry.

A tree is a scalar, or a list that starts with a tag. Containers hold more trees. A leaf only
names its value, so the same tree serves while the numbers travel another way.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from .codec import PLAIN_KINDS

Tree: TypeAlias = Any

LIST = "l"  # [LIST, items]
TUPLE = "u"  # [TUPLE, items]
DICT = "d"  # [DICT, values, keys, class]
NAMED = "n"  # [NAMED, items, fields, class, name]
TENSOR = "t"  # [TENSOR, key, dtype], and for an input: is a Parameter, requires grad, shape
ARRAY = "a"  # [ARRAY, key], and for an input: dtype, shape, is in Fortran order
SPARSE = "s"  # [SPARSE, [indices, values], shape]
OBJECT = "o"  # [OBJECT, position among the pickled objects]

MAX_DEPTH = 100

_CONTAINERS = (LIST, TUPLE, DICT, NAMED, SPARSE)
SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes}
    | {kind for kind in np.sctypeDict.values() if np.dtype(kind).kind in "biufcMm"}
)


class TooDeep(ValueError):
    def __str__(self) -> str:
        return f"it is nested more than {MAX_DEPTH} levels deep, or contains itself"


def is_plain_array(value: object) -> bool:
    return type(value) in (np.ndarray, np.memmap) and np.asarray(value).dtype.kind in PLAIN_KINDS


def fields_of(value: object) -> tuple[str, ...] | None:
    """The field names of a named tuple, or of a result such as ``torch.max``'s."""
    if not isinstance(value, tuple):
        return None
    return getattr(value, "_fields", None) or getattr(value, "__match_args__", None)


def lift(
    value: Any,
    leaf: Callable[[Any], Tree],
    kind: Callable[[type], Tree] | None = None,
    scalars: frozenset[type] = SCALARS,
    within: tuple[int, ...] = (),
) -> Tree:
    """Describes `value`. `leaf` describes whatever is neither one of `scalars` nor a container.

    `kind` describes a named tuple's class. Without it no class can travel, so subclasses of the
    containers are taken as the containers that they are. `within` has the ids of those around it.
    """
    cls = type(value)
    if cls in scalars:
        return value
    if not isinstance(value, (list, tuple, dict)):
        return leaf(value)
    if len(within) >= MAX_DEPTH or id(value) in within:
        raise TooDeep

    def each(items: Any, scalars: frozenset[type] = scalars) -> list[Tree]:
        if scalars.issuperset(map(type, items)):
            return list(items)
        inside = (*within, id(value))
        return [lift(item, leaf, kind, scalars, inside) for item in items]

    if fields := fields_of(value):
        return [NAMED, each(value), list(fields), kind and kind(cls), cls.__name__]
    if kind and cls not in (list, tuple, dict):
        return leaf(value)
    if isinstance(value, dict):
        return [DICT, each(value.values()), each(value, SCALARS), None]
    return [LIST if isinstance(value, list) else TUPLE, each(value)]


def fill(
    tree: Tree, leaf: Callable[[Tree], Any], classes: Mapping[tuple[str, ...], type] = {}
) -> Any:
    """Builds the value that a tree describes. `classes` has named tuples by name and fields."""
    if type(tree) is not list:
        return tree
    tag = tree[0]
    if tag not in _CONTAINERS:
        return leaf(tree)
    items = [fill(item, leaf, classes) if type(item) is list else item for item in tree[1]]
    if tag == LIST:
        return items
    if tag == TUPLE:
        return tuple(items)
    if tag == SPARSE:
        import torch

        return torch.sparse_coo_tensor(items[0], items[1], tree[2], check_invariants=True)
    cls = tree[3] and leaf(tree[3])
    if tag == DICT:
        plain = dict(zip([fill(key, leaf, classes) for key in tree[2]], items, strict=True))
        return cls(plain) if cls else plain
    signature = (tree[4], *tree[2])
    cls = cls or classes.get(signature) or named_tuple(*signature)
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


def leaves(tree: Tree) -> Iterator[Tree]:
    if type(tree) is list:
        if tree[0] in _CONTAINERS:
            for item in tree[1]:
                yield from leaves(item)
        else:
            yield tree


@functools.lru_cache(256)
def named_tuple(name: str, *fields: str) -> type:
    return collections.namedtuple(name, fields, rename=True)
