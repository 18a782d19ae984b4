"""One call from its first trip to its last derivative."""

import dataclasses
import math
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..protocol import modes, work
from ..protocol.errors import FleetError, SampleError
from ..protocol.work import AUTOGRAD, FINITE, LOSS, SPSA, VJP, Call, as_list, cotangent_key
from . import notices, progress
from .plan import Plan
from .ports import CPU, SHARED, Port, port_of, widened
from .replies import Replies
from .reruns import compare_reruns
from .scheduler import Job, Span
from .sizing import Cost, claim_size, fixed_block
from .staging import Snapshot
from .table_trip import TableTrip
from .trip import Trip

if TYPE_CHECKING:
    from .fleet import Fleet

_LARGE_BYTES = 1 << 20


def draw_seed() -> int:
    """From torch's global generator, so that `manual_seed` and checkpointing govern it."""
    with torch._C._DisableFuncTorch():
        return int(torch.randint(1 << 62, (), device=CPU).item())


class Run:
    """Holds the inputs as submitted, so a lost graph can be built again.

    Without `prepare_gradients`, the first trip neither computes gradients nor keeps graphs.
    """

    def __init__(
        self, fleet: "Fleet", plan: Plan, values: Sequence[Any], seed: int, prepare_gradients: bool
    ) -> None:
        self.fleet, self.plan = fleet, plan
        self.engine = fleet._running()
        self.skipped: dict[int, SampleError] = {}
        self.first: Replies | None = None
        self.dtype = plan.number_dtype  # of a loss
        self.divisor = 1  # of a mean that autograd does not see being taken
        self._inputs = Snapshot(plan.ports, values, plan.count, self.engine.store)
        # Workers watch these for changes, even a buffer that is None.
        self._watched = any(port.owner == SHARED for port in plan.ports) or any(
            module._buffers or module._parameters for module in plan.modules
        )
        self._homes: list[Span] | None = None
        options, call = plan.options, plan.call
        shares = any(plan.ports[at].owner == SHARED for at in plan.trainable)
        wanted = prepare_gradients and bool(plan.trainable)
        # With "none", a shared gradient depends on weights that only backward knows.
        self.eager = (
            wanted and options.kind == LOSS and not (shares and options.reduction == "none")
        )
        # A copy, because under torch.func one plan makes several runs.
        call = self._call = Call(*as_list(call))
        self._seed, call.eager = seed, self.eager
        call.keep = wanted and not self.eager and options.source in (AUTOGRAD, VJP)
        if self.engine.inline:
            call.timeout = None
        self._fixed = shares and bool(call.modes[modes.DETERMINISTIC])
        self._origin: list[Any] = []
        self._latest: weakref.ref[Trip] | None = None

    def start(self, wait_for_device: bool = True) -> Trip:
        return self._start(self._call, [], wait_for_device)

    def cancel(self) -> None:
        """Stops the latest trip, wherever an interrupt has caught it."""
        if trip := self._latest and self._latest():
            self.engine.cancel(trip)

    def finish(self, trip: Trip) -> Replies:
        """Waits for the first trip, if it must."""
        replies = self.first = self._replies(trip)
        self.plan.history.shared = [*self._inputs.shared.values(), *self.plan.kept_parts]
        if self.plan.template and not trip.call.keep and self._call is trip.call:
            self.plan.template.description = trip.description
        if trip.call.keep:
            self._origin = [trip.description]
            self._homes = [
                Span(start, stop, host, worker) if results.kept else Span(start, stop)
                for start, stop, results, host, worker in replies.blocks
            ]
        return replies

    def snapshot(self, order: int, ports: Sequence[Port], cotangents: Sequence[Any]) -> Snapshot:
        keyed = [
            port_of(cotangent_key(order, port.key), port.owner, cotangent)
            for port, cotangent in zip(ports, cotangents, strict=True)
        ]
        return Snapshot(keyed, list(map(widened, cotangents)), self.plan.count, self.engine.store)

    def derive(self, cotangents: list[Snapshot], keep: bool) -> Replies:
        """The trip that weighs the results of each order with its cotangents."""
        order = len(cotangents)
        if order > 1 and self._call.source != AUTOGRAD:
            raise FleetError(
                f"the gradient of {self.plan.name} was written by hand or estimated, so it cannot "
                'be differentiated again. A second derivative needs grad="autograd".'
            )
        self.fleet._running()
        call = dataclasses.replace(
            self._call,
            order=order,
            eager=False,
            keep=keep,
            origin=self._origin[0].id if self._origin else 0,
        )
        try:
            replies = self._replies(self._start(call, cotangents, True))
        except BaseException:
            # Some workers may have used up their graphs.
            self._homes = None
            self.cancel()
            raise
        if order == 1 and not keep:
            self._homes = None
        if self.first:
            compare_reruns(self.first, replies, self.dtype if call.kind == LOSS else None)
        return replies

    def _start(self, call: Call, cotangents: list[Snapshot], wait_for_device: bool) -> Trip:
        plan, history = self.plan, self.plan.history
        differentiates = bool(call.order or call.eager)
        if differentiates and call.source in (FINITE, SPSA):
            call = dataclasses.replace(call, pieces=self._pieces())
        units, stage = plan.count * call.pieces, (call.order, call.eager)
        fixed = self._fixed and (differentiates or call.keep)
        block = fixed_block(units) if fixed else units
        spans = self._homes or [Span(at, min(units, at + block)) for at in range(0, units, block)]
        job = Job(
            spans, history.costs.setdefault(stage, Cost()), self.fleet._retries, call.skip, fixed
        )
        job.omit = {
            index * call.pieces + piece for index in self.skipped for piece in range(call.pieces)
        }
        snapshots = [self._inputs, *cotangents]
        parts = [*plan.parts, *self._origin]
        arena, workers, claim = self.engine.store.arena, self.engine.workers, 0
        if arena and not self._watched and work.is_dense_loss(call):
            claim = claim_size(job.cost, units, workers, call.eager and call.source == AUTOGRAD)
        trip = (TableTrip if claim else Trip)(
            call, self._seed, job, snapshots, plan.items, parts, plan.name
        )
        if not call.order:
            trip.known_description = plan.description
        trip.reply_bytes = history.reply_bytes.setdefault(stage, [0, 0])
        if arena and isinstance(trip, TableTrip):
            trip.set_table(arena, workers, claim)
        elif differentiates:
            trip.reply_bytes[:] = map(max, plan.gradient_bytes, (0, trip.reply_bytes[1]))
            self._offer_one_block(trip)
        self._latest = weakref.ref(trip)
        self.engine.start(trip, wait_for_device)
        return trip

    def _offer_one_block(self, trip: Trip) -> None:
        """If a large batch's gradient is all that comes back, its size is known."""
        plan, arena = self.plan, self.engine.store.arena
        if arena and len(plan.trainable) == trip.call.pieces == 1 and trip.call.order < 2:
            like = self._inputs.rows.get(plan.ports[plan.trainable[0]].key)
            if like is not None and like.nbytes >= _LARGE_BYTES:
                trip.whole = arena.allocate(like.nbytes).reshape(plan.count, -1)

    def _pieces(self) -> int:
        if self._call.source == SPSA:
            # Not by the number of workers: the order of this sum decides its rounding.
            return min(self.plan.options.draws, 64)
        enough = math.ceil(8 * max(1, self.engine.workers) / self.plan.count)
        return max(1, min(enough, self.plan.coordinates // self.plan.count))

    def wait(self, trip: Trip, timeout: float | None) -> None:
        if not trip.done:
            began = time.perf_counter()
            try:
                self.fleet._check_process()
                ended = progress.wait(trip, timeout)
            except KeyboardInterrupt:
                self.engine.cancel(trip)
                raise
            finally:
                now = time.perf_counter()
                self.engine.records.count(wait_seconds=now - began)
                self.engine.records.note_trainer(f"wait for {trip.name}", began, now)
            if not ended:
                raise TimeoutError(f"the call has not ended after {timeout} seconds; it goes on.")

    def _replies(self, trip: Trip) -> Replies:
        self.wait(trip, None)
        notices.relay(trip.warnings)
        if trip.failure:
            raise trip.failure
        replies = trip.replies
        if trip.call.pieces > 1 and replies.blocks[-1].stop == trip.units:
            replies.join_pieces(trip.call.pieces, set(trip.skipped))
        self.skipped = self.skipped | trip.skipped
        if trip.skipped:
            self._report_skipped(trip.skipped)
        return replies

    def _report_skipped(self, skipped: dict[int, SampleError]) -> None:
        first = skipped[min(skipped)]
        if len(self.skipped) == self.plan.count:
            raise type(first)(
                f"every sample failed, so none is left. The first: {first}", first.index
            )
        indices = sorted(skipped)
        listed = ", ".join(map(str, indices[:20])) + (", ..." if len(indices) > 20 else "")
        notices.warn(f"skipped {len(indices)} of {self.plan.count} samples ({listed}): {first}")
