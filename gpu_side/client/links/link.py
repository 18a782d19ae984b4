"""One session with one node. If any of its connections ends, all of it is lost."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmq

from ....protocol import messages
from ....protocol.errors import ProtocolError
from ....protocol.machine.memory import Arena
from ....protocol.messages import (
    Awaited,
    Begun,
    Cancel,
    ChunkMessage,
    Drop,
    Hello,
    Message,
    Refused,
    Reply,
    Roster,
)
from ....protocol.network import connection, sockets
from ....protocol.network.addresses import Address
from ....protocol.network.connection import LANES, Connection
from ....protocol.network.keys import Key

_ABOUT_WORK = Reply, Begun, Drop, Awaited, Refused
_WORTH_A_LANE = 1 << 20
# With so many connections in all, every thread has some, and more would only cost descriptors.
_ENOUGH_LANES = 32


class Link:
    """The connections to one node. Large chunks take turns on several, which are called lanes.

    `access` is a remote node's key, or the memory that a local one shares. `owners` has the link
    of each socket, monitors too.
    """

    def __init__(
        self,
        context: sockets.Context,
        poller: zmq.Poller,
        owners: dict[Any, "Link"],
        number: int,
        endpoint: Address | Path,
        access: Key | Arena,
    ) -> None:
        self.number, self.endpoint = number, endpoint
        self.roster: Roster | None = None
        self._context, self._poller, self._owners = context, poller, owners
        self._key = access if isinstance(access, Key) else None
        self._memory = None if isinstance(access, Key) else access
        self._name, self._turn = connection.session_name(), 0
        self._lanes: list[Connection] = []
        self._lane_of: dict[int, Connection] = {}  # by chunk
        self._add_lane()
        sockets.send(self._lanes[0].socket, Hello(trainer=True))

    @property
    def serving(self) -> bool:
        """Whether the node has workers, or is draining and still holds a chunk."""
        return bool(self.roster and (self.roster.workers or self._lane_of))

    def send(self, message: ChunkMessage | Drop | Cancel) -> None:
        lane = self._lanes[0]
        if type(message) is Cancel:
            lane = self._lane_of.pop(message.id, lane)
        elif type(message) is ChunkMessage:
            # One connection is encrypted by one thread. But a drop must not overtake its part.
            ordered = message.parts or message.drops or not self._key
            if not ordered and sum(map(len, message.inputs)) >= _WORTH_A_LANE:
                self._turn += 1
                if self._turn == len(self._lanes) < LANES and len(self._owners) < 2 * _ENOUGH_LANES:
                    with contextlib.suppress(OSError):
                        self._add_lane()
                self._turn %= len(self._lanes)
                lane = self._lanes[self._turn]
            self._lane_of[message.id] = lane
        sockets.send(lane.socket, message, memory=self._memory)

    def read(self, socket: Any) -> Iterator[Message]:
        """What a readable socket has. Raises ProtocolError, or EOFError at the link's end."""
        ended = any(socket is lane.monitor for lane in self._lanes)
        # What a node sent just before it left still counts.
        for source in [lane.socket for lane in self._lanes] if ended else [socket]:
            for frames in sockets.waiting(source):
                message = messages.decode(frames)
                if type(message) is Refused and not message.id:
                    raise ProtocolError(f"the node refused a message: {message.cause!r}")
                if type(message) is Reply:
                    self._lane_of.pop(message.id, None)
                if type(message) is Roster or (self.roster and type(message) in _ABOUT_WORK):
                    yield message
        if ended:
            raise EOFError("the connection was lost")

    def close(self) -> None:
        for lane in self._lanes:
            for socket in (lane.socket, lane.monitor):
                del self._owners[socket]
                self._poller.unregister(socket)
            lane.close()

    def _add_lane(self) -> None:
        name = self._name + b"%d" % len(self._lanes)
        lane = Connection(self._context, self.endpoint, self._key, name)
        self._lanes.append(lane)
        for socket in (lane.socket, lane.monitor):
            self._owners[socket] = self
            self._poller.register(socket, zmq.POLLIN)
