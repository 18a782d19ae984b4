"""Decides which group a free worker runs next, and what follows from its end.

It has no socket, no clock and no memory. Methods are events; what must be done about them collects
in `instructions`. The invariant: when a chunk finishes without a failure, each of its units is
omitted, or in exactly one finished group that has not been undone.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ...protocol.cost import Cost
from ...protocol.messages import CRASH, GONE, LOAD_CRASH, TIMEOUT, UNLOADABLE
from ...protocol.tickets import SEVERAL
from .group_size import LONGEST_GROUP, group_size

# After a failure, earlier samples get this long to fail too: the plain loop would name the first.
_PATIENCE = 0.25
# The process that forks workers is seldom lost through a sample's fault. But it may be, every time.
_SPARE_LOSSES = 10


@dataclass(eq=False)
class Turns:
    """One trainer's claim on the workers."""

    used: float = 0.0  # workers' seconds, counted up to the dealer's last event
    running: Counter[int] = field(default_factory=Counter)  # groups, by request
    waiting: dict[int, list["Chunk"]] = field(default_factory=dict)  # by request


@dataclass(eq=False)
class Chunk:
    """With `summed`, a worker's groups count only as long as its one sum does."""

    trainer: Turns
    request: int
    start: int
    stop: int
    cost: Cost
    retries: int
    skip: bool = False
    summed: bool = False
    block: int = 0  # if not 0, each group is this long, and has a sum to itself
    omit: set[int] = field(default_factory=set)
    together: int = 0  # if not 0, a group's samples run at once, and there should be up to so many

    queue: deque[tuple[int, int]] = field(default_factory=deque, init=False)
    queued: int = field(default=0, init=False)
    unfinished: int = field(default=0, init=False)
    running: set["Group"] = field(default_factory=set, init=False)
    finished: list["Group"] = field(default_factory=list, init=False)
    failures: list[list[Any]] = field(default_factory=list, init=False)  # as in a Reply
    retried: list[list[Any]] = field(default_factory=list, init=False)
    failed_at: float = field(default=math.inf, init=False)
    over: bool = field(default=False, init=False)
    crashes: Counter[int] = field(default_factory=Counter, init=False)
    # By the group's start, so that workers that were loading side by side count as one attempt.
    load_crashes: Counter[int] = field(default_factory=Counter, init=False)
    losses: Counter[int] = field(default_factory=Counter, init=False)  # by unit
    one_at_a_time: bool = field(default=False, init=False)  # from such a crash until a group ends
    # By their starts: blocks whose samples were lost together, and those that now run one by one.
    lost_together: set[int] = field(default_factory=set, init=False)
    one_by_one: set[int] = field(default_factory=set, init=False)
    round_left: int = field(default=0, init=False)
    round_size: int = field(default=1, init=False)


@dataclass(eq=False, slots=True)
class Group:
    chunk: Chunk
    worker: int
    start: int
    stop: int
    first_run: bool  # its cost was unknown
    began: float
    ended: float = 0.0
    timing: tuple[int, float, float] = (0, 0.0, 0.0)  # units, seconds, their squares


class Undo(NamedTuple):
    """Nothing that the group wrote counts, nor does its sum."""

    group: Group


class Abort(NamedTuple):
    group: Group


class Finish(NamedTuple):
    """Reply: the chunk is complete, or `failed_at` is finite."""

    chunk: Chunk


class Release(NamedTuple):
    """Every worker has left the chunk, which is over."""

    chunk: Chunk


Instruction: TypeAlias = Undo | Abort | Finish | Release


