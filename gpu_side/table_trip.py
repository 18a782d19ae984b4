"""A short trip of a dense loss, whose local workers share out its samples among themselves.

To the scheduler it is one copy of the whole batch for each worker. If a worker dies with samples
that it had claimed, the trip starts again in ordinary chunks, which can single out the cause.
"""

from ..protocol import codec, work
from ..protocol.memory import Arena, Space
from ..protocol.messages import Payload
from ..protocol.table import Table
from ..protocol.work import Results, Samples
from .parts import Store
from .replies import Block
from .scheduler import Job, Span
from .sizing import group_size
from .trip import Trip


class TableTrip(Trip):
    _table: Table | None = None

    def set_table(self, arena: Arena, workers: int, claim: int) -> None:
        """Call this before it starts. Each worker takes `claim` samples at a time."""
        self._arena, self._claim, self._ordinary = arena, claim, self.job
        copies = [Span(0, self.units)] * min(workers, -(-self.units // claim))
        self.job = Job(copies, self.job.cost, self.job.retries, fixed=True)
        self._merged = Results()

    def prepare(self, store: Store) -> None:
        super().prepare(store)
        inputs, count, arena = self._snapshots[0], self.units, self._arena
        like = {key: inputs.rows[key] for key in self.call.trainable}
        self._room = Space(arena.allocate(Table.size(count, like)))
        self._table = Table(self._room.block, count, like)
        self._table.open()
        self._gradient_bytes = sum(rows.nbytes for rows in like.values())
        place, group = self._place(self._room, arena), group_size(self.job.cost)
        samples = Samples(0, count, [], self._seed, group, inputs.rows, None, None, place)
        samples.claim = self._claim
        self._body = codec.encode(work.as_list(samples), arena if inputs.in_arena else None)
        in_memory = inputs.bytes // len(self.job.spans) if inputs.in_arena else 0
        self._body_bytes = codec.size_of(self._body) + in_memory

    def body(self, span: Span, omit: list[int], store: Store) -> tuple[Payload, Space | None, int]:
        if not self._table:
            return super().body(span, omit, store)
        return self._body, self._room, self._body_bytes

    def owed(self, span: Span, omit: list[int]) -> int:
        return 0 if self._table else super().owed(span, omit)

    def received(self, size: int, block: Block, ran: int) -> int:
        if not self._table:
            return super().received(size, block, ran)
        self.finished_units += ran
        return size + self._gradient_bytes * ran // self.units

    def accept(self, block: Block) -> None:
        if not self._table:
            super().accept(block)
            return
        merged, results = self._merged, block.results
        merged.dtypes += results.dtypes
        for key in results.reached:
            merged.rows[key] = self._table.gradients[key]

    def sample_was_lost(self) -> None:
        if self._table:
            self._table.close()

    def conclude(self, nodes: dict[int, str]) -> bool:
        table, self._table = self._table, None
        if table and not self.job.failure:
            if self.finished_units != self.units:
                ordinary = self._ordinary
                ordinary.crashes, ordinary.one_by_one = self.job.crashes, self.job.one_by_one
                self.job, self.finished_units = ordinary, 0
                return False
            self._merged.outputs = table.values.tolist()
            self.replies.add(Block(0, self.units, self._merged, 0, 0))
        return super().conclude(nodes)
