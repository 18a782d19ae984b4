"""How a node and its workers talk. It loads no torch.

A ticket goes down the worker's own pipe, and a report comes back on the pipe that all share. The
rest lies in shared memory: each chunk's manifest, and each worker's board. Records that a worker
writes go to a file of its own, which the node empties before the next ticket.
"""

import array
import os
import struct
from typing import Any, NamedTuple

from .codec import Array
from .messages import NOWHERE

# A part's key on the node is its trainer's number, shifted by this many bits, plus its id.
PART_BITS = 40

# A ticket or a report is one write to a pipe. On some systems only 512 bytes are written whole.
REPORT = struct.Struct("<6q2d")
_FIELDS = 8  # of a Ticket, before its drops
MOST_DROPS = 512 // 8 - _FIELDS


class Ticket(NamedTuple):
    """A node's order to a worker: run units `start` to `stop`, if any; then drop some parts."""

    number: int
    chunk: int = 0  # its number on this node
    manifest_at: int = 0
    manifest_size: int = 0
    start: int = 0
    stop: int = 0
    sum_at: int = NOWHERE  # the address of the sum that shared gradients are added to
    one_by_one: int = 0  # if not 0, even where the request would run them together
    drops: tuple[int, ...] = ()  # the keys of parts

    def pack(self) -> bytes:
        return array.array("q", self[:-1] + self.drops).tobytes()

    @classmethod
    def unpack(cls, data: bytes) -> "Ticket":
        numbers = memoryview(data).cast("q").tolist()
        return cls._make((*numbers[:_FIELDS], numbers[_FIELDS:]))


class ChunkBody(NamedTuple):
    """What a trainer tells the workers of a chunk. The node passes it on as plain integers."""

    plan: int  # the part with the `CallPlan` and the `RequestPlan`
    seed: int
    offset: int  # in a stream of calls, how many samples came before
    graphs: int  # the part that the call's graphs are kept under, or 0
    bundles: list[int]  # the parts with shared tensors: the inputs', then each order's cotangents'

    def pack(self) -> list[int]:
        return [self.plan, self.seed, self.offset, self.graphs, *self.bundles]

    @classmethod
    def unpack(cls, numbers: list[int]) -> "ChunkBody":
        plan, seed, offset, graphs, *bundles = numbers
        return cls(plan, seed, offset, graphs, bundles)


class Manifest(NamedTuple):
    """Where a chunk lies in shared memory. It is only integers, which are quick to read."""

    trainer: int
    start: int
    stop: int
    results: list[int]  # address and size
    body: list[int]  # a packed `ChunkBody`
    inputs: list[int]  # the address and size of each
    parts: list[int]  # the id, address and size of each

    def pack(self) -> list[int]:
        fixed = self.trainer, self.start, self.stop, *self.results, len(self.body), len(self.inputs)
        return [*fixed, *self.body, *self.inputs, *self.parts]

    @classmethod
    def unpack(cls, numbers: list[int]) -> "Manifest":
        trainer, start, stop, results_at, results_size, body_length, inputs_length, *rest = numbers
        parts_at = body_length + inputs_length
        body, inputs, parts = rest[:body_length], rest[body_length:parts_at], rest[parts_at:]
        return cls(trainer, start, stop, [results_at, results_size], body, inputs, parts)

    def part_places(self) -> dict[int, list[int]]:
        """The address and size of each part, by its id."""
        parts = self.parts
        return {parts[at]: parts[at + 1 : at + 3] for at in range(0, len(parts), 3)}


# What a report says.
READY = 1
FINISHED = 2
RETURNED = 3  # the ticket's group was not run: the worker had to close a `per_worker` object
EXHAUSTED = 4  # finished, but the worker ran out of memory, and should be replaced
FORKED, EXITED, STOPPED, CONTINUED, NOT_FORKED = 5, 6, 7, 8, 9  # from the template


class WorkerReport(NamedTuple):
    """What the node hears from a worker, or from the template about a worker."""

    event: int
    worker: int
    number: int = 0  # of the ticket; or a process id, an exit code or an errno
    ran: int = 0  # units
    recorded: int = 0  # bytes in the worker's file
    failed_at: int = -1  # the unit whose failure ends the request
    seconds: float = 0.0  # the sum of the units' running times
    squares: float = 0.0  # and of their squares


def read_mailbox(descriptor: int, into: Array) -> None:
    filled = 0
    while filled < len(into) and (size := os.preadv(descriptor, [into[filled:].data], filled)):
        filled += size


# What a worker does when it is in no sample.
LOADING, CLOSING = -1, -2
SEVERAL = -3  # samples that run together, of which none can be blamed

_TICKET, _DOING, _LIMIT, _STEP, _CANCELLED, _TERMINATED = range(6)


class Dismissed(BaseException):
    """Raised in whatever a worker does when its fleet closes."""


class BoardState(NamedTuple):
    """What a worker's board says at one moment."""

    ticket: int  # the last one that it took
    doing: int  # a unit, or LOADING, CLOSING or SEVERAL
    limit: float  # the seconds that it may take over that, or 0
    step: int  # grows whenever it begins something


class Board:
    """What one worker does now.

    The node needs no help from the worker to read it, so it can blame one sample even when that
    sample crashed the process or holds the GIL.
    """

    SIZE = 64

    def __init__(self, block: Array) -> None:
        self._cells: Any = block.data.cast("d")

    # The worker writes these.

    def take(self, ticket: int) -> None:
        self.begin(LOADING, 0.0)
        self._cells[_TICKET] = ticket

    def begin(self, doing: int, limit: float) -> bool:
        """`doing` is a unit, or LOADING, CLOSING or SEVERAL. `limit` is in seconds, or 0.

        Returns whether the ticket has been cancelled.
        """
        cells = self._cells
        cells[_STEP] += 1
        cells[_DOING], cells[_LIMIT] = doing, limit
        return cells[_CANCELLED] == cells[_TICKET]  # type: ignore[no-any-return]

    @property
    def terminated(self) -> float:
        """When the node last got SIGTERM, by `time.monotonic`."""
        return float(self._cells[_TERMINATED])

    # The node uses these.

    def cancel(self, ticket: int) -> None:
        self._cells[_CANCELLED] = ticket

    def note_termination(self, now: float) -> None:
        self._cells[_TERMINATED] = now

    def read(self) -> BoardState:
        ticket, doing, limit, step = self._cells[:_CANCELLED].tolist()
        return BoardState(int(ticket), int(doing), limit, int(step))
