"""The thread that moves a fleet's calls along, while the trainer does something else.

It alone touches the sockets and the scheduler. Signals reach only the main thread, so Ctrl-C can
never leave half a message or half a decision behind.
"""

import collections
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NamedTuple

import zmq

from ..protocol import codec, work
from ..protocol.errors import FleetError, ProtocolError
from ..protocol.memory import Arena, Space
from ..protocol.messages import Chunk, Done, Drop
from ..protocol.parts import Ledger
from ..protocol.work import Results
from .parts import Store
from .records import LOCAL, Records, Slice
from .replies import Block
from .scheduler import Abort, Accept, Finish, Instruction, Job, Retry, Scheduler, Send
from .transport import Event, Joined, Left, Replied, Restarted, Transport
from .trip import Trip

log = logging.getLogger("lossfleet")

_TICK_SECONDS = 0.1


class _Flight(NamedTuple):
    """Keeps the memory that a worker may still read or write, even if the call is over."""

    trip: Trip
    space: Space | None
    sent_at: float


class Engine:
    inline = False

    def __init__(self, transport: Callable[[zmq.Poller], Transport], arena: Arena | None) -> None:
        self._dropped: collections.deque[int] = collections.deque()
        self.store = Store(arena, self._dropped.append)
        self.records = Records()
        self._poller = zmq.Poller()
        self._transport = transport(self._poller)
        self._scheduler = Scheduler(self._transport.expected)
        self._inbox: collections.deque[Trip] = collections.deque()
        self._trips: dict[Job, Trip] = {}
        self._flights: dict[int, _Flight] = {}
        self._ledgers: dict[int, Ledger] = {}
        self._slots: dict[int, int] = {}
        self._nodes: dict[int, str] = {}
        self._ending: FleetError | None = None
        # Files, not bare descriptors: a late write must fail, not reach a number's next owner.
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self._woken, self._waker = open(reading, "rb", 0), open(writing, "wb", 0)  # noqa: SIM115
        self._poller.register(reading, zmq.POLLIN)
        self._stager = ThreadPoolExecutor(1, "lossfleet-staging")
        self._thread = threading.Thread(target=self._run, name="lossfleet", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        return self._transport.expected or self._scheduler.slots

    def start(self, trip: Trip, wait_for_device: bool) -> None:
        if trip.in_transit and not wait_for_device:
            self._stager.submit(self._start_late, trip)
            return
        trip.prepare(self.store)
        self._post(trip)

    def cancel(self, trip: Trip) -> None:
        if not trip.done and trip.settle(CancelledError()):
            self._post(trip)

    def close(self) -> None:
        self._ending = self._ending or FleetError("the fleet was closed before the call had ended.")
        self._wake()
        self._stager.shutdown(wait=False)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start_late(self, trip: Trip) -> None:
        try:
            self.start(trip, wait_for_device=True)
        except Exception as error:
            trip.settle(error)

    def _post(self, trip: Trip) -> None:
        self._inbox.append(trip)
        self._wake()
        if self._ending:
            trip.settle(self._ending)

    def _wake(self) -> None:
        with contextlib.suppress(ValueError, OSError):
            self._waker.write(b".")

    def _run(self) -> None:
        try:
            next_tick = 0.0
            while not self._ending:
                readable = dict(self._poller.poll(int(1000 * _TICK_SECONDS)))
                if self._woken.fileno() in readable:
                    self._woken.read(4096)
                self._forget_dropped()
                self._read_inbox()
                self._handle(self._transport.events(readable))
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + _TICK_SECONDS
                    self._tick(now)
        except Exception as error:
            self._ending = FleetError(f"the fleet stopped after an internal error: {error!r}")
            self._ending.__cause__ = error
        finally:
            for trip in [*self._trips.values(), *self._inbox.copy()]:
                trip.settle(self._ending)
            self._trips.clear()
            self._inbox.clear()
            self._transport.close()
            self._flights.clear()
            self._woken.close()
            self._waker.close()

    def _read_inbox(self) -> None:
        while self._inbox:
            trip = self._inbox.popleft()
            if trip.done:
                self._abandon(trip)
            else:
                self._trips[trip.job] = trip
                trip.job.most = max(1, self._transport.chunk_bytes // max(1, trip.unit_bytes))
                self._obey(self._scheduler.submitted(trip.job))

    def _abandon(self, trip: Trip) -> None:
        if self._trips.pop(trip.job, None):
            self._obey(self._scheduler.cancelled(trip.job))

    def _forget_dropped(self) -> None:
        if self._dropped:
            parts = [self._dropped.popleft() for _ in range(len(self._dropped))]
            for ledger in self._ledgers.values():
                ledger.forget(parts)

    def _tick(self, now: float) -> None:
        self._handle(self._transport.tick(now, bool(self._trips) and not self._scheduler.slots))
        self._obey(self._scheduler.time_passed(now))
        # While calls run, their chunks carry this news for free.
        for host, ledger in self._ledgers.items():
            if parts := ledger.take_stale_drops():
                self._transport.send(host, Drop(parts))

    def _handle(self, events: Iterable[Event]) -> None:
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
                self.records.node(node)["restarts"] += event.workers
                log.info("a worker on node %s is restarted: %s", node or LOCAL, event.cause)
            else:
                for trip in list(self._trips.values()):
                    trip.settle(type(event.error)(*event.error.args))
                    self._abandon(trip)

    def _count_workers(self, host: int, slots: int) -> None:
        self.records.node(self._nodes.get(host))["workers"] += slots - self._slots.get(host, 0)
        self._slots[host] = slots

    def _on_left(self, event: Left) -> None:
        self._count_workers(event.host, 0)
        chunks = [
            sent.chunk for sent in self._scheduler.flights.values() if sent.host == event.host
        ]
        self._obey(self._scheduler.host_left(event.host, event.cause, time.monotonic()))
        for chunk in chunks:
            del self._flights[chunk]
        del self._slots[event.host]
        self._ledgers.pop(event.host, None)

    def _on_reply(self, event: Replied) -> None:
        host, message = event
        sent = self._scheduler.flights.get(message.id)
        if sent is None or sent.host != host:
            return
        flight, now = self._flights.pop(message.id), time.monotonic()
        if not isinstance(message, Done):
            lost = message.sample, message.fault, message.cause
            self._obey(self._scheduler.chunk_lost(host, message.id, *lost, now))
            return
        try:
            results = work.read_results(codec.decode(message.body, flight.space))
        except ProtocolError as error:
            self._reject(flight.trip, host, error)
            results = Results()
        timing = message.samples, results.seconds, results.squares
        failures = [(unit, how, text) for unit, how, text in results.failures]
        block = Block(sent.span.start, sent.span.stop, results, host, message.worker)
        self._record(flight, message, block)
        self._obey(self._scheduler.chunk_done(host, message.id, timing, failures, now), block)

    def _reject(self, trip: Trip, host: int, error: Exception) -> None:
        node = self._nodes.get(host, LOCAL)
        trip.settle(ProtocolError(f"a reply from node {node} cannot be used: {error}"))
        self._inbox.append(trip)

    def _record(self, flight: _Flight, message: Done, block: Block) -> None:
        now, node = time.perf_counter(), self._nodes.get(block.host)
        counts = self.records.node(node)
        away = max(0.0, now - flight.sent_at - message.seconds)
        size = codec.size_of(message.body) + (flight.space.read if flight.space else 0)
        counts["chunks"] += 1
        counts["samples"] += message.samples
        counts["bytes_received"] += size
        counts["compute_seconds"] += message.seconds
        counts["transfer_seconds"] += away
        flight.trip.received(size, block.stop - block.start)
        if self.records.timelines:
            # A worker's clock is not ours: its time is drawn as ending when its reply arrived.
            details = {"start": block.start, "stop": block.stop, "order": flight.trip.call.order}
            tracks = f"node {node or LOCAL}", f"worker {message.worker % (1 << 32)}"
            self.records.note(Slice(*tracks, flight.trip.name, now - message.seconds, now, details))

    def _obey(self, instructions: list[Instruction], reply: Block | None = None) -> None:
        # Workers get their next chunks before anything else is done.
        for instruction in instructions:
            if type(instruction) is Send:
                self._send(instruction)
        for instruction in instructions:
            if type(instruction) is Accept and reply:
                trip = self._trips[instruction.sent.job]
                try:
                    trip.replies.add(reply)
                except (ProtocolError, AttributeError, TypeError, ValueError) as error:
                    self._reject(trip, reply.host, error)
            elif type(instruction) is Finish:
                self._trips.pop(instruction.job).conclude(self._nodes)
            elif type(instruction) is Abort:
                self._transport.cancel(instruction.sent.host, instruction.sent.chunk)
            elif type(instruction) is Retry:
                span, node = instruction.sent.span, self._nodes.get(instruction.sent.host)
                self.records.node(node)["retries"] += 1
                where = span.start, span.stop - 1, node or LOCAL
                log.warning(
                    "retrying samples %d to %d, lost on node %s: %s", *where, instruction.cause
                )

    def _send(self, sent: Send) -> None:
        trip, ledger = self._trips[sent.job], self._ledgers[sent.host]
        body, space, size = trip.body(sent.span, sent.omit, self.store)
        parts = ledger.missing(trip.needs, trip.payloads)
        drops, call = ledger.take_drops(), trip.description.id
        self._flights[sent.chunk] = _Flight(trip, space, time.perf_counter())
        self._transport.send(
            sent.host, Chunk(sent.chunk, call, trip.needs, parts, drops, body, sent.span.worker)
        )
        size += sum(trip.by_id[part].count_sending() for part in parts)
        self.records.node(self._nodes.get(sent.host))["bytes_sent"] += size
