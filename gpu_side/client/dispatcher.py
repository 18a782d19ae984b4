"""Tells the scheduler what the transport saw, and carries out its instructions.

One thread at a time calls it. Whatever goes wrong with one request ends that request alone.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...protocol.codec import Array
from ...protocol.cost import Timing
from ...protocol.errors import FleetError, ProtocolError
from ...protocol.messages import (
    TIMEOUT,
    Awaited,
    Begun,
    Cancel,
    Drop,
    GroupTime,
    Message,
    Refused,
    Reply,
    Roster,
    UnitFailure,
)
from ..inputs.parts import Store
from .assignments import Assignment, RequestState
from .exchange import Lease
from .links.transport import Event, Heard, Left, Transport
from .reports.progress import Stalls
from .reports.statistics import LOCAL, Statistics
from .reports.timeline import Slice
from .request import Request
from .sample_errors import error_for, no_room
from .scheduler import FinishRequest, Retry, Scheduler, Send, Skip

log = logging.getLogger("lossfleet")

_AboutAChunk = Reply | Begun | Awaited | Refused


@dataclass
class _Node:
    """The trainer's session with one node, and the memory that must outlive the node's use."""

    name: str  # its address, or LOCAL
    counts: dict[str, float]  # its statistics
    restarts: int  # of its workers, as it last said
    workers: int = 0  # as it last said
    # By id, until the node says that no worker touches them any more.
    parts: dict[int, Array | None] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    drops: list[int] = field(default_factory=list)  # that it has not been told of
    drops_are_old: bool = False  # they have waited for a chunk since the last tick


class Dispatcher:
    """Takes a fleet's requests to its nodes, and their replies to the requests.

    `dropped` is where the store puts the ids of parts that have died.
    """

    def __init__(
        self, transport: Transport, store: Store, dropped: deque[int], statistics: Statistics
    ) -> None:
        self._transport, self._store, self._dropped = transport, store, dropped
        self._statistics, self._scheduler = statistics, Scheduler(store.ids)
        self._requests: dict[RequestState, Request] = {}
        self._stalls = Stalls()
        self._nodes: dict[int, _Node] = {}
        self._addresses: dict[int, str | None] = {}  # of nodes that have left too
        # A lost node's workers may live on, and write here.
        self._abandoned: list[Array | None] = []

    @property
    def workers(self) -> int:
        return self._transport.expected or self._scheduler.workers

    def take(self, request: Request) -> None:
        """Starts a request, or abandons one that has been settled."""
        if not request.ending.done:
            exchange, state = request.exchange, request.exchange.state
            self._requests[state] = request
            unit_bytes = max(1, exchange.input_bytes // state.units)
            state.max_units = max(1, self._transport.chunk_bytes // unit_bytes)
            self._scheduler.submitted(state, exchange.graph_locations, time.perf_counter())
        elif request.is_prepared and request.exchange.state in self._requests:
            del self._requests[request.exchange.state]
            self._scheduler.cancelled(request.exchange.state, time.perf_counter())
        self._obey()

    def handle(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Heard):
                self._on_message(*event)
            elif isinstance(event, Left):
                self._on_left(*event)
            else:
                for request in list(self._requests.values()):
                    self._fail(request, event.error)
            self._obey()

    def tick(self, now: float, patient: bool = True) -> None:
        """Lets time pass. With `patient`, news of dropped parts waits one tick for a chunk."""
        waiting = bool(self._requests) and not self._scheduler.workers
        self.handle(self._transport.tick(now, waiting))
        # A second Ctrl-C can end a request without this thread being told.
        for request in [each for each in self._requests.values() if each.ending.done]:
            self.take(request)
        self._scheduler.time_passed(time.perf_counter())
        self._obey()
        self._collect_drops()
        for number, node in self._nodes.items():
            # While calls run, their chunks carry this news for free.
            if node.drops and (node.drops_are_old or not patient):
                self._transport.send(number, Drop(node.drops))
                node.drops = []
            node.drops_are_old = bool(node.drops)

    def reset(self, error: FleetError) -> None:
        """Ends every request and every session. Later requests begin new sessions."""
        self._end_requests(error)
        self._transport.disconnect()
        while self._nodes:
            self._abandon(self._nodes.popitem()[1])

    def close(self, error: FleetError | None) -> None:
        self._end_requests(error)
        self._transport.close()
        self._nodes.clear()

    def _end_requests(self, error: FleetError | None) -> None:
        while self._requests:
            _, request = self._requests.popitem()
            request.ending.settle(error)
        self._scheduler = Scheduler(self._store.ids)

    def _fail(self, request: Request, error: FleetError) -> None:
        request.ending.settle(error)
        self.take(request)

    def _on_message(self, number: int, message: Message, address: str | None) -> None:
        now = time.perf_counter()
        if isinstance(message, Roster):
            self._on_roster(number, message, address, now)
            return
        node, in_flight = self._nodes[number], self._scheduler.nodes[number].in_flight
        # A cancelled chunk may still be answered.
        if isinstance(message, _AboutAChunk) and (chunk := in_flight.get(message.id)):
            request = self._requests[chunk.request]
            if isinstance(message, Reply):
                self._on_reply(node, request, chunk, message, now)
            elif isinstance(message, Begun):
                self._scheduler.chunk_begun(chunk, now)
            elif isinstance(message, Awaited):
                self._stalls.hear(message, request, node.name)
            else:
                self._fail(request, no_room(message, request, node.name))
        if isinstance(message, (Reply, Drop)):
            for released in message.released if isinstance(message, Reply) else message.ids:
                node.parts.pop(released, None)
                if released not in in_flight:
                    node.leases.pop(released, None)

    def _on_roster(self, number: int, roster: Roster, address: str | None, now: float) -> None:
        if number not in self._nodes:
            self._addresses[number] = address
            # A local node's earlier restarts are this fleet's too.
            restarts = roster.restarts if address else 0
            self._nodes[number] = _Node(address or LOCAL, self._statistics.node(address), restarts)
        node = self._nodes[number]
        if roster.restarts > node.restarts:
            node.counts["restarts"] += roster.restarts - node.restarts
            log.info("a worker on node %s is restarted", node.name)
        if 0 < roster.workers < node.workers:
            log.warning(
                "node %s cannot fork all its workers, and has %d", node.name, roster.workers
            )
        node.workers = roster.workers
        node.restarts, node.counts["workers"] = roster.restarts, roster.workers
        self._scheduler.node_changed(number, roster.workers, now)

    def _on_left(self, number: int, cause: str, died: bool) -> None:
        if node := self._nodes.pop(number, None):
            self._abandon(node)
            self._scheduler.node_left(number, cause, time.perf_counter(), died)

    def _abandon(self, node: _Node) -> None:
        """The memory that the node's workers were to write to is never used again."""
        node.counts["workers"] = 0
        self._abandoned += [
            block
            for lease in node.leases.values()
            for block in (lease.results, lease.sum)
            if block is not None
        ]

    def _on_reply(
        self, node: _Node, request: Request, chunk: Assignment, reply: Reply, now: float
    ) -> None:
        failure, size = None, 0
        try:
            if not chunk.is_trial:
                failure, size = request.exchange.accept(chunk, reply, node.leases[chunk.id])
        except Exception as error:
            text = f"a reply from node {node.name} cannot be used: {error}"
            self._fail(request, ProtocolError(text))
            return
        timing = Timing(reply.ran, reply.seconds, reply.squares)
        self._scheduler.chunk_done(chunk, timing, failure, now)
        counts = node.counts
        counts["chunks"] += 1
        counts["samples"] += reply.ran
        counts["bytes_received"] += size
        counts["compute_seconds"] += reply.seconds
        counts["transfer_seconds"] += max(0.0, now - chunk.sent_at - reply.held)
        if now < self._statistics.ready:
            self._statistics.note_ready(now)
        for start, stop, cause in reply.retries:
            self._note_retry(chunk, start, stop, cause, reply.failures)
        if reply.groups:
            self._note_groups(node, request, reply.groups, now)

    def _note_groups(
        self, node: _Node, request: Request, groups: list[GroupTime], now: float
    ) -> None:
        """Adds the groups to a trace. A node has its own clock, so times count from the reply."""
        for worker, start, stop, began, ended in groups:
            details = {
                "start": start,
                "stop": stop,
                "order": request.purpose.order,
                "samples": stop - start,
            }
            tracks = f"node {node.name}", f"worker {worker}"
            self._statistics.note(
                Slice(*tracks, request.call.name, now + began, now + ended, details)
            )

    def _obey(self) -> None:
        """Carries out the scheduler's instructions."""
        instructions = self._scheduler.instructions
        while instructions:
            instruction = instructions.popleft()
            if isinstance(instruction, FinishRequest):
                self._finish(instruction.request)
            elif isinstance(instruction, Send):
                self._send(instruction.chunk)
            elif isinstance(instruction, Retry):
                chunk = instruction.chunk
                self._note_retry(chunk, chunk.start, chunk.stop, instruction.cause)
            elif isinstance(instruction, Skip):
                if request := self._requests.get(instruction.request):
                    request.exchange.skip(instruction.failure)
            elif (chunk := instruction.chunk).id in self._nodes[chunk.node].leases:
                self._transport.send(chunk.node, Cancel(chunk.id))

    def _send(self, chunk: Assignment) -> None:
        if chunk.request.over:
            return
        node, request = self._nodes[chunk.node], self._requests[chunk.request]
        exchange = request.exchange
        self._collect_drops()
        parts = {key: part.array for key, part in exchange.parts.items() if key not in node.parts}
        try:
            message, lease = exchange.message(
                chunk, parts, node.drops, bool(self._statistics.timelines)
            )
        except Exception as error:
            text = f"a chunk of {request.call.name} could not be sent: {error!r}"
            self._fail(request, FleetError(text))
            return
        node.counts["bytes_sent"] += lease.input_bytes + sum(map(len, parts.values()))
        node.parts.update(parts if self._store.arena else dict.fromkeys(parts))
        node.leases[chunk.id], node.drops, node.drops_are_old = lease, [], False
        self._transport.send(chunk.node, message)

    def _finish(self, state: RequestState) -> None:
        request = self._requests.pop(state)
        if slow_imports := request.exchange.results.slow_imports:
            self._statistics.note_slow_imports(slow_imports)
        for failure in sorted(request.exchange.failures, reverse=True):
            error = error_for(failure, request, self._addresses[failure.node])
            request.skipped[request.sample_of(failure.unit)] = error
        fatal = state.failure
        request.ending.settle(fatal and error_for(fatal, request, self._addresses[fatal.node]))

    def _collect_drops(self) -> None:
        while self._dropped:
            part = self._dropped.popleft()
            for node in self._nodes.values():
                if part in node.parts:
                    node.drops.append(part)

    def _note_retry(
        self,
        chunk: Assignment,
        start: int,
        stop: int,
        cause: str,
        failures: Sequence[UnitFailure] = (),
    ) -> None:
        """Units `start` to `stop` were lost. They ran again, but for the samples that timed out."""
        if (request := self._requests.get(chunk.request)) is None:
            return
        first, end = request.sample_of(start), request.sample_of(stop - 1) + 1
        late = {request.sample_of(each.unit) for each in failures if each.how == TIMEOUT}
        gaps = sorted({first - 1, end, *(index for index in late if first <= index < end)})
        runs = [f"{a + 1} to {b - 1}" for a, b in itertools.pairwise(gaps) if b - a > 1]
        if runs:
            address = self._addresses[chunk.node]
            self._statistics.node(address)["retries"] += 1
            samples = " and ".join(runs)
            log.warning(
                "retrying samples %s, lost on node %s: %s", samples, address or LOCAL, cause
            )
