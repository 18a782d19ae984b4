"""Decides which samples run where. It has no socket and no clock.

Each public method is an event, and returns the instructions that follow from it. The invariant:
every unit of a call that finishes without a failure is in exactly one accepted chunk. A unit is a
sample, or one piece of a sample's finite differences.

A host takes chunks on credit. It is a local worker, or a node with a slot for each worker.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from ..protocol.messages import CRASH, GONE, SEVERAL_SAMPLES, TIMEOUT
from ..protocol.work import UNLOADABLE
from .sizing import Cost, round_size

# After a failure, earlier samples get this long to fail too: the plain loop would name the first.
_PATIENCE = 0.25
# A chunk that brings down whole nodes cannot be blamed by any of them.
_MOST_UNEXPLAINED_LOSSES = 10


class Failure(NamedTuple):
    unit: int
    how: str
    text: str
    host: int
    outside_samples: bool = False  # the unit is only the first that could not run


@dataclass(frozen=True, slots=True)
class Span:
    start: int
    stop: int
    host: int = 0  # where its graphs are kept, if they are
    worker: int = 0
    deaths: int = 0
    losses: int = 0


@dataclass(eq=False)
class Job:
    """One trip of a call. `spans` must cover its units; with `fixed`, they are never cut."""

    spans: list[Span]
    cost: Cost
    retries: int
    skip: bool = False
    fixed: bool = False
    most: int = 1 << 62  # units in a chunk
    omit: set[int] = field(default_factory=set)

    queue: deque[Span] = field(default_factory=deque, init=False)
    queued: int = field(default=0, init=False)
    unfinished: int = field(default=0, init=False)
    flights: set[int] = field(default_factory=set, init=False)
    crashes: Counter[int] = field(default_factory=Counter, init=False)
    skipped: dict[int, Failure] = field(default_factory=dict, init=False)
    failure: Failure | None = field(default=None, init=False)
    one_by_one: bool = field(default=False, init=False)  # no samples share a backward pass
    give_up_at: float = field(default=0.0, init=False)
    round_left: int = field(default=0, init=False)
    round_size: float = field(default=1.0, init=False)


class Send(NamedTuple):
    chunk: int
    job: Job
    host: int
    span: Span
    omit: list[int]
    first_run: bool


class Accept(NamedTuple):
    """The reply that was just reported counts."""

    sent: Send


class Abort(NamedTuple):
    sent: Send


class Retry(NamedTuple):
    sent: Send
    cause: str


class Finish(NamedTuple):
    """The job is over: `job.failure` says if it failed, and `job.skipped` what it left out."""

    job: Job


Instruction: TypeAlias = Send | Accept | Abort | Retry | Finish


@dataclass
class _Host:
    slots: int
    remote: bool
    flights: set[int] = field(default_factory=set)
    pinned: deque[tuple[Job, Span]] = field(default_factory=deque)
    speed: float = 1.0

    @property
    def credit(self) -> int:
        # A node queues a second chunk for each worker, which hides the network's round trip.
        return self.slots * (2 if self.remote else 1)


class Scheduler:
    """`expected` is how many workers there will be, for sizing chunks while they start."""

    def __init__(self, expected: int = 0) -> None:
        self.flights: dict[int, Send] = {}
        self.slots = 0
        self._expected = expected
        self._hosts: dict[int, _Host] = {}
        self._jobs: dict[Job, None] = {}
        # Ordered sets of hosts: those with an idle worker, and those with credit alone.
        self._idle: dict[int, None] = {}
        self._spare: dict[int, None] = {}
        self._chunks = itertools.count(1)
        self._out: list[Instruction] = []

    def submitted(self, job: Job) -> list[Instruction]:
        self._jobs[job] = None
        pinned_hosts = set()
        for span in job.spans:
            job.unfinished += span.stop - span.start
            host = self._hosts.get(span.host)
            if host and host.slots:
                host.pinned.append((job, span))
                pinned_hosts.add(span.host)
            else:
                self._enqueue(job, span)
        self._settle(job, 0.0)
        return self._dispatch(pinned_hosts)

    def cancelled(self, job: Job) -> list[Instruction]:
        self._retire(job)
        return self._dispatch()

    def host_changed(self, host: int, slots: int, remote: bool = False) -> list[Instruction]:
        """A host joined or changed size. With no slots it drains."""
        known = self._hosts.setdefault(host, _Host(0, remote))
        self.slots += slots - known.slots
        known.slots = slots
        while known.pinned and not slots:
            self._enqueue(*known.pinned.popleft())
        return self._dispatch([host])

    def host_left(self, host: int, cause: str, now: float) -> list[Instruction]:
        if host not in self._hosts:
            return []
        out = self.host_changed(host, 0)
        for chunk in sorted(self._hosts[host].flights):
            out += self.chunk_lost(host, chunk, -1, GONE, cause, now)
        del self._hosts[host]
        return out

    def chunk_done(
        self,
        host: int,
        chunk: int,
        timing: tuple[int, float, float],
        failures: Iterable[tuple[int, str, str]],
        now: float,
    ) -> list[Instruction]:
        """`timing` is the number of units that ran, their seconds, and the sum of squares."""
        sent = self._land(host, chunk)
        if sent:
            job, span = sent.job, sent.span
            self._learn(sent, *timing)
            for unit, how, text in failures:
                unloadable = how == UNLOADABLE
                self._fail(
                    job,
                    Failure(span.start if unloadable else unit, how, text, host, unloadable),
                    now,
                )
            job.unfinished -= span.stop - span.start
            if not job.failure:
                self._out.append(Accept(sent))
            self._settle(job, now)
        return self._dispatch([host])

    def chunk_lost(
        self, host: int, chunk: int, unit: int, fault: str, cause: str, now: float
    ) -> list[Instruction]:
        """`unit` is the one that was running, or negative."""
        sent = self._land(host, chunk)
        if sent:
            job, span = sent.job, sent.span
            if unit == SEVERAL_SAMPLES:
                job.one_by_one, fault = True, GONE
            blamed = fault != GONE and span.start <= unit < span.stop
            if blamed:
                job.crashes[unit] += 1
                if fault == TIMEOUT or job.crashes[unit] > job.retries:
                    self._fail(job, Failure(unit, fault, cause, host), now)
            else:
                span = replace(span, deaths=span.deaths + (fault != GONE), losses=span.losses + 1)
                if (
                    span.deaths > job.retries
                    or span.losses > job.retries + _MOST_UNEXPLAINED_LOSSES
                ):
                    how = CRASH if span.deaths > job.retries else GONE
                    self._fail(job, Failure(span.start, how, cause, host, True), now)
            if not job.failure:
                self._out.append(Retry(sent, cause))
                # On its own, the suspect cannot take its neighbours' work down with it again.
                cuts = [unit, unit + 1] if blamed and not job.fixed else []
                edges = sorted({span.start, *cuts, span.stop}, reverse=True)
                for stop, start in itertools.pairwise(edges):
                    self._enqueue(job, replace(span, start=start, stop=stop), first=True)
            self._settle(job, now)
        return self._dispatch([host])

    def time_passed(self, now: float) -> list[Instruction]:
        for job in list(self._jobs):
            self._settle(job, now)
        return self._dispatch()

    def _land(self, host: int, chunk: int) -> Send | None:
        """Ends a flight. None for a duplicate, a stranger, or a chunk of a job that is over."""
        sent = self.flights.get(chunk)
        if sent is None or sent.host != host:
            return None
        del self.flights[chunk]
        self._hosts[host].flights.remove(chunk)
        sent.job.flights.remove(chunk)
        return sent if sent.job in self._jobs else None

    def _learn(self, sent: Send, count: int, seconds: float, squares: float) -> None:
        cost, host = sent.job.cost, self._hosts[sent.host]
        if host.remote and count > 0 and seconds > 0 and not cost.provisional:
            speed = min(16.0, max(1 / 16, cost.mean * count / seconds))
            # A slow node reports seldom, so a long chunk counts for more.
            host.speed *= (speed / host.speed) ** min(0.5, 0.2 + seconds)
        cost.observe(count, seconds, squares, sent.first_run)

    def _fail(self, job: Job, failure: Failure, now: float) -> None:
        if job.skip and not failure.outside_samples:
            job.skipped[failure.unit] = failure
            job.omit.add(failure.unit)
        elif job.failure is None:
            job.failure, job.give_up_at = failure, now + _PATIENCE
            job.queue.clear()
        elif failure.unit < job.failure.unit:
            job.failure = failure

    def _settle(self, job: Job, now: float) -> None:
        if job.failure:
            starts = (self.flights[chunk].span.start for chunk in job.flights)
            if now < job.give_up_at and any(start < job.failure.unit for start in starts):
                return
        elif job.unfinished:
            return
        self._retire(job)
        self._out.append(Finish(job))

    def _retire(self, job: Job) -> None:
        """Its flights hold their credit until they land."""
        if job in self._jobs:
            del self._jobs[job]
            self._out += [Abort(self.flights[chunk]) for chunk in sorted(job.flights)]

    def _enqueue(self, job: Job, span: Span, first: bool = False) -> None:
        if not job.failure:
            span = replace(span, host=0, worker=0) if span.host else span
            (job.queue.appendleft if first else job.queue.append)(span)
            job.queued += span.stop - span.start

    def _dispatch(self, changed: Iterable[int] = ()) -> list[Instruction]:
        for name in changed:
            if host := self._hosts.get(name):
                while host.pinned and len(host.flights) < host.credit:
                    job, span = host.pinned.popleft()
                    if job in self._jobs and not job.failure:
                        self._send(job, name, span)
                self._file(name)
        while self._idle or self._spare:
            # Near its end, a job's chunks wait here for whichever host is free first.
            least = 1 if self._idle else self.slots
            wanting = [job for job in self._jobs if job.queue and job.queued >= least]
            if not wanting:
                break
            job = min(wanting, key=lambda job: len(job.flights))
            name = next(iter(self._idle or self._spare))
            self._send(job, name, self._cut(job, self._hosts[name]))
            self._file(name)
        out, self._out = self._out, []
        return out

    def _file(self, name: int) -> None:
        host = self._hosts[name]
        self._idle.pop(name, None)
        self._spare.pop(name, None)
        if len(host.flights) < host.credit:
            (self._idle if len(host.flights) < host.slots else self._spare)[name] = None

    def _cut(self, job: Job, host: _Host) -> Span:
        span = job.queue.popleft()
        if not job.fixed:
            if job.round_left <= 0:
                workers = max(self.slots, self._expected)
                size = round_size(job.cost, job.queued, workers)
                speed = sum(each.speed * each.slots for each in self._hosts.values()) / self.slots
                job.round_left, job.round_size = workers, size / speed
            job.round_left -= 1
            stop = span.start + max(1, min(job.most, round(job.round_size * host.speed)))
            if stop < span.stop:
                job.queue.appendleft(Span(stop, span.stop, 0, 0, span.deaths, span.losses))
                span = Span(span.start, stop, 0, 0, span.deaths, span.losses)
        job.queued -= span.stop - span.start
        return span

    def _send(self, job: Job, host: int, span: Span) -> None:
        omit = sorted(job.omit.intersection(range(span.start, span.stop))) if job.omit else []
        sent = Send(next(self._chunks), job, host, span, omit, not job.cost.weight)
        self.flights[sent.chunk] = sent
        self._hosts[host].flights.add(sent.chunk)
        job.flights.add(sent.chunk)
        self._out.append(sent)
