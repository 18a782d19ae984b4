"""What the payloads of a call hold: its description, a chunk's samples, and their results.

Every tensor has a key, and a gradient has the key of its tensor. The keys are ``r0``, ``r1``...
for tensors that are split into rows, ``s0``... within one sample's items, ``w0``... for shared
tensors and ``o0``... within one sample's output.

A derivative is the same call at a higher `order`: the trip that differentiates the results of
order n - 1 takes one cotangent for each of them, keyed by `cotangent_key`, and returns
gradients for all the inputs and cotangents that came before.
"""

import dataclasses
import operator
import platform
import sys
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .codec import Array
from .errors import ProtocolError
from .trees import Tree

LOSS, LAYER, TASK = "loss", "layer", "task"
AUTOGRAD, RETURNED, VJP, FINITE, SPSA = "autograd", "returned", "vjp", "finite", "spsa"

IMPORT_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"

VALUE = "o0"  # a loss's only output

# How a sample failed, beside the faults in `messages`.
RAISED = "raised"
UNLOADABLE = "unloadable"  # no sample can run, so skipping this one would not help
# A failure's text that ends with this and `versions()` gets the trainer's versions too.
WORKER_HAS = "The worker has"


def cotangent_key(order: int, key: str) -> str:
    return f"{order}:{key}"


@dataclass(slots=True)
class Call:
    """What all the samples of one trip have in common."""

    kind: str
    fn: Tree  # "module:name", or an object of the program
    arguments: list[Tree]  # the positional arguments of every sample; see `Samples`
    keywords: dict[str, Tree]
    program: int | None  # the part with the pickled objects
    shared: dict[str, int]  # the part of each shared tensor, by key
    handles: list[int]
    trainable: list[str]  # the keys of rows and shared tensors that want a gradient
    numpy: bool
    timeout: float | None
    skip: bool
    source: str  # where gradients come from
    settings: dict[str, Any]  # argnums, vjp, eps, draws; stack; the dtype for a plain number
    modes: list[Any]  # torch's grad mode, default dtype, determinism and anomaly mode
    place: list[str] | None  # a local trainer's working folder, then its import path
    # Shared tensors with a history, which backward must not enter unless a sample used them.
    doubtful: list[str]
    order: int = 0
    cotangents: dict[str, int] = field(default_factory=dict)  # the part of each shared one
    eager: bool = False  # order 0 also returns the gradients for a cotangent of 1
    keep: bool = False  # the worker keeps each sample's graph for a later trip
    origin: int = 0  # the call whose kept graphs this trip may use
    pieces: int = 1  # each sample's evaluations are spread over this many units of work


# Leaves of `Call.arguments` and `Call.keywords`, beside those in `trees`.
ROW = "r"  # [ROW, key, dtype or None]: the sample's slice of a tensor or an array
ITEM = "i"  # [ITEM, position]: the sample's item of a list
PART = "p"  # [PART, id]: a tree large enough to travel as a part
HANDLE = "h"  # [HANDLE, id]


def is_dense_loss(call: Call) -> bool:
    """Whether it is a loss's only trip, over dense tensors, with nothing to watch in a sample."""
    return (
        call.kind == LOSS
        and call.source in (AUTOGRAD, RETURNED)
        and not (call.order or call.keep or call.skip or call.shared)
        and (call.eager or not call.trainable)
        and call.timeout is None
        and all(tree[0] == ROW and tree[2] for tree in call.arguments)
    )


@dataclass(slots=True)
class Constant:
    """The part behind a handle: a shared value, or a factory that each worker calls once."""

    tree: Tree
    program: int | None
    shared: dict[str, int]
    handles: list[int]
    factory: bool


@dataclass(slots=True)
class Samples:
    """A chunk's body: units `start` to `stop`, but for those in `omit`.

    `rows`, `singles` and `items` have one entry a sample. `rows` holds the tensors that every
    sample has in the same shape, and `singles` the others. An entry of `items` is ``[trees,
    pickled objects, trainable keys]``. A chunk that runs where its graphs are kept has cotangents
    alone.
    """

    start: int
    stop: int
    omit: list[int]
    seed: int
    group: int  # how many samples may share a backward pass
    rows: dict[str, Array]
    singles: list[dict[str, Array]] | None
    items: list[list[Any]] | None
    space: list[int] | None  # offset and size of the shared memory that the reply may fill
    claim: int = 0  # if set, `space` is a `Table` from which to take this many samples at a time


@dataclass(slots=True)
class Results:
    """A reply's body. Positions count from the chunk's start."""

    # Outputs, or gradients. A row that a sample did not fill is zero.
    rows: dict[str, Array] = field(default_factory=dict)
    singles: dict[int, dict[str, Array]] = field(default_factory=dict)
    # Gradients of shared tensors, summed over the chunk; a sparse one is [indices, values].
    sums: dict[str, Any] = field(default_factory=dict)
    # For each sample, the tree of its output; for a loss, its value.
    outputs: list[Tree] = field(default_factory=list)
    # The dtypes of the losses that were tensors.
    dtypes: list[str] = field(default_factory=list)
    # For each differentiable output, the positions where it depends on a trainable input.
    attached: dict[str, list[int]] = field(default_factory=dict)
    # Those of `Call.doubtful` that an output depends on; or those with gradients in a table.
    reached: list[str] = field(default_factory=list)
    # The differentiable outputs of each sample that a derivative had to run again.
    redone: dict[int, dict[str, Array]] = field(default_factory=dict)
    # What sample 0 left in shared buffers: [key, array], or [[module, name], array] if rebound.
    buffers: list[list[Any]] = field(default_factory=list)
    failures: list[list[Any]] = field(default_factory=list)  # [unit, how, text]
    warnings: list[list[Any]] = field(default_factory=list)  # [its classes, text, file, line]
    kept: bool = False
    # The sum of the units' running times, and of their squares.
    seconds: float = 0.0
    squares: float = 0.0


Record = TypeVar("Record", Call, Constant, Samples, Results)

_GETTERS = {
    kind: operator.attrgetter(*(entry.name for entry in dataclasses.fields(kind)))
    for kind in (Call, Constant, Samples, Results)
}


def as_list(record: Record) -> list[Any]:
    return list(_GETTERS[type(record)](record))


def read_results(values: Any) -> Results:
    """Checks what the trainer's engine relies on. Arrays are checked where they are used."""
    results = from_list(Results, values)
    if list(map(type, values)) != _RESULT_TYPES or not (
        all(_types(entry) == [int, str, str] for entry in results.failures)
        and all(_types(entry) == [str, str, str, int] for entry in results.warnings)
    ):
        raise ProtocolError("a reply holds values of the wrong type")
    return results


def _types(entry: Any) -> list[type] | None:
    return list(map(type, entry)) if type(entry) is list else None


_RESULT_TYPES = _types(as_list(Results()))


def from_list(kind: type[Record], values: Any) -> Record:
    if type(values) is not list or len(values) != len(kind.__match_args__):
        raise ProtocolError(f"a payload does not hold the fields of {kind.__name__}")
    return kind(*values)


def versions() -> str:
    return f"Python {platform.python_version()} and torch {sys.modules['torch'].__version__}"
