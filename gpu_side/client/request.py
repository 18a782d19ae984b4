"""One evaluation of a call over its samples: what its chunks carry, and how it ended.

The caller makes a request and waits for it. In between, only the client's thread touches it.
"""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...protocol import messages, work
from ...protocol.codec import Array
from ...protocol.errors import ProtocolError, SampleError
from ...protocol.messages import NOWHERE, OUTSIDE_SAMPLES, Reply
from ...protocol.plans import (
    AUTOGRAD,
    COMPARE,
    FINITE,
    LAYER,
    LOSS,
    SPSA,
    TOGETHER,
    VALUE,
    VJP,
    Form,
    InputLayout,
    Mode,
    RequestPlan,
)
from ...protocol.settings import DETERMINISTIC
from ...protocol.sums import Sum, SumTree, block_size
from ..inputs.buffer_pool import BufferPool
from ..inputs.call import Call
from ..inputs.parts import Part, Store
from ..inputs.snapshot import Snapshot
from ..inputs.specs import ROWS, SHARED, TensorSpec
from . import interrupts, scheduler
from .history import History, Precedent, keep_latest
from .results import Results
from .scheduler import Chunk, Failure, Home

_NUMPY_NAMES = {
    torch.float32: "<f4",
    torch.float64: "<f8",
    torch.complex64: "<c8",
    torch.complex128: "<c16",
}


class Lease(NamedTuple):
    """The memory that a chunk's workers use. It is kept until they have left, whatever happens."""

    layout: work.Rows
    results: Array | None
    sum: Array | None
    inputs: list[Array]


