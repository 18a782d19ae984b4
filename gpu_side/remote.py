"""The live links to nodes on other machines, which may join, drain, die and come back."""

import collections
import itertools
import logging
import os
import platform
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import zmq

from ..protocol import codec, link, messages, sockets
from ..protocol.addresses import Address
from ..protocol.errors import ConnectError, ProtocolError, VersionError
from ..protocol.keys import Key
from ..protocol.link import LANES, Connection
from ..protocol.messages import Cancel, Chunk, Done, Drop, Hello, Lost, Refused, Roster
from .discovery import Discovery, Finder
from .transport import Event, Joined, Left, Replied, Restarted, Stranded
from .troubles import Troubles

log = logging.getLogger("lossfleet")

_ANSWER_SECONDS = 10.0
# How long `connect` waits for the other nodes once one has answered.
_STRAGGLER_SECONDS = 0.5
_WORTH_A_LANE = 1 << 20


@dataclass(eq=False)
class _Link:
    """One session with one node. If any of its connections ends, all of it is lost."""

    host: int
    endpoint: Address
    name: bytes
    opened: float
    lanes: list[Connection] = field(default_factory=list)
    lane_of: dict[int, Connection] = field(default_factory=dict)  # by chunk
    turn: int = 0
    roster: Roster | None = None

    @property
    def serving(self) -> bool:
        """A draining node does too, for as long as it holds a chunk."""
        return bool(self.roster and (self.roster.workers or self.lane_of))


