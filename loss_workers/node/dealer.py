"""Decides which group a free worker runs next, and what follows from its end.

It has no socket, no clock and no memory. Methods are events; what must be done about them collects
in `instructions`. The invariant: when a chunk finishes without a failure, each of its units is
omitted, or in exactly one finished group that has not been undone.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, cast

from ...protocol.cost import Timing
from ...protocol.messages import OUTSIDE_SAMPLES, Rerun, UnitFailure
from .blame import Deaths
from .group_size import group_size, worth_a_round
from .queues import AnyChunk, GraphLocation, Group, QueuedChunk, TrainerQueue

# After a failure, earlier samples that are still running get this long to fail too.
_PATIENCE = 0.25
# A request with less than this left for each worker is about to end.
_SHORT_SECONDS = 0.5


class Undo(NamedTuple, Generic[AnyChunk]):
    """Nothing that the group wrote counts, nor does its sum."""

    group: Group[AnyChunk]


class AbortGroup(NamedTuple, Generic[AnyChunk]):
    """Tell the group's worker that its results are not wanted."""

    group: Group[AnyChunk]


class FinishChunk(NamedTuple, Generic[AnyChunk]):
    """Reply: the chunk is complete, or has failed."""

    chunk: AnyChunk


class ReleaseChunk(NamedTuple, Generic[AnyChunk]):
    """Every worker has left the chunk, which is over."""

    chunk: AnyChunk


class _PinnedGroup(NamedTuple, Generic[AnyChunk]):
    """Units that wait for the one worker that has their graphs."""

    chunk: AnyChunk
    start: int
    stop: int


