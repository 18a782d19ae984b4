"""The leaves of a tree. Each only names a value, which travels another way.

A leaf travels as the list of its fields. Its `tag` is the last of them, and says which kind it is.
"""

from typing import Literal, NamedTuple, TypeAlias


class TensorLeaf(NamedTuple):
    """A tensor, found by its key. A result's leaf has only the key and the dtype."""

    key: str
    dtype: str  # torch's name for it
    is_parameter: bool = False
    requires_grad: bool = False
    shape: list[int] | None = None
    tag: str = "t"


class ArrayLeaf(NamedTuple):
    """A NumPy array, found by its key. A result's leaf has only the key."""

    key: str
    dtype: str = ""  # NumPy's name for it
    shape: list[int] | None = None
    is_fortran: bool = False  # its memory order
    tag: str = "a"


class RowLeaf(NamedTuple):
    """The sample's slice of a positional tensor or array."""

    key: str
    dtype: str | None  # torch's name for it; None for an array
    tag: str = "r"


class ItemLeaf(NamedTuple):
    """The sample's item of a positional list."""

    position: int  # among the sample's `Item.trees`
    tag: str = "i"


class ObjectLeaf(NamedTuple):
    """An object in the call's program, which all samples share."""

    position: int
    tag: str = "o"


class SampleObjectLeaf(NamedTuple):
    """An object in the sample's own pickle."""

    position: int
    tag: str = "q"


class LentLeaf(NamedTuple):
    """An object of the program that the sample holds too. It is emptied for the sample's state."""

    position: int  # in the memo of the program's pickle
    tag: str = "m"


class PartLeaf(NamedTuple):
    """A tree that is large enough to travel as a part."""

    part: int
    tag: str = "p"


class HandleLeaf(NamedTuple):
    """The value behind `fleet.share` or `fleet.per_worker`."""

    part: int
    tag: str = "h"


class FileLeaf(NamedTuple):
    """A read-only array that maps a file on this machine."""

    path: str
    inode: int
    offset: int
    dtype: str
    shape: list[int]
    order: Literal["C", "F"]
    tag: str = "f"


# The leaves that have a key, and so may have a gradient.
KeyedLeaf: TypeAlias = TensorLeaf | ArrayLeaf | RowLeaf
Leaf: TypeAlias = (
    KeyedLeaf
    | ItemLeaf
    | ObjectLeaf
    | SampleObjectLeaf
    | LentLeaf
    | PartLeaf
    | HandleLeaf
    | FileLeaf
)
