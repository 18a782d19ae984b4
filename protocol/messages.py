"""Every message between a trainer and a node.

On the wire a message is the codec's frames for ``[VERSION, kind, fields]``.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import codec
from .codec import Array
from .errors import ProtocolError, VersionError
from .sums import SumPiece

VERSION = 3

# How a unit failed.
RAISED = "raised"
CRASH = "crash"  # its worker died while it ran
NODE_CRASH = "node crash"  # its whole node died while it ran, again and again
TIMEOUT = "timeout"
# With these the unit is only the first that could not run, and skipping it would not help.
UNLOADABLE = "unloadable"  # loading raised, or never ended
LOAD_CRASH = "load crash"  # workers died outside any sample
GONE = "gone"  # its nodes went away again and again
OUTSIDE_SAMPLES = (UNLOADABLE, LOAD_CRASH, GONE)

# What a chunk waits for.
FOR_STARTING, FOR_A_WORKER, FOR_LOADING, FOR_A_SAMPLE = "starting", "worker", "loading", "sample"

NOWHERE = -1  # in place of an address


class Hello(NamedTuple):
    """Trainer to node. A trainer gets a Roster now and at every change; an onlooker gets one."""

    trainer: bool


class Roster(NamedTuple):
    """Node to trainer. `workers` is 0 while the node drains."""

    node: str
    workers: int
    python: str
    torch: str
    restricted: bool
    restarts: int
    report: dict[str, Any]


class Refused(NamedTuple):
    """Node to trainer: it has no room for that chunk. With no `id`, the session is over."""

    cause: str
    id: int = 0


class NodePlan(NamedTuple):
    """What a node must know of a request's plan. It is packed once, and read once."""

    units: int  # of the whole request
    block: int  # if not 0, groups are the leaves of a `SumTree` over the units
    marks: int  # for each unit
    sum_edges: list[int]  # as `sums.Sum` has them; none if no gradient is shared
    sum_wide: int
    retries: int
    skip: bool
    timeout: float  # or 0


class ChunkMessage(NamedTuple):
    """Units `start` to `stop` of a request. A unit is a sample, or a piece of its estimate.

    Whatever outlives a chunk is a part: code, shared tensors, a handle, the workers' plan. Parts
    and chunks have their ids from one series.
    """

    id: int
    request: int  # equal for the chunks of one request
    plan: bytes  # for `read_node_plan`
    start: int
    stop: int
    body: list[int]  # for the workers alone: a packed `tickets.ChunkBody`
    # The samples' inputs; or from a local trainer, the address and the size of each.
    inputs: list[Array]
    inputs_at: list[int]
    needs: list[int]  # the ids of parts
    parts: dict[int, Array]  # those of `needs` that the node lacks
    drops: list[int]  # parts that it may forget
    # The block for results: the bytes of its marks and rows, and all its bytes, with room for
    # records. A local trainer gives the addresses; otherwise the node finds room.
    rows_size: int
    results_size: int
    results_at: int
    sum_at: int
    cost: list[float]  # a `Cost`'s weight, seconds and squares
    omit: list[int]  # units that an earlier request skipped
    first: list[int]  # units to start before the others, each alone; with blocks, their starts
    together: int  # if not 0, a group's samples run at once, and there should be up to so many
    graphs: int  # if not 0, workers keep their graphs, and the node the inputs, under this part
    follows: int  # if not 0, the chunk whose inputs come first and whose groups to follow
    trace: bool  # the reply is to say when each group ran
    more: bool  # the request has more to send, and waits for a Begun


class Begun(NamedTuple):
    """Node to trainer: workers have started on the chunk, so the next one should be on its way."""

    id: int


class Awaited(NamedTuple):
    """Node to trainer, every second: what its oldest chunk waits for, and since when."""

    id: int
    seconds: float
    what: str
    unit: int


class UnitFailure(NamedTuple):
    """How a unit failed, and the text that says why."""

    unit: int
    how: str
    cause: str


class Rerun(NamedTuple):
    """Units that were lost with their worker, and ran again."""

    start: int
    stop: int
    cause: str


class GroupTime(NamedTuple):
    """When a worker ran a group, in seconds from the moment of the reply."""

    worker: int
    start: int
    stop: int
    began: float
    ended: float


class Reply(NamedTuple):
    """All of a chunk's results, or enough of them to say why it failed."""

    id: int
    results: list[Array]  # the block, unless it is the trainer's own
    recorded: int  # bytes of records in it, behind the rows
    records: list[Array]  # those that it had no room for
    sum: list[SumPiece]  # unless it lies in the trainer's own block
    failures: list[UnitFailure]  # those that no worker lived to record
    retries: list[Rerun]
    ran: int  # this and the next two are a `Timing`
    seconds: float
    squares: float
    held: float  # seconds from the chunk's arrival to this reply
    groups: list[GroupTime]  # only for a trace
    released: list[int]  # as in Drop


class Drop(NamedTuple):
    """News of what can be freed, when there is no chunk or reply to carry it.

    To a node: parts to forget. From a node: the parts and chunks that no worker touches any more.
    """

    ids: list[int]


class Cancel(NamedTuple):
    """Trainer to node: the chunk's reply is not wanted."""

    id: int


