"""The parts that a node keeps for its trainers, and how its workers let go of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.codec import Array
from ...protocol.tickets import MOST_DROPS
from .queues import GraphLocation


class Block(NamedTuple):
    """Bytes in shared memory. They stay allocated for as long as the array lives."""

    array: Array
    address: int

    @property
    def place(self) -> list[int]:
        return [self.address, len(self.array)]


class ForwardChunk(NamedTuple):
    """What the node keeps of a forward chunk, for the derivatives that follow it."""

    inputs: list[Block]
    input_places: list[int]
    graphs: list[GraphLocation]


@dataclass(eq=False)
class StoredPart:
    """Bytes that outlive a chunk. They are free once dropped, and held by no worker."""

    id: int  # as its trainer knows it
    key: int  # as workers know it, among the parts of all trainers
    block: Block
    released: list[int]  # its trainer's list, which gets its id when it is free
    holders: set[int] = field(default_factory=set)  # the workers that may have mapped it
    # If graphs are filed under this part, their forward chunks, by id.
    kept: dict[int, ForwardChunk] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class PendingDrops:
    """The parts that their trainers have dropped, and that one worker still holds."""

    worker: int
    parts: list[StoredPart] = field(default_factory=list)
    on_ticket: int = 0  # the first so many are listed on the ticket that the worker holds
    are_old: bool = False  # they have waited for a ticket since the last tick

    def for_ticket(self) -> tuple[int, ...]:
        """The keys of as many as fit on a ticket."""
        self.on_ticket = min(len(self.parts), MOST_DROPS)
        self.are_old = len(self.parts) > self.on_ticket
        return tuple([part.key for part in self.parts[: self.on_ticket]])

    def ticket_ended(self) -> None:
        self._let_go(self.on_ticket)

    def worker_died(self) -> None:
        self._let_go(len(self.parts))

    def _let_go(self, count: int) -> None:
        for part in self.parts[:count]:
            part.holders.remove(self.worker)
            if not part.holders:
                part.released.append(part.id)
        del self.parts[:count]
        self.on_ticket = 0
