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
SAME = "="  # [SAME, [container], number] where a repeated one first stands, then [SAME, [], number]
SPARSE = "s"  # [SPARSE, [indices, values], shape]
OBJECT = "o"  # [OBJECT, position among the pickled objects]

MAX_DEPTH = 100

_CONTAINERS = (LIST, TUPLE, DICT, NAMED, SAME, SPARSE)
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
    seen: dict[int, tuple[Any, Tree]] | None = None,
    depth: int = 0,
) -> Tree:
    """Describes `value`. `leaf` describes whatever is neither one of `scalars` nor a container.

    `kind` describes a named tuple's class. Without it no class can travel, so subclasses of the
    containers are taken as the containers that they are.
    """
    cls = type(value)
    if cls in scalars:
        return value
    if not isinstance(value, (list, tuple, dict)):
        return leaf(value)
    fields = fields_of(value)
    if kind and not fields and cls not in (list, tuple, dict):
        return leaf(value)
    if depth >= MAX_DEPTH:
        raise TooDeep
    seen = {} if seen is None else seen
    if id(value) in seen:
        return _again(seen[id(value)][1], seen)

    def each(items: Any, scalars: frozenset[type] = scalars) -> list[Tree]:
        if scalars.issuperset(map(type, items)):
            return list(items)
        return [lift(item, leaf, kind, scalars, seen, depth + 1) for item in items]

    if cls is tuple and scalars.issuperset(map(type, value)):
        return [TUPLE, list(value)]
    tree: list[Any] = []
    seen[id(value)] = value, tree
    if fields:
        tree += NAMED, each(value), list(fields), kind and kind(cls), cls.__name__
    elif isinstance(value, dict):
        tree += DICT, each(value.values()), each(value, SCALARS), None
    else:
        tree += LIST if isinstance(value, list) else TUPLE, each(value)
    return tree


def _again(first: Tree, seen: dict[int, Any]) -> Tree:
    if not first:
        raise TooDeep
    if first[0] != SAME:
        # Any number will do that no other container has, and that is the same at each call.
        seen[~len(seen)] = None
        first[:] = SAME, [first.copy()], len(seen)
    return [SAME, [], first[2]]


def fill(
    tree: Tree,
    leaf: Callable[[Tree], Any],
    classes: Mapping[tuple[str, ...], type] = {},
    built: dict[int, Any] | None = None,
) -> Any:
    """Builds the value that a tree describes. `classes` has named tuples by name and fields."""
    if type(tree) is not list:
        return tree
    tag = tree[0]
    if tag not in _CONTAINERS:
        return leaf(tree)
    built = {} if built is None else built
    items = [fill(item, leaf, classes, built) if type(item) is list else item for item in tree[1]]
    if tag == LIST:
        return items
    if tag == TUPLE:
        return tuple(items)
    if tag == SAME:
        return built.setdefault(tree[2], *items)
    if tag == SPARSE:
        import torch

        return torch.sparse_coo_tensor(items[0], items[1], tree[2], check_invariants=True)
    cls = tree[3] and leaf(tree[3])
    if tag == DICT:
        plain = dict(zip([fill(key, leaf, classes, built) for key in tree[2]], items, strict=True))
        return cls(plain) if cls else plain
    signature = (tree[4], *tree[2])
    cls = cls or classes.get(signature) or named_tuple(*signature)
    return cls._make(items) if hasattr(cls, "_make") else cls(items)


def spelled_out(tree: Tree, known: dict[int, Tree]) -> Tree:
    """The tree with each repeated container in full, for walking it beside a value."""
    if type(tree) is not list or tree[0] not in _CONTAINERS:
        return tree
    items = [spelled_out(item, known) for item in tree[1]]
    return known.setdefault(tree[2], *items) if tree[0] == SAME else [tree[0], items, *tree[2:]]


def leaves(tree: Tree) -> Iterator[Tree]:
    if type(tree) is list:
        if tree[0] in _CONTAINERS:
            for item in tree[1]:
                yield from leaves(item)
        else:
            yield tree


def with_fields(cls: type, fields: dict[str, Any]) -> Any:
    """A sample of a dataclass. The batch's `__post_init__` has run, and must not run again."""
    made: Any = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made


@functools.lru_cache(256)
def named_tuple(name: str, *fields: str) -> type:
    return collections.namedtuple(name, fields, rename=True)
