"""A node's workers: it has them forked, watches what they do, and has them replaced.

Workers share no lock, so one that is killed or stopped holds up nobody.
"""

import collections
import contextlib
import itertools
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import zmq

from ...protocol import tickets
from ...protocol.errors import FleetError, describe_exit
from ...protocol.machine import environment, system
from ...protocol.machine.memory import Arena
from ...protocol.machine.stops import STOPPED, STOPPED_SECONDS, StopWatch
from ...protocol.messages import CRASH, GONE, TIMEOUT
from ...protocol.tickets import CLOSING, LOADING, REPORT, Board, Report, Ticket
from . import orders
from .orders import FAREWELL_SECONDS, Fork, Kill, Setup

log = logging.getLogger("lossfleet")

# A sample of a cancelled chunk gets this long to end, which saves its worker's warm state.
_CANCEL_SECONDS = 0.3
# A `per_worker` object that takes longer to close goes on with that, beside a new worker.
_CLOSING_SECONDS, _LONGEST_CLOSING_SECONDS = 0.5, 600.0
_FAILED_STARTS = 5
# So that neither the orders nor their reports can fill a buffer.
_STARTING_AT_ONCE = 32

# The user's own folders come first on their path, so nothing is imported before it is in place.
_BOOT = (
    "import json, sys; sys.path[:], setup = json.loads(sys.argv[1]); "
    "from lossfleet.loss_workers.processes.template import main; main(setup)"
)


class Lost(NamedTuple):
    """A worker takes no more tickets, and touches no chunk. `doing` is None if it had begun none.

    If it is not `dead`, it still maps its parts, and another Lost follows.
    """

    worker: int
    doing: int | None
    fault: str
    cause: str
    limit: float = 0.0
    dead: bool = True


@dataclass(eq=False)
class _Worker:
    id: int
    seat: int
    board: Board
    tickets: int
    mailbox: int
    pid: int = 0
    ready: bool = False
    retired: bool = False
    ticket: int = 0  # the one that it holds
    verdict: Lost | None = None  # set when the node itself has it killed
    step: int = -1
    # For how many of the node's waking seconds it has been in that step, cancelled, and stopped.
    in_step: float = 0.0
    cancelled: float | None = None
    stopped: float | None = None


