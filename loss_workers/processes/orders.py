"""What a node tells its template."""

import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

_ORDER = struct.Struct("<5q")
_FORK, _KILL = range(2)

# How long workers get to close their `per_worker` objects.
FAREWELL_SECONDS = 3.0


class WorkerOptions(NamedTuple):
    """The user's choices for a node's workers."""

    size: int  # how many
    threads: int
    only: list[str] | None = None  # the names that they may run; None for any code
    preload: Sequence[str] = ()  # modules that are imported before they are forked


class Setup(NamedTuple):
    """What a template is started with."""

    options: WorkerOptions
    node_pid: int
    # Descriptors that it inherits.
    orders: int
    reports: int
    memory: int
    trainer_memory: int | None
    # Where the workers share tapes. The first that has one makes it.
    tape_folder: str

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Setup":
        options, *rest = fields
        return cls(WorkerOptions(*options), *rest)

    @property
    def descriptors(self) -> list[int]:
        inherited = self.orders, self.reports, self.memory, self.trainer_memory
        return [each for each in inherited if each is not None]


class Fork(NamedTuple):
    """The order for a new worker."""

    worker: int
    seat: int  # a replacement has its predecessor's
    # Addresses in the node's memory.
    board: int
    scratch_folders: int
    # Descriptors.
    tickets: int
    mailbox: int


class Kill(NamedTuple):
    """The order to kill a worker, with the processes that it started."""

    worker: int


def send(channel: socket.socket, order: Fork | Kill) -> None:
    if isinstance(order, Fork):
        data = _ORDER.pack(_FORK, order.worker, order.seat, order.board, order.scratch_folders)
        socket.send_fds(channel, [data], [order.tickets, order.mailbox])
    else:
        channel.sendall(_ORDER.pack(_KILL, order.worker, 0, 0, 0))


def receive(channel: socket.socket) -> Fork | Kill | None:
    """The node's next order; None once it has closed its end."""
    data, descriptors, _, _ = socket.recv_fds(channel, _ORDER.size, 2)
    if not data:
        return None
    kind, worker, *places = _ORDER.unpack(data)
    return Fork(worker, *places, *descriptors) if kind == _FORK else Kill(worker)
