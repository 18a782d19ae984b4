"""What goes to the nodes for one request, chunk by chunk, and what comes back."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ...protocol import codec, work
from ...protocol.codec import Array
from ...protocol.errors import ProtocolError
from ...protocol.messages import NOWHERE, OUTSIDE_SAMPLES, ChunkMessage, Reply
from ...protocol.sums import Sum
from ...protocol.tickets import ChunkBody
from ..inputs.buffer_pool import BufferPool
from ..inputs.call import Call
from ..inputs.parts import Part
from ..inputs.snapshot import Snapshot
from .assignments import Assignment, Failure, KeptChunk, RequestState
from .history import LastRequest
from .largest_first import SampleSizes
from .planning import Plan
from .results import Results
from .vectorizing import fitting_size

_UNKNOWN_COST = [0.0, 0.0, 0.0]


class Lease(NamedTuple):
    """The memory that a chunk's workers use. It is kept until the node says that they are done."""

    layout: work.Rows
    results: Array | None  # this and the sum are the trainer's own only with a local node
    sum: Array | None
    snapshots: Sequence[Snapshot]
    input_bytes: int
    omitted: list[int]  # the units that its workers pass over


class Exchange:
    """Makes a request's messages, and takes the replies into its `results`.

    A derivative has the exchange of its `forward` pass, and leaves out the samples that were
    `omitted` because that one skipped them. `group_size` is 0 unless samples run together.
    """

    def __init__(
        self,
        call: Call,
        plan: Plan,
        last: LastRequest,
        snapshots: Sequence[Snapshot],
        seed: int,
        offset: int,
        pool: BufferPool,
        group_size: int,
        forward: "Exchange | None",
        omitted: Collection[int],
    ) -> None:
        store, node, pieces = call.store, plan.node, plan.request.pieces
        self.plan, self._store, self._last, self._snapshots = plan, store, last, snapshots
        self.state = RequestState(node.units, last.speeds, node.retries, node.block)
        self.state.together, self.state.skip = group_size, node.skip
        if edges := snapshots[0].record_edges:
            self.state.sizes = SampleSizes(edges, pieces)
        self.results = Results(plan, pool, is_shared=store.arena is not None)
        self.failures: list[Failure] = []  # of the units to skip
        self.last_crash = ""  # what last took a worker down, with no sample to blame
        self.finished_units = 0
        # Workers keep their graphs under this part. A derivative goes to where they lie.
        self.graphs: Part | None
        self.graph_locations: list[KeptChunk]
        if forward:
            # A vjp that gets every output from the trainer can run anywhere.
            runs_anywhere = len(forward.results.returned) + len(omitted) == call.count
            self.graphs = forward.graphs
            self.graph_locations = [] if runs_anywhere else forward.graph_locations
        else:
            self.graphs = store.unique(None) if plan.request.keep else None
            self.graph_locations = []
        self._failed_samples = set(omitted)  # no later chunk runs their units

        self.input_bytes = 0
        bundles = []
        self.parts = {plan.part.id: plan.part}  # all that its chunks need, by id
        for part in call.program, self.graphs, *call.keyword_parts, *call.handle_parts:
            if part:
                self.parts[part.id] = part
        for snapshot in snapshots:
            self.input_bytes += len(snapshot.block)
            for part in snapshot.bundles:
                self.parts[part.id] = part
                bundles.append(part.id)
        graphs = self.graphs.id if self.graphs else 0
        self._body = ChunkBody(plan.part.id, seed, offset, graphs, bundles).pack()

    def message(
        self,
        chunk: Assignment,
        parts: dict[int, Array],
        drops: list[int],
        trace: bool,
        shares_memory: bool = True,
    ) -> tuple[ChunkMessage, Lease]:
        """`parts` are those that the chunk's node lacks, and `drops` those that it may forget."""
        plan, start, stop = self.plan, chunk.start, chunk.stop
        arena, pieces = self._store.arena if shares_memory else None, plan.request.pieces
        inputs: list[Array] = []
        inputs_at: list[int] = []
        input_bytes = 0
        # A chunk that follows a forward one needs only the cotangents: the node kept the inputs.
        for snapshot in self._snapshots[1:] if chunk.follows else self._snapshots:
            for at, size in snapshot.spans(start // pieces, (stop - 1) // pieces + 1):
                input_bytes += size
                if arena:
                    inputs_at += snapshot.address + at, size
                else:
                    inputs.append(snapshot.block[at : at + size])
        layout = plan.rows_for(stop - start)
        # Pages that the records do not reach cost nothing.
        results_size = layout.size + 2 * (stop - start) * self._last.record_bytes + 1024
        results, results_at = arena.allocate(results_size) if arena else (None, NOWHERE)
        total, sum_at = (
            arena.allocate(plan.sum_size) if arena and plan.sum_size else (None, NOWHERE)
        )
        cost = self.state.speeds[chunk.node].cost if chunk.seconds and not chunk.probe else None
        omitted = self._units_of(self._failed_samples, start, stop)
        uses_graphs = chunk.follows or not plan.request.order
        message = ChunkMessage(
            id=chunk.id,
            request=id(self),
            plan=plan.packed_node,
            start=start,
            stop=stop,
            body=self._body,
            inputs=inputs,
            inputs_at=inputs_at,
            needs=list(self.parts),
            parts=parts,
            drops=drops,
            rows_size=layout.size,
            results_size=results_size,
            results_at=results_at,
            sum_at=sum_at,
            cost=[cost.weight, cost.seconds, cost.squares] if cost else _UNKNOWN_COST,
            omit=omitted,
            first=list(chunk.first),
            together=self.state.together,
            graphs=self.graphs.id if self.graphs and uses_graphs else 0,
            follows=chunk.follows,
            trace=trace,
            more=not chunk.begun,
        )
        return message, Lease(layout, results, total, self._snapshots, input_bytes, omitted)

    def message_for_replay(self, index: int) -> ChunkMessage:
        """One sample's chunk, for a node that has nothing yet. It holds no other sample."""
        pieces = self.plan.request.pieces
        start, stop = index * pieces, (index + 1) * pieces
        chunk = Assignment(next(self._store.ids), self.state, 0, start, stop, 0.0, 0.0)
        parts = {key: part.array for key, part in self.parts.items()}
        message, _ = self.message(chunk, parts, [], False, shares_memory=False)
        plan = codec.pack(self.plan.node._replace(skip=False, timeout=0.0, block=0))
        inputs = [array.copy() for array in message.inputs]
        return message._replace(plan=plan, inputs=inputs, omit=[], graphs=0)

    def accept(self, chunk: Assignment, reply: Reply, lease: Lease) -> tuple[Failure | None, int]:
        """Returns the failure that ends the request, if there is one, and the reply's bytes."""
        plan, start, stop, layout = self.plan, chunk.start, chunk.stop, lease.layout
        block = reply.results[0] if lease.results is None else lease.results
        size = layout.size + reply.recorded
        if size > len(block):
            raise ProtocolError("its results are cut")
        failed, known_tallies = list(reply.failures), len(self.results.tallies)
        if reply.recorded:
            failed += self.results.add_records(block[layout.size : size], start, stop)
        for records in reply.records:
            failed += self.results.add_records(records, start, stop)
            size += len(records)
        self._last.note_records(size - layout.size, stop - start)

        excused = set(lease.omitted)
        failures = []
        for unit, how, cause in failed:
            if not start <= unit < stop:
                raise ProtocolError("it blames a sample that was not in its chunk")
            excused.add(unit)
            failures.append(Failure(unit, how, cause, chunk.node))
        if fatal := [
            each for each in failures if not plan.node.skip or each.how in OUTSIDE_SAMPLES
        ]:
            return min(fatal), size
        # Whether a failed sample's other pieces have run depends on when it failed.
        failed_samples = {unit // plan.request.pieces for unit in excused}
        unfinished = self.results.add_rows(block, start, stop, layout)
        if not len(excused) <= unfinished <= len(self._units_of(failed_samples, start, stop)):
            raise ProtocolError("it leaves samples out")
        if plan.sum_size:
            self.results.add_sum(self._sum(reply, lease), start, stop)
            size += sum(len(piece.data) for piece in reply.sum) or plan.sum_size
        for failure in failures:
            self.skip(failure)
        if reply.retries and not reply.failures:
            self.last_crash = reply.retries[-1].cause
        if self.state.together and not self.last_crash:
            # Groups start small. A long call's later chunks use the size that has proved to fit.
            tallies = self.results.tallies[known_tallies:]
            self.state.together = fitting_size(self.state.together, tallies, plan.node.timeout)
        self.finished_units += stop - start
        if self.graphs and not plan.request.order:
            self.graph_locations.append(KeptChunk(chunk.id, chunk.node, start, stop))
        return None, size

    def skip(self, failure: Failure) -> None:
        """Takes a failure that does not end the request. No later chunk runs its sample."""
        self._failed_samples.add(failure.unit // self.plan.request.pieces)
        self.failures.append(failure)

    def _units_of(self, samples: set[int], start: int, stop: int) -> list[int]:
        """Those of the units from `start` to `stop` that belong to these samples."""
        pieces = self.plan.request.pieces
        return [unit for unit in range(start, stop) if unit // pieces in samples] if samples else []

    def _sum(self, reply: Reply, lease: Lease) -> Sum:
        """A remote node sends only the pieces that its samples have added to."""
        node, block = self.plan.node, lease.sum
        if block is None:
            block = np.empty(self.plan.sum_size, np.uint8)
            block[: len(node.sum_edges) - 1] = 0
            for piece in reply.sum:
                block[piece.offset : piece.offset + len(piece.data)] = piece.data
        return Sum(block, node.sum_edges, node.sum_wide)
