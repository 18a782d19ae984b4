"""Divides requests into chunks for nodes, and decides what follows from each chunk's end.

It has no socket and no clock. Methods are events; what must be done about them collects in
`instructions`. The invariant: each unit of a live request is queued, or in exactly one chunk that
is in flight or done. So without a fault, no sample runs twice.
"""

import copy
import heapq
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ...protocol.cost import Cost
from ...protocol.messages import GONE
from ...protocol.network.connection import LANES

# About how long a chunk keeps its node busy, so that nodes can join, leave and even out.
_CHUNK_SECONDS = 1.0
# After a failure, earlier samples get this long to fail too: the plain loop would name the first.
_PATIENCE = 0.25
# Nodes are lost for many reasons that are not the sample's, so these come on top of its retries.
_SPARE_LOSSES = 10


@dataclass(slots=True)
class Speed:
    """What one node has shown of one function."""

    cost: Cost = field(default_factory=Cost)
    rested: int = 0  # requests in a row of which it got nothing
    interval: int = 2  # after how many it gets one sample, in case it is faster now

    def copy(self) -> "Speed":
        return Speed(copy.copy(self.cost), self.rested, self.interval)


class Failure(NamedTuple):
    unit: int
    how: str
    text: str
    node: int


@dataclass(eq=False)
class RequestState:
    """What the scheduler knows of a request: its size, and which of its units are where."""

    units: int
    speeds: dict[int, Speed]  # by node; it outlives the request
    retries: int
    block: int = 0  # if not 0, chunks are subtrees of a `SumTree` with leaves this long
    most: int = 1 << 30  # units in a chunk, for their bytes
    together: int = 0  # if not 0, a worker runs up to so many units in about the time of one

    queue: deque[tuple[int, int]] = field(default_factory=deque, init=False)
    queued: int = field(default=0, init=False)
    flights: set["Assignment"] = field(default_factory=set, init=False)
    losses: dict[int, int] = field(default_factory=dict, init=False)  # by a chunk's start
    failure: Failure | None = field(default=None, init=False)
    over: bool = field(default=False, init=False)


@dataclass(eq=False, slots=True)
class Assignment:
    """A chunk as the scheduler sees it: a range of a request's units, given to a node."""

    id: int
    request: RequestState
    node: int
    start: int
    stop: int
    sent_at: float
    seconds: float  # for which it should keep its node busy; 0 if that is unknown
    follows: int = 0
    begun: bool = True  # or nothing waits for it to begin
    probe: bool = False


class GraphLocation(NamedTuple):
    """A chunk whose workers have kept their graphs."""

    id: int
    node: int
    start: int
    stop: int


class Send(NamedTuple):
    chunk: Assignment


class Abort(NamedTuple):
    chunk: Assignment


class Retry(NamedTuple):
    chunk: Assignment
    cause: str


class Finish(NamedTuple):
    """All its chunks are done, or it has a `failure`."""

    request: RequestState


Instruction: TypeAlias = Send | Abort | Retry | Finish


@dataclass(eq=False)
class _Node:
    workers: int
    flights: dict[int, Assignment] = field(default_factory=dict)
    busy_until: float = 0.0

    @property
    def has_room(self) -> bool:
        return self.workers > 0 and len(self.flights) < 4 * self.workers + 8


