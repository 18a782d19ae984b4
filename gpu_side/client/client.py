"""A fleet as its calls use it: it starts requests, waits for them, and says how they ended."""

import copy
import functools
import logging
import os
import time
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from typing import Protocol

from ...protocol.errors import FleetError, SampleError
from ...protocol.machine.threads import JobThread
from ...protocol.messages import ChunkMessage
from ...protocol.plans import AUTOGRAD, COMPARE, LOSS, TASK
from ...protocol.work import REFUSED
from ..inputs import user_warnings
from ..inputs.buffer_pool import BufferPool
from ..inputs.call import NO_DEFAULT
from ..inputs.parts import Store
from .draws import average_draws
from .history import History, keep_latest
from .reports import progress
from .reports.statistics import Statistics
from .request import Request
from .results import Results

_REMEMBERED_FUNCTIONS = 16
_ONLY_IN_BACKWARD = (
    " in backward. Their values are already in the loss, but their gradients are missing"
)


class Driver(Protocol):
    """Whatever calls the dispatcher: a thread, or for `workers=0` the caller itself."""

    store: Store
    statistics: Statistics
    pool: BufferPool
    in_place: bool  # samples run on the caller's thread

    @property
    def workers(self) -> int: ...

    def take(self, request: Request) -> None:
        """Starts a request, or abandons one that has been settled."""

    def close(self) -> None: ...


class Client:
    """A running fleet, behind its calls.

    It closes when neither a fleet nor a graph refers to it any more, and at exit.
    """

    def __init__(self, driver: Driver, retries: int) -> None:
        self.store, self.statistics, self.pool = driver.store, driver.statistics, driver.pool
        self._driver, self._retries, self._pid = driver, retries, os.getpid()
        self._histories: dict[Hashable, History] = {}
        self._stager = JobThread("lossfleet-staging")
        self.at_close: list[Callable[[], object]] = [driver.close, self._histories.clear]
        self.close = weakref.finalize(self, _close, self._pid, self.at_close)

    @property
    def workers(self) -> int:
        return self._driver.workers if self.close.alive else 0

    def history_for(self, code: Hashable, warned: bool = False) -> History:
        """Returns a new history, copied from the last one that had the same function.

        With `warned`, it does not repeat that one's warnings.
        """
        latest = self._histories.get(code)
        history = latest.copy(warned) if latest else History()
        keep_latest(self._histories, code, history, _REMEMBERED_FUNCTIONS)
        return history

    def check_process(self) -> None:
        if os.getpid() != self._pid and not self._driver.in_place:
            raise FleetError(
                f"this fleet belongs to process {self._pid}, and cannot be used in a forked child "
                "such as a DataLoader worker. Call it in the trainer, or make a Fleet in the child."
            )

    def check_open(self) -> None:
        self.check_process()
        if not self.close.alive:
            raise FleetError("the fleet is closed. Make a new one with lossfleet.Fleet().")

    def start(self, request: Request, wait_for_device: bool) -> None:
        if request.snapshots[-1].in_transit and not (wait_for_device or self._driver.in_place):
            self._stager.submit(functools.partial(self._start_late, request))
        else:
            self._start(request)

    def cancel(self, request: Request) -> None:
        if not request.ending.done and request.ending.settle(CancelledError()):
            self._driver.take(request)

    def run(self, request: Request) -> None:
        """Starts the request, and waits for it to succeed."""
        self._run_to_its_end(request)
        self.conclude(request)

    def try_run(self, request: Request) -> bool:
        """As `run`, but the user hears nothing of it. Returns whether every sample succeeded."""
        self._run_to_its_end(request)
        if request.ending.error or request.skipped:
            return False
        _join_pieces(request)
        return True

    def _run_to_its_end(self, request: Request) -> None:
        try:
            self._start(request)
            self.wait(request, None)
        except BaseException:
            self.cancel(request)
            raise

    def wait(self, request: Request, timeout: float | None) -> None:
        # A forked child may not even read an ended request: its parent uses that memory again.
        self.check_process()
        if request.ending.done:
            return
        began = time.perf_counter()
        try:
            ended = progress.wait(request, timeout)
        except KeyboardInterrupt:
            self.cancel(request)
            raise
        finally:
            now = time.perf_counter()
            self.statistics.count("wait_seconds", now - began)
            self.statistics.note_trainer(f"wait for {request.call.name}", began, now, waits=True)
        if not ended:
            raise TimeoutError(f"the call has not ended after {timeout} seconds; it goes on.")

    def conclude(self, request: Request) -> None:
        """Tells the user what a request that has ended warned of, skipped or failed with."""
        if request.is_prepared:
            _relay_output(request.exchange.results)
        if error := request.ending.error:
            # The request holds its error, and a raised one would hold the request.
            raise _with_sample(copy.copy(error), request) from error.__cause__
        _join_pieces(request)
        if request.skipped:
            self._report_skipped(request)
        options = request.call.options
        self.statistics.note_spread(request.exchange.state.units - request.call.count)
        if options.vectorize:
            _review_groups(request)
        elif options.compile:
            _review_tapes(request, self.statistics)
        elif options.source == AUTOGRAD and options.kind != TASK:
            self.statistics.note_plain_autograd()

    def errors_of_skipped(self, request: Request) -> dict[int, SampleError]:
        """The errors of an ended request's skipped samples, in order and ready for `replay`."""
        if request.ending.error:
            return {}
        for error in request.skipped.values():
            if error._replay is None:
                _with_sample(error, request)
        return dict(sorted(request.skipped.items()))

    def _start(self, request: Request) -> None:
        request.prepare(self.pool, self._retries, self._driver.workers)
        self._driver.take(request)

    def _start_late(self, request: Request) -> None:
        try:
            self._start(request)
        except Exception as error:
            request.ending.settle(error)

    def _report_skipped(self, request: Request) -> None:
        indices, count = sorted(request.skipped), request.call.count
        first, options = request.skipped[indices[0]], request.call.options
        none_is_left = len(indices) + len(request.omitted) == count and request.offset is None
        if none_is_left and options.default is NO_DEFAULT:
            text = f"every sample failed, so none is left. The first: {first}"
            raise _with_sample(type(first)(text, first.index), request)
        if options.kind == TASK:
            self.errors_of_skipped(request)  # They are among its results.
        if options.arguments["on_error"] == "raise":
            return  # A stream raises each error in its turn.
        listed = ", ".join(str(request.skipped[index].index) for index in indices[:20])
        listed += ", ..." * (len(indices) > 20)
        self.statistics.count("skipped", len(indices))
        lost = _ONLY_IN_BACKWARD if request.purpose.order else ""
        # The total also makes each text a new one, which Python's filters would not hide.
        text = (
            f"skipped {len(indices)} of {count} samples ({listed}){lost}: {first}\n"
            f"This fleet has skipped {self.statistics.stats()['skipped']:,} so far. This warning "
            "grows rarer, but fleet.stats() counts every skip."
        )
        if none_is_left:
            user_warnings.warn(f"every sample failed, so this call has only defaults. It {text}")
        else:
            request.history.warned.warn_ever_less(f"skipped at order {request.purpose.order}", text)


