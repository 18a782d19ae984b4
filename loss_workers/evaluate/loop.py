"""The one loop over samples, for every kind of call and every order of derivative."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, TypeAlias

from ...protocol import work
from ...protocol.cost import Timing
from ...protocol.plans import PERTURBED, VJP, CallPlan, Mode, RequestPlan
from ...protocol.tickets import LOADING, Board, ChunkBody, Manifest, Ticket
from .chunk import OpenChunk
from .gradients import draws, vjp_outputs
from .loading.watch import MANY_SAMPLES
from .sample import Sample
from .steps import EXACT_SOURCES, Steps
from .writer import Writer

if TYPE_CHECKING:
    from .compile.known import KnownKeys

# Runs one unit, and writes its results.
RunUnit: TypeAlias = Callable[[Steps, Sample], None]
# Takes a unit, its error, and whether that ends the request.
Fail: TypeAlias = Callable[[int, BaseException, bool], None]


class SampleLoop:
    """Runs the groups of one plan."""

    def __init__(
        self, chunk: OpenChunk, writer: Writer, board: Board, fail: Fail, tapes: "KnownKeys | None"
    ) -> None:
        """`tapes` are the worker's, if the plan uses any."""
        self._chunk, self._writer, self._board, self._fail = chunk, writer, board, fail
        self._steps = Steps(chunk, writer, board)
        self._run_unit = _choose(chunk.call, chunk.request)
        self._compiler = self._vectorizer = None
        # Both need private names of torch that other plans can do without, so they load only now.
        if tapes:
            from .compile.runner import Compiler

            self._compiler = Compiler(self._steps, tapes, self._run_unit)
            self._run_unit = self._compiler.run
        if chunk.request.vectorize:
            from .vectorize import Vectorizer

            self._vectorizer = Vectorizer(self._steps)

    def load(self, manifest: Manifest, body: ChunkBody) -> None:
        self._board.begin(LOADING, self._steps.loading)
        self._chunk.enter(manifest, body)
        self._writer.enter(manifest)
        self._chunk.load()
        if self._compiler:
            self._compiler.enter(manifest.trainer)

    def index(self, unit: int) -> int:
        """The index of the unit's sample, as the user counts it."""
        return unit // self._chunk.request.pieces + self._chunk.offset

    def run(self, ticket: Ticket) -> Timing:
        loaded = self._chunk.loaded
        self._chunk.session.process.activate(loaded.programs)
        units = self._writer.units(ticket.start, ticket.stop, ticket.sum_at)
        if not self._vectorizer or ticket.one_by_one:
            return self._run_each(units, 0, 0.0, 0.0)
        began = perf_counter()
        left = self._vectorizer.run(list(units))
        ran, seconds = len(units) - len(left), perf_counter() - began
        return self._run_each(left, ran, seconds, seconds * seconds / max(1, ran))

    def _run_each(self, units: Sequence[int], ran: int, seconds: float, squares: float) -> Timing:
        """Runs the units one at a time, and adds their times to those given."""
        chunk, steps, run_unit = self._chunk, self._steps, self._run_unit
        begin, began, watch = self._board.begin, perf_counter(), chunk.loaded.watch
        # A recording would take the watch's tripwires for state that fn changes.
        narrows = watch.can_narrow and len(units) >= MANY_SAMPLES and not self._compiler
        for unit in units:
            if begin(unit, steps.loading):
                break  # The ticket has been cancelled.
            try:
                run_unit(steps, Sample(chunk, unit))
            except BaseException as error:
                watch.widen()
                steps.abandon(unit, error)
                self._fail(unit, error, not chunk.call.skip)
                if not chunk.call.skip:
                    break
            if narrows:
                watch.narrow()
            took = perf_counter() - began
            ran += 1
            began += took
            seconds += took
            squares += took * took
        if narrows:
            watch.widen()
        if self._compiler and units:
            self._compiler.end_ticket(units[0])
        return Timing(ran, seconds, squares)


def _choose(call: CallPlan, request: RequestPlan) -> RunUnit:
    if request.mode is Mode.VALUE:
        return _draw if call.source == PERTURBED else _value
    if call.source not in EXACT_SOURCES:
        return _estimate
    return _derivative if request.mode is Mode.DERIVATIVE else _value_and_gradient


def _value(steps: Steps, sample: Sample) -> None:
    """fn's result alone. What a derivative will need stays here, unless the trainer can send it."""
    forward, keep = steps.forward(sample), steps.chunk.request.keep
    steps.note_forward(sample.fields, forward)
    returned = forward.output.returned
    if keep and steps.chunk.call.source == VJP and vjp_outputs.can_be_rebuilt(returned):
        sample.fields[work.RETURNED_TREE], keep = vjp_outputs.describe(returned), False
    # A graph may hold the buffers that have just been reset. Backward then runs the sample again.
    if steps.finish(sample, forward.output, {}) and keep:
        steps.chunk.graphs.samples[sample.unit] = forward


def _value_and_gradient(steps: Steps, sample: Sample) -> None:
    """A loss, and at once its gradients for a cotangent of 1."""
    forward = steps.forward(sample)
    steps.finish(sample, forward.output, steps.gradients(sample, forward, []))


def _derivative(steps: Steps, sample: Sample) -> None:
    """The gradients for the request's cotangents, through the kept graph or else a new one."""
    request, kept = steps.chunk.request, steps.chunk.graphs.samples
    is_last_use = request.order == 1 and not request.keep
    forward = kept.pop(sample.unit, None) if is_last_use else kept.get(sample.unit)
    cotangents = sample.cotangents()
    if not all(cotangents):
        steps.finish(sample, None, {})
        return
    if sample.returned:
        forward = vjp_outputs.rebuild(steps.chunk.call, sample.returned[0], sample.arrays)
    elif forward is None:
        forward = steps.forward(sample)
        steps.note_forward(sample.fields, forward)
    # Backward has the whole timeout, even if a death made it repeat the forward.
    steps.board.begin(sample.unit, steps.timeout)
    steps.finish(sample, None, steps.gradients(sample, forward, cotangents))


def _draw(steps: Steps, sample: Sample) -> None:
    """fn's result for one of `Perturbed`'s noisy copies of the sample."""
    draw = sample.unit % steps.chunk.request.pieces
    draws.add_noise(sample, draw)
    output = steps.forward(sample).output
    if draw:
        output.aux = None
    steps.finish(sample, output, {})


def _estimate(steps: Steps, sample: Sample) -> None:
    """One piece of an estimator's evaluations. A sample's first piece also gives fn's result."""
    request = steps.chunk.request
    cotangents = sample.cotangents()
    if not all(cotangents):
        steps.finish(sample, None, {})
        return
    output = None
    if sample.unit % request.pieces == 0:
        forward = steps.forward(sample)
        if request.mode is Mode.DERIVATIVE:
            steps.note_forward(sample.fields, forward)
        else:
            output = forward.output
    steps.finish(sample, output, steps.estimate(sample, cotangents))
