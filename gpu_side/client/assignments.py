"""What the scheduler keeps of each request, chunk and node."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.cost import WORTH_A_TICKET, Cost
from .largest_first import EQUAL_SIZES, SampleSizes
from .suspects import Suspects


@dataclass(slots=True)
class Speed:
    """How fast one node has run one function, and when to try it again if it was too slow."""

    cost: Cost = field(default_factory=Cost)
    passed_over: int = 0  # requests in a row of which the node got no share
    interval: int = 2  # after so many, it gets one sample, in case it is faster now

    def copy(self) -> "Speed":
        return Speed(copy.copy(self.cost), self.passed_over, self.interval)


class Failure(NamedTuple):
    """How a unit failed, the text that says why, and the node that it ran on."""

    unit: int
    how: str
    text: str
    node: int


class KeptChunk(NamedTuple):
    """A forward chunk whose workers have kept their graphs."""

    id: int
    node: int
    start: int
    stop: int


@dataclass(eq=False)
class RequestState:
    """What the scheduler knows of a request: its size, and which of its units are where."""

    units: int
    speeds: dict[int, Speed]  # by node; it outlives the request
    retries: int
    block: int = 0  # if not 0, chunks are subtrees of a `SumTree` with leaves this long
    max_units: int = 1 << 30  # units in a chunk, for their bytes
    together: int = 0  # if not 0, a worker runs up to so many units in about the time of one
    sizes: SampleSizes = EQUAL_SIZES
    skip: bool = False  # a sample's failure does not end the request

    # The ranges of units that wait for a node, and how many units they hold.
    queue: deque[tuple[int, int]] = field(default_factory=deque, init=False)
    queued: int = field(default=0, init=False)
    in_flight: set["Assignment"] = field(default_factory=set, init=False)  # sent, and not answered
    times_lost: dict[int, int] = field(default_factory=dict, init=False)  # by a chunk's start
    suspects: Suspects | None = field(default=None, init=False)  # once a node has died under it
    failure: Failure | None = field(default=None, init=False)  # the earliest unit's
    over: bool = field(default=False, init=False)  # it has finished, or been cancelled

    def seconds_a_unit(self, node: int) -> float:
        """How long a unit takes on one of that node's workers; 0 if that is unknown."""
        speed = self.speeds.get(node)
        return speed.cost.mean if speed and speed.cost.weight else 0.0

    def gains_from_order(self, node: int) -> bool:
        """Whether it may pay to start the largest samples first, if some are larger."""
        if self.together or not self.sizes.edges:
            return False
        speed = self.speeds.get(node)
        return not (speed and speed.cost.weight) or speed.cost.varies_by(WORTH_A_TICKET)

    def take(self, size: int) -> tuple[int, int]:
        """Takes a range of up to that many units from the queue; but at least one block."""
        start, end = self.queue.popleft()
        if self.block:
            size = self._widest_subtree(start, min(end, start + size))
        stop = min(end, start + size)
        if stop < end:
            self.queue.appendleft((stop, end))
        self.queued -= stop - start
        return start, stop

    def _widest_subtree(self, start: int, stop: int) -> int:
        width = self.block
        while (
            start + width < stop
            and start % (2 * width) == 0
            and min(start + 2 * width, self.units) <= stop
        ):
            width *= 2
        return width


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
    follows: int = 0  # the forward chunk whose graphs it uses
    begun: bool = True  # False while the scheduler waits for the node to say `Begun`
    probe: bool = False  # it finds out whether a slow node has become faster
    first: Sequence[int] = ()  # the units or blocks that start before the others, in order
    is_suspect: bool = False  # it is one unit of `Suspects`, alone on its node

    @property
    def is_trial(self) -> bool:
        """Whether its results are thrown away: a block must run whole, so it does that later."""
        return self.is_suspect and bool(self.request.block)


@dataclass(eq=False)
class NodeLoad:
    """A node as the scheduler sees it: its workers, and the chunks that it has not answered."""

    workers: int  # none while it drains
    in_flight: dict[int, Assignment] = field(default_factory=dict)  # by id
    busy_until: float = 0.0  # when those should have ended

    @property
    def has_room(self) -> bool:
        return self.workers > 0 and len(self.in_flight) < 4 * self.workers + 8
