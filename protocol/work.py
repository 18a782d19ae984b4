"""What differs from sample to sample: its items, and the results that a worker writes for it.

A result of a known size lies in the unit's rows, and marks say which rows were written. Any other
result is a record. A node passes all of this on unopened, but for a unit's own mark.
"""

import math
import platform
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from . import trees
from .codec import Array
from .machine.memory import aligned
from .plans import Form
from .trees import Tree

# A failure's text that ends with this and `versions()` gets the trainer's versions too.
WORKER_HAS = "The worker has"
# `check` reports a failure with this text, and does not raise it.
NEEDS_NUMBA = (
    "compile=True needs numba on the workers' machines. Install it there with "
    "pip install 'lossfleet[compile]'."
)


class Item(NamedTuple):
    """One sample's record among a chunk's inputs: its share of the positional lists."""

    arrays: dict[str, Array]
    trees: Sequence[Tree] = ()  # one for each list; or beside a vjp's cotangents, a RETURNED_TREE
    pickled: bytes | None = None  # the objects that its `SampleObjectLeaf`s name
    trainable: Sequence[str] = ()  # the keys of its tensors that want a gradient

    @classmethod
    def read(cls, fields: list[Any]) -> Self:
        """The item that has travelled as that list."""
        arrays, item_trees, pickled, trainable = fields
        return cls(arrays, trees.read_each(item_trees), pickled, trainable)


# A unit has one mark for itself, then one for each row. All start at 0, and a row without its mark
# reads as zero.
DONE, OMITTED = 1, 2  # the values of a unit's own mark
# The bits of a row's mark.
WRITTEN = 1
ATTACHED = 2  # the row depends on a trainable input
SINGLE, DOUBLE = 4, 8  # a loss was a tensor of that precision

# A record is [unit, {name: value}]. These are the names, each with what its value is.
OUTPUT = "output"  # an `OutputRecord`
AUX = "aux"  # an `AuxRecord`
GRADIENTS = "gradients"  # arrays by key, for the sample's own tensors
SPARSE_GRADIENTS = "sparse"  # a `SparseGradient` by key, for shared tensors
REACHED = "reached"  # those keys of `CallPlan.computed` that the output depends on
REDONE = "redone"  # by key, the differentiable outputs that a derivative had to compute again
RETURNED_TREE = "returned"  # for a vjp: the tree of exactly what fn returned, with OUTPUT's keys
BUFFERS = "buffers"  # a `ChangedBuffer` for each that sample 0 changed
DIFFERENCES = "differences"  # a `Differences`
FAILURE = "failure"  # a `FailureRecord`
LOGS = "logs"  # the attributes of each `logging.LogRecord`, as text and numbers
SLOW_IMPORTS = "imports"  # the names of modules that the worker took long to import
NOT_REPLAYED = "not replayed"  # a `NotReplayed`
TALLY = "tally"  # a `Tally`
WARNINGS = "warnings"  # a `CaughtWarning` for each


class OutputRecord(NamedTuple):
    """What fn returned for a task, or for a layer whose output does not fit the rows."""

    tree: Tree
    arrays: dict[str, Array]
    attached: list[str]  # the keys of the arrays that depend on a trainable input


class AuxRecord(NamedTuple):
    """What fn returned beside its result, with ``has_aux=True``."""

    tree: Tree
    arrays: dict[str, Array]


class SparseGradient(NamedTuple):
    """One sample's gradient of a shared tensor, in coordinate form."""

    indices: Array
    values: Array


class ChangedBuffer(NamedTuple):
    """The new contents of a shared buffer that fn wrote into, or that it replaced in a module."""

    array: Array
    key: str = ""  # of one that was written into
    module: int = -1  # for one that was replaced: the position among the program's modules
    name: str = ""  # and its name there


class Differences(NamedTuple):
    """What one sample did that the plain loop would have kept, and a worker loses."""

    warnings: dict[str, str]  # their texts, by topic
    written: list[str]  # the keys of the items' arrays that fn wrote into
    read: Sequence[str] = ()  # the keys of the inputs whose `.grad` fn read, and found None
    # The key of each input that fn differentiated by, with that of another that the value used.
    derivatives: Sequence[tuple[str, str]] = ()


class FailureRecord(NamedTuple):
    """Why a unit failed."""

    how: str  # one of the ways in `messages`; for a raised warning, its classes follow
    text: str
    error_type: str | None  # the qualified name of what was raised


class CaughtWarning(NamedTuple):
    """A warning of fn's, for the trainer to repeat."""

    ancestry: str  # the names of its class and of that one's bases
    text: str
    file: str
    line: int


class Tally(NamedTuple):
    """How a ticket's samples ran under `vectorize`."""

    together: int
    alone: int  # not counting those that had no other to run with
    cause: str
    differs: bool  # a comparison failed
    bytes: int  # for one sample of a group
    seconds: float  # for one sample of a group


# Why a sample ran as it is under `compile`.
NEW = "new"  # its worker had not met its key before this chunk
WAITING = "waiting"  # its tape is yet to be recorded
COMPARED = "compared"  # a replay was held against it
SLOWER = "slower"  # its tape was dropped for being slow
REFUSED = "refused"  # it can have no tape
UNIQUE = "unique"  # only in `check`'s trial: its tape was recorded on it, and has fitted no other


class NotReplayed(NamedTuple):
    """The samples of a ticket that succeeded under `compile`, but not by a replay."""

    counts: dict[str, int]  # by reason
    cause: str  # of those that were refused
    differs: bool  # a comparison failed, and `cause` says how


class Rows:
    """Where marks and rows lie in the block for the results of `count` units."""

    def __init__(self, forms: Sequence[Form], count: int) -> None:
        self.count, self.marks = count, 1 + len(forms)  # marks for each unit
        self.size, self._places = aligned(count * self.marks), []
        for key, name, shape in forms:
            dtype = np.dtype(name)
            self._places.append((key, (count, *shape), dtype, self.size))
            self.size += aligned(count * math.prod(shape) * dtype.itemsize)

    def views(self, memory: Any, at: int = 0) -> dict[str, Array]:
        return {
            key: np.ndarray(shape, dtype, memory, at + offset)
            for key, shape, dtype, offset in self._places
        }


def sum_layout(summed: Sequence[Form]) -> tuple[list[int], int]:
    """The `edges` and `wide` of a `Sum`."""
    edges, wide = [0], 0
    for _, name, shape in summed:
        edges.append(edges[-1] + math.prod(shape) * int(name[2:]))
        wide += name[1:] in ("f8", "c16")
    return edges, wide


def versions() -> str:
    return f"Python {platform.python_version()} and torch {sys.modules['torch'].__version__}"
