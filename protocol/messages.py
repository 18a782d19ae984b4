"""Every message between trainers, nodes, supervisors and workers.

On the wire a message is the codec's frames for ``[VERSION, kind, fields]``. A payload is the
codec's frames for another value: a node passes it on unopened.
"""

import dataclasses
import operator
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from . import codec
from .errors import ProtocolError, VersionError

VERSION = 1

Payload: TypeAlias = list[codec.Frame]

# Why a chunk was lost.
CRASH = "crash"  # its worker died while it ran
TIMEOUT = "timeout"  # a sample outlasted its deadline
GONE = "gone"  # its worker or node went away, and the chunk had no part in that

NO_SAMPLE = -1
SEVERAL_SAMPLES = -2  # a group's backward pass, in which none can be blamed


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
    """Node to trainer, or worker to its owner: the last message could not be read."""

    cause: str


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some samples of a call.

    Whatever outlives a chunk is a part: code, a shared tensor, a handle, the call's description.
    `parts` holds those of `needs` that the receiver lacks, and `drops` those that it may forget.
    `worker` asks a node for one worker in particular. A node sets `session` to tell its trainers
    apart.
    """

    id: int
    call: int
    needs: list[int]
    parts: dict[int, Payload]
    drops: list[int]
    body: Payload
    worker: int = 0
    session: int = 0


@dataclass(frozen=True, slots=True)
class Drop:
    """Parts to forget, when no chunk is there to carry the news."""

    parts: list[int]
    session: int = 0


@dataclass(frozen=True, slots=True)
class Cancel:
    """The chunk's result is not wanted. It still ends with Done or Lost."""

    id: int
    worker: int = 0


@dataclass(frozen=True, slots=True)
class Done:
    id: int
    worker: int
    samples: int
    seconds: float
    body: Payload


@dataclass(frozen=True, slots=True)
class Lost:
    """A worker died. `id` is the chunk that it held, or 0, and `sample` the one that it ran."""

    id: int
    worker: int
    sample: int
    fault: str
    cause: str


@dataclass(frozen=True, slots=True)
class Ready:
    """Worker to its owner: it takes chunks now."""

    worker: int


@dataclass(frozen=True, slots=True)
class Forked:
    """Supervisor to its owner, which ends the process if the supervisor no longer can."""

    worker: int
    pid: int


@dataclass(frozen=True, slots=True)
class Kill:
    """Owner to supervisor: the worker must be replaced. With no `cause`, its exit gives one."""

    worker: int
    cause: str = ""


@dataclass(frozen=True, slots=True)
class Fatal:
    """Workers cannot be started."""

    cause: str


Message: TypeAlias = (
    Hello | Roster | Refused | Chunk | Drop | Cancel | Done | Lost | Ready | Forked | Kill | Fatal
)

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in typing.get_args(Message)}
_FIELDS = {kind: dataclasses.fields(kind) for kind in _KINDS.values()}
_TYPES = {
    kind: [typing.get_origin(field.type) or field.type for field in fields]
    for kind, fields in _FIELDS.items()
}
_GETTERS = {
    kind: [operator.attrgetter(field.name) for field in fields] for kind, fields in _FIELDS.items()
}
_ARRAY_OF_THREE = 0x93
# The codec carries integers of any size, and the receiver computes with these in floats.
_MOST = 1 << 53


def encode(message: Message) -> list[codec.Frame]:
    kind = type(message)
    return codec.encode([VERSION, kind.__name__, [get(message) for get in _GETTERS[kind]]])


def decode(frames: Sequence[Any]) -> Message:
    # Every version starts with these two bytes, so they are read before anything else is.
    start = bytes(memoryview(frames[0])[:2]) if frames else b""
    if len(start) < 2 or start[0] != _ARRAY_OF_THREE:
        raise ProtocolError("a message does not start with a protocol version")
    if start[1] != VERSION:
        raise VersionError(start[1], VERSION)
    _, name, values = codec.decode(frames)
    kind = _KINDS.get(name) if type(name) is str else None
    if kind is None or type(values) is not list or list(map(type, values)) != _TYPES[kind]:
        raise ProtocolError("a message is of an unknown kind, or has the wrong fields")
    message: Message = kind(*values)
    if not _holds_what_it_declares(message):
        raise ProtocolError(f"a {name} message holds values of the wrong type or out of range")
    return message


def _holds_what_it_declares(message: Message) -> bool:
    if isinstance(message, Chunk):
        payloads = [message.body, *message.parts.values()]
        return _ids(*message.needs, *message.parts, *message.drops) and all(map(_payload, payloads))
    if isinstance(message, Done):
        return (
            0 <= message.samples < _MOST and 0 <= message.seconds < _MOST and _payload(message.body)
        )
    if isinstance(message, Lost):
        return message.fault in (CRASH, TIMEOUT, GONE)
    if isinstance(message, Roster):
        return 0 <= message.workers < _MOST and 0 <= message.restarts < _MOST
    return not isinstance(message, Drop) or _ids(*message.parts)


def _ids(*values: object) -> bool:
    return {int}.issuperset(map(type, values))


def _payload(value: object) -> bool:
    return type(value) is list and all(
        type(frame) is bytes or (type(frame) is np.ndarray and frame.ndim == 1) for frame in value
    )
