"""What a node tells its template."""

import socket
import struct
from typing import NamedTuple

_ORDER = struct.Struct("<4q")
_FORK, _KILL = range(2)

# How long workers get to close their `per_worker` objects.
FAREWELL_SECONDS = 3.0


class Setup(NamedTuple):
    """What it is started with. The fields from `orders` on are inherited descriptors."""

    workers: int
    threads: int
    only: list[str] | None
    node: int
    orders: int
    reports: int
    memory: int
    trainer_memory: int | None


class Fork(NamedTuple):
    """A replacement has its predecessor's `seat`. `tickets` and `mailbox` are descriptors."""

    worker: int
    seat: int
    board: int
    tickets: int
    mailbox: int


class Kill(NamedTuple):
    worker: int


def send(channel: socket.socket, order: Fork | Kill) -> None:
    if isinstance(order, Fork):
        socket.send_fds(channel, [_ORDER.pack(_FORK, *order[:3])], order[3:])
    else:
        channel.sendall(_ORDER.pack(_KILL, order.worker, 0, 0))


def receive(channel: socket.socket) -> Fork | Kill | None:
    """None once the node has closed its end."""
    data, descriptors, _, _ = socket.recv_fds(channel, _ORDER.size, 2)
    if not data:
        return None
    kind, worker, seat, board = _ORDER.unpack(data)
    return Fork(worker, seat, board, *descriptors) if kind == _FORK else Kill(worker)
