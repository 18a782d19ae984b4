"""One attempt at a connection to a node, and why it failed."""

import secrets
import socket
from pathlib import Path

import zmq

from .. import messages
from ..errors import AuthenticationError, ConnectError, VersionError
from . import sockets
from .addresses import Address
from .keys import Key

# A node takes the connections whose names start alike as one trainer's.
SESSION_NAME_BYTES = 17
NO_ANSWER = "no answer; the machine may be down, frozen or behind a firewall"
# The most connections that a trainer opens to one node.
LANES = 4

_ENDS = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CLOSED
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


def session_name() -> bytes:
    # libzmq keeps names that start with a zero byte for itself.
    return b"t" + secrets.token_bytes(SESSION_NAME_BYTES - 1)


class Connection:
    """Has ended when `monitor` is readable, and what was in flight is then lost.

    `endpoint` is an address, with its key, or the path of a local node's socket. It takes four
    descriptors, and raises OSError if they are short.
    """

    def __init__(
        self, context: sockets.Context, endpoint: Address | Path, key: Key | None, name: bytes
    ) -> None:
        self.socket = sockets.open_socket(context, zmq.DEALER, name)
        if isinstance(endpoint, Path):
            # Its process is watched instead. libzmq's timers would run on in a suspended job.
            self.socket.handshake_ivl = 0
            # The node is still starting.
            self.socket.reconnect_ivl, ends, url = 20, zmq.EVENT_DISCONNECTED, f"ipc://{endpoint}"
        else:
            assert key
            sockets.secure_client(self.socket, key)
            self.socket.ipv6, self.socket.connect_timeout = endpoint.ipv6, 5000
            self.socket.reconnect_ivl, ends, url = -1, _ENDS, f"tcp://{endpoint}"
        try:
            # pyzmq's own name for a monitor repeats with the descriptor, and may still be bound.
            self.monitor = self.socket.get_monitor_socket(ends, f"inproc://monitor-{name.hex()}")
        except zmq.ZMQError as error:
            self.socket.close(0)
            raise OSError(error.errno, error.strerror) from None
        self.socket.connect(url)

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close(0)


def version_mismatch(error: VersionError) -> ConnectError:
    older = "on the node" if error.theirs < messages.VERSION else "here"
    return ConnectError(
        f"the node speaks protocol version {error.theirs} and this side version "
        f"{messages.VERSION}; upgrade lossfleet {older}"
    )


def diagnose(endpoint: Address, key: Key) -> ConnectError:
    """Why a connection ended before the node had answered. Blocks for up to four seconds.

    libzmq reports the same event for a wrong key and for a tunnel with nothing behind it, so this
    reads the peer's ZMTP greeting, which comes before any secret.
    """
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
    try:
        with socket.create_connection(endpoint, timeout=2) as probe:
            probe.sendall(greeting)
            with probe.makefile("rb") as stream:
                answer = stream.read(len(greeting))
    except TimeoutError:
        return ConnectError(NO_ANSWER)
    except ConnectionRefusedError:
        return ConnectError(
            "connection refused; is `lossfleet serve` running there, with --listen on that address?"
        )
    except OSError as error:
        return ConnectError(error.strerror or str(error))
    if answer[12:17] != b"CURVE":
        return ConnectError("what listens there is not a lossfleet node")
    return AuthenticationError(
        f"the node does not hold the key in {key.path}; give both sides the same key file"
    )
