"""Nodes on other machines, which may join, drain, die and come back."""

import collections
import itertools
import logging
import math
import os
import platform
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import zmq

from ....protocol.errors import ConnectError, ProtocolError, VersionError
from ....protocol.messages import Cancel, ChunkMessage, Drop, Roster
from ....protocol.network import connection
from ....protocol.network.addresses import Address
from ....protocol.network.connection import LANES
from ....protocol.network.keys import Key
from .discovery import Discovery, Finder
from .link import Link
from .reconnect import Outages
from .transport import Event, Heard, Left, Stranded

log = logging.getLogger("lossfleet")

_ANSWER_SECONDS = 10.0
# How long `connect` waits for the other nodes once one has answered.
_STRAGGLER_SECONDS = 0.5
# Unanswered at one time. Stale announcements must leave descriptors for the nodes that live.
_MOST_ATTEMPTS = 48


class _Unusable(ConnectError):
    """Waiting will not mend it."""


class RemoteTransport:
    """The encrypted TCP links to a fleet's nodes, which it makes and remakes."""

    expected = 0
    # Small enough that one chunk's encryption overlaps with another's computation.
    chunk_bytes = 8 << 20

    def __init__(self, poller: zmq.Poller, finders: Sequence[Finder], key: Key, wait: float):
        # Set once the first attempt to reach the nodes is over.
        self.settled = threading.Event()
        self.failure: ConnectError | None = None
        self._poller, self._key = poller, key
        self._context = zmq.Context(min(LANES, os.cpu_count() or 1))
        self._context.max_sockets = 65535
        self._discovery = Discovery(finders)
        self._numbers = itertools.count(1)
        self._links: dict[int, Link] = {}
        self._unanswered: dict[Link, float] = {}  # since when
        self._owners: dict[Any, Link] = {}
        self._outages = Outages(wait)
        self._settle_at, self._said_short = math.inf, False
        self._diagnoses: collections.deque[tuple[Address, ConnectError]] = collections.deque()

    def events(self, readable: Collection[object]) -> Iterator[Event]:
        for socket in readable:
            if (link := self._owners.get(socket)) is None:
                continue
            try:
                for message in link.read(socket):
                    if type(message) is Roster:
                        self._on_roster(link, message)
                    yield Heard(link.number, message, str(link.endpoint))
            except VersionError as error:
                yield from self._lose(link, connection.version_mismatch(error), not link.roster)
            except (ProtocolError, ConnectError) as error:
                # It may have been the reply that a chunk waits for, so the session starts afresh.
                yield from self._lose(link, ConnectError(str(error)), type(error) is _Unusable)
            except EOFError as error:
                cause = ConnectError(str(error)) if link.roster else None
                yield from self._lose(link, cause, died=True)

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        while self._diagnoses:
            self._outages.note(*self._diagnoses.popleft(), now)
        found = self._discovery.found
        endpoints = dict.fromkeys(endpoint for each in found for endpoint in each.endpoints)
        due = self._outages.due(set(endpoints), now)
        due -= {link.endpoint for link in self._links.values()}
        in_turn = sorted(filter(due.__contains__, endpoints), key=self._outages.turn)
        for endpoint in in_turn[: _MOST_ATTEMPTS - len(self._unanswered)]:
            self._attempt(endpoint, now)
        for link, since in list(self._unanswered.items()):
            if now > since + _ANSWER_SECONDS:
                yield from self._lose(link, ConnectError(connection.NO_ANSWER))
        serving = any(link.serving for link in self._links.values())
        self._discovery.eager = not serving
        if serving or (self.settled.is_set() and not waiting):
            self._outages.carry_on()
            self._settle_at = min(self._settle_at, now + _STRAGGLER_SECONDS)
            if not self._unanswered or now > self._settle_at:
                self.settled.set()
        elif error := self._outages.alone(found, now):
            if not self.settled.is_set():
                self.failure = error
                self.settled.set()
            yield Stranded(error)

    def send(self, node: int, message: ChunkMessage | Drop | Cancel) -> None:
        self._links[node].send(message)

    def disconnect(self) -> None:
        self._unanswered.clear()
        while self._links:
            self._links.popitem()[1].close()

    def close(self) -> None:
        self.settled.set()
        self._discovery.close()
        self.disconnect()
        self._context.destroy(0)

    def _attempt(self, endpoint: Address, now: float) -> None:
        number = next(self._numbers)
        try:
            link = Link(self._context, self._poller, self._owners, number, endpoint, self._key)
        except OSError as error:
            cause = ConnectError(f"{error.strerror} in the trainer; raise `ulimit -n`")
            self._outages.note(endpoint, cause, now)
            if not self._said_short:
                self._said_short = True
                log.warning("node %s cannot be reached for now: %s", endpoint, cause)
        else:
            self._links[number], self._unanswered[link] = link, now

    def _on_roster(self, link: Link, roster: Roster) -> None:
        before, endpoint = link.roster, _address(link)
        if before is None:
            ours = platform.python_version()
            if not roster.restricted and roster.python.split(".")[:2] != ours.split(".")[:2]:
                cause = f"the node runs Python {roster.python!r} and the trainer {ours!r}"
                raise _Unusable(f"{cause}; code travels only within one minor version")
            for other in self._links.values():
                if other.roster and other.roster.node == roster.node:
                    raise ConnectError(f"the same node as {other.endpoint}")
            self._outages.clear(endpoint)
            del self._unanswered[link]
        link.roster = roster
        if not roster.workers and (before is None or before.workers):
            self._outages.note(endpoint, ConnectError("it is draining"), time.monotonic())

    def _lose(
        self, link: Link, error: ConnectError | None, lasting: bool = False, died: bool = False
    ) -> Iterator[Event]:
        """With no `error`, a thread finds out why the node never answered."""
        endpoint = _address(link)
        link.close()
        del self._links[link.number]
        self._unanswered.pop(link, None)
        if error is None:
            threading.Thread(target=self._diagnose, args=[endpoint], daemon=True).start()
            self._outages.hold(endpoint)
            return
        self._outages.note(endpoint, error, time.monotonic(), lasting)
        if link.roster:
            level = logging.WARNING if link.serving else logging.INFO
            log.log(level, "node %s has left: %s", endpoint, error)
            yield Left(link.number, str(error), died)

    def _diagnose(self, endpoint: Address) -> None:
        self._diagnoses.append((endpoint, connection.diagnose(endpoint, self._key)))


def _address(link: Link) -> Address:
    assert isinstance(link.endpoint, Address)
    return link.endpoint