class Dealer(Generic[AnyChunk]):
    """Shares a node's workers among the chunks of its trainers.

    `workers` is how many there will be, for sizing groups while they start. By default each has
    one of the `cores` to itself.
    """

    def __init__(self, workers: int, cores: int | None = None) -> None:
        self.instructions: deque[
            Undo[AnyChunk] | AbortGroup[AnyChunk] | FinishChunk[AnyChunk] | ReleaseChunk[AnyChunk]
        ] = deque()
        self.running: dict[int, Group[AnyChunk]] = {}  # by worker
        self.idle: dict[int, None] = {}  # workers, in the order in which they came free
        self._workers, self._worth_a_round = workers, worth_a_round(workers, cores or workers)
        self._alive: set[int] = set()
        self._pinned: dict[int, deque[_PinnedGroup[AnyChunk]]] = {}  # by worker, if it has any
        self._active: dict[TrainerQueue, None] = {}  # ordered, so that ties go to the earliest
        self._failing: dict[AnyChunk, float] = {}  # when each is answered at the latest
        self._counted_to = 0.0

    def add(self, chunk: AnyChunk, graphs: Sequence[GraphLocation], now: float) -> None:
        """`graphs` is empty, or covers the chunk; with blocks, each entry is one block."""
        self._count_time(now)
        trainer = chunk.trainer
        if trainer not in self._active:
            # A trainer that was idle starts near the others' time, or it would take every worker.
            least = min([other.used for other in self._active], default=0.0)
            trainer.used = min(max(trainer.used, least - 0.1), least + 1.0)
            self._active[trainer] = None
        chunk.unfinished = chunk.stop - chunk.start
        # Where samples take about equally long, their order gains nothing and costs tickets.
        if chunk.first and chunk.cost.weight and not chunk.cost.varies_by(self._worth_a_round):
            chunk.first = ()
        if not graphs:
            for start, stop in chunk.ranges_in_order():
                self._enqueue(chunk, start, stop)
        for start, stop, worker in graphs:
            if worker in self._alive:
                self._pinned.setdefault(worker, deque()).append(_PinnedGroup(chunk, start, stop))
            else:
                self._enqueue(chunk, start, stop)

    def cancel(self, chunk: AnyChunk) -> None:
        if not chunk.over:
            self._end(chunk)

    def worker_free(self, worker: int) -> None:
        self._alive.add(worker)
        self.idle[worker] = None

    def group_finished(self, worker: int, timing: Timing, failed_at: int, now: float) -> None:
        """`failed_at` is the unit that ends the request, or negative."""
        group = self._take_back(worker, now)
        chunk = group.chunk
        group.ended, group.timing = now, timing
        if chunk.queue:
            # Only the sizes of later groups depend on it.
            chunk.cost.observe(timing, group.first_run)
        chunk.finished.append(group)
        chunk.unfinished -= group.stop - group.start
        chunk.one_at_a_time = False
        if failed_at >= 0:
            self._fail(chunk, failed_at, now)
        self._settle(chunk, now)

    def group_returned(self, worker: int, now: float) -> None:
        """The worker has not run its group."""
        group = self._take_back(worker, now)
        self._enqueue(group.chunk, group.start, group.stop, in_front=True)
        self._settle(group.chunk, now)

    def worker_lost(
        self, worker: int, doing: int | None, fault: str, cause: str, now: float
    ) -> None:
        """`doing` is what the worker's board said, or None if it had not begun its ticket."""
        self._alive.discard(worker)
        self.idle.pop(worker, None)
        for pinned in self._pinned.pop(worker, ()):
            self._enqueue(*pinned)
        if worker not in self.running:
            return
        if doing is None or self.running[worker].chunk.over:
            self.group_returned(worker, now)
            return
        group = self._take_back(worker, now)
        chunk = group.chunk
        self._run_again(group, self._blame(group, doing, fault, cause, now), cause)
        if chunk.summed and not (chunk.block or chunk.has_failed):
            # The worker's sum may be half way through an addition, so all that it holds is lost.
            for earlier in [each for each in chunk.finished if each.worker == worker]:
                chunk.finished.remove(earlier)
                chunk.unfinished += earlier.stop - earlier.start
                self._run_again(earlier, (), cause)
        self._settle(chunk, now)

    def time_passed(self, now: float) -> None:
        for chunk in list(self._failing):
            self._settle(chunk, now)

    def next_group(self, now: float) -> Group[AnyChunk] | None:
        """A group for a free worker, which is then busy."""
        if not self.idle:
            return None
        if self._pinned and (group := self._next_pinned_group(now)):
            return group
        trainers: Iterable[TrainerQueue] = self._active
        if len(self._active) > 1:
            self._count_time(now)
            # The second term shares out workers that come free at the same moment.
            trainers = sorted(trainers, key=lambda each: each.used + 0.01 * each.busy_workers)
        for trainer in trainers:
            if trainer.waiting and (chunk := self._next_chunk(trainer)):
                start, stop = self._cut(chunk)
                # The worker that ran last has the warmest caches.
                return self._deal(chunk, next(reversed(self.idle)), start, stop, now)
        return None

    def _next_pinned_group(self, now: float) -> Group[AnyChunk] | None:
        for worker in [worker for worker in self._pinned if worker in self.idle]:
            pinned = self._pinned[worker]
            while pinned:
                chunk, start, stop = pinned[0]
                is_wanted = not chunk.over and start < chunk.failed_at
                if is_wanted and chunk.one_at_a_time and chunk.running:
                    break
                pinned.popleft()
                if is_wanted:
                    if not pinned:
                        del self._pinned[worker]
                    return self._deal(chunk, worker, start, stop, now)
            else:
                del self._pinned[worker]
        return None

    def _next_chunk(self, trainer: TrainerQueue) -> AnyChunk | None:
        """A chunk of the request with the fewest groups running, or of the oldest if it ends soon.

        Micro-batches that shared the workers would all end late, while the GPU waits for the first.
        """
        best, fewest, is_oldest = None, math.inf, len(trainer.waiting) > 1
        for request, chunks in trainer.waiting.items():
            chunk, running = chunks[0], trainer.running.get(request, 0)
            if running < fewest and not (chunk.one_at_a_time and chunk.running):
                best, fewest = chunk, running
                if not running or (is_oldest and self._is_about_to_end(chunks)):
                    break
            is_oldest = False
        return cast("AnyChunk | None", best)

    def _is_about_to_end(self, chunks: Iterable[QueuedChunk]) -> bool:
        seconds = (
            math.inf if each.cost.provisional else each.queued * each.cost.mean for each in chunks
        )
        return sum(seconds) < _SHORT_SECONDS * self._workers

    def _cut(self, chunk: AnyChunk) -> tuple[int, int]:
        """Takes the next group's units from the chunk's queue."""
        if chunk.round_left <= 0:
            chunk.round_size = chunk.block or group_size(
                chunk.cost, chunk.queued, self._workers, chunk.together, self._worth_a_round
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

    def _deal(
        self, chunk: AnyChunk, worker: int, start: int, stop: int, now: float
    ) -> Group[AnyChunk]:
        if now != self._counted_to:
            self._count_time(now)
        del self.idle[worker]
        group = self.running[worker] = Group(chunk, worker, start, stop, not chunk.cost.weight, now)
        chunk.running.add(group)
        trainer = chunk.trainer
        trainer.running[chunk.request] = trainer.running.get(chunk.request, 0) + 1
        self._active[trainer] = None
        return group

    def _take_back(self, worker: int, now: float) -> Group[AnyChunk]:
        """Notes that the worker's group has stopped running, and returns it."""
        if now != self._counted_to:
            self._count_time(now)
        group = self.running.pop(worker)
        chunk = group.chunk
        chunk.running.remove(group)
        running = chunk.trainer.running
        running[chunk.request] -= 1
        if not running[chunk.request]:
            del running[chunk.request]
        return group

    def _blame(
        self, group: Group[AnyChunk], doing: int, fault: str, cause: str, now: float
    ) -> Sequence[int]:
        """Returns where to divide the group before it runs again."""
        chunk = group.chunk
        chunk.deaths = chunk.deaths or Deaths(chunk.retries, chunk.block, chunk.together)
        verdict = chunk.deaths.judge(range(group.start, group.stop), doing, fault)
        chunk.one_at_a_time |= verdict.in_loading
        if verdict.failure:
            unit, how = verdict.failure
            chunk.failures.append(UnitFailure(unit, how, cause))
            if how not in OUTSIDE_SAMPLES:
                chunk.omit.add(unit)
            if how in OUTSIDE_SAMPLES or not chunk.skip:
                self._fail(chunk, unit, now)
            if how in OUTSIDE_SAMPLES:
                # Earlier units would only kill more workers.
                self._stop_waiting(chunk)
        return verdict.cuts

    def _run_again(self, group: Group[AnyChunk], cuts: Sequence[int], cause: str) -> None:
        chunk = group.chunk
        self.instructions.append(Undo(group))
        if group.stop > chunk.failed_at:
            return
        if not chunk.omit.issuperset(range(group.start, group.stop)):
            chunk.reruns.append(Rerun(group.start, group.stop, cause))
        edges = sorted({group.start, group.stop, *cuts}, reverse=True)
        for stop, start in itertools.pairwise(edges):
            self._enqueue(chunk, start, stop, in_front=True)

    def _fail(self, chunk: AnyChunk, unit: int, now: float) -> None:
        """From now on only earlier units run, since the plain loop would name the first."""
        if chunk.over:
            return
        chunk.failed_at = min(chunk.failed_at, unit)
        earlier = sorted(each for each in chunk.queue if each[0] < chunk.failed_at)
        chunk.queue, chunk.queued = deque(earlier), sum(stop - start for start, stop in earlier)
        if not earlier:
            self._stop_waiting(chunk)
        # An earlier unit that started late, or has yet to start, is waited for until it ends.
        self._failing.setdefault(chunk, math.inf if earlier or chunk.first else now + _PATIENCE)

    def _settle(self, chunk: AnyChunk, now: float) -> None:
        """Answers or releases the chunk, if the time for that has come."""
        if chunk.over:
            if not chunk.running:
                self.instructions.append(ReleaseChunk(chunk))
        elif not chunk.unfinished or (chunk in self._failing and self._has_waited(chunk, now)):
            self.instructions.append(FinishChunk(chunk))
            self._end(chunk)
        if not (chunk.trainer.running or chunk.trainer.waiting):
            self._active.pop(chunk.trainer, None)

    def _has_waited(self, chunk: AnyChunk, now: float) -> bool:
        """Whether a failed chunk need wait no longer for an earlier sample to fail too."""
        earlier_runs = any(group.start <= chunk.failed_at for group in chunk.running)
        return not (earlier_runs or chunk.queue) or now >= self._failing[chunk]

    def _end(self, chunk: AnyChunk) -> None:
        chunk.over = True
        self._failing.pop(chunk, None)
        self._stop_waiting(chunk)
        self.instructions += map(AbortGroup, chunk.running)
        self._settle(chunk, 0.0)

    def _enqueue(self, chunk: AnyChunk, start: int, stop: int, in_front: bool = False) -> None:
        if chunk.over or stop > chunk.failed_at:
            return
        if not chunk.queue:
            chunk.trainer.waiting.setdefault(chunk.request, []).append(chunk)
            self._active[chunk.trainer] = None
        (chunk.queue.appendleft if in_front else chunk.queue.append)((start, stop))
        chunk.queued += stop - start

    def _stop_waiting(self, chunk: AnyChunk) -> None:
        chunk.queue.clear()
        waiting = chunk.trainer.waiting
        if chunk in (chunks := waiting.get(chunk.request, [])):
            chunks.remove(chunk)
            if not chunks:
                del waiting[chunk.request]

    def _count_time(self, now: float) -> None:
        """Adds to each trainer's `used` time, while there are several to share the workers."""
        if len(self._active) > 1:
            for trainer in self._active:
                trainer.used += trainer.busy_workers * (now - self._counted_to)
        self._counted_to = now
