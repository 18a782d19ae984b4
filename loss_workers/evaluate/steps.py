"""The steps of running a sample, and the bookkeeping of one that has finished or failed.

The loop puts them together for each mode of a plan. `vectorize/` uses the same for its groups.
"""

import operator
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...protocol import seeding, work
from ...protocol.codec import Array
from ...protocol.plans import AUTOGRAD, LOSS, RETURNED, VALUE, VJP, Mode
from ...protocol.tensors import is_inexact
from ...protocol.tickets import Board
from ...protocol.torch_internals import next_node_number
from . import differences, finite
from .chunk import OpenChunk
from .gradients import autograd, estimators, user_gradients
from .gradients.autograd import Cotangents, Gradients
from .gradients.observer import OBSERVER
from .graphs import KeptForward
from .outputs import Output, take_apart
from .sample import Sample
from .tracebacks import Misuse
from .writer import Writer, as_array

EXACT_SOURCES = {
    AUTOGRAD: autograd.by_autograd,
    RETURNED: user_gradients.as_returned,
    VJP: user_gradients.by_vjp,
}
# The first sample of this many of a program's plans is searched for differences.
_SEARCHED_PLANS = 8
_requires_grad = operator.attrgetter("requires_grad")
_UNSEEN_INPUT = (
    "a backward inside fn's graph gave a gradient to a shared tensor of shape {shape} that was "
    "computed in the trainer, but that the forward used only without autograd. Pass it to the "
    "checkpoint or the Function as an argument."
)


