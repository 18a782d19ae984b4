"""Describes nested Python values as trees that msgpack can carry.

A tree is a scalar, a container of more trees, or a leaf. A leaf only names its value, so the same
tree serves while the numbers travel another way. Containers and leaves travel as the lists of their
fields, and `read` turns those back.
"""

import collections
import functools
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .codec import PLAIN_KINDS
from .leaves import Leaf

MAX_DEPTH = 100
SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes}
    | {kind for kind in np.sctypeDict.values() if np.dtype(kind).kind in "biufcMm"}
)
# A container's `number` lets a `RepeatNode` refer to it. This one is for any that none does.
UNNUMBERED = -1


class ListNode(NamedTuple):
    """A list."""

    items: list["Tree"]
    number: int = UNNUMBERED
    tag: str = "l"


class TupleNode(NamedTuple):
    """A plain tuple."""

    items: list["Tree"]
    number: int = UNNUMBERED
    tag: str = "u"


class DictNode(NamedTuple):
    """A mapping, or a dataclass. `items` are its values."""

    items: list["Tree"]
    keys: list["Tree"]
    maker: Leaf | None = None  # it takes a dict, and makes the mapping of the user's class
    number: int = UNNUMBERED
    tag: str = "d"


class NamedTupleNode(NamedTuple):
    """A named tuple. Without a `maker`, which is its class, one is made from the names."""

    items: list["Tree"]
    fields: list[str]
    name: str
    maker: Leaf | None = None
    number: int = UNNUMBERED
    tag: str = "n"


class SparseNode(NamedTuple):
    """A sparse tensor. `items` are its indices and its values."""

    items: list["Tree"]
    shape: list[int]
    number: int = UNNUMBERED
    tag: str = "s"


class RepeatNode(NamedTuple):
    """The same object as the container with that number, which stands earlier in the tree."""

    number: int
    tag: str = "="


Container: TypeAlias = ListNode | TupleNode | DictNode | NamedTupleNode | SparseNode
Scalar: TypeAlias = bool | int | float | complex | str | bytes | np.generic | None
Tree: TypeAlias = Scalar | Leaf | Container | RepeatNode
_Branch: TypeAlias = Container | RepeatNode

_KINDS = {
    kind._field_defaults["tag"]: kind
    for kind in (*typing.get_args(Leaf), *typing.get_args(Container), RepeatNode)
}
_CONTAINERS = frozenset(typing.get_args(Container))


class TooDeep(ValueError):
    """A value has too many levels to be described."""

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
    value: object,
    leaf: Callable[[Any], Tree],
    kind: Callable[[type], Leaf | None] | None = None,
    scalars: frozenset[type] = SCALARS,
) -> Tree:
    """Describes `value`. `leaf` describes whatever is neither one of `scalars` nor a container.

    `kind` describes a named tuple's class. Without it no class can travel, so subclasses of the
    containers are taken as the containers that they are.
    """
    if type(value) in scalars:
        return typing.cast(Scalar, value)
    if not isinstance(value, (list, tuple, dict)):
        return leaf(value)
    return _Lifter(leaf, kind).container(value, scalars, 0)


class _Lifter:
    """Describes the containers of one value, and numbers them to find those that it repeats."""

    def __init__(
        self, leaf: Callable[[Any], Tree], kind: Callable[[type], Leaf | None] | None
    ) -> None:
        self._leaf, self._kind = leaf, kind
        self._numbers: dict[int, int] = {}  # by id
        self._met: list[object] = []  # kept alive, so that no other object takes their ids
        self._open: set[int] = set()  # the numbers of those being described

    def container(self, value: Any, scalars: frozenset[type], depth: int) -> Tree:
        cls, fields = type(value), fields_of(value)
        if self._kind and not fields and cls not in (list, tuple, dict):
            return self._leaf(value)
        number = self._numbers.get(id(value))
        if depth >= MAX_DEPTH or number in self._open:
            raise TooDeep
        if number is not None:
            return RepeatNode(number)
        if cls is tuple and scalars.issuperset(map(type, value)):
            return TupleNode(list(value))
        number = self._numbers[id(value)] = len(self._met)
        self._met.append(value)
        self._open.add(number)
        node: Container
        if isinstance(value, dict):
            items = self._each(value.values(), scalars, depth)
            node = DictNode(items, self._each(value, SCALARS, depth), None, number)
        elif fields:
            items = self._each(value, scalars, depth)
            maker = self._kind(cls) if self._kind else None
            node = NamedTupleNode(items, list(fields), cls.__name__, maker, number)
        elif isinstance(value, list):
            node = ListNode(self._each(value, scalars, depth), number)
        else:
            node = TupleNode(self._each(value, scalars, depth), number)
        self._open.remove(number)
        return node

    def _each(self, items: Collection[Any], scalars: frozenset[type], depth: int) -> list[Tree]:
        if scalars.issuperset(map(type, items)):
            return list(items)
        trees: list[Tree] = []
        for item in items:
            if type(item) in scalars:
                trees.append(item)
            elif isinstance(item, (list, tuple, dict)):
                trees.append(self.container(item, scalars, depth + 1))
            else:
                trees.append(self._leaf(item))
        return trees


