"""What a trainer tells the workers, through a node that reads none of it, and what they answer.

Every tensor has a key, and a gradient has the key of its tensor. The keys are ``r0``, ``r1``...
for tensors that are split into rows, ``s0``... within one sample's items, ``w0``... for shared
tensors and ``o0``... within one sample's output.

A derivative is the same call at a higher `order`: the request that differentiates the results of
order n - 1 takes one cotangent for each of them, keyed by `cotangent_key`, and returns gradients
for all the inputs and cotangents that came before.
"""

import math
import platform
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .codec import Array
from .machine.memory import aligned
from .trees import Tree

LOSS, LAYER, TASK = "loss", "layer", "task"
AUTOGRAD, RETURNED, VJP, FINITE, SPSA = "autograd", "returned", "vjp", "finite", "spsa"

IMPORT_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"

VALUE = "o0"  # a loss's only output

# A failure's text that ends with this and `versions()` gets the trainer's versions too.
WORKER_HAS = "The worker has"

# Leaves of a call's arguments and keywords, beside those in `trees`.
ROW = "r"  # [ROW, key, dtype or None]: the sample's slice of a tensor or an array
ITEM = "i"  # [ITEM, position]: the sample's item of a list
PART = "p"  # [PART, id]: a tree large enough to travel as a part
HANDLE = "h"  # [HANDLE, id]
LENT = "m"  # [LENT, position in the memo]: an object of the program, emptied for a sample's state
FILE = "f"  # [FILE, path, inode, offset, dtype, shape, order]: an array that maps a local file

Form: TypeAlias = list[Any]  # [key, NumPy's name for the dtype, shape]
# Shared tensors lie in parts called bundles. [position of the bundle, offset, dtype, shape]
Places: TypeAlias = dict[str, list[Any]]


def cotangent_key(order: int, key: str) -> str:
    return f"{order}:{key}"


class CallSpec(NamedTuple):
    """What all the requests of a call have in common, but for the values of its tensors."""

    kind: str
    fn: Tree  # "module:name", or an object of the program
    vjp: Tree
    arguments: list[Tree]  # the positional arguments of every sample
    keywords: dict[str, Tree]
    program: int | None  # the part with the pickled objects
    handles: list[int]
    trainable: list[str]  # the keys of rows and shared tensors that want a gradient
    # Shared tensors with a history, which backward must not enter unless a sample used them.
    computed: list[str]
    numpy: bool
    timeout: float | None
    skip: bool
    source: str  # where gradients come from
    argnums: int | Sequence[int]
    eps: float | None
    draws: int
    dtype: str  # for a result that is a plain number
    settings: list[Any]
    has_aux: bool
    check_finite: bool


TOGETHER, COMPARE = 1, 2  # the second: a ticket's first group is also held against samples alone
GROUP_BYTES = 128 << 20  # what the tensors of samples that run together should add up to


class Tally(NamedTuple):
    """How a ticket's samples ran under `vectorize`."""

    together: int
    alone: int  # but for those that had no other beside them
    cause: str
    differs: bool  # a comparison failed
    bytes: int  # for one sample of a group
    seconds: float  # likewise


class RequestSpec(NamedTuple):
    """The rest of a description. It is a part, so a worker prepares for it once."""

    order: int
    eager: bool  # order 0 also returns the gradients for a cotangent of 1
    keep: bool  # the worker keeps each sample's graph for a later request
    pieces: int  # each sample's evaluations are spread over this many units
    # For the call's inputs, then each order's cotangents. A chunk's inputs are, for each of them,
    # its rows; then, if it has records, their offsets and their bytes.
    input_rows: list[list[Form]]
    input_records: list[bool]
    places: list[Places]
    rows: list[Form]  # of results
    output: Tree  # the tree of a layer's output that fits those rows
    summed: list[Form]  # the tensors of the `Sum`
    vectorize: int = 0  # or TOGETHER, or COMPARE


# A chunk's body is what changes from call to call: the part with the CallSpec and the RequestSpec,
# the seed, the offset of its samples' indices, the part that graphs are kept under or 0, and the
# bundles of each of the `places`.


class Constant(NamedTuple):
    """The part behind a handle: a shared value, or a factory that each worker calls once."""

    tree: Tree
    program: int | None
    handles: list[int]
    places: Places
    bundles: list[int]
    factory: bool
    initializer: bool  # a factory with no value; its tree may be the name of a module


class Item(NamedTuple):
    """One sample's record among a chunk's inputs."""

    arrays: dict[str, Array]
    trees: list[Tree] = []  # noqa: RUF012
    pickled: bytes | None = None
    trainable: list[str] = []  # noqa: RUF012


# A unit has one mark for itself, then one for each row. All start at 0, and a row without its mark
# reads as zero.
DONE, OMITTED = 1, 2
WRITTEN, ATTACHED = 1, 2
SINGLE, DOUBLE = 4, 8  # a loss was a tensor of that precision

# Any other result is a record, [unit, {field: value}], with these fields.
OUTPUT = "output"  # [tree, arrays by key, the keys that depend on a trainable input]
AUX = "aux"  # [tree, arrays by key]
GRADIENTS = "gradients"  # arrays by key, for the sample's own tensors
SPARSE_GRADIENTS = "sparse"  # [indices, values] by key, for shared tensors
REACHED = "reached"  # those of `CallSpec.computed` that the output depends on
REDONE = "redone"  # by key, the differentiable outputs that a derivative had to compute again
BUFFERS = "buffers"  # what sample 0 left: [key, array], or [[module, name], array] if rebound
DIFFERENCES = "differences"  # [warnings by topic, the keys of the items' arrays that fn wrote to]
FAILURE = "failure"  # [how, text]; if a warning was raised, `how` goes on with its classes
ERROR_TYPE = "error type"  # beside a failure: the qualified name of what was raised
LOGS = "logs"  # the attributes of each `logging.LogRecord`, as text and numbers
TALLY = "tally"
WARNINGS = "warnings"  # [its classes, text, file, line] for each


class Rows:
    """Where marks and rows lie in the block for the results of `count` units."""

    def __init__(self, forms: list[Form], count: int) -> None:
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


def sum_layout(summed: list[Form]) -> tuple[list[int], int]:
    """The `edges` and `wide` of a `Sum`."""
    edges, wide = [0], 0
    for _, name, shape in summed:
        edges.append(edges[-1] + math.prod(shape) * int(name[2:]))
        wide += name[1:] in ("f8", "c16")
    return edges, wide


def versions() -> str:
    return f"Python {platform.python_version()} and torch {sys.modules['torch'].__version__}"