def _join_pieces(request: Request) -> None:
    """Where a sample has run as several units, makes its results of theirs."""
    call, results = request.call, request.exchange.results
    if call.noise:
        failed = {*request.skipped, *request.omitted}
        average_draws(results, call.count, failed, is_loss=call.options.kind == LOSS)
    elif results.plan.pieces > 1:
        results.join_pieces([*request.skipped, *request.omitted])


def _with_sample(error: BaseException, request: Request) -> BaseException:
    if isinstance(error, SampleError):
        index = error.index - (request.offset or 0)
        error.error_type = request.exchange.results.error_types.get(index)
        error._replay = functools.partial(
            _replay, request.exchange.message_for_replay(index), error.index
        )
    return error


def _replay(chunk: ChunkMessage, index: int) -> None:
    from .inline import run_alone

    if (error := run_alone(chunk)) is not None:
        raise error
    user_warnings.warn(
        f"sample {index} did not fail this time. Its failure depends on more than its inputs and "
        "seed: on time, on the machine, or on state in the worker."
    )


def _relay_output(results: Results) -> None:
    """Gives what fn has warned and logged to the trainer's filters and handlers."""
    if results.warnings:
        user_warnings.relay(results.warnings)
    if results.logs:
        groups, results.logs = results.logs, []
        for _, records in sorted(groups, key=lambda group: group[0]):
            for record in map(logging.makeLogRecord, records):
                if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                    logger.handle(record)


def _review_groups(request: Request) -> None:
    """Learns from a request that has succeeded under `vectorize`, and warns if that has ended."""
    call, history, exchange = request.call, request.history, request.exchange
    assert history.vectorizing
    if request.grouping.how:
        compared = {bool(call.trainable)} if request.grouping.how == COMPARE else set()
        history.vectorizing = history.vectorizing.after(
            exchange.results.tallies,
            compared,
            call.options.timeout,
            exchange.last_crash,
            len(exchange.failures),
        )
    if cause := history.vectorizing.cause:
        history.warned.warn(
            "vectorize",
            f"{call.name} cannot be vectorized, so its samples run one at a time: {cause}",
        )


def _review_tapes(request: Request, statistics: Statistics) -> None:
    """Learns from a request that has succeeded under `compile`, and warns if that has ended."""
    call, last, exchange = request.call, request.last, request.exchange
    samples = call.count - len(request.skipped) - len(request.omitted)
    if exchange.plan.request.compile:
        found = last.compiling.after(call.plan, samples, exchange.results.not_replayed)
        last.compiling, cause = found, found.cause
        if any(report.differs for report in exchange.results.not_replayed):
            request.history.disagreement = found.last_cause
        counts = found.replayed, found.not_replayed, cause or found.last_cause
    else:
        cause = request.obstacle_to_compiling
        counts = 0, {REFUSED: samples}, cause
    if not request.purpose.order:
        statistics.note_replays(*counts)
    if cause:
        what = f"the backward of {call.name}" if request.purpose.order else call.name
        request.history.warned.warn(
            "compile", f"{what} cannot be compiled, so its samples run as they are: {cause}."
        )


def _close(pid: int, steps: list[Callable[[], object]]) -> None:
    if os.getpid() == pid:
        for step in steps:
            step()
