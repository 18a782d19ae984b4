"""Divides requests into chunks for nodes, and decides what follows from each chunk's end.

It has no socket and no clock. Methods are events; what must be done about them collects in
`instructions`. The invariant: each unit of a live request is queued, or waits as a suspect, or
is in exactly one chunk that is in flight or done. So without a fault, no sample runs twice.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ...protocol.cost import Cost, Timing
from ...protocol.messages import GONE, NODE_CRASH
from ...protocol.network.connection import LANES
from .assignments import Assignment, Failure, KeptChunk, NodeLoad, RequestState, Speed
from .largest_first import ORDERED_PER_WORKER
from .shares import shares
from .suspects import Suspects

# About how long a chunk keeps its node busy, so that nodes can join, leave and even out.
_CHUNK_SECONDS = 1.0
# After a failure, earlier samples get this long to fail too: the plain loop would name the first.
_PATIENCE = 0.25
# Nodes are lost for many reasons that are not the sample's, so these come on top of its retries.
_SPARE_LOSSES = 10


class Send(NamedTuple):
    """Send the chunk to its node."""

    chunk: Assignment


class AbortChunk(NamedTuple):
    """Tell the chunk's node that its reply is not wanted."""

    chunk: Assignment


class Retry(NamedTuple):
    """Tell the user that the chunk was lost with its node, and that its units run again."""

    chunk: Assignment
    cause: str


class Skip(NamedTuple):
    """Leave the failure's sample out of the chunks that are sent from now on."""

    request: RequestState
    failure: Failure


class FinishRequest(NamedTuple):
    """End the request: all its chunks are done, or it has a `failure`."""

    request: RequestState


Instruction: TypeAlias = Send | AbortChunk | Retry | Skip | FinishRequest


