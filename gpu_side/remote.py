"""The way to nodes on other machines, which may join, drain, die and come back."""

import itertools
import logging
import os
import platform
import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import zmq

from ..protocol import codec, link, messages, sockets
from ..protocol.addresses import Address
from ..protocol.errors import AuthenticationError, ConnectError, ProtocolError, VersionError
from ..protocol.keys import Key
from ..protocol.link import LANES, Connection
from ..protocol.messages import Cancel, Chunk, Done, Drop, Hello, Lost, Refused, Roster
from .discovery import Discovery, Finder, Found
from .transport import Event, Joined, Left, Replied, Restarted, Stranded

log = logging.getLogger("lossfleet")

_QUIET_SECONDS = 2.0
_ANSWER_SECONDS = 10.0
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


@dataclass
class _Trouble:
    """Why an endpoint is not in use. `lasting`: waiting will not mend it."""

    error: ConnectError
    lasting: bool = False
    attempts: int = 0
    retry_at: float = 0.0


class RemoteTransport:
    expected = 0
    # Small enough that one chunk's encryption overlaps with another's computation.
    chunk_bytes = codec.FRAME_BYTES

    def __init__(self, poller: zmq.Poller, finders: Sequence[Finder], key: Key, wait: float):
        # Set once the first attempt to reach the nodes is over.
        self.settled = threading.Event()
        self.failure: ConnectError | None = None
        self._poller, self._key, self._wait = poller, key, wait
        self._context = zmq.Context(min(LANES, os.cpu_count() or 1))
        self._context.max_sockets = 65535
        self._discovery = Discovery(finders)
        self._hosts = itertools.count(1)
        self._links: dict[int, _Link] = {}
        self._owners: dict[Any, tuple[_Link, Connection]] = {}  # by socket, monitors too
        self._troubles: dict[Address, _Trouble] = {}
        self._alone_since: float | None = None
        self._said_so = False

    def events(self, readable: Collection[Any]) -> Iterator[Event]:
        for socket in readable:
            if socket in self._owners:
                known, lane = self._owners[socket]
                # What a node sent just before it left still counts.
                for each in known.lanes if socket is lane.monitor else [lane]:
                    yield from self._read(known, each)
                if socket is lane.monitor and known.host in self._links:
                    yield from self._lose(known, None)

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        found = self._discovery.found
        endpoints = {endpoint for each in found for endpoint in each.endpoints}
        for endpoint in endpoints - {known.endpoint for known in self._links.values()}:
            trouble = self._troubles.get(endpoint)
            if trouble is None or now >= trouble.retry_at:
                self._open(endpoint, now)
        for known in list(self._links.values()):
            if known.roster is None and now > known.opened + _ANSWER_SECONDS:
                yield from self._lose(known, None)
        serving = any(known.roster and known.roster.workers for known in self._links.values())
        self._discovery.eager = not serving
        if serving or not (waiting or not self.settled.is_set()):
            self._alone_since, self._said_so = None, False
            if serving and all(
                each.roster or now > each.opened + 0.5 for each in self._links.values()
            ):
                self.settled.set()
        else:
            yield from self._while_alone(now, found)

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
        if known.host not in self._links:
            return
        try:
            for frames in sockets.waiting(lane.socket):
                message = messages.decode(frames)
                if isinstance(message, Roster):
                    yield from self._on_roster(known, message)
                elif isinstance(message, (Done, Lost)):
                    known.lane_of.pop(message.id, None)
                    yield Replied(known.host, message)
                elif isinstance(message, Refused):
                    raise ProtocolError(f"the node refused a message: {message.cause!r}")
        except VersionError as error:
            yield from self._lose(known, _Trouble(link.version_mismatch(error), lasting=True))
        except ProtocolError as error:
            # It may have been the reply that a chunk waits for, so the session starts afresh.
            yield from self._lose(known, _Trouble(ConnectError(str(error))))
        except _Unusable as unusable:
            yield from self._lose(known, unusable.args[0])

    def _on_roster(self, known: _Link, roster: Roster) -> Iterator[Event]:
        before = known.roster
        if before is None:
            ours = platform.python_version()
            if not roster.restricted and roster.python.split(".")[:2] != ours.split(".")[:2]:
                cause = f"the node runs Python {roster.python!r} and the trainer {ours!r}"
                error = ConnectError(f"{cause}; code travels only within one minor version")
                raise _Unusable(_Trouble(error, lasting=True))
            for other in self._links.values():
                if other.roster and other.roster.node == roster.node:
                    raise _Unusable(
                        _Trouble(ConnectError(f"the same node as {other.endpoint}"), attempts=9)
                    )
            self._troubles.pop(known.endpoint, None)
        known.roster = roster
        if before is None or before.workers != roster.workers:
            yield Joined(known.host, max(0, roster.workers), str(known.endpoint))
        if before and roster.restarts > before.restarts:
            yield Restarted(known.host, roster.restarts - before.restarts, "see the node's log")

    def _lose(self, known: _Link, trouble: _Trouble | None) -> Iterator[Event]:
        del self._links[known.host]
        for lane in known.lanes:
            for socket in (lane.socket, lane.monitor):
                del self._owners[socket]
                self._poller.unregister(socket)
            lane.close()
        if known.roster:
            trouble = trouble or _Trouble(ConnectError("the connection was lost"))
            level = logging.WARNING if known.roster.workers else logging.INFO
            log.log(level, "node %s has left: %s", known.endpoint, trouble.error)
            yield Left(known.host, str(trouble.error))
        if trouble:
            self._note(known.endpoint, trouble)
            return
        pending = self._troubles.setdefault(known.endpoint, _Trouble(ConnectError("no answer yet")))
        pending.retry_at = float("inf")
        threading.Thread(target=self._diagnose, args=[known.endpoint], daemon=True).start()

    def _diagnose(self, endpoint: Address) -> None:
        error = link.diagnose(endpoint, self._key)
        # Once may be a node that came up between the attempt and the diagnosis.
        twice = {type(error), type(self._troubles[endpoint].error)} == {AuthenticationError}
        self._note(endpoint, _Trouble(error, lasting=twice))

    def _note(self, endpoint: Address, trouble: _Trouble) -> None:
        before = self._troubles.get(endpoint)
        trouble.attempts += before.attempts + 1 if before else 0
        trouble.retry_at = time.monotonic() + min(0.05 * 2 ** min(trouble.attempts, 9), 2.0)
        if self._alone_since is not None and not trouble.lasting:
            trouble.retry_at = min(trouble.retry_at, time.monotonic() + 0.25)
        if trouble.lasting and not (before and before.lasting) and self._alone_since is None:
            log.warning("node %s cannot be used: %s", endpoint, trouble.error)
        self._troubles[endpoint] = trouble

    def _while_alone(self, now: float, found: list[Found]) -> Iterator[Event]:
        self._alone_since = self._alone_since or now
        waited = now - self._alone_since
        hopeless = all(
            not each.listing
            and any(trouble.lasting for trouble in self._troubles_of(each).values())
            for each in found
        )
        # Even with no patience, one attempt gets its answer.
        if hopeless or waited > max(self._wait, 0.5):
            errors = [
                t.error for each in found for t in self._troubles_of(each).values() if t.lasting
            ]
            kind = type(errors[0]) if errors else ConnectError
            after = "" if hopeless else f" within {self._wait:g} seconds"
            error = kind(f"no node could be reached{after}. {self._explain(found)}")
            self._alone_since, self._said_so = None, False
            if not self.settled.is_set():
                self.failure = error
                self.settled.set()
            yield Stranded(error)
        elif waited > _QUIET_SECONDS and not self._said_so:
            self._said_so = True
            line = f"waiting up to {self._wait:g} seconds for a node. {self._explain(found)}"
            print(f"lossfleet: {line}", file=sys.stderr, flush=True)

    def _troubles_of(self, found: Found) -> dict[Address, _Trouble]:
        return {each: self._troubles[each] for each in found.endpoints if each in self._troubles}

    def _explain(self, found: list[Found]) -> str:
        draining = {known.endpoint for known in self._links.values() if known.roster}
        lines = [f"{each.name}: {each.problem}" for each in found if not each.endpoints]
        for each in found:
            troubles = self._troubles_of(each)
            for endpoint in each.endpoints[:8]:
                name = each.name if each.name == str(endpoint) else f"{each.name} ({endpoint})"
                cause = troubles[endpoint].error if endpoint in troubles else "no answer yet"
                lines.append(f"{name}: {'it is draining' if endpoint in draining else cause}")
        return " ".join(line if line.endswith("?") else f"{line}." for line in lines)


class _Unusable(Exception):
    """The node has answered, but cannot be used. Holds a _Trouble."""
