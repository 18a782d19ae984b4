"""Evaluates fn over a chunk's samples, for every kind of call and every derivative."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ..protocol import codec, seeding, work
from ..protocol.memory import Space
from ..protocol.messages import TIMEOUT, Chunk, Payload
from ..protocol.table import Table
from ..protocol.work import AUTOGRAD, RAISED, RETURNED, UNLOADABLE, VJP, Results, Samples
from . import by_hand, estimators, gradients, sweep
from .board import Board, Dismissed
from .collector import Collector, TableCollector
from .complaint import Complaint, explain, with_versions
from .gradients import Cotangents, Forward, Gradients
from .outputs import Output, take_apart
from .sample import Sample
from .session import Loaded, Session

_EXACT = {AUTOGRAD: gradients.by_autograd, RETURNED: by_hand.as_returned, VJP: by_hand.by_vjp}
_MOST_WARNINGS = 100


class _Overran(Exception):
    """The sample ended late, before its supervisor had noticed."""


def evaluate(
    session: Session,
    chunk: Chunk,
    board: Board,
    on_error: Callable[[BaseException], object] = lambda error: None,
) -> tuple[int, Payload]:
    """The number of units that ran, and the reply's body. fn's failures are part of the reply."""
    memory = session.owner.memory
    seen: dict[tuple[Any, ...], None] = {}

    def remember(text: Any, category: type[Warning], file: str, line: int, *_: Any) -> None:
        if len(seen) < _MOST_WARNINGS:
            seen[_ancestry(category), str(text), file, line] = None

    with warnings.catch_warnings():
        # The trainer's filters decide what is shown.
        warnings.simplefilter("always")
        warnings.showwarning = remember  # type: ignore[assignment]
        space, ran = None, 0
        try:
            samples = work.from_list(Samples, codec.decode(chunk.body, memory))
            block = memory.window(*samples.space) if memory and samples.space else None
            loaded = session.load(chunk.call)
            while True:
                space = None if block is None else Space(block)
                run = _Run(loaded, samples, space, board, on_error)
                results, ran = run.all()
                if loaded.watch.idle or not loaded.watch.missed_a_change():
                    break
        except BaseException as error:
            _pass_on_interruption(session, error)
            on_error(error)
            mismatch = isinstance(error, (ImportError, AttributeError))
            text = with_versions(error) if mismatch else explain(error)
            results = Results(failures=[[0, UNLOADABLE, text]])
    results.warnings = list(map(list, seen))
    return ran, codec.encode(work.as_list(results), space)


def _ancestry(category: type) -> str:
    return " ".join(f"{kind.__module__}:{kind.__name__}" for kind in category.__mro__)


def _pass_on_interruption(session: Session, error: BaseException) -> None:
    """Whatever else fn raises is its failure, such as SystemExit or a Rust solver's panic."""
    if isinstance(error, KeyboardInterrupt if session.owner.inline else Dismissed):
        raise error


