"""The one loop over samples, for every kind of call and every order of derivative."""

import operator
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ...protocol import seeding, work
from ...protocol.plans import AUTOGRAD, LOSS, RETURNED, VALUE, VJP, Mode
from ...protocol.tensors import is_inexact
from ...protocol.tickets import LOADING, Board, Manifest, Ticket
from . import differences, finite
from .chunk import Chunk, Loaded
from .gradients import autograd, estimators, user_gradients
from .gradients.autograd import Cotangents, Forward, Gradients
from .outputs import Output, take_apart
from .sample import Sample
from .tracebacks import Misuse
from .vectorize import Vectorizer
from .writer import Writer, as_array

_EXACT = {
    AUTOGRAD: autograd.by_autograd,
    RETURNED: user_gradients.as_returned,
    VJP: user_gradients.by_vjp,
}
# The first sample of this many of a program's descriptions is searched for differences.
_SEARCHED_DESCRIPTIONS = 8
_requires_grad = operator.attrgetter("requires_grad")


class Groups:
    """Runs one description's groups. `fail` takes a unit, its error, and whether that is fatal."""

    def __init__(
        self,
        chunk: Chunk,
        writer: Writer,
        board: Board,
        fail: Callable[[int, BaseException, bool], None],
    ) -> None:
        self._chunk, self._writer, self._board, self._fail = chunk, writer, board, fail
        self._call, self._request, self._pid = chunk.call, chunk.request, os.getpid()
        self._exact = _EXACT.get(chunk.call.source)
        self.timeout = timeout = chunk.call.timeout or 0.0
        # Loading is no sample's time, and a solver may be slow to build; but it must end.
        self.loading = max(600.0, 100 * timeout) if timeout else 0.0
        self._touched_buffers = False
        # Until a sample has been searched: the number of the next node that autograd makes.
        self._unsearched = None if chunk.request.order else torch._C._autograd._get_sequence_nr()
        self._vectorizer = (
            Vectorizer(self, chunk, writer, board) if chunk.request.vectorize else None
        )

    def load(self, manifest: Manifest) -> None:
        self._board.begin(LOADING, self.loading)
        self._chunk.enter(manifest)
        self._writer.enter(manifest)
        self._chunk.load()

    def index(self, unit: int) -> int:
        return unit // self._request.pieces + self._chunk.offset

    def run(self, ticket: Ticket) -> tuple[int, float, float]:
        """How many units ran, their seconds, and the sum of the squares of those."""
        board, writer, loaded = self._board, self._writer, self._chunk.values.loaded
        self._chunk.session.process.activate(loaded.programs)
        ran, seconds, squares, began = 0, 0.0, 0.0, perf_counter()
        units = writer.units(ticket.start, ticket.stop, ticket.sum_at)
        if self._vectorizer and not ticket.one_by_one:
            left = self._vectorizer.run(list(units), loaded)
            ran, seconds, units = len(units) - len(left), perf_counter() - began, left
            squares, began = seconds * seconds / max(1, ran), began + seconds
        for unit in units:
            if board.begin(unit, self.loading):
                break
            try:
                self._one(unit, loaded)
            except BaseException as error:
                self.leave_if_forked(error)
                writer.erase(unit)
                loaded.watch.restore()
                self._fail(unit, error, not self._call.skip)
                if not self._call.skip:
                    break
            took = perf_counter() - began
            ran, began = ran + 1, began + took
            seconds, squares = seconds + took, squares + took * took
        return ran, seconds, squares

    def _one(self, unit: int, loaded: Loaded) -> None:
        """Adds nothing to the results unless the whole unit succeeds."""
        chunk, request, order = self._chunk, self._request, self._request.order
        index, piece = divmod(unit, request.pieces)
        sample = Sample(chunk, index)
        fields: dict[str, Any] = {}
        forward: Forward | None = None
        cotangents: Cotangents = []
        gradients: Gradients = {}
        if order:
            cotangents, forward = sample.cotangents(), chunk.graphs.get(index)
            if order == 1 and not request.keep:
                chunk.graphs.pop(index, None)
            if not all(cotangents):
                self._writer.write(unit, None, gradients, fields)
                return
        self._touched_buffers = False
        if forward is None and piece == 0:
            forward = Forward(self.forward(sample, unit, loaded), sample.leaves | loaded.leaves)
            if self._call.check_finite:
                finite.check_output(self._call, forward.output)
            if self._unsearched is not None:
                self.search(sample, forward, loaded, fields)
            if order:
                fields[work.REDONE] = self.differentiable(forward.output)
            elif self._touched_buffers and unit == 0:
                fields[work.BUFFERS] = loaded.watch.buffers()
        if order:
            # Backward has the whole timeout, even if a death made it repeat the forward.
            self._board.begin(unit, self.timeout)
        if request.mode is Mode.VALUE:
            if forward and self._call.computed:
                fields[work.REACHED] = autograd.reached(forward, self._call.computed)
        elif self._exact and forward:
            gradients = self._exact(chunk, sample, forward, cotangents)
            if self._call.source != RETURNED and not loaded.watch.idle:
                self._touched_buffers |= loaded.watch.inspect()
        else:
            gradients = self._estimate(sample, unit, cotangents, loaded)
        if self._call.check_finite:
            finite.check_gradients(self._call, sample, gradients, cotangents)
        if self.timeout:
            self._board.begin(unit, 0.0)
        output = forward.output if forward and not order else None
        self._writer.write(unit, output, gradients, fields)
        if self._touched_buffers:
            # Its graph may hold the buffers that are about to be reset, so backward recomputes.
            loaded.watch.restore()
        elif request.keep and not order:
            chunk.graphs[index] = forward

    def forward(self, sample: Sample, unit: int, loaded: Loaded) -> Output:
        arguments = sample.build()
        if self.timeout:
            # The clock starts only now: unpickling a sample may import its package.
            self._board.begin(unit, self.timeout)
        seeding.seed(sample.seed, sample.index, 0)
        returned = loaded.fn(*arguments, **loaded.keywords)
        self.leave_if_forked()
        if not loaded.watch.idle:
            self._touched_buffers |= loaded.watch.inspect()
        return take_apart(self._call, returned)

    def search(self, sample: Sample, forward: Forward, loaded: Loaded, fields: Any) -> None:
        program, since, self._unsearched = self._chunk.values.program, self._unsearched, None
        if since is None:
            return
        program.descriptions += 1
        if program.descriptions <= _SEARCHED_DESCRIPTIONS and (
            found := differences.find(self._chunk, loaded, sample, forward, since)
        ):
            fields[work.DIFFERENCES] = found

    def _estimate(
        self, sample: Sample, unit: int, cotangents: Cotangents, loaded: Loaded
    ) -> Gradients:
        def again() -> Output:
            if self._board.begin(unit, self.loading):
                raise Misuse("the call was cancelled.")
            if self._touched_buffers:
                loaded.watch.restore()
            return self.forward(sample, unit, loaded)

        pieces = self._request.pieces
        return estimators.estimate(self._call, sample, unit % pieces, pieces, cotangents, again)

    def differentiable(self, output: Output) -> dict[str, Any]:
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