def read(fields: object) -> Any:
    """The tree that has travelled as those lists. A malformed one raises."""
    if not isinstance(fields, (list, tuple)):
        return fields
    kind = _KINDS[fields[-1]]
    node: Any = kind._make(fields)
    if kind not in _CONTAINERS:
        return node
    node.items[:] = read_each(node.items)
    if kind is DictNode:
        node.keys[:] = read_each(node.keys)
    return node._replace(maker=read(node.maker)) if getattr(node, "maker", None) else node


def read_each(items: list[Any]) -> list[Tree]:
    return list(map(read, items)) if list in map(type, items) else items


def fill(
    tree: Tree,
    leaf: Callable[[Any], Any],
    classes: Mapping[tuple[str, ...], type] = {},
    built: dict[int, Any] | None = None,
) -> Any:
    """Builds the value that a tree describes. `leaf` gives the value of each leaf.

    `classes` has named tuples by their name and fields. `built` has the containers built so far.
    """
    if not isinstance(tree, tuple):
        return tree
    if not isinstance(tree, _Branch):
        return leaf(tree)
    built = {} if built is None else built
    if isinstance(tree, RepeatNode):
        return built[tree.number]
    items: list[Any] = [
        fill(item, leaf, classes, built) if isinstance(item, tuple) else item for item in tree.items
    ]
    value = built[tree.number] = assemble(tree, items, leaf, classes, built)
    return value


def assemble(
    tree: Container,
    items: list[Any],
    leaf: Callable[[Any], Any],
    classes: Mapping[tuple[str, ...], type] = {},
    built: dict[int, Any] | None = None,
) -> Any:
    """The container that a node describes, around items that have been built."""
    value: Any
    if isinstance(tree, ListNode):
        value = items
    elif isinstance(tree, TupleNode):
        value = tuple(items)
    elif isinstance(tree, DictNode):
        keys = [fill(key, leaf, classes, built) for key in tree.keys]
        value = dict(zip(keys, items, strict=True))
        value = leaf(tree.maker)(value) if tree.maker else value
    elif isinstance(tree, NamedTupleNode):
        names = (tree.name, *tree.fields)
        cls = leaf(tree.maker) if tree.maker else classes.get(names) or named_tuple(*names)
        value = getattr(cls, "_make", cls)(items)
    else:
        import torch

        # Not as the argument `check_invariants`, with which torch 2.11 warns that checks are off.
        with torch.sparse.check_sparse_tensor_invariants():
            value = torch.sparse_coo_tensor(items[0], items[1], tree.shape)
    return value


def spelled_out(tree: Tree, known: dict[int, Tree]) -> Tree:
    """The tree with each repeated container in full, for walking it beside a value."""
    if isinstance(tree, RepeatNode):
        return known[tree.number]
    if not isinstance(tree, Container):
        return tree
    whole = known[tree.number] = tree._replace(
        items=[spelled_out(item, known) for item in tree.items]
    )
    return whole


def leaves(tree: Tree) -> Iterator[Any]:
    """The tree's leaves in order, but for those in a dict's keys and in repeated containers."""
    if isinstance(tree, Container):
        for item in tree.items:
            yield from leaves(item)
    elif isinstance(tree, tuple) and not isinstance(tree, RepeatNode):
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
