"""Every message between a trainer and a node.

On the wire a message is the codec's frames for ``[VERSION, kind, fields]``.
"""

import dataclasses
import operator
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from . import codec
from .codec import Array
from .errors import ProtocolError, VersionError

VERSION = 2

# How a unit failed.
RAISED = "raised"
CRASH = "crash"  # its worker died while it ran
TIMEOUT = "timeout"
# With these the unit is only the first that could not run, and skipping it would not help.
UNLOADABLE = "unloadable"  # loading raised, or never ended
LOAD_CRASH = "load crash"  # workers died outside any sample
GONE = "gone"  # its nodes went away again and again
OUTSIDE_SAMPLES = (UNLOADABLE, LOAD_CRASH, GONE)

# What a chunk waits for.
FOR_STARTING, FOR_A_WORKER, FOR_LOADING, FOR_A_SAMPLE = "starting", "worker", "loading", "sample"

NOWHERE = -1  # in place of an address


@dataclass(frozen=True, slots=True)
class Hello:
    """Trainer to node. A trainer gets a Roster now and at every change; an onlooker gets one."""

    trainer: bool


@dataclass(frozen=True, slots=True)
class Roster:
    """Node to trainer. `workers` is 0 while the node drains."""

    node: str
    workers: int
    python: str
    torch: str
    restricted: bool
    restarts: int
    report: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Refused:
    """Node to trainer: it has no room for that chunk. With no `id`, the session is over."""

    cause: str
    id: int = 0


@dataclass(frozen=True, slots=True)
class Chunk:
    """Units `start` to `stop` of a request. A unit is a sample, or a piece of its estimate.

    Whatever outlives a chunk is a part: code, shared tensors, a handle, the request's description.
    Parts and chunks have their ids from one series.
    """

    id: int
    request: int
    start: int
    stop: int
    body: list[int]  # for the workers alone; see `work`
    inputs: list[Array]
    needs: list[int]
    parts: dict[int, Array]  # those of `needs` that the node lacks
    drops: list[int]  # parts that it may forget
    # The block for results: the marks of a unit, the bytes of marks and rows, and all its bytes,
    # with room for records. A local trainer gives the addresses; otherwise the node finds room.
    marks: int
    rows_size: int
    results_size: int
    results_at: int
    sum_at: int
    sum_edges: list[int]  # as `sums.Sum` has them; none if no gradient is shared
    sum_wide: int
    cost: list[float]  # the numbers of a `Cost`
    omit: list[int]  # units that an earlier request skipped
    retries: int
    skip: bool
    timeout: float  # or 0
    block: int  # if not 0, groups are the leaves of a `SumTree` over `units`
    units: int
    graphs: int  # if not 0, workers keep their graphs, and the node the inputs, under this part
    follows: int  # if not 0, the chunk whose inputs come first and whose groups to follow
    trace: bool
    more: bool  # the request has more to send, and waits for a Begun
    together: int = 0  # if not 0, a group's samples run at once, and there should be up to so many


@dataclass(frozen=True, slots=True)
class Begun:
    """Node to trainer: workers have started on the chunk, so the next one should be on its way."""

    id: int


@dataclass(frozen=True, slots=True)
class Awaited:
    """Node to trainer, every second: what its oldest chunk waits for, and since when."""

    id: int
    seconds: float
    what: str
    unit: int


@dataclass(frozen=True, slots=True)
class Reply:
    """All of a chunk's results, or enough of them to say why it failed."""

    id: int
    results: list[Array]  # the block, unless it is the trainer's own
    recorded: int  # bytes of records in it, behind the rows
    records: list[Array]  # those that it had no room for
    sum: list[list[Any]]  # `Sum.pieces`, unless it lies in the trainer's own block
    failures: list[list[Any]]  # [unit, how, cause], of those that no worker lived to record
    retries: list[list[Any]]  # [start, stop, cause]
    ran: int
    seconds: float  # the sum of the units' running times
    squares: float
    held: float  # seconds from the chunk's arrival to this reply
    groups: list[list[Any]]  # for a trace: [worker, start, stop, began, ended], from this moment
    released: list[int] = field(default_factory=list)  # as in Drop


