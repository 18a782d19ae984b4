"""Opens ZeroMQ sockets with the options that this protocol relies on, and moves messages."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import zmq

from .. import messages
from ..codec import FRAME_BYTES, Memory
from .keys import Key

Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"

ZAP_ENDPOINT = "inproc://zeromq.zap.01"

# pyzmq's enums cost more than a small send does.
_MORE, _NOWAIT = int(zmq.SNDMORE), int(zmq.NOBLOCK)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)

# A context starts its threads with its first socket, and aborts the process if it has too few.
_SPARE_DESCRIPTORS = 16


def open_socket(context: Context, kind: int, name: bytes | None = None) -> Socket:
    """Raises OSError if the process is about to run out of descriptors."""
    with contextlib.ExitStack() as spares:
        for _ in range(_SPARE_DESCRIPTORS // 2):
            for descriptor in os.pipe():
                spares.callback(os.close, descriptor)
    socket = context.socket(kind)
    socket.linger = 0
    # Credit bounds what is in flight. A full queue would drop or block, and has been seen to
    # abort libzmq when heartbeats are on.
    socket.hwm = 0
    if kind == zmq.ROUTER:
        socket.router_mandatory = True
    if name:
        socket.routing_id = name
    return socket


def secure_server(socket: Socket, key: Key) -> None:
    """The caller must answer on ZAP_ENDPOINT with `answer_zap`; otherwise nobody gets in."""
    _watch_peer(socket)
    socket.curve_server = True
    socket.curve_secretkey = key.node_secret
    socket.zap_domain = b"lossfleet"
    socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)


def secure_client(socket: Socket, key: Key) -> None:
    _watch_peer(socket)
    socket.curve_serverkey = key.node_public
    socket.curve_publickey = key.trainer_public
    socket.curve_secretkey = key.trainer_secret


def answer_zap(socket: Socket, key: Key) -> None:
    """Admits the one client key that comes from `key`."""
    version, request, _domain, _address, _name, mechanism, *credentials = socket.recv_multipart()
    allowed = mechanism == b"CURVE" and key.admits(credentials[0])
    socket.send_multipart([version, request, b"200" if allowed else b"400", b"", b"", b""])


def _watch_peer(socket: Socket) -> None:
    socket.maxmsgsize = 128 * FRAME_BYTES
    # libzmq's own thread answers these, so a long sample or a held GIL is no fault.
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = 8000
    socket.handshake_ivl = 8000


def send(
    socket: Socket, message: messages.Message, to: bytes | None = None, memory: Memory | None = None
) -> bool:
    """False if the peer is known to be gone. Never call this where Ctrl-C can interrupt it."""
    frames: list[Any] = messages.encode(message, memory)
    last = frames.pop()
    try:
        if to is not None:
            socket.send(to, _MORE | _NOWAIT)
        for frame in frames:
            socket.send(frame, _MORE | _NOWAIT, copy=False)
        socket.send(last, _NOWAIT, copy=type(last) is bytes)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
            raise
        return False
    return True


def receive(socket: Socket) -> list[Any]:
    """Waits for one message's frames. A ROUTER's first frame names the sender."""
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return frames


def waiting(socket: Socket) -> Iterator[list[Any]]:
    """The messages that have arrived at a socket that a poll found readable."""
    while int(socket.get(_EVENTS)) & _READABLE:
        yield receive(socket)