class Request(scheduler.Request):
    """`snapshots` has the inputs, then each order's cotangents. `wanted` gets gradients.

    A derivative has the call's `first` request. With `keep`, it leaves the workers their graphs.
    """

    def __init__(
        self,
        call: Call,
        history: History,
        seed: int,
        snapshots: Sequence[Snapshot],
        wanted: Sequence[TensorSpec],
        first: "Request | None" = None,
        keep: bool = False,
    ) -> None:
        self.call, self.history, self.seed, self.snapshots = call, history, seed, snapshots
        self.order, self._first = len(snapshots) - 1, first
        options, shares = call.options, any(spec.owner == SHARED for spec in wanted)
        # With "none", a shared gradient depends on weights that only backward knows.
        is_late = options.kind != LOSS or (shares and options.reduction == "none")
        self.eager = bool(wanted) and not (first or is_late)
        keeps = bool(wanted) and is_late and options.source in (AUTOGRAD, VJP)
        self._keep = keep if first else keeps
        self._wanted = wanted if first or self.eager else ()
        # In a stream of calls, how many samples came before. Seeds and errors count them.
        self.offset: int | None = None
        self._vectorize, self._group = 0, 0
        if first and first._vectorize:
            self._vectorize, self._group = TOGETHER, first._group
        elif options.vectorize and not first:
            known = history.vectorizing_for(call.program.id if call.program else None)
            if not known.cause:
                is_compared = bool(wanted) in known.compared
                self._vectorize = TOGETHER if is_compared else COMPARE
                self._group = known.size
        self._compared = {bool(wanted)} if self._vectorize == COMPARE else set()
        self._loss = ""  # what last took a worker down
        self._in_order = (shares or self._vectorize) and call.spec.settings[DETERMINISTIC]
        kind = self.order, bool(wanted), bool(self._vectorize)
        self.precedent = history.precedents.setdefault(kind, Precedent())
        self.homes: list[Home] = []  # of its own chunks
        self.skipped: dict[int, SampleError] = {}  # by sample
        self.omitted = list(first.skipped) if first else []
        self.failures: list[Failure] = []  # of the units to skip
        self.units, self.began, self.finished_units = call.count, time.monotonic(), 0
        self._outcomes: list[BaseException | None] = []
        # Not a Condition: Ctrl-C can leave one of those locked, and the client would then hang.
        self._gate = threading.Lock()
        self._gate.acquire()

    def prepare(self, store: Store, pool: BufferPool, retries: int, workers: int) -> None:
        """Waits for the device, if it must, and describes the request."""
        call, first, snapshots, precedent = self.call, self._first, self.snapshots, self.precedent
        for snapshot in snapshots:
            snapshot.finish()
        self.pieces = pieces = self._pieces(workers)
        units = call.count * pieces
        block = block_size(units, bool(self._vectorize)) if self._in_order else 0
        super().__init__(units, precedent.speeds, retries, block, together=self._group)
        self._store = store
        self.unit_bytes = sum(snapshot.bytes for snapshot in snapshots) // units
        inputs, tree, rows = precedent.output
        if call.options.kind == LOSS and not first:
            rows = [Form(VALUE, "<f8", [])]
        elif call.options.kind != LAYER or inputs != snapshots[0].row_forms:
            tree, rows = None, []
        rows = rows + [_form(spec, 1) for spec in self._wanted if spec.owner == ROWS]
        summed = [_form(spec, 0) for spec in self._wanted if spec.owner == SHARED]
        summed.sort(key=lambda form: form.dtype in ("<f4", "<c8"))
        spec = RequestPlan(
            Mode.DERIVATIVE if first else Mode.VALUE_AND_GRADIENT if self.eager else Mode.VALUE,
            self.order,
            self._keep,
            pieces,
            [InputLayout(each.row_forms, each.has_records, each.places) for each in snapshots],
            rows,
            tree,
            summed,
            self._vectorize,
        )
        self._edges, self._wide = work.sum_layout(summed) if summed else ([], 0)
        order = SumTree(block, units) if block else None
        self.results = Results(spec, order, pool, is_shared=store.arena is not None)
        description = precedent.description = store.record([call.spec, spec])
        self.graphs: Part | None = first.graphs if first else None
        if self._keep and not first:
            self.graphs = store.unique(None)
        bundles = [part for snapshot in snapshots for part in snapshot.bundles]
        self._body = [description.id, self.seed, self.offset or 0]
        self._body.append(self.graphs.id if self.graphs else 0)
        self._body += [part.id for part in bundles]
        parts = [description, call.program, self.graphs, *call.trees, *call.handles, *bundles]
        self.parts = {part.id: part for part in parts if part}
        self._omit = [index * pieces + piece for index in self.omitted for piece in range(pieces)]
        if not first:
            self.history.shared = [*snapshots[0].bundles, *call.trees]
            if call.program:
                keep_latest(self.history.programs, call.program.id, call.program)

    @property
    def follows(self) -> list[Home]:
        return self._first.homes if self._first else []

    def alone(self, index: int) -> messages.Chunk:
        """One sample's chunk, for a node that has nothing yet. It holds no other sample."""
        start, stop = index * self.pieces, (index + 1) * self.pieces
        chunk = Chunk(next(self._store.ids), self, 0, start, stop, 0.0, 0.0)
        parts = {key: part.array for key, part in self.parts.items()}
        message, _ = self.message(chunk, parts, [], False, shares_memory=False)
        inputs = [array.copy() for array in message.inputs]
        return dataclasses.replace(
            message, inputs=inputs, omit=[], skip=False, timeout=0.0, block=0, graphs=0
        )

    def message(
        self,
        chunk: Chunk,
        parts: dict[int, Array],
        drops: list[int],
        trace: bool,
        shares_memory: bool = True,
    ) -> tuple[messages.Chunk, Lease]:
        start, stop, options = chunk.start, chunk.stop, self.call.options
        arena = self._store.arena if shares_memory else None
        samples = start // self.pieces, (stop - 1) // self.pieces + 1
        # The node still has the inputs of a chunk to follow.
        snapshots = self.snapshots[1:] if chunk.follows else self.snapshots
        inputs = [array for snapshot in snapshots for array in snapshot.inputs(*samples)]
        layout = work.Rows(self.results.spec.rows, stop - start)
        # Pages that the records do not reach cost nothing.
        size = layout.size + 2 * (stop - start) * self.precedent.record_bytes + 1024
        results, results_at = arena.allocate(size) if arena else (None, NOWHERE)
        total, sum_at = None, NOWHERE
        if arena and self._edges:
            total, sum_at = arena.allocate(Sum.size(self._edges))
        cost = self.speeds[chunk.node].cost if chunk.seconds and not chunk.probe else None
        message = messages.Chunk(
            id=chunk.id,
            request=id(self),
            start=start,
            stop=stop,
            body=self._body,
            inputs=inputs.copy(),
            needs=list(self.parts),
            parts=parts,
            drops=drops,
            marks=layout.marks,
            rows_size=layout.size,
            results_size=size,
            results_at=results_at,
            sum_at=sum_at,
            sum_edges=self._edges,
            sum_wide=self._wide,
            cost=[cost.weight, cost.seconds, cost.squares] if cost else [0.0] * 3,
            omit=[unit for unit in self._omit if start <= unit < stop],
            retries=self.retries,
            skip=options.skip,
            timeout=options.timeout or 0.0,
            block=self.block,
            units=self.units,
            graphs=self.graphs.id if self.graphs and (chunk.follows or not self.order) else 0,
            follows=chunk.follows,
            trace=trace,
            more=not chunk.begun,
            together=self.together,
        )
        return message, Lease(layout, results, total, inputs)

    def accept(self, chunk: Chunk, reply: Reply, lease: Lease) -> tuple[Failure | None, int]:
        """Returns the failure that ends the request, if there is one, and the reply's bytes."""
        start, stop, results, layout = chunk.start, chunk.stop, self.results, lease.layout
        block = reply.results[0] if lease.results is None else lease.results
        size = layout.size + reply.recorded
        if not layout.size <= size <= len(block):
            raise ProtocolError("its results are cut")
        found = list(reply.failures)
        for records in (block[layout.size : size], *reply.records):
            found += results.add_records(records, start, stop)
        size += sum(map(len, reply.records))
        before = self.precedent.record_bytes
        self.precedent.record_bytes = max((size - layout.size) // (stop - start), before * 3 // 4)
        if not all(start <= unit < stop for unit, *_ in reply.failures):
            raise ProtocolError("it blames a sample that was not in its chunk")
        failures = [Failure(unit, how, text, chunk.node) for unit, how, text in found]
        skip = self.call.options.skip
        if fatal := [each for each in failures if not skip or each.how in OUTSIDE_SAMPLES]:
            return min(fatal), size
        excused = {unit for unit, *_ in found} | {at for at in self._omit if start <= at < stop}
        if results.add_rows(block, start, stop, layout) != len(excused):
            raise ProtocolError("it leaves samples out")
        if self._edges:
            total = self._sum(reply, lease)
            results.add_sum(total, start, stop)
            size += sum(len(piece) for _, piece in reply.sum) or len(total.block)
        self.failures += failures
        if reply.retries and not reply.failures:
            self._loss = reply.retries[-1][2]
        self.finished_units += stop - start
        if self.graphs and not self.order:
            self.homes.append(Home(chunk.id, chunk.node, start, stop))
        return None, size

    def review_groups(self) -> None:
        """Once it has succeeded under `vectorize`: learns from it, and warns if that has ended."""
        history, name = self.history, self.call.name
        assert history.vectorizing
        if self._vectorize:
            facts = self._compared, self.call.options.timeout, self._loss, len(self.failures)
            history.vectorizing = history.vectorizing.after(self.results.tallies, *facts)
        if cause := history.vectorizing.cause:
            history.warned.warn(
                "vectorize",
                f"{name} cannot be vectorized, so its samples run one at a time: {cause}",
            )

    def settle(self, error: BaseException | None) -> bool:
        """Ends the request, from any thread. Only the first ending counts."""
        self._outcomes.append(error)
        first = self._outcomes[0] is error
        if first:
            with contextlib.suppress(RuntimeError):
                self._gate.release()
        return first

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def error(self) -> BaseException | None:
        return self._outcomes[0] if self._outcomes else None

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._outcomes and (left := deadline - time.monotonic()) > 0:
            # The gate opens for one waiter. Any other sees the outcome a moment later.
            interrupts.acquire(self._gate, min(left, 0.1))
        return self.done

    def _sum(self, reply: Reply, lease: Lease) -> Sum:
        block: Any = lease.sum
        if block is None:
            block = np.empty(Sum.size(self._edges), np.uint8)
            block[: len(self._edges) - 1] = 0
            for offset, piece in reply.sum:
                block[offset : offset + len(piece)] = piece
        return Sum(block, self._edges, self._wide)

    def _pieces(self, workers: int) -> int:
        call = self.call
        if not self._wanted or call.options.source not in (FINITE, SPSA):
            return 1
        if call.options.source == SPSA:
            # Not by the number of workers: the order of this sum decides its rounding.
            return min(call.options.draws, 64)
        enough = math.ceil(8 * max(1, workers) / call.count)
        return max(1, min(enough, call.coordinates // call.count))


def _form(spec: TensorSpec, skipped: int) -> Form:
    assert spec.dtype
    return Form(spec.key, _NUMPY_NAMES.get(spec.dtype, "<f4"), list(spec.shape[skipped:]))
