"""Tells the scheduler what the transport saw, and carries out its instructions.

Only the engine's thread calls it. Whatever goes wrong with one call ends that call alone.
"""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from ..protocol import codec, work
from ..protocol.errors import FleetError, ProtocolError
from ..protocol.memory import Space
from ..protocol.messages import GONE, NO_SAMPLE, Chunk, Done, Drop
from ..protocol.parts import Ledger
from ..protocol.work import UNLOADABLE, Results
from .parts import Store
from .records import LOCAL, Records, Slice
from .replies import Block
from .scheduler import Abort, Accept, Finish, Instruction, Job, Retry, Scheduler, Send
from .transport import Event, Joined, Left, Replied, Restarted, Transport
from .trip import Trip

log = logging.getLogger("lossfleet")


class _Flight(NamedTuple):
    """Keeps the memory that a worker may still read or write, even if the call is over."""

    trip: Trip
    space: Space | None
    sent_at: float


class Dispatcher:
    def __init__(self, transport: Transport, store: Store, records: Records) -> None:
        self._transport, self._store, self._records = transport, store, records
        self._scheduler = Scheduler(transport.expected)
        self._trips: dict[Job, Trip] = {}
        self._flights: dict[int, _Flight] = {}
        self._unsent: list[Send] = []
        self._ledgers: dict[int, Ledger] = {}
        self._slots: dict[int, int] = {}
        self._nodes: dict[int, str] = {}

    @property
    def workers(self) -> int:
        return self._transport.expected or self._scheduler.slots

    def take(self, trip: Trip) -> None:
        """Starts a trip, or abandons one that has been settled."""
        if not trip.done:
            self._trips[trip.job] = trip
            trip.job.most = max(1, self._transport.chunk_bytes // max(1, trip.unit_bytes))
            self._obey(self._scheduler.submitted(trip.job))
        elif self._trips.pop(trip.job, None):
            self._obey(self._scheduler.cancelled(trip.job))

    def forget(self, parts: list[int]) -> None:
        for ledger in self._ledgers.values():
            ledger.forget(parts)

    def tick(self, now: float) -> None:
        self.handle(self._transport.tick(now, bool(self._trips) and not self._scheduler.slots))
        # Those that failed here, and those whose cancelling a second Ctrl-C cut short.
        for trip in [trip for trip in self._trips.values() if trip.done]:
            self.take(trip)
        while self._unsent:
            self._lose(self._unsent.pop(), "it could not be sent")
        self._obey(self._scheduler.time_passed(now))
        # While calls run, their chunks carry this news for free.
        for host, ledger in self._ledgers.items():
            if parts := ledger.take_stale_drops():
                self._transport.send(host, Drop(parts))

    def close(self, error: FleetError | None) -> None:
        for trip in self._trips.values():
            trip.settle(error)
        self._trips.clear()
        self._transport.close()
        self._flights.clear()

    def handle(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Replied):
                self._on_reply(event)
            elif isinstance(event, Joined):
                if event.node:
                    self._nodes[event.host] = event.node
                self._ledgers.setdefault(event.host, Ledger())
                self._count_workers(event.host, event.slots)
                self._obey(self._scheduler.host_changed(event.host, event.slots, bool(event.node)))
            elif isinstance(event, Left):
                self._on_left(event)
            elif isinstance(event, Restarted):
                node = self._nodes.get(event.host)
                self._records.node(node)["restarts"] += event.workers
                log.info("a worker on node %s is restarted: %s", node or LOCAL, event.cause)
            else:
                for trip in list(self._trips.values()):
                    trip.settle(type(event.error)(*event.error.args))
                    self.take(trip)

    def _count_workers(self, host: int, slots: int) -> None:
        self._records.node(self._nodes.get(host))["workers"] += slots - self._slots.get(host, 0)
        self._slots[host] = slots

    def _on_left(self, event: Left) -> None:
        self._count_workers(event.host, 0)
        chunks = [
            sent.chunk for sent in self._scheduler.flights.values() if sent.host == event.host
        ]
        self._obey(self._scheduler.host_left(event.host, event.cause, time.monotonic()))
        for chunk in chunks:
            self._flights.pop(chunk, None)
        del self._slots[event.host]
        self._ledgers.pop(event.host, None)

    def _on_reply(self, event: Replied) -> None:
        host, message = event
        sent = self._scheduler.flights.get(message.id)
        if sent is None or sent.host != host or message.id not in self._flights:
            log.debug("dropped a late or repeated reply for chunk %d", message.id)
            return
        flight, now = self._flights.pop(message.id), time.monotonic()
        if not isinstance(message, Done):
            if message.sample != NO_SAMPLE:
                flight.trip.sample_was_lost()
            lost = message.sample, message.fault, message.cause
            self._obey(self._scheduler.chunk_lost(host, message.id, *lost, now))
            return
        start, stop = sent.span.start, sent.span.stop
        try:
            results = work.read_results(codec.decode(message.body, flight.space))
            failures = [(unit, how, text) for unit, how, text in results.failures]
            for unit, how, _ in failures:
                if how != UNLOADABLE and not start <= unit < stop:
                    raise ProtocolError("it blames a sample that was not in its chunk")
        except ProtocolError as error:
            self._reject(flight.trip, host, error)
            results, failures = Results(), []
        block = Block(start, stop, results, host, message.worker)
        self._record(flight, message, block)
        flight.trip.warnings += results.warnings
        stops_early = any(how == UNLOADABLE or not sent.job.skip for _, how, _ in failures)
        if message.samples < flight.trip.owed(sent.span, sent.omit) and not stops_early:
            # A node that took this trainer for dead cut it short. Its zeros are no gradients.
            self._lose(sent, "its worker left samples out")
            return
        timing = message.samples, results.seconds, results.squares
        self._obey(self._scheduler.chunk_done(host, message.id, timing, failures, now), block)

    def _lose(self, sent: Send, cause: str) -> None:
        if (trip := self._trips.get(sent.job)) and trip.done:
            self.take(trip)
        lost = sent.host, sent.chunk, NO_SAMPLE, GONE, cause
        self._obey(self._scheduler.chunk_lost(*lost, time.monotonic()))

    def _reject(self, trip: Trip, host: int, error: Exception) -> None:
        node = self._nodes.get(host, LOCAL)
        trip.settle(ProtocolError(f"a reply from node {node} cannot be used: {error}"))

    def _record(self, flight: _Flight, message: Done, block: Block) -> None:
        now, node = time.perf_counter(), self._nodes.get(block.host)
        counts = self._records.node(node)
        away = max(0.0, now - flight.sent_at - message.seconds)
        size = codec.size_of(message.body) + (flight.space.read if flight.space else 0)
        counts["chunks"] += 1
        counts["samples"] += message.samples
        counts["bytes_received"] += flight.trip.received(size, block, message.samples)
        counts["compute_seconds"] += message.seconds
        counts["transfer_seconds"] += away
        if self._records.timelines:
            # A worker's clock is not ours: its time is drawn as ending when its reply arrived.
            details = {"start": block.start, "stop": block.stop, "order": flight.trip.call.order}
            details["samples"] = message.samples
            tracks = f"node {node or LOCAL}", f"worker {message.worker % (1 << 32)}"
            self._records.note(
                Slice(*tracks, flight.trip.name, now - message.seconds, now, details)
            )

    def _obey(self, instructions: list[Instruction], reply: Block | None = None) -> None:
        # Workers get their next chunks before anything else is done.
        for instruction in instructions:
            if type(instruction) is Send:
                self._send(instruction)
        for instruction in instructions:
            if type(instruction) is Accept and reply:
                trip = self._trips[instruction.sent.job]
                try:
                    trip.accept(reply)
                except Exception as error:
                    self._reject(trip, reply.host, error)
            elif type(instruction) is Finish:
                trip = self._trips.pop(instruction.job)
                if not trip.conclude(self._nodes):
                    self.take(trip)
            elif type(instruction) is Abort and instruction.sent.chunk in self._flights:
                self._transport.cancel(instruction.sent.host, instruction.sent.chunk)
            elif type(instruction) is Retry:
                self._note_retry(*instruction)

    def _note_retry(self, sent: Send, cause: str) -> None:
        node, pieces = self._nodes.get(sent.host), self._trips[sent.job].call.pieces
        self._records.node(node)["retries"] += 1
        where = sent.span.start // pieces, (sent.span.stop - 1) // pieces, node or LOCAL
        log.warning("retrying samples %d to %d, lost on node %s: %s", *where, cause)

    def _send(self, sent: Send) -> None:
        trip, ledger = self._trips[sent.job], self._ledgers[sent.host]
        try:
            body, space, size = trip.body(sent.span, sent.omit, self._store)
        except Exception as error:
            failure = FleetError(f"a chunk of {trip.name} could not be sent: {error!r}")
            failure.__cause__ = error
            trip.settle(failure)
            self._unsent.append(sent)
            return
        parts = ledger.missing(trip.needs, trip.payloads)
        drops, call = ledger.take_drops(), trip.description.id
        self._flights[sent.chunk] = _Flight(trip, space, time.perf_counter())
        self._transport.send(
            sent.host, Chunk(sent.chunk, call, trip.needs, parts, drops, body, sent.span.worker)
        )
        size += sum(trip.by_id[part].count_sending() for part in parts)
        self._records.node(self._nodes.get(sent.host))["bytes_sent"] += size