class Steps:
    """What is done to the samples of one plan. Only `finish` adds anything to the results."""

    def __init__(self, chunk: OpenChunk, writer: Writer, board: Board) -> None:
        self.chunk, self.writer, self.board = chunk, writer, board
        self._call, self._request, self._pid = chunk.call, chunk.request, os.getpid()
        self._source = EXACT_SOURCES.get(chunk.call.source, autograd.by_autograd)
        self.timeout = timeout = chunk.call.timeout or 0.0
        # The time limit outside fn. It is long, since a solver may be slow to build.
        self.loading = max(600.0, 100 * timeout) if timeout else 0.0
        # The number of the first autograd node that `search` looks at; None once it has run.
        self._search_from = None if chunk.request.order else next_node_number()
        self._has_dropped_gradient = False
        # Shared tensors that the forward did not reach, and the trainer left out of its graph.
        summed = {form.key for form in chunk.request.summed}
        self._unreached = [key for key in chunk.call.computed if key not in summed]

    def forward(self, sample: Sample) -> KeptForward:
        """Runs fn, and checks its result."""
        forward = self.evaluate(sample)
        if self._call.check_finite:
            finite.check_output(self._call, forward.output)
        if self._search_from is not None:
            self.search(sample, forward)
        return forward

    def evaluate(self, sample: Sample, stand_in: Callable[..., Any] | None = None) -> KeptForward:
        """Runs fn, or its `stand_in`, on new copies of the sample's arrays and with its seed."""
        loaded, arguments = self.chunk.loaded, sample.build()
        if self.timeout:
            # The clock starts only now: unpickling a sample may import its package.
            self.board.begin(sample.unit, self.timeout)
        seeding.seed(sample.seed, sample.index, 0)
        OBSERVER.sample = sample
        returned = (loaded.fn if stand_in is None else stand_in)(*arguments, **loaded.keywords)
        OBSERVER.sample = None
        self.leave_if_forked()
        if OBSERVER.has_seen:
            self._after_own_autograd(sample)
        return KeptForward(
            take_apart(self._call, returned), sample.leaves, loaded.leaves, sample.clones
        )

    def gradients(self, sample: Sample, forward: KeptForward, cotangents: Cotangents) -> Gradients:
        """Gets the gradients from autograd or the user's code. No cotangents mean a weight of 1."""
        try:
            gradients = self._source(self.chunk, sample, forward, cotangents)
        except Exception:
            # Autograd's own words for a parameter that fn has changed would not name the cause.
            self.inspect(sample)
            raise
        if OBSERVER.has_seen:
            self._after_own_backward(gradients)
        if self._call.check_finite:
            finite.check_gradients(self._call, sample, gradients, cotangents)
        return gradients

    def estimate(self, sample: Sample, cotangents: Cotangents) -> Gradients:
        """This unit's piece of the gradients, from values alone."""

        def evaluate_again() -> Output:
            if self.board.begin(sample.unit, self.loading):
                raise Misuse("the call was cancelled.")
            if self.inspect(sample):
                self.chunk.loaded.undo_writes()
            return self.evaluate(sample).output

        pieces = self._request.pieces
        piece = sample.unit % pieces
        found = estimators.estimate(self._call, sample, piece, pieces, cotangents, evaluate_again)
        if self._call.check_finite:
            finite.check_gradients(self._call, sample, found, cotangents)
        return found

    def note_forward(self, fields: dict[str, Any], forward: KeptForward) -> None:
        """Adds to a record what the trainer must know of a forward that has no gradients yet."""
        if self._request.mode is Mode.DERIVATIVE:
            fields[work.REDONE] = self.differentiable(forward.output)
        elif self._call.computed:
            fields[work.REACHED] = autograd.reached(forward, self._call.computed)

    def finish(self, sample: Sample, output: Output | None, gradients: Gradients) -> bool:
        """Writes the results. Returns whether the sample has left the shared tensors alone."""
        has_written = self.inspect(sample)
        if self.timeout:
            self.board.begin(sample.unit, 0.0)
        self.writer.write(sample.unit, output, gradients, sample.fields)
        if has_written:
            self.chunk.loaded.undo_writes()
        return not has_written

    def abandon(self, unit: int, error: BaseException | None) -> None:
        """After a failure, removes every trace of the attempt, from the results and from fn."""
        self.leave_if_forked(error)
        chunk, loaded = self.chunk, self.chunk.loaded
        self.writer.erase(unit)
        OBSERVER.sample = None
        OBSERVER.clear()
        autograd.drop_gradients(loaded.watch.tensors)
        if loaded.watch.look(thorough=False):
            loaded.undo_writes()
        chunk.session.take_back_loans()
        chunk.values.drop_caches()
        chunk.rebuild_keywords()
        chunk.session.process.settings.follow(self._call.settings)

    def inspect(self, sample: Sample) -> bool:
        """Whether fn has changed a buffer or a constant. Raises if it has changed a parameter."""
        watch = self.chunk.loaded.watch
        if watch.idle or not watch.inspect(thorough=False):
            return False
        if sample.unit == 0 and not self._request.order and work.BUFFERS not in sample.fields:
            sample.fields[work.BUFFERS] = watch.buffers()
        return True

    def search(self, sample: Sample, forward: KeptForward) -> None:
        """Looks, in the first sample of a program's first plans, for what the loop would keep."""
        program, since, self._search_from = self.chunk.values.program, self._search_from, None
        if since is None:
            return
        program.plans += 1
        if program.plans > _SEARCHED_PLANS:
            return
        if not self.chunk.loaded.watch.idle:
            self.chunk.loaded.watch.inspect(thorough=True)
        if found := differences.find(sample, forward, since, self._has_dropped_gradient):
            seen = sample.fields.get(work.DIFFERENCES, found)
            sample.fields[work.DIFFERENCES] = seen._replace(
                warnings=found.warnings, written=found.written
            )

    def differentiable(self, output: Output) -> dict[str, Array]:
        """Copies of the outputs that a cotangent may weigh."""
        if self._call.kind == LOSS:
            return {VALUE: np.array(output.tree)}
        is_weighed = _requires_grad if self._call.source == AUTOGRAD else is_inexact
        values = output.values.items()
        return {key: as_array(value).copy() for key, value in values if is_weighed(value)}

    def leave_if_forked(self, error: BaseException | None = None) -> None:
        """A child that fn forked must not go on as a second worker."""
        if os.getpid() != self._pid:
            code = error.code if isinstance(error, SystemExit) else int(error is not None)
            os._exit(code if isinstance(code, int) else int(code is not None))

    def _after_own_autograd(self, sample: Sample) -> None:
        """What a backward() inside fn has left in `.grad` is no gradient of fn's result."""
        if report := OBSERVER.report():
            sample.fields[work.DIFFERENCES] = report
        OBSERVER.clear()
        own = [value for value in sample.made.values() if type(value) is torch.nn.Parameter]
        shared = self.chunk.loaded.watch.tensors
        self._has_dropped_gradient |= autograd.drop_gradients([*shared, *own])
        autograd.drop_gradients(sample.leaves.values())

    def _after_own_backward(self, gradients: Gradients) -> None:
        """The user's code has run a backward pass, or set a `.grad`, inside ours."""
        OBSERVER.clear()
        autograd.drop_gradients(self.chunk.loaded.watch.tensors)
        for key in self._unreached:
            if key in gradients:
                raise Misuse(_UNSEEN_INPUT.format(shape=tuple(gradients[key].shape)))