class _Run:
    def __init__(
        self,
        loaded: Loaded,
        samples: Samples,
        space: Space | None,
        board: Board,
        on_error: Callable[[BaseException], object],
    ) -> None:
        call = loaded.call
        self._loaded, self._call, self._samples = loaded, call, samples
        self._board, self._on_error = board, on_error
        self._table = None
        count = samples.stop - samples.start
        self._spans: Iterable[tuple[int, int]] = [(0, count)]
        if samples.claim and space and (memory := loaded.session.owner.memory):
            self._table = Table(space.block, count, {k: samples.rows[k] for k in call.trainable})
            claims = self._table.claims(samples.claim, memory.descriptor)
            collector = TableCollector(call, self._table)
            self._spans = collector.claiming(claims)
            self._collector: Collector = collector
        else:
            self._collector = Collector(call, count, samples.rows, space)
        slots = loaded.values.slots
        self._shared = {key: slots[key].value for key in call.trainable if key in slots}
        self._cotangents = {key: loaded.session.read(part) for key, part in call.cotangents.items()}
        self._pid = os.getpid()
        self._touched_buffers = False

    def all(self) -> tuple[Results, int]:
        call, samples, board = self._call, self._samples, self._board
        results, omit, ran = self._collector.results, set(samples.omit), 0
        results.kept = call.keep
        if sweep.suits(self._loaded, samples):
            return self._sweep()
        if self._table:
            # The trainer finds it untouched, and sends ordinary chunks.
            return self._collector.finish(), 0
        for unit in range(samples.start, samples.stop):
            if board.cancelled() or (results.failures and not call.skip):
                break
            if unit in omit:
                continue
            began = time.perf_counter()
            try:
                self._one(unit)
            except BaseException as error:
                self._fail(unit, error)
            finally:
                board.end()
            seconds = time.perf_counter() - began
            results.seconds += seconds
            results.squares += seconds * seconds
            ran += 1
        return self._collector.finish(), ran

    def _sweep(self) -> tuple[Results, int]:
        way = sweep.Sweep(
            self._loaded, self._samples, self._collector, self._board, self._leave_if_forked
        )
        try:
            way.run(self._spans)
        except BaseException as error:
            self._fail(self._samples.start + way.position, error)
            if self._table:
                self._table.close()
        finally:
            self._board.end()
        return self._collector.finish(), way.ran

    def _fail(self, unit: int, error: BaseException) -> None:
        self._leave_if_forked(error)
        _pass_on_interruption(self._loaded.session, error)
        self._on_error(error)
        how = TIMEOUT if isinstance(error, _Overran) else RAISED
        text = with_versions(error) if isinstance(error, ImportError) else explain(error)
        self._collector.results.failures.append([unit, how, text])
        self._loaded.watch.restore(look_again=True)

    def _one(self, unit: int) -> None:
        """Adds nothing to the results unless the whole unit succeeds."""
        call, loaded, collector = self._call, self._loaded, self._collector
        self._board.begin(unit, None)
        index, piece = divmod(unit, call.pieces)
        position = unit - self._samples.start
        sample = Sample(loaded, self._samples, index)
        cotangents = self._cotangents_of(sample) if call.order else []
        forward = loaded.graphs.get(index) if call.order else None
        if call.order == 1 and not call.keep:
            loaded.graphs.pop(index, None)
        if not all(cotangents):
            return
        fresh = forward is None and piece == 0
        if fresh:
            forward = Forward(self._run(sample, unit), sample.leaves | self._shared)
        if call.order:
            # Backward has the whole timeout, even if a death made it repeat the forward.
            self._check_time()
            self._board.begin(unit, call.timeout)
        touched = fresh and self._touched_buffers
        buffers = loaded.watch.buffers() if touched and unit == 0 and not call.order else None
        found: Gradients = {}
        if call.source not in _EXACT:
            if call.order or call.eager:
                found = estimators.estimate(
                    call, sample, piece, cotangents, lambda: self._run_again(sample, unit)
                )
        elif forward and (call.order or call.eager):
            found = _EXACT[call.source](loaded, sample, forward, cotangents)
        self._check_time()
        if forward and fresh:
            (collector.add_redone if call.order else collector.add_output)(position, forward.output)
        collector.add_gradients(position, found)
        if forward and call.doubtful and not call.order and not call.eager:
            reached = collector.results.reached
            reached += gradients.reached(forward, set(call.doubtful).difference(reached))
        if buffers:
            collector.results.buffers = buffers
        if touched:
            # Its graph may hold the buffers that are about to be reset, so backward recomputes.
            collector.results.kept = False
            loaded.graphs.pop(index, None)
        elif call.keep and not call.order:
            loaded.graphs[index] = forward
        if self._touched_buffers:
            loaded.watch.restore()

    def _run(self, sample: Sample, unit: int) -> Output:
        loaded, call = self._loaded, self._call
        arguments = sample.build()
        # The clock starts only now: unpickling a sample may import its package.
        self._board.begin(unit, call.timeout)
        seeding.seed(sample.seed, sample.index, 0)
        returned = loaded.fn(*arguments, **loaded.keywords)
        self._leave_if_forked()
        self._touched_buffers = not loaded.watch.idle and loaded.watch.inspect()
        return take_apart(call, returned)

    def _run_again(self, sample: Sample, unit: int) -> Output:
        self._check_time()
        if self._board.cancelled():
            raise Complaint("the call was cancelled.")
        self._loaded.watch.restore()
        self._board.begin(unit, None)
        return self._run(sample, unit)

    def _cotangents_of(self, sample: Sample) -> Cotangents:
        found: Cotangents = [{} for _ in range(self._call.order)]
        for key, array in (sample.arrays | self._cotangents).items():
            order, colon, weighed = key.partition(":")
            if colon:
                found[int(order) - 1][weighed] = array
        return found

    def _check_time(self) -> None:
        if self._call.timeout is not None and self._board.overdue(time.monotonic_ns()):
            raise _Overran

    def _leave_if_forked(self, error: BaseException | None = None) -> None:
        """A child that fn forked must not go on as a second worker."""
        if os.getpid() != self._pid:
            code = error.code if isinstance(error, SystemExit) else int(error is not None)
            os._exit(code if isinstance(code, int) else int(code is not None))