class Dealer:
    """`workers` is how many there will be, for sizing groups while they start."""

    def __init__(self, workers: int) -> None:
        self.instructions: deque[Instruction] = deque()
        self.running: dict[int, Group] = {}  # by worker
        self.idle: dict[int, None] = {}
        self._workers = workers
        # For each worker that lives, the groups whose graphs it keeps.
        self._pinned: dict[int, deque[tuple[Chunk, int, int]]] = {}
        self._awaited: dict[int, None] = {}  # the workers that have some
        self._active: dict[Turns, None] = {}  # ordered, so that ties go to the earliest
        self._failing: dict[Chunk, float] = {}
        self._counted_to = 0.0

    def add(self, chunk: Chunk, homes: list[tuple[int, int, int]], now: float) -> None:
        """`homes` is empty, or has the start, stop and worker of groups to follow.

        Those must cover the chunk, and be its blocks if it has any.
        """
        self._count(now)
        trainer = chunk.trainer
        if trainer not in self._active:
            # A pause earns a moment's head start, not the node to itself.
            least = min((other.used for other in self._active), default=0.0)
            trainer.used = min(max(trainer.used, least - 0.1), least + 1.0)
            self._active[trainer] = None
        chunk.unfinished = chunk.stop - chunk.start
        if not homes:
            self._enqueue(chunk, chunk.start, chunk.stop)
        for start, stop, worker in homes:
            if worker in self._pinned:
                self._pinned[worker].append((chunk, start, stop))
                self._awaited[worker] = None
            else:
                self._enqueue(chunk, start, stop)

    def cancel(self, chunk: Chunk) -> None:
        if not chunk.over:
            self._end(chunk)

    def worker_free(self, worker: int) -> None:
        self._pinned.setdefault(worker, deque())
        self.idle[worker] = None

    def group_finished(
        self, worker: int, timing: tuple[int, float, float], failed_at: int, now: float
    ) -> None:
        """`failed_at` is the unit that ends the request, or negative."""
        group = self._land(worker, now)
        chunk = group.chunk
        group.ended, group.timing = now, timing
        chunk.cost.observe(*timing, group.first_run)
        chunk.finished.append(group)
        chunk.unfinished -= group.stop - group.start
        chunk.one_at_a_time = False
        if failed_at >= 0:
            self._fail(chunk, failed_at, now)
        self._settle(chunk, now)

    def group_returned(self, worker: int, now: float) -> None:
        group = self._land(worker, now)
        self._enqueue(group.chunk, group.start, group.stop, first=True)
        self._settle(group.chunk, now)

    def worker_lost(
        self, worker: int, doing: int | None, fault: str, cause: str, now: float
    ) -> None:
        """`doing` is as on its board, or None if it had not begun its ticket."""
        self.idle.pop(worker, None)
        self._awaited.pop(worker, None)
        for pinned in self._pinned.pop(worker, ()):
            self._enqueue(*pinned)
        if worker not in self.running:
            return
        if doing is None or self.running[worker].chunk.over:
            self.group_returned(worker, now)
            return
        group = self._land(worker, now)
        chunk, undone = group.chunk, [group]
        cuts = self._blame(group, doing, fault, cause, now)
        if chunk.summed and not chunk.block and chunk.failed_at == math.inf:
            undone += [each for each in chunk.finished if each.worker == worker]
            chunk.finished = [each for each in chunk.finished if each.worker != worker]
            chunk.unfinished += sum(each.stop - each.start for each in undone[1:])
        for each in undone:
            self.instructions.append(Undo(each))
            if chunk.failed_at == math.inf:
                chunk.retried.append([each.start, each.stop, cause])
            # On its own, a suspect cannot take its neighbours' work down with it again.
            edges = {each.start, each.stop, *(cuts if each is group and not chunk.block else ())}
            for stop, start in itertools.pairwise(sorted(edges, reverse=True)):
                self._enqueue(chunk, start, stop, first=True)
        self._settle(chunk, now)

    def time_passed(self, now: float) -> None:
        for chunk in list(self._failing):
            self._settle(chunk, now)

    def next_group(self, now: float) -> Group | None:
        """A group for a free worker, which is then busy."""
        if not self.idle:
            return None
        for worker in self._awaited.keys() & self.idle.keys() if self._awaited else ():
            pinned = self._pinned[worker]
            while pinned:
                chunk, start, stop = pinned[0]
                is_wanted = not chunk.over and start < chunk.failed_at
                if is_wanted and chunk.one_at_a_time and chunk.running:
                    break
                pinned.popleft()
                if is_wanted:
                    return self._deal(chunk, worker, start, stop, now)
            else:
                del self._awaited[worker]
        trainers: Any = self._active
        if len(trainers) > 1:
            self._count(now)
            # The second term shares out workers that come free at the same moment.
            trainers = sorted(trainers, key=lambda each: each.used + 0.01 * each.running.total())
        for trainer in trainers:
            if found := self._next_chunk(trainer):
                # The worker that ran last has the warmest caches.
                return self._deal(found, next(reversed(self.idle)), *self._cut(found), now)
        return None

    def _next_chunk(self, trainer: Turns) -> Chunk | None:
        """Of the request with the fewest groups running, unless the oldest is about to end.

        Micro-batches that shared the workers would all end late, while the GPU waits for the first.
        """
        best, fewest, is_oldest = None, math.inf, len(trainer.waiting) > 1
        for request, chunks in trainer.waiting.items():
            chunk, running = chunks[0], trainer.running[request]
            if running < fewest and not (chunk.one_at_a_time and chunk.running):
                best, fewest = chunk, running
                if not running or (is_oldest and self._is_short(chunks)):
                    break
            is_oldest = False
        return best

    def _is_short(self, chunks: Iterable[Chunk]) -> bool:
        seconds = (
            math.inf if each.cost.provisional else each.queued * each.cost.mean for each in chunks
        )
        return sum(seconds) < LONGEST_GROUP * self._workers

    def _cut(self, chunk: Chunk) -> tuple[int, int]:
        if chunk.round_left <= 0:
            chunk.round_size = chunk.block or group_size(
                chunk.cost, chunk.queued, self._workers, chunk.together
            )
            chunk.round_left = self._workers
        chunk.round_left -= 1
        start, stop = chunk.queue.popleft()
        if start + chunk.round_size < stop:
            chunk.queue.appendleft((start + chunk.round_size, stop))
            stop = start + chunk.round_size
        chunk.queued -= stop - start
        if not chunk.queue:
            self._stop_waiting(chunk)
        return start, stop

    def _deal(self, chunk: Chunk, worker: int, start: int, stop: int, now: float) -> Group:
        self._count(now)
        del self.idle[worker]
        group = Group(chunk, worker, start, stop, not chunk.cost.weight, now)
        self.running[worker] = group
        chunk.running.add(group)
        chunk.trainer.running[chunk.request] += 1
        self._active[chunk.trainer] = None
        return group

    def _land(self, worker: int, now: float) -> Group:
        self._count(now)
        group = self.running.pop(worker)
        chunk, running = group.chunk, group.chunk.trainer.running
        chunk.running.remove(group)
        running[chunk.request] -= 1
        if not running[chunk.request]:
            del running[chunk.request]
        return group

    def _blame(self, group: Group, doing: int, fault: str, cause: str, now: float) -> list[int]:
        """Returns where to cut the group."""
        chunk = group.chunk
        if fault == GONE:
            chunk.losses[unit := max(doing, group.start)] += 1
            if chunk.losses[unit] > chunk.retries + _SPARE_LOSSES:
                chunk.failures.append([unit, GONE, cause])
                self._fail(chunk, unit, now)
            return []
        # Only a group that will run one by one does so for free: any other would die for ever.
        if doing == SEVERAL and group.stop - group.start == 1:
            doing = group.start
        elif doing == SEVERAL and not chunk.block:
            return list(range(group.start, group.stop))
        elif doing == SEVERAL and chunk.together and group.start not in chunk.one_by_one:
            # One by one, they round otherwise; so a death that may be chance does not decide it.
            if fault != CRASH or group.start in chunk.lost_together:
                chunk.one_by_one.add(group.start)
            chunk.lost_together.add(group.start)
            return []
        if group.start <= doing < group.stop and fault in (CRASH, TIMEOUT):
            chunk.crashes[doing] += 1
            if fault == TIMEOUT or chunk.crashes[doing] > chunk.retries:
                chunk.failures.append([doing, fault, cause])
                chunk.omit.add(doing)
                if not chunk.skip:
                    self._fail(chunk, doing, now)
            return [doing, doing + 1]
        chunk.load_crashes[group.start] += 1
        chunk.one_at_a_time = True
        if fault != CRASH or chunk.load_crashes[group.start] > chunk.retries:
            chunk.failures.append(
                [group.start, LOAD_CRASH if fault == CRASH else UNLOADABLE, cause]
            )
            self._fail(chunk, group.start, now)
        return []

    def _fail(self, chunk: Chunk, unit: int, now: float) -> None:
        if not chunk.over:
            chunk.failed_at = min(chunk.failed_at, unit)
            self._failing.setdefault(chunk, now + _PATIENCE)
            self._stop_waiting(chunk)

    def _settle(self, chunk: Chunk, now: float) -> None:
        if chunk.over:
            if not chunk.running:
                self.instructions.append(Release(chunk))
        elif not chunk.unfinished or (
            chunk in self._failing
            and (
                now >= self._failing[chunk] or all(g.start > chunk.failed_at for g in chunk.running)
            )
        ):
            self.instructions.append(Finish(chunk))
            self._end(chunk)
        if not (chunk.trainer.running or chunk.trainer.waiting):
            self._active.pop(chunk.trainer, None)

    def _end(self, chunk: Chunk) -> None:
        chunk.over = True
        self._failing.pop(chunk, None)
        self._stop_waiting(chunk)
        self.instructions += map(Abort, chunk.running)
        self._settle(chunk, 0.0)

    def _enqueue(self, chunk: Chunk, start: int, stop: int, first: bool = False) -> None:
        if chunk.over or chunk.failed_at < math.inf:
            return
        if not chunk.queue:
            chunk.trainer.waiting.setdefault(chunk.request, []).append(chunk)
            self._active[chunk.trainer] = None
        (chunk.queue.appendleft if first else chunk.queue.append)((start, stop))
        chunk.queued += stop - start

    def _stop_waiting(self, chunk: Chunk) -> None:
        chunk.queue.clear()
        waiting = chunk.trainer.waiting
        if chunk in (chunks := waiting.get(chunk.request, [])):
            chunks.remove(chunk)
            if not chunks:
                del waiting[chunk.request]

    def _count(self, now: float) -> None:
        # A trainer that has the node to itself owes nobody.
        for trainer in self._active if len(self._active) > 1 else ():
            trainer.used += trainer.running.total() * (now - self._counted_to)
        self._counted_to = now