class RemoteTransport:
    expected = 0
    # Small enough that one chunk's encryption overlaps with another's computation.
    chunk_bytes = codec.FRAME_BYTES

    def __init__(self, poller: zmq.Poller, finders: Sequence[Finder], key: Key, wait: float):
        # Set once the first attempt to reach the nodes is over.
        self.settled = threading.Event()
        self.failure: ConnectError | None = None
        self._poller, self._key = poller, key
        self._context = zmq.Context(min(LANES, os.cpu_count() or 1))
        self._context.max_sockets = 65535
        self._discovery = Discovery(finders)
        self._hosts = itertools.count(1)
        self._links: dict[int, _Link] = {}
        self._owners: dict[Any, tuple[_Link, Connection]] = {}  # by socket, monitors too
        self._troubles = Troubles(wait)
        self._diagnoses: collections.deque[tuple[Address, ConnectError]] = collections.deque()

    def events(self, readable: Collection[Any]) -> Iterator[Event]:
        for socket in readable:
            if socket in self._owners:
                known, lane = self._owners[socket]
                # What a node sent just before it left still counts.
                for each in known.lanes if socket is lane.monitor else [lane]:
                    yield from self._read(known, each)
                if socket is lane.monitor and known.host in self._links:
                    yield from self._on_ended(known)

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        while self._diagnoses:
            self._troubles.note(*self._diagnoses.popleft(), now)
        found = self._discovery.found
        due = self._troubles.due({endpoint for each in found for endpoint in each.endpoints}, now)
        for endpoint in due - {known.endpoint for known in self._links.values()}:
            self._open(endpoint, now)
        unanswered = [known for known in self._links.values() if known.roster is None]
        for known in unanswered:
            if now > known.opened + _ANSWER_SECONDS:
                yield from self._lose(known, ConnectError(link.NO_ANSWER))
        serving = any(known.serving for known in self._links.values())
        self._discovery.eager = not serving
        if serving or (self.settled.is_set() and not waiting):
            self._troubles.carry_on()
            if all(now > known.opened + _STRAGGLER_SECONDS for known in unanswered):
                self.settled.set()
        elif error := self._troubles.alone(found, now):
            if not self.settled.is_set():
                self.failure = error
                self.settled.set()
            yield Stranded(error)

    def send(self, host: int, message: Chunk | Drop) -> None:
        if (known := self._links.get(host)) is None:
            return
        lane = known.lanes[0]
        if isinstance(message, Chunk):
            if codec.size_of(message.body) >= _WORTH_A_LANE:
                # One connection is encrypted by one thread.
                known.turn = (known.turn + 1) % LANES
                if known.turn == len(known.lanes):
                    self._add_lane(known)
                lane = known.lanes[known.turn]
            known.lane_of[message.id] = lane
        sockets.send(lane.socket, message)

    def cancel(self, host: int, chunk: int) -> None:
        if (known := self._links.get(host)) and chunk in known.lane_of:
            sockets.send(known.lane_of[chunk].socket, Cancel(chunk))

    def close(self) -> None:
        self._discovery.close()
        for known in self._links.values():
            for lane in known.lanes:
                lane.close()
        self._context.destroy(0)
        self.settled.set()

    def _open(self, endpoint: Address, now: float) -> None:
        known = _Link(next(self._hosts), endpoint, link.session_name(), now)
        self._links[known.host] = known
        self._add_lane(known)
        sockets.send(known.lanes[0].socket, Hello(trainer=True))

    def _add_lane(self, known: _Link) -> None:
        lane = Connection(
            self._context, known.endpoint, self._key, known.name + b"%d" % len(known.lanes)
        )
        known.lanes.append(lane)
        for socket in (lane.socket, lane.monitor):
            self._owners[socket] = known, lane
            self._poller.register(socket, zmq.POLLIN)

    def _read(self, known: _Link, lane: Connection) -> Iterator[Event]:
        try:
            while known.host in self._links and (frames := next(sockets.waiting(lane.socket), [])):
                message = messages.decode(frames)
                if isinstance(message, Roster):
                    yield from self._on_roster(known, message)
                elif isinstance(message, (Done, Lost)):
                    known.lane_of.pop(message.id, None)
                    yield Replied(known.host, message)
                elif isinstance(message, Refused):
                    raise ProtocolError(f"the node refused a message: {message.cause!r}")
        except VersionError as error:
            yield from self._lose(known, link.version_mismatch(error), lasting=True)
        except ProtocolError as error:
            # It may have been the reply that a chunk waits for, so the session starts afresh.
            yield from self._lose(known, ConnectError(str(error)))

    def _on_roster(self, known: _Link, roster: Roster) -> Iterator[Event]:
        before = known.roster
        if before is None:
            ours = platform.python_version()
            if not roster.restricted and roster.python.split(".")[:2] != ours.split(".")[:2]:
                cause = f"the node runs Python {roster.python!r} and the trainer {ours!r}"
                error = ConnectError(f"{cause}; code travels only within one minor version")
                yield from self._lose(known, error, lasting=True)
                return
            for other in self._links.values():
                if other.roster and other.roster.node == roster.node:
                    yield from self._lose(known, ConnectError(f"the same node as {other.endpoint}"))
                    return
            self._troubles.clear(known.endpoint)
        known.roster = roster
        if before is None or before.workers != roster.workers:
            if not roster.workers:
                draining = ConnectError("it is draining")
                self._troubles.note(known.endpoint, draining, time.monotonic())
            yield Joined(known.host, max(0, roster.workers), str(known.endpoint))
        if before and roster.restarts > before.restarts:
            yield Restarted(known.host, roster.restarts - before.restarts, "see the node's log")

    def _on_ended(self, known: _Link) -> Iterator[Event]:
        if known.roster:
            yield from self._lose(known, ConnectError("the connection was lost"))
            return
        self._close_link(known)
        self._troubles.hold(known.endpoint)
        threading.Thread(target=self._diagnose, args=[known.endpoint], daemon=True).start()

    def _diagnose(self, endpoint: Address) -> None:
        self._diagnoses.append((endpoint, link.diagnose(endpoint, self._key)))

    def _lose(self, known: _Link, error: ConnectError, lasting: bool = False) -> Iterator[Event]:
        self._close_link(known)
        self._troubles.note(known.endpoint, error, time.monotonic(), lasting)
        if known.roster:
            level = logging.WARNING if known.serving else logging.INFO
            log.log(level, "node %s has left: %s", known.endpoint, error)
            yield Left(known.host, str(error))

    def _close_link(self, known: _Link) -> None:
        del self._links[known.host]
        for lane in known.lanes:
            for socket in (lane.socket, lane.monitor):
                del self._owners[socket]
                self._poller.unregister(socket)
            lane.close()