Message: TypeAlias = (
    Hello | Roster | Refused | ChunkMessage | Begun | Awaited | Reply | Drop | Cancel
)

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in typing.get_args(Message)}
_ARRAY_OF_THREE = 0x93
# The codec carries integers of any size, and the receiver computes with these in floats.
_MOST = 1 << 53
_OUT_OF_RANGE = "a message holds values of the wrong type or out of range"


def encode(message: Message, memory: codec.Memory | None = None) -> list[codec.Frame]:
    return codec.encode([VERSION, type(message).__name__, list(message)], memory)


def decode(
    frames: Sequence[Any], memory: codec.Memory | None = None, hollow: bool = False
) -> Message:
    """Either returns a message whose fields hold what they declare, or raises ProtocolError."""
    # Every version starts with these two bytes, so they are read before anything else is.
    start = bytes(memoryview(frames[0])[:2]) if frames else b""
    if len(start) < 2 or start[0] != _ARRAY_OF_THREE:
        raise ProtocolError("a message does not start with a protocol version")
    if start[1] != VERSION:
        raise VersionError(start[1], VERSION)
    _, name, values = codec.decode(frames, memory, hollow)
    kind = _KINDS.get(name) if type(name) is str else None
    if kind is None or not _are_fields_of(kind, values):
        raise ProtocolError("a message is of an unknown kind, or has the wrong fields")
    message: Message = kind._make(values)
    is_valid = _CHECKS.get(kind)
    if is_valid and not is_valid(message):
        raise ProtocolError(_OUT_OF_RANGE)
    return message


@functools.lru_cache(256)
def read_node_plan(packed: bytes) -> NodePlan:
    values = codec.decode([packed])
    if _are_fields_of(NodePlan, values):
        plan = NodePlan(*values)
        is_in_range = 0 < plan.units < _MOST and plan.block >= 0
        if is_in_range and plan.timeout >= 0 and _are_integers(plan.sum_edges):
            return plan
    raise ProtocolError(_OUT_OF_RANGE)


def _is_valid_chunk(chunk: ChunkMessage) -> bool:
    plan = read_node_plan(chunk.plan)
    marks = (chunk.stop - chunk.start) * plan.marks
    return (
        _are_integers([*chunk.inputs_at, *chunk.needs, *chunk.parts, *chunk.drops, *chunk.omit])
        and (not chunk.first or _is_an_order(chunk, plan.block or 1))
        and _are_bytes([*chunk.inputs, *chunk.parts.values()])
        and 0 <= chunk.start < chunk.stop <= plan.units
        and chunk.together >= 0
        and 0 < marks <= chunk.rows_size <= chunk.results_size < _MOST
        and list(map(type, chunk.cost)) == [float] * 3
        and _is_a_cost(*chunk.cost)
    )


def _is_an_order(chunk: ChunkMessage, block: int) -> bool:
    first, starts = chunk.first, range(chunk.start, chunk.stop, block)
    return _are_integers(first) and len({at for at in first if at in starts}) == len(first)


def _is_valid_reply(reply: Reply) -> bool:
    """Checks a reply, and turns its inner lists into named tuples."""
    for number in reply.recorded, reply.ran, reply.seconds, reply.squares, reply.held:
        if not 0 <= number < _MOST:
            return False
    arrays = reply.results + reply.records
    if reply.sum or reply.failures or reply.retries or reply.groups:
        _read_records(reply.sum, SumPiece)
        _read_records(reply.failures, UnitFailure)
        _read_records(reply.retries, Rerun)
        _read_records(reply.groups, GroupTime)
        arrays += [piece.data for piece in reply.sum]
    return _are_bytes(arrays) and _are_integers(reply.released)


_CHECKS: dict[type, Callable[[Any], bool]] = {
    ChunkMessage: _is_valid_chunk,
    Reply: _is_valid_reply,
    Roster: lambda roster: 0 <= roster.workers < _MOST and 0 <= roster.restarts < _MOST,
    Drop: lambda drop: _are_integers(drop.ids),
}


def _read_records(lists: list[Any], kind: Any) -> None:
    """Replaces each list with the named tuple that has travelled as it."""
    if not all(_are_fields_of(kind, values) for values in lists):
        raise ProtocolError(_OUT_OF_RANGE)
    lists[:] = map(kind._make, lists)


def _are_fields_of(kind: object, values: object) -> bool:
    return type(values) is list and list(map(type, values)) == _field_types(kind)


@functools.cache
def _field_types(kind: object) -> list[type]:
    hints = typing.get_type_hints(kind).values()
    return [np.ndarray if hint == Array else typing.get_origin(hint) or hint for hint in hints]


def _is_a_cost(weight: float, seconds: float, squares: float) -> bool:
    known = weight > 0 and 1 / _MOST < seconds / weight < _MOST
    return (known or weight == seconds == 0) and squares >= 0


def _are_integers(values: list[Any]) -> bool:
    return {int}.issuperset(map(type, values))


def _are_bytes(values: list[Any]) -> bool:
    for each in values:
        if type(each) is not np.ndarray or (each.ndim, each.dtype.char) != (1, "B"):
            return False
    return True
