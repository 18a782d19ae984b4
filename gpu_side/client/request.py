"""One evaluation of a call over its samples: its forward pass, or a derivative."""

import math
import time
from collections.abc import Collection, Sequence

from ...protocol.errors import SampleError
from ...protocol.plans import (
    AUTOGRAD,
    COMPARE,
    FINITE,
    LOSS,
    RECORD_AT_ONCE,
    RECORD_WHEN_DUE,
    SPSA,
    TOGETHER,
    VJP,
    Mode,
)
from ..inputs.buffer_pool import BufferPool
from ..inputs.call import Call
from ..inputs.snapshot import Snapshot
from ..inputs.specs import ROWS, SHARED, TensorSpec
from .compiling import DETERMINISTIC
from .ending import Ending
from .exchange import Exchange
from .history import History
from .planning import Grouping, Purpose, Signature, find_plan

_VALUE = Purpose(Mode.VALUE, order=0, keep=False)
_VALUE_AND_GRAPH = Purpose(Mode.VALUE, order=0, keep=True)
_VALUE_AND_GRADIENT = Purpose(Mode.VALUE_AND_GRADIENT, order=0, keep=False)
_ONE_BY_ONE = Grouping()


class Request:
    """What a caller asks of the fleet. `forward` and `derivative` make one.

    The caller makes it, and waits for its `ending`. In between, `prepare` gives it an `exchange`,
    which only the client's thread touches until the request has ended.
    """

    exchange: Exchange

    def __init__(
        self,
        call: Call,
        history: History,
        seed: int,
        snapshots: Sequence[Snapshot],
        gradients: Sequence[TensorSpec],
        purpose: Purpose,
        grouping: Grouping,
        forward_pass: "Request | None" = None,
        offset: int | None = None,
    ) -> None:
        self.call, self.history, self.seed = call, history, seed
        self.snapshots = snapshots  # the inputs, then each order's cotangents
        self.gradients = gradients  # the tensors whose gradients it returns
        self.purpose, self.grouping = purpose, grouping
        self.forward_pass = forward_pass  # None unless this is a derivative
        # In a stream of calls, how many samples came before. Seeds and errors count them.
        self.offset = offset
        self.last = history.last_request(purpose.order, bool(call.trainable), bool(grouping.how))
        self.began, self.ending = time.monotonic(), Ending()
        self.skipped: dict[int, SampleError] = {}  # by sample, once it has ended
        # The samples that do not run.
        self.omitted: Collection[int] = forward_pass.skipped if forward_pass else ()

    @classmethod
    def forward(
        cls, call: Call, history: History, seed: int, inputs: Snapshot, offset: int | None = None
    ) -> "Request":
        wanted = [call.specs[at] for at in call.trainable]
        purpose, grouping = _purpose_of_forward(call, wanted), _grouping_of_forward(call, history)
        gradients = wanted if purpose.mode is Mode.VALUE_AND_GRADIENT else []
        return cls(call, history, seed, [inputs], gradients, purpose, grouping, None, offset)

    def derivative(
        self, cotangents: Sequence[Snapshot], wanted: Sequence[TensorSpec], keep: bool
    ) -> "Request":
        """The request for a derivative of this forward pass, given each order's cotangents.

        With `keep`, it leaves the workers their graphs.
        """
        snapshots = [*self.snapshots, *cotangents]
        purpose = Purpose(Mode.DERIVATIVE, len(cotangents), keep)
        grouping = Grouping(TOGETHER, self.grouping.size) if self.grouping.how else _ONE_BY_ONE
        call, history = self.call, self.history
        return Request(call, history, self.seed, snapshots, wanted, purpose, grouping, self)

    def for_one_sample(
        self, index: int, cotangents: Snapshot | None = None, wanted: Sequence[TensorSpec] = ()
    ) -> "Request":
        """One sample of this forward pass again; with `cotangents`, its derivative.

        The new request uses no graph of this one, and the call's history learns nothing from it.
        """
        snapshots, purpose = [*self.snapshots], _VALUE
        if cotangents:
            snapshots, purpose = [*snapshots, cotangents], Purpose(Mode.DERIVATIVE, 1, keep=False)
        request = Request(self.call, History(), self.seed, snapshots, wanted, purpose, _ONE_BY_ONE)
        request.omitted = [other for other in range(self.call.count) if other != index]
        return request

    @property
    def is_prepared(self) -> bool:
        return hasattr(self, "exchange")

    def prepare(self, pool: BufferPool, retries: int, workers: int) -> None:
        """Waits for the device, if it must, and finds the plan."""
        call, forward_pass, last = self.call, self.forward_pass, self.last
        inputs = []
        for snapshot in self.snapshots:
            snapshot.finish()
            inputs.append(snapshot.layout)
        signature = Signature(
            packed_trees=call.packed_trees,
            call=call.plan,
            store=call.store,
            purpose=self.purpose,
            vectorize=self.grouping.how,
            compile=self._compile() if call.options.compile else 0,
            count=call.count,
            pieces=self._pieces(workers),
            retries=retries,
            inputs=inputs,
            gradients=[spec for spec in self.gradients if spec.owner in (ROWS, SHARED)],
            last_output=last.output,
        )
        plans = last.plans = find_plan(last.plans, signature)
        self.exchange = Exchange(
            call,
            plans[0],
            last,
            self.snapshots,
            self.seed,
            self.offset or 0,
            pool,
            group_size=self.grouping.size,
            forward=forward_pass.exchange if forward_pass else None,
            omitted=self.omitted,
        )
        if not forward_pass:
            self.history.hold_parts(call, self.snapshots[0].bundles)

    def sample_of(self, unit: int) -> int:
        """The index in this call of the sample that a unit belongs to."""
        return unit // self.exchange.plan.request.pieces

    @property
    def obstacle_to_compiling(self) -> str:
        """Why the workers are not even to try tapes; or ""."""
        if self.call.plan.settings.deterministic:
            return DETERMINISTIC
        cause = self.history.disagreement or self.last.compiling.cause
        if self.purpose == _VALUE_AND_GRAPH:
            # A replay keeps no graph, so a backward without a tape would run the forward again.
            return cause or self.history.obstacle_to_compiling_backward
        return cause

    def _compile(self) -> int:
        """As `RequestPlan.compile`. Second derivatives run as they are."""
        if self.purpose.order > 1 or self.obstacle_to_compiling:
            return 0
        return RECORD_AT_ONCE if self.history.records_at_once else RECORD_WHEN_DUE

    def _pieces(self, workers: int) -> int:
        """Over how many units each sample's evaluations are spread."""
        call = self.call
        if call.noise:
            return call.options.draws
        if call.options.source not in (FINITE, SPSA) or not self.gradients:
            return 1
        if call.options.source == SPSA:
            # Not by the number of workers: the order of this sum decides its rounding.
            return min(call.options.draws, 64)
        enough = math.ceil(8 * max(1, workers) / call.count)
        return max(1, min(enough, call.coordinates // call.count))


def _purpose_of_forward(call: Call, wanted: list[TensorSpec]) -> Purpose:
    """A loss's gradients come with its value, where they can. Any others need a second trip."""
    options = call.options
    if not wanted or call.noise:
        return _VALUE
    # With "none", a shared gradient depends on weights that only backward knows.
    needs_weights = options.reduction == "none" and any(spec.owner == SHARED for spec in wanted)
    if options.kind == LOSS and not needs_weights:
        return _VALUE_AND_GRADIENT
    return _VALUE_AND_GRAPH if options.source in (AUTOGRAD, VJP) else _VALUE


def _grouping_of_forward(call: Call, history: History) -> Grouping:
    if not call.options.vectorize:
        return _ONE_BY_ONE
    known = history.vectorizing_for(call.program.id if call.program else None)
    if known.cause:
        return _ONE_BY_ONE
    return Grouping(TOGETHER if bool(call.trainable) in known.compared else COMPARE, known.size)
