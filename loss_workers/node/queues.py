"""What the dealer keeps of each trainer, chunk and group."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from ...protocol.cost import Cost, Timing
from ...protocol.messages import Rerun, UnitFailure
from .blame import Deaths

_NOT_TIMED = Timing()


@dataclass(eq=False)
class TrainerQueue:
    """One trainer's chunks that wait for workers, and how much of the workers it has had."""

    used: float = 0.0  # workers' seconds, counted up to the dealer's last event
    running: dict[int, int] = field(default_factory=dict)  # how many groups, by request
    waiting: dict[int, list["QueuedChunk"]] = field(default_factory=dict)  # by request

    @property
    def busy_workers(self) -> int:
        return sum(self.running.values())


class GraphLocation(NamedTuple):
    """The worker that has kept the graphs of units `start` to `stop`."""

    start: int
    stop: int
    worker: int


@dataclass(eq=False)
class QueuedChunk:
    """A chunk as the dealer sees it: which of its units wait, run, or have finished."""

    trainer: TrainerQueue
    request: int
    start: int
    stop: int
    cost: Cost
    retries: int
    skip: bool = False  # a sample's failure does not end the chunk
    summed: bool = False  # a worker's groups count only as long as its one sum does
    block: int = 0  # if not 0, each group is this long, and has a sum to itself
    omit: set[int] = field(default_factory=set)  # units that workers pass over
    together: int = 0  # if not 0, a group's samples run at once, and there should be up to so many
    first: Sequence[int] = ()  # units that start before the others, each alone or with its block

    # The ranges of units that wait for any worker, and how many units they hold.
    queue: deque[tuple[int, int]] = field(default_factory=deque, init=False)
    queued: int = field(default=0, init=False)
    # A round gives each worker one group of the same size.
    round_size: int = field(default=1, init=False)
    round_left: int = field(default=0, init=False)

    running: set["Group[Any]"] = field(default_factory=set, init=False)
    finished: list["Group[Any]"] = field(default_factory=list, init=False)
    unfinished: int = field(default=0, init=False)  # units
    over: bool = field(default=False, init=False)  # it has been answered or cancelled

    deaths: Deaths | None = field(default=None, init=False)  # made when a worker is first lost
    failures: list[UnitFailure] = field(default_factory=list, init=False)
    reruns: list[Rerun] = field(default_factory=list, init=False)
    failed_at: float = field(default=math.inf, init=False)  # the lowest unit that ends the request
    # From a death in loading until a group ends, only one worker at a time tries.
    one_at_a_time: bool = field(default=False, init=False)

    @property
    def has_failed(self) -> bool:
        return self.failed_at < math.inf

    def ranges_in_order(self) -> list[tuple[int, int]]:
        """All its units: those that go `first`, then the others in the batch's order."""
        width = self.block or 1
        ranges = [(start, min(start + width, self.stop)) for start in self.first]
        done = self.start
        for start, stop in [*sorted(ranges), (self.stop, self.stop)]:
            if done < start:
                ranges.append((done, start))
            done = stop
        return ranges


AnyChunk = TypeVar("AnyChunk", bound=QueuedChunk)


@dataclass(eq=False, slots=True)
class Group(Generic[AnyChunk]):
    """The units of a chunk that one worker runs on one ticket."""

    chunk: AnyChunk
    worker: int
    start: int
    stop: int
    first_run: bool  # the cost of a sample was unknown when it was dealt
    began: float
    ended: float = 0.0
    timing: Timing = _NOT_TIMED

    @property
    def one_by_one(self) -> bool:
        """Whether its samples must run apart, though the request would run them together."""
        deaths = self.chunk.deaths
        return deaths is not None and self.start in deaths.blocks_to_run_apart
