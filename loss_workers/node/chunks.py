"""A chunk's place in the machine's shared memory, from its arrival to its reply."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...protocol import records
from ...protocol.codec import Array
from ...protocol.cost import Cost
from ...protocol.errors import ProtocolError
from ...protocol.machine.memory import Arena, Machine, SharedFile
from ...protocol.messages import NOWHERE, ChunkMessage, GroupTime, Reply, read_node_plan
from ...protocol.sums import Sum, SumPiece, SumTree
from ...protocol.tickets import Manifest
from ...protocol.work import OMITTED
from .parts import Block, StoredPart
from .queues import Group, QueuedChunk, TrainerQueue

_NOT_SHARED = "this node shares no memory with its trainers"


class NodeMemory(Machine):
    """The machine's shared memory as the node sees it: its own arena, and a local trainer's."""

    def __init__(self, arena: Arena, trainer: SharedFile | None) -> None:
        super().__init__(arena, trainer)
        self.arena, self.trainer = arena, trainer

    def block(self, address: int, size: int) -> Block:
        """The trainer's block at that address; or if it has none, a new one."""
        if address == NOWHERE:
            return Block(*self.arena.allocate(size))
        if not self.trainer:
            raise ProtocolError(_NOT_SHARED)
        return Block(self.trainer.window(address, size), address)

    def checked_places(self, numbers: list[int]) -> list[int]:
        """A copy of the addresses and sizes in a message. Only a local trainer may send any."""
        if numbers and not self.trainer:
            raise ProtocolError(_NOT_SHARED)
        return numbers.copy()

    def share(self, array: Array) -> Block:
        """Copies the bytes to where workers see them, unless they are there."""
        if self.trainer and (address := self.trainer.locate(array)) is not None:
            return Block(array, address)
        block = self.block(NOWHERE, len(array))
        block.array[:] = array
        return block


@dataclass(eq=False)
class Trainer(TrainerQueue):
    """One trainer's session with this node."""

    number: int = 0
    route: bytes = b""
    parts: dict[int, StoredPart] = field(default_factory=dict)  # by id
    chunks: dict[int, "HeldChunk"] = field(default_factory=dict)  # by id
    # Chunks that need a part which is still on its way, on another connection.
    awaiting_parts: list["HeldChunk"] = field(default_factory=list)
    refused: dict[int, str] = field(default_factory=dict)  # parts that found no room, and why
    # The parts and chunks that no worker touches any more, until the trainer has been told.
    released: list[int] = field(default_factory=list)

    def take_released(self) -> list[int]:
        ids = self.released.copy()
        self.released.clear()
        return ids


class _PlacedSum(NamedTuple):
    """A sum of shared gradients, and where workers find it."""

    sum: Sum
    address: int