class Crew:
    """Each worker gives a READY report, one for each of its tickets, then a Lost."""

    def __init__(
        self,
        poller: zmq.Poller,
        arena: Arena,
        size: int,
        threads: int,
        only: Collection[str] | None,
        trainer_memory: int | None,
    ) -> None:
        self._poller, self._arena, self._size = poller, arena, size
        self._reports, writing = os.pipe()
        listed = None if only is None else list(only)
        self._setup = Setup(
            size, threads, listed, os.getpid(), 0, writing, arena.descriptor, trainer_memory
        )
        self._workers: dict[int, _Worker] = {}
        self._vacant = collections.deque(range(size))
        self._ids = itertools.count(1)
        self._starting = self._failed_starts = self._failed_templates = 0
        self._has_served = False
        poller.register(self._reports, zmq.POLLIN)
        self._launch()

    @property
    def ready(self) -> int:
        return self._size - len(self._vacant) - self._starting

    def send(self, worker: int, ticket: Ticket) -> None:
        known = self._workers[worker]
        known.ticket, known.cancelled = ticket.number, None
        try:  # noqa: SIM105
            os.write(known.tickets, ticket.pack())
        except BrokenPipeError:
            pass  # The news of its death follows.

    def read(self, worker: int, into: Any) -> None:
        """Fills an array with what the worker has recorded."""
        tickets.read_mailbox(self._workers[worker].mailbox, into)

    def cancel(self, worker: int) -> None:
        known = self._workers[worker]
        known.board.cancel(known.ticket)
        known.cancelled = 0.0

    def doing(self, worker: int) -> int:
        return self._workers[worker].board.read()[1]

    def note_termination(self) -> None:
        for worker in list(self._workers.values()):
            worker.board.note_termination(time.monotonic())

    def events(self, readable: Collection[Any]) -> Iterator[Report | Lost]:
        """Raises FleetError if workers cannot be started."""
        if self._reports in readable:
            for fields in REPORT.iter_unpack(os.read(self._reports, 1024 * REPORT.size)):
                report = Report._make(fields)
                if worker := self._workers.get(report.worker):
                    yield from self._on_report(worker, report)
        elif self._channel.fileno() in readable:
            yield from self._replace_template()
        if self._vacant:
            self._fill_seats()

    def watch(self, seconds: float) -> Iterator[Lost]:
        """`seconds` have passed, not counting any for which the whole job was suspended."""
        stopped = self._template_watch.seconds()
        if stopped >= STOPPED_SECONDS:
            self._template.kill()
            yield from self._replace_template(STOPPED)
        # A stopped template cannot say whether its workers are stopped too.
        for worker in [] if stopped else list(self._workers.values()):
            is_idle = not (worker.ticket or worker.retired) and worker.stopped is None
            if not (is_idle or worker.verdict):
                yield from self._judge(worker, seconds)

    def close(self) -> None:
        self._end_template()

    def _launch(self) -> None:
        self._channel, theirs = socket.socketpair()
        setup = self._setup._replace(orders=theirs.fileno())
        inherited = setup.orders, setup.reports, setup.memory, setup.trainer_memory
        path = [os.fspath(entry) for entry in sys.path]
        try:
            with theirs:
                self._template = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, json.dumps([path, setup])],
                    stdin=subprocess.DEVNULL,
                    env=environment.for_workers(setup.threads),
                    pass_fds=[each for each in inherited if each is not None],
                    # Ctrl-C is not for it. A session would also be a scheduling group of its own.
                    process_group=0,
                )
        except OSError as error:
            raise FleetError(f"workers cannot start: {error}") from None
        self._template_watch = StopWatch(self._template.pid)
        self._poller.register(self._channel.fileno(), zmq.POLLIN)
        self._fill_seats()

    def _fill_seats(self) -> None:
        while self._vacant and self._starting < _STARTING_AT_ONCE:
            try:
                with contextlib.ExitStack() as undo:
                    block, address = self._arena.allocate(Board.SIZE)
                    undo.callback(os.close, mailbox := system.anonymous_file())
                    reading, writing = os.pipe()
                    undo.pop_all()
            except (OSError, MemoryError) as error:
                if self._has_served and self._workers:
                    return  # The others carry on, and the next step tries again.
                raise FleetError(f"workers cannot start: {error}") from None
            block[:] = 0
            worker = _Worker(
                next(self._ids), self._vacant.popleft(), Board(block), writing, mailbox
            )
            self._workers[worker.id] = worker
            self._starting += 1
            self._order(Fork(worker.id, worker.seat, address, reading, mailbox))
            os.close(reading)

    def _order(self, order: Fork | Kill) -> None:
        # If the template is gone, its channel shows that.
        with contextlib.suppress(OSError):
            orders.send(self._channel, order)

    def _on_report(self, worker: _Worker, report: Report) -> Iterator[Report | Lost]:
        event = report.event
        if event in (tickets.FINISHED, tickets.RETURNED, tickets.EXHAUSTED):
            if report.number == worker.ticket and not (worker.verdict or worker.retired):
                worker.ticket = 0
                yield report
                if event == tickets.EXHAUSTED:
                    yield self._retire(worker, "it ran out of memory")
        elif event == tickets.READY and not worker.ready:
            worker.ready, self._failed_starts, self._failed_templates = True, 0, 0
            self._starting -= 1
            self._has_served |= self.ready == self._size
            yield report
        elif event == tickets.FORKED:
            worker.pid = report.number
        elif event in (tickets.STOPPED, tickets.CONTINUED):
            worker.stopped = 0.0 if event == tickets.STOPPED else None
        elif event == tickets.EXITED:
            cause = describe_exit(report.number)
            self._failed_starts += not worker.ready
            if self._failed_starts >= _FAILED_STARTS * min(self._size, _STARTING_AT_ONCE):
                raise FleetError(f"workers cannot start: again and again they died, with {cause}")
            yield from self._bury(worker, worker.verdict or self._lost(worker, CRASH, cause))

    def _lost(self, worker: _Worker, fault: str, cause: str) -> Lost:
        ticket, doing, limit, _ = worker.board.read()
        begun = worker.ticket == ticket != 0 and doing != CLOSING
        return Lost(worker.id, doing if begun else None, fault, cause, limit)

    def _judge(self, worker: _Worker, seconds: float) -> Iterator[Lost]:
        ticket, doing, limit, step = worker.board.read()
        same = step == worker.step and (ticket == worker.ticket or worker.retired)
        running = seconds * (worker.stopped is None)
        worker.step, worker.in_step = step, same * (worker.in_step + running)
        if worker.cancelled is not None:
            worker.cancelled += seconds
        if worker.stopped is not None:
            worker.stopped += seconds
        if (worker.stopped or 0) >= STOPPED_SECONDS:
            worker.verdict = self._lost(worker, CRASH, STOPPED)
        elif worker.retired:
            if worker.in_step > _LONGEST_CLOSING_SECONDS:
                worker.verdict = self._lost(worker, GONE, "a per_worker object never closed")
        elif doing == CLOSING and ticket == worker.ticket:
            if worker.in_step > _CLOSING_SECONDS:
                yield self._retire(worker, "a per_worker object is slow to close")
        elif 0 < limit < worker.in_step:
            what = "loading outlasted its limit" if doing == LOADING else "a sample timed out"
            worker.verdict = Lost(worker.id, doing, TIMEOUT, what, limit)
        elif worker.ticket and (worker.cancelled or 0) > _CANCEL_SECONDS:
            worker.verdict = self._lost(worker, GONE, "it was busy with a cancelled call")
        if worker.verdict:
            self._order(Kill(worker.id))

    def _retire(self, worker: _Worker, cause: str) -> Lost:
        """It exits by itself, at the end of its pipe."""
        worker.retired = True
        os.close(worker.tickets)
        self._vacant.append(worker.seat)
        return Lost(worker.id, None, GONE, cause, dead=False)

    def _bury(self, worker: _Worker, lost: Lost) -> Iterator[Lost]:
        del self._workers[worker.id]
        os.close(worker.mailbox)
        if not worker.retired:
            os.close(worker.tickets)
            self._vacant.append(worker.seat)
        if worker.ready:
            yield lost
        else:
            self._starting -= 1

    def _replace_template(self, why: str = "") -> Iterator[Lost]:
        said = b""
        with contextlib.suppress(OSError):
            said = self._channel.recv(4096)
        ending = describe_exit(self._end_template())
        cause = f"the process that forks workers was lost: {why or ending}"
        for worker in list(self._workers.values()):
            yield from self._bury(worker, worker.verdict or self._lost(worker, GONE, cause))
        self._failed_templates += 1
        if said or self._failed_templates > 2:
            raise FleetError(f"workers cannot start: {said.decode(errors='replace') or cause}")
        log.warning("restarting the workers: %s", cause)
        self._launch()

    def _end_template(self) -> int:
        """No worker runs after this."""
        if self._channel.fileno() >= 0:
            self._poller.unregister(self._channel.fileno())
            self._channel.close()
        pids = [worker.pid for worker in self._workers.values() if worker.pid]
        try:
            # With no worker yet it is still importing, and has nothing to put away.
            code = self._template.wait(FAREWELL_SECONDS + 2 if pids else 0.05)
        except subprocess.TimeoutExpired:
            self._template.kill()
            code = self._template.wait()
        for pid in pids if code else ():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        return code