class Scheduler:
    """Shares a trainer's nodes among its requests. `ids` numbers the chunks."""

    def __init__(self, ids: Iterator[int]) -> None:
        self.instructions: deque[Instruction] = deque()
        self.nodes: dict[int, NodeLoad] = {}
        self._ids = ids
        self._waiting: dict[RequestState, None] = {}  # those with queued units, oldest first
        self._failing: dict[RequestState, float] = {}  # when each ends at the latest
        # While any request has suspects to run, nothing else is sent.
        self._suspected: dict[RequestState, Suspects] = {}

    @property
    def workers(self) -> int:
        return sum(load.workers for load in self.nodes.copy().values())

    def submitted(self, request: RequestState, graphs: Sequence[KeptChunk], now: float) -> None:
        """For a derivative, `graphs` says where all its units' graphs lie. It may be empty."""
        if not graphs:
            self._enqueue(request, 0, request.units)
        for follows, node, start, stop in graphs:
            if node in self.nodes and self.nodes[node].workers and not self._suspected:
                self._send(request, node, start, stop, now).follows = follows
            else:
                self._enqueue(request, start, stop)
        if len(request.speeds) > len(self.nodes):
            for gone in request.speeds.keys() - self.nodes.keys():
                del request.speeds[gone]
        if request.queued and len(self.nodes) > 1 and not self._suspected:
            self._probe_slow_nodes(request, now)
        self._hand_out(now)

    def cancelled(self, request: RequestState, now: float) -> None:
        self._end(request)
        self._hand_out(now)

    def node_changed(self, node: int, workers: int, now: float) -> None:
        """The node has joined, or has another number of workers: none while it drains."""
        self.nodes.setdefault(node, NodeLoad(workers)).workers = workers
        self._hand_out(now)

    def node_left(self, node: int, cause: str, now: float, died: bool = True) -> None:
        """The node's chunks are lost. Unless it has `died`, no sample is suspected."""
        load = self.nodes.pop(node)
        # A node that drains has had SIGTERM, and whatever kills it then is no sample.
        is_suspicious = died and load.workers > 0
        # Each chunk returns to the front of its queue, so this order keeps the batch's.
        for chunk in sorted(load.in_flight.values(), key=lambda each: -each.start):
            request = chunk.request
            request.in_flight.discard(chunk)
            request.times_lost[chunk.start] = request.times_lost.get(chunk.start, 0) + 1
            if request.times_lost[chunk.start] > request.retries + _SPARE_LOSSES:
                self._fail(request, Failure(chunk.start, GONE, cause, node), now)
            if not (request.over or request.failure):
                self._chunk_lost(chunk, cause, is_suspicious and chunk.begun, now)
            self._settle(request, now)
        self._hand_out(now)

    def chunk_begun(self, chunk: Assignment, now: float) -> None:
        chunk.begun = True
        self._hand_out(now)

    def chunk_done(
        self, chunk: Assignment, timing: Timing, failure: Failure | None, now: float
    ) -> None:
        request = chunk.request
        self._take_from_node(chunk)
        request.in_flight.remove(chunk)
        if (speed := request.speeds.get(chunk.node)) is None:
            speed = request.speeds[chunk.node] = Speed()
        if chunk.probe:
            speed.cost = Cost()
        speed.cost.observe(timing, first_run=not chunk.seconds)
        if failure:
            self._fail(request, failure, now)
        self._settle(request, now)
        self._hand_out(now)

    def time_passed(self, now: float) -> None:
        for request in list(self._failing):
            self._settle(request, now)
        self._hand_out(now)

    def _chunk_lost(self, chunk: Assignment, cause: str, may_be_to_blame: bool, now: float) -> None:
        request, units = chunk.request, range(chunk.start, chunk.stop)
        if chunk.is_suspect and may_be_to_blame:
            self._blame(chunk, cause, now)
            return
        self.instructions.append(Retry(chunk, cause))
        if chunk.is_suspect:
            self._suspected[request].waiting.appendleft(chunk.start)
            return
        to_queue = [units]
        if may_be_to_blame:
            suspects = request.suspects = request.suspects or Suspects()
            innocent = suspects.node_died_under(units)
            if suspects.waiting:
                self._suspected[request] = suspects
            if not request.block:
                to_queue = innocent
        for each in reversed(to_queue):
            self._enqueue(request, each.start, each.stop, in_front=True)

    def _blame(self, chunk: Assignment, cause: str, now: float) -> None:
        request, failure = chunk.request, Failure(chunk.start, NODE_CRASH, cause, chunk.node)
        if not request.skip:
            self._fail(request, failure, now)
            return
        self.instructions.append(Skip(request, failure))
        if not chunk.is_trial:
            # A node must still mark its place in the results as empty.
            self._enqueue(request, chunk.start, chunk.stop, in_front=True)

    def _send_suspects(self, now: float) -> None:
        """Sends one suspect to each node that has nothing else to run."""
        idle = [node for node, load in self.nodes.items() if load.workers and not load.in_flight]
        for request, suspects in list(self._suspected.items()):
            while suspects.waiting and idle:
                unit = suspects.waiting.popleft()
                chunk = self._send(request, idle.pop(), unit, unit + 1, now)
                chunk.is_suspect, chunk.begun = True, False
            if not (suspects.waiting or any(chunk.is_suspect for chunk in request.in_flight)):
                del self._suspected[request]

    def _hand_out(self, now: float) -> None:
        if self._suspected:
            self._send_suspects(now)
            if self._suspected:
                return
        served = []
        for request in self._waiting:
            with_room = [node for node, load in self.nodes.items() if load.has_room]
            if not with_room:
                break
            while request.queued and self._send_shares(request, with_room, now):
                pass
            if not request.queued:
                served.append(request)
        for request in served:
            del self._waiting[request]

    def _send_shares(self, request: RequestState, nodes: list[int], now: float) -> bool:
        """Sends a chunk to each of those nodes that is due one. Returns whether any was."""
        if request.in_flight:
            nodes = self._ready_for_more(request, nodes)
        sizes = shares(request, self.nodes, now) if nodes else {}
        sent = []
        for node in nodes:
            if sizes.get(node) and request.queued:
                start, stop = request.take(min(sizes[node], self._longest_chunk(request, node)))
                sent.append(chunk := self._send(request, node, start, stop, now))
                if request.gains_from_order(node):
                    workers = self.nodes[node].workers
                    chunk.first = request.sizes.largest_first(start, stop, request.block, workers)
        for chunk in sent:
            # A node that was dead before the chunk came must not count against its samples.
            chunk.begun = not (request.queued or request.suspects)
        return bool(sent)

    def _ready_for_more(self, request: RequestState, nodes: list[int]) -> list[int]:
        """Those of the nodes on which little of this request waits to begin."""
        not_begun: dict[int, list[float]] = {}  # the seconds of such chunks, by node
        for chunk in request.in_flight:
            if not chunk.begun:
                not_begun.setdefault(chunk.node, []).append(chunk.seconds or math.inf)
        # Chunks that are short for their bytes travel side by side.
        return [
            node
            for node in nodes
            if self.nodes[node].has_room
            and len(ahead := not_begun.get(node, ())) < LANES
            and sum(ahead) < _CHUNK_SECONDS / 2
        ]

    def _longest_chunk(self, request: RequestState, node: int) -> int:
        seconds, workers = request.seconds_a_unit(node), self.nodes[node].workers
        per_worker = max(1, int(_CHUNK_SECONDS / seconds)) if seconds else 1
        per_worker = max(per_worker, request.block or request.together)
        # Only the samples of one chunk can be put in order. But a node of unknown speed must not
        # take work that others might do sooner.
        may_grow = per_worker < ORDERED_PER_WORKER and (seconds or len(self.nodes) == 1)
        if may_grow and workers > 1 and request.gains_from_order(node):
            start, end = request.queue[0]
            if request.sizes.differ(start, min(end, start + workers * ORDERED_PER_WORKER)):
                per_worker = ORDERED_PER_WORKER
        return min(request.max_units, workers * per_worker)

    def _probe_slow_nodes(self, request: RequestState, now: float) -> None:
        """A node too slow to be given a share gets one unit, at growing intervals."""
        for node, share in shares(request, self.nodes, now).items():
            speed = request.speeds.setdefault(node, Speed())
            if share:
                speed.passed_over, speed.interval = 0, 2
            else:
                speed.passed_over += 1
            if speed.passed_over > speed.interval and request.queued and self.nodes[node].has_room:
                speed.passed_over, speed.interval = 0, 4 * speed.interval
                self._send(request, node, *request.take(1), now).probe = True

    def _send(
        self, request: RequestState, node: int, start: int, stop: int, now: float
    ) -> Assignment:
        load = self.nodes[node]
        seconds = request.seconds_a_unit(node) * (stop - start) / load.workers
        load.busy_until = max(now, load.busy_until) + seconds
        chunk = Assignment(next(self._ids), request, node, start, stop, now, seconds)
        load.in_flight[chunk.id] = chunk
        request.in_flight.add(chunk)
        self.instructions.append(Send(chunk))
        return chunk

    def _take_from_node(self, chunk: Assignment) -> None:
        load = self.nodes[chunk.node]
        del load.in_flight[chunk.id]
        if not load.in_flight:
            load.busy_until = 0.0

    def _enqueue(
        self, request: RequestState, start: int, stop: int, in_front: bool = False
    ) -> None:
        (request.queue.appendleft if in_front else request.queue.append)((start, stop))
        request.queued += stop - start
        self._waiting[request] = None

    def _fail(self, request: RequestState, failure: Failure, now: float) -> None:
        request.failure, request.queued = min(failure, request.failure or failure), 0
        self._failing.setdefault(request, now + _PATIENCE)
        self._suspected.pop(request, None)

    def _settle(self, request: RequestState, now: float) -> None:
        """Ends the request, if the time for that has come."""
        if failure := request.failure:
            earlier_runs = any(chunk.start < failure.unit for chunk in request.in_flight)
            has_ended = not earlier_runs or now >= self._failing.get(request, now)
        else:
            suspects_wait = request.suspects and request.suspects.waiting
            has_ended = not (request.in_flight or request.queued or suspects_wait)
        if has_ended and not request.over:
            self._end(request)
            self.instructions.append(FinishRequest(request))

    def _end(self, request: RequestState) -> None:
        request.over, request.queued = True, 0
        self._waiting.pop(request, None)
        self._failing.pop(request, None)
        self._suspected.pop(request, None)
        while request.in_flight:
            chunk = request.in_flight.pop()
            if chunk.node in self.nodes:
                self._take_from_node(chunk)
                self.instructions.append(AbortChunk(chunk))