class HeldChunk(QueuedChunk):
    """A chunk with the shared memory that holds its inputs, results and sums.

    `route` is the connection that it came on, which its reply takes too.
    """

    trainer: Trainer

    def __init__(
        self, message: ChunkMessage, trainer: Trainer, route: bytes, memory: NodeMemory, now: float
    ) -> None:
        self.plan = plan = read_node_plan(message.plan)
        weight, seconds, squares = message.cost
        cost = Cost(weight, seconds, squares, provisional=not weight)
        super().__init__(trainer, message.request, message.start, message.stop, cost, plan.retries)
        self.skip, self.summed, self.block = plan.skip, bool(plan.sum_edges), plan.block
        self.together, self.first = message.together, message.first
        if message.omit:
            self.omit.update(unit for unit in message.omit if self.start <= unit < self.stop)
        # The address and the size of each input. A remote trainer's are copied into blocks here.
        self.input_places = memory.checked_places(message.inputs_at)
        self.inputs = list(map(memory.share, message.inputs))
        for block in self.inputs:
            self.input_places += block.place
        # What has been copied into shared memory need not stay in its frames too.
        message.inputs.clear()
        message.parts.clear()
        self.message, self.route, self._memory, self.arrived = message, route, memory, now
        self.parts: list[StoredPart] = []
        self.dealt_to: set[int] = set()  # the workers that have had one of its groups
        self._results = memory.block(message.results_at, message.results_size)
        if message.results_at == NOWHERE:
            # Whatever another trainer left there must not travel to this one.
            self._results.array[: message.rows_size] = 0
        self._clear_marks(self.start, self.stop)
        self._recorded = message.rows_size  # the end of the records, which lie behind the rows
        self._records: dict[HeldGroup, Array] = {}
        self._spilled: dict[HeldGroup, Array] = {}  # records that the block had no room for
        self._sums: dict[int, _PlacedSum] = {}  # by worker; or with blocks, by their start
        self._tree = SumTree(self.block, plan.units) if self.block and self.summed else None
        self._total = self._new_sum(message.sum_at) if self.summed else None

    @property
    def skipped(self) -> int:
        """How many units are neither done nor omitted."""
        width = self.plan.marks
        return self._results.array[: (self.stop - self.start) * width : width].tobytes().count(0)

    def publish(self, parts: list[StoredPart], number: int) -> None:
        """Writes the manifest. `number` is the chunk's on this node."""
        part_places: list[int] = []
        for part in parts:
            part_places += part.id, part.block.address, len(part.block.array)
        numbers = Manifest(
            trainer=self.trainer.number,
            start=self.start,
            stop=self.stop,
            results=self._results.place,
            body=self.message.body,
            inputs=self.input_places,
            parts=part_places,
        ).pack()
        self.manifest = self._memory.block(NOWHERE, 8 * len(numbers))
        try:
            struct.pack_into(f"{len(numbers)}q", self.manifest.array.data, 0, *numbers)
        except struct.error:
            raise ProtocolError("a chunk's body or parts are not 64-bit integers") from None
        self.parts, self.number = parts, number

    def sum_for(self, group: "HeldGroup") -> int:
        """The address of the sum that the group adds to."""
        if not self._total:
            return NOWHERE
        key = group.start if self.block else group.worker
        if key not in self._sums:
            # The first group adds straight to the total, which the reply carries.
            is_first = key == self.start if self.block else self._total not in self._sums.values()
            self._sums[key] = self._total if is_first else self._new_sum(NOWHERE)
        return self._sums[key].address

    def room_for_records(self, group: "HeldGroup", size: int) -> Array:
        """Where the group's records go: behind the rows, for as long as they fit there."""
        if self._recorded + size > self.message.results_size:
            room = self._spilled[group] = np.empty(size, np.uint8)
        else:
            room = self._records[group] = self._results.array[self._recorded :][:size]
            self._recorded += size
        return room

    def merge(self, group: "HeldGroup") -> None:
        """The group has finished. A block's sum is then final."""
        if self._tree:
            self._tree.add(group.start, group.stop, self._sums.pop(group.start).sum)

    def undo(self, group: "HeldGroup") -> None:
        """Erases what the group has written, and the sum that it added to."""
        self._clear_marks(group.start, group.stop)
        self._spilled.pop(group, None)
        if group in self._records:
            records.blank(self._records.pop(group))
        if found := self._sums.pop(group.start if self.block else group.worker, None):
            found.sum.clear()

    def reply(self, released: list[int], now: float) -> Reply:
        """Adds up the workers' sums. `released` is as in `Drop`."""
        message, pieces = self.message, list[SumPiece]()
        is_remote = message.results_at == NOWHERE
        if self._total and not self.has_failed:
            total = self._total.sum
            total.add([each.sum for each in self._sums.values() if each.sum is not total])
            pieces = total.pieces() if message.sum_at == NOWHERE else []
        ran, seconds, squares = 0, 0.0, 0.0
        for group in self.finished:
            ran += group.timing.ran
            seconds += group.timing.seconds
            squares += group.timing.squares
        return Reply(
            id=message.id,
            results=[self._results.array[: self._recorded]] if is_remote else [],
            recorded=self._recorded - message.rows_size,
            records=[np.concatenate(list(self._spilled.values()))] if self._spilled else [],
            sum=pieces,
            failures=self.failures,
            retries=self.reruns,
            ran=ran,
            seconds=seconds,
            squares=squares,
            held=now - self.arrived,
            groups=[_time_of(group, now) for group in self.finished] if message.trace else [],
            released=released,
        )

    def release(self) -> None:
        """Frees the chunk's memory now. Its groups refer back to it, so Python would do so late."""
        self.finished, self.inputs, self.parts, self._total = [], [], [], None
        del self._records, self._spilled, self._sums, self._tree, self._results

    def _new_sum(self, address: int) -> _PlacedSum:
        edges = self.plan.sum_edges
        block = self._memory.block(address, Sum.size(edges))
        total = Sum(block.array, edges, self.plan.sum_wide)
        total.clear()
        return _PlacedSum(total, block.address)

    def _clear_marks(self, start: int, stop: int) -> None:
        marks, width = self._results.array, self.plan.marks
        marks[(start - self.start) * width : (stop - self.start) * width] = 0
        for unit in self.omit:
            if start <= unit < stop:
                marks[(unit - self.start) * width] = OMITTED


HeldGroup = Group[HeldChunk]


def _time_of(group: HeldGroup, now: float) -> GroupTime:
    return GroupTime(group.worker, group.start, group.stop, group.began - now, group.ended - now)