@dataclass(frozen=True, slots=True)
class Drop:
    """When no chunk or reply is there to carry the news.

    To a node: parts to forget. From a node: the parts and chunks that no worker touches any more.
    """

    ids: list[int]


@dataclass(frozen=True, slots=True)
class Cancel:
    """The chunk's reply is not wanted."""

    id: int


Message: TypeAlias = Hello | Roster | Refused | Chunk | Begun | Awaited | Reply | Drop | Cancel

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in typing.get_args(Message)}
_TYPES = {
    kind: [typing.get_origin(each.type) or each.type for each in dataclasses.fields(kind)]
    for kind in _KINDS.values()
}
_GETTERS = {kind: operator.attrgetter(*kind.__match_args__) for kind in _KINDS.values()}
_ARRAY_OF_THREE = 0x93
# The codec carries integers of any size, and the receiver computes with these in floats.
_MOST = 1 << 53


def encode(message: Message, memory: codec.Memory | None = None) -> list[codec.Frame]:
    kind = type(message)
    values = _GETTERS[kind](message)
    fields = list(values) if len(_TYPES[kind]) > 1 else [values]
    return codec.encode([VERSION, kind.__name__, fields], memory)


def decode(
    frames: Sequence[Any], memory: codec.Memory | None = None, hollow: bool = False
) -> Message:
    # Every version starts with these two bytes, so they are read before anything else is.
    start = bytes(memoryview(frames[0])[:2]) if frames else b""
    if len(start) < 2 or start[0] != _ARRAY_OF_THREE:
        raise ProtocolError("a message does not start with a protocol version")
    if start[1] != VERSION:
        raise VersionError(start[1], VERSION)
    _, name, values = codec.decode(frames, memory, hollow)
    kind = _KINDS.get(name) if type(name) is str else None
    if kind is None or types_of(values) != _TYPES[kind]:
        raise ProtocolError("a message is of an unknown kind, or has the wrong fields")
    message: Message = kind(*values)
    if not _holds_what_it_declares(message):
        raise ProtocolError(f"a {name} message holds values of the wrong type or out of range")
    return message


def types_of(values: Any) -> list[type] | None:
    return list(map(type, values)) if type(values) is list else None


def _holds_what_it_declares(message: Message) -> bool:
    if type(message) is Chunk:
        ids = *message.needs, *message.parts, *message.drops, *message.omit, *message.sum_edges
        marks = (message.stop - message.start) * message.marks
        return (
            _all_are(int, ids)
            and _are_bytes([*message.inputs, *message.parts.values()])
            and 0 <= message.start < message.stop <= message.units < _MOST
            and 0 < marks <= message.rows_size <= message.results_size < _MOST
            and min(message.block, message.together) >= 0 <= message.timeout
            and types_of(message.cost) == [float] * 3
            and _is_a_cost(*message.cost)
        )
    if type(message) is Reply:
        numbers = message.recorded, message.ran, message.seconds, message.squares, message.held
        return (
            all(types_of(each) == [int, np.ndarray] for each in message.sum)
            and _are_bytes([*message.results, *message.records, *(each[1] for each in message.sum)])
            and _all_are(int, message.released)
            and all(0 <= number < _MOST for number in numbers)
            and all(types_of(each) == [int, str, str] for each in message.failures)
            and all(types_of(each) == [int, int, str] for each in message.retries)
            and all(types_of(each) == [int] * 3 + [float] * 2 for each in message.groups)
        )
    if type(message) is Roster:
        return 0 <= message.workers < _MOST and 0 <= message.restarts < _MOST
    return type(message) is not Drop or _all_are(int, message.ids)


def _is_a_cost(weight: float, seconds: float, squares: float) -> bool:
    known = weight > 0 and 1 / _MOST < seconds / weight < _MOST
    return (known or weight == seconds == 0) and squares >= 0


def _all_are(kind: type, values: Sequence[Any]) -> bool:
    return {kind}.issuperset(map(type, values))


def _are_bytes(values: list[Any]) -> bool:
    return all(
        type(each) is np.ndarray and (each.ndim, each.dtype.char) == (1, "B") for each in values
    )