class Scheduler:
    """`ids` numbers the chunks."""

    def __init__(self, ids: Iterator[int]) -> None:
        self.instructions: deque[Instruction] = deque()
        self.nodes: dict[int, _Node] = {}
        self._ids = ids
        self._waiting: dict[RequestState, None] = {}
        self._failing: dict[RequestState, float] = {}

    @property
    def workers(self) -> int:
        return sum(node.workers for node in self.nodes.copy().values())

    def submitted(self, request: RequestState, homes: list[GraphLocation], now: float) -> None:
        """`homes` covers the request's units, or is empty."""
        for follows, node, start, stop in homes or [GraphLocation(0, 0, 0, request.units)]:
            if node in self.nodes and self.nodes[node].workers:
                self._send(request, node, start, stop, now).follows = follows
            else:
                self._enqueue(request, start, stop)
        if len(request.speeds) > len(self.nodes):
            for gone in request.speeds.keys() - self.nodes.keys():
                del request.speeds[gone]
        if request.queued and len(self.nodes) > 1:
            self._probe(request, now)
        self._hand_out(now)

    def cancelled(self, request: RequestState, now: float) -> None:
        self._end(request)
        self._hand_out(now)

    def node_changed(self, node: int, workers: int, now: float) -> None:
        """It has joined, or has another number of workers: none while it drains."""
        self.nodes.setdefault(node, _Node(workers)).workers = workers
        self._hand_out(now)

    def node_left(self, node: int, cause: str, now: float) -> None:
        for chunk in sorted(self.nodes.pop(node).flights.values(), key=lambda each: -each.start):
            request = chunk.request
            request.flights.discard(chunk)
            request.losses[chunk.start] = request.losses.get(chunk.start, 0) + 1
            if request.losses[chunk.start] > request.retries + _SPARE_LOSSES:
                self._fail(request, Failure(chunk.start, GONE, cause, node), now)
            if not (request.over or request.failure):
                self.instructions.append(Retry(chunk, cause))
                self._enqueue(request, chunk.start, chunk.stop, first=True)
            self._settle(request, now)
        self._hand_out(now)

    def chunk_begun(self, chunk: Assignment, now: float) -> None:
        chunk.begun = True
        self._hand_out(now)

    def chunk_done(
        self,
        chunk: Assignment,
        timing: tuple[int, float, float],
        failure: Failure | None,
        now: float,
    ) -> None:
        """`timing` has the units that ran, their seconds, and the sum of the squares of those."""
        request = chunk.request
        self._land(chunk)
        request.flights.remove(chunk)
        speed = request.speeds.setdefault(chunk.node, Speed())
        if chunk.probe:
            speed.cost = Cost()
        speed.cost.observe(*timing, first_run=not chunk.seconds)
        if failure:
            self._fail(request, failure, now)
        self._settle(request, now)
        self._hand_out(now)

    def time_passed(self, now: float) -> None:
        for request in list(self._failing):
            self._settle(request, now)
        self._hand_out(now)

    def _hand_out(self, now: float) -> None:
        served = []
        for request in self._waiting:
            if not any(node.has_room for node in self.nodes.values()):
                break
            while request.queued and self._send_shares(request, now):
                pass
            if not request.queued:
                served.append(request)
        for request in served:
            del self._waiting[request]

    def _send_shares(self, request: RequestState, now: float) -> bool:
        """One chunk to each node that should have one now. Returns whether there was any."""
        unbegun: dict[int, list[float]] = {}
        for chunk in request.flights:
            if not chunk.begun:
                unbegun.setdefault(chunk.node, []).append(chunk.seconds or math.inf)
        # Chunks that are short for their bytes travel side by side.
        hungry = [
            number
            for number, node in self.nodes.items()
            if node.has_room
            and len(ahead := unbegun.get(number, ())) < LANES
            and sum(ahead) < _CHUNK_SECONDS / 2
        ]
        shares, sent = self._shares(request, now) if hungry else {}, []
        for number in hungry:
            if shares.get(number) and request.queued:
                mean = _mean(request, number)
                rounds = max(1, int(_CHUNK_SECONDS / mean)) if mean else 1
                each = max(rounds, request.block or request.together)
                most = min(request.most, self.nodes[number].workers * each)
                sent.append(
                    self._send(request, number, *_cut(request, min(shares[number], most)), now)
                )
        for chunk in sent:
            chunk.begun = not request.queued
        return bool(sent)

    def _shares(self, request: RequestState, now: float) -> dict[int, int]:
        """How many of the queued units each node would run, if all were to end soonest."""
        nodes = {number: node for number, node in self.nodes.items() if node.workers}
        if len(nodes) < 2:
            return dict.fromkeys(nodes, request.queued)
        means = {number: _mean(request, number) for number in nodes}
        known = [mean for mean in means.values() if mean]
        usual = sum(known) / len(known) if known else 1.0
        costs = {number: mean or usual for number, mean in means.items()}
        free = {number: max(0.0, node.busy_until - now) for number, node in nodes.items()}
        for chunk in request.flights:
            if not chunk.seconds and chunk.node in nodes:
                free[chunk.node] += usual
        # All the rounds that surely end before the last one, then the rest in the order of ending.
        rate = sum(node.workers / costs[number] for number, node in nodes.items())
        level = min(free.values()) + request.queued / rate
        shares, ends = {}, []
        for number, node in nodes.items():
            rounds = max(0, int((level - free[number]) / costs[number]))
            shares[number] = rounds * node.workers
            ends.append((free[number] + (rounds + 1) * costs[number], number))
        heapq.heapify(ends)
        left = request.queued - sum(shares.values())
        while left > 0:
            end, number = ends[0]
            heapq.heapreplace(ends, (end + costs[number], number))
            shares[number] += min(left, nodes[number].workers)
            left -= nodes[number].workers
        return shares

    def _probe(self, request: RequestState, now: float) -> None:
        for number, share in self._shares(request, now).items():
            speed = request.speeds.setdefault(number, Speed())
            speed.rested, speed.interval = (0, 2) if share else (speed.rested + 1, speed.interval)
            if speed.rested > speed.interval and request.queued and self.nodes[number].has_room:
                speed.rested, speed.interval = 0, 4 * speed.interval
                self._send(request, number, *_cut(request, 1), now).probe = True

    def _send(
        self, request: RequestState, number: int, start: int, stop: int, now: float
    ) -> Assignment:
        node = self.nodes[number]
        seconds = _mean(request, number) * (stop - start) / node.workers
        node.busy_until = max(now, node.busy_until) + seconds
        chunk = Assignment(next(self._ids), request, number, start, stop, now, seconds)
        node.flights[chunk.id] = chunk
        request.flights.add(chunk)
        self.instructions.append(Send(chunk))
        return chunk

    def _land(self, chunk: Assignment) -> None:
        node = self.nodes[chunk.node]
        del node.flights[chunk.id]
        if not node.flights:
            node.busy_until = 0.0

    def _enqueue(self, request: RequestState, start: int, stop: int, first: bool = False) -> None:
        (request.queue.appendleft if first else request.queue.append)((start, stop))
        request.queued += stop - start
        self._waiting[request] = None

    def _fail(self, request: RequestState, failure: Failure, now: float) -> None:
        request.failure, request.queued = min(failure, request.failure or failure), 0
        self._failing.setdefault(request, now + _PATIENCE)

    def _settle(self, request: RequestState, now: float) -> None:
        if failure := request.failure:
            earlier = any(chunk.start < failure.unit for chunk in request.flights)
            ended = not earlier or now >= self._failing.get(request, now)
        else:
            ended = not (request.flights or request.queued)
        if ended and not request.over:
            self._end(request)
            self.instructions.append(Finish(request))

    def _end(self, request: RequestState) -> None:
        request.over, request.queued = True, 0
        self._waiting.pop(request, None)
        self._failing.pop(request, None)
        while request.flights:
            chunk = request.flights.pop()
            if chunk.node in self.nodes:
                self._land(chunk)
                self.instructions.append(Abort(chunk))


def _mean(request: RequestState, node: int) -> float:
    speed = request.speeds.get(node)
    return speed.cost.mean if speed and speed.cost.weight else 0.0


def _cut(request: RequestState, size: int) -> tuple[int, int]:
    """Takes up to that many units from the queue; but at least one block."""
    start, end = request.queue.popleft()
    if request.block:
        width = request.block
        while (
            start + width < end
            and start % (2 * width) == 0
            and min(start + 2 * width, request.units) <= min(end, start + size)
        ):
            width *= 2
        size = width
    stop = min(end, start + size)
    if stop < end:
        request.queue.appendleft((stop, end))
    request.queued -= stop - start
    return start, stop
