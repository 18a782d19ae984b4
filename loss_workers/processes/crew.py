"""A node's workers: it has them forked, watches what they do, and has them replaced.

Workers share no lock, so one that is killed or stopped holds up nobody.
"""

import collections
import contextlib
import itertools
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterator

import zmq

from ...protocol import tickets
from ...protocol.codec import Array
from ...protocol.errors import FleetError, describe_exit
from ...protocol.machine import system
from ...protocol.machine.memory import Arena
from ...protocol.machine.stops import STOPPED, STOPPED_SECONDS
from ...protocol.messages import CRASH, GONE
from ...protocol.tickets import REPORT, Board, Ticket, WorkerReport
from .orders import Fork, Kill, Setup, WorkerOptions
from .scratch_folders import ScratchFolders, new_folder_name
from .template_process import TemplateProcess
from .tracked_worker import TrackedWorker, WorkerLost

log = logging.getLogger("lossfleet")

# The node gives up after so many deaths in a row, for each worker, before any was ready.
_FAILED_STARTS = 5
_FAILED_TEMPLATES = 3
# After a fork has failed, the next waits so long. A node with no worker gives up after some tries.
_FORK_PAUSE_SECONDS = 0.5
_FAILED_FORKS = 10
# So that neither the orders nor their reports can fill a buffer.
_STARTING_AT_ONCE = 32
_ABOUT_A_TICKET = frozenset({tickets.FINISHED, tickets.RETURNED, tickets.EXHAUSTED})


class Crew:
    """The processes that run a node's groups.

    Of each worker, the node hears a READY report, a report for each of its tickets, and at last a
    WorkerLost. `trainer_memory` is the descriptor of a local trainer's shared memory.
    """

    def __init__(
        self, poller: zmq.Poller, arena: Arena, options: WorkerOptions, trainer_memory: int | None
    ) -> None:
        self._poller, self._arena, self._size = poller, arena, options.size
        self._report_pipe, writing_end = os.pipe()
        descriptors = 0, writing_end, arena.descriptor, trainer_memory
        self._setup = Setup(options, os.getpid(), *descriptors, new_folder_name())
        self._workers: dict[int, TrackedWorker] = {}
        self._ids = itertools.count(1)
        self._vacant_seats = collections.deque(range(options.size))
        self._starting = 0  # workers that have been ordered, and are not ready
        self._failed_starts = self._failed_templates = 0  # since a worker was last ready
        self.has_served = False  # all the workers that could be forked have been ready
        self._is_short = False  # a fork has failed, and some seat has been vacant since
        self._next_fork = 0.0  # no earlier than this, by `time.monotonic`
        self._failed_forks = 0  # in a row, with no worker left
        poller.register(self._report_pipe, zmq.POLLIN)
        self._start_template()

    @property
    def ready(self) -> int:
        return self._size - len(self._vacant_seats) - self._starting

    @property
    def expected(self) -> int:
        """How many workers the node can count on."""
        return max(1, self.ready) if self._is_short else self._size

    def send(self, worker: int, ticket: Ticket) -> None:
        tracked = self._workers[worker]
        tracked.ticket, tracked.seconds_cancelled = ticket.number, None
        try:  # noqa: SIM105
            os.write(tracked.ticket_pipe, ticket.pack())
        except BrokenPipeError:
            pass  # The news of its death follows.

    def read(self, worker: int, into: Array) -> None:
        """Fills an array with what the worker has recorded."""
        tickets.read_mailbox(self._workers[worker].mailbox, into)

    def cancel(self, worker: int) -> None:
        tracked = self._workers[worker]
        tracked.board.cancel(tracked.ticket)
        tracked.seconds_cancelled = 0.0

    def doing(self, worker: int) -> int:
        return self._workers[worker].board.read().doing

    def note_termination(self) -> None:
        for worker in list(self._workers.values()):
            worker.board.note_termination(time.monotonic())

    def events(self, readable: Collection[object]) -> Iterator[WorkerReport | WorkerLost]:
        """Raises FleetError if workers cannot be started."""
        if self._report_pipe in readable:
            reports = os.read(self._report_pipe, 1024 * REPORT.size)
            for report in map(WorkerReport._make, REPORT.iter_unpack(reports)):
                if not (worker := self._workers.get(report.worker)):
                    continue
                if report.event not in _ABOUT_A_TICKET:
                    yield from self._on_process_report(worker, report)
                    self.has_served |= self.ready == self.expected and not self._starting
                elif report.number == worker.ticket and not (worker.verdict or worker.retired):
                    worker.ticket = 0
                    yield report
                    if report.event == tickets.EXHAUSTED:
                        self._retire(worker)
                        yield worker.retirement("it ran out of memory")
        elif self._template.descriptor in readable:
            yield from self._replace_template()
        if self._vacant_seats:
            self._fill_seats()

    def watch(self, seconds: float) -> Iterator[WorkerLost]:
        """`seconds` have passed, not counting any for which the whole job was suspended."""
        if stopped := self._template.stop_watch.seconds():
            if stopped >= STOPPED_SECONDS:
                self._template.kill()
                yield from self._replace_template(STOPPED)
            # A stopped template cannot say whether its workers are stopped too.
            return
        for worker in list(self._workers.values()):
            if not (worker.needs_watching and (lost := worker.judge(seconds))):
                continue
            if lost.dead:
                # The news waits until the process can write no more.
                worker.verdict = lost
                self._template.order(Kill(worker.id))
            else:
                self._retire(worker)
                yield lost

    def close(self) -> None:
        self._end_template()
        shutil.rmtree(self._setup.tape_folder, ignore_errors=True)

    def _on_process_report(
        self, worker: TrackedWorker, report: WorkerReport
    ) -> Iterator[WorkerReport | WorkerLost]:
        event = report.event
        if event == tickets.READY and not worker.ready:
            worker.ready = True
            self._starting -= 1
            self._failed_starts = self._failed_templates = self._failed_forks = 0
            self._is_short &= self.ready < self._size
            yield report
        elif event == tickets.FORKED:
            worker.pid = report.number
        elif event == tickets.NOT_FORKED:
            yield from self._forget(worker, GONE, "")
            self._pause_forking(os.strerror(report.number))
        elif event in (tickets.STOPPED, tickets.CONTINUED):
            worker.seconds_stopped = 0.0 if event == tickets.STOPPED else None
        elif event == tickets.EXITED:
            cause = describe_exit(report.number)
            self._failed_starts += not worker.ready
            if self._failed_starts >= _FAILED_STARTS * min(self._size, _STARTING_AT_ONCE):
                raise FleetError(f"workers cannot start: again and again they died, with {cause}")
            yield from self._forget(worker, CRASH, cause)

    def _pause_forking(self, cause: str) -> None:
        """The node goes on with the workers that it has, and tries again in a moment."""
        if not self._is_short:
            log.warning("a worker cannot be forked: %s. The node keeps trying", cause)
        self._is_short, self._next_fork = True, time.monotonic() + _FORK_PAUSE_SECONDS
        self._failed_forks += not self._workers
        if self._failed_forks >= _FAILED_FORKS:
            raise FleetError(
                f"workers cannot start: none can be forked: {cause}. Free some memory, or raise "
                "`ulimit -u` or the container's limit on processes."
            )

    def _fill_seats(self) -> None:
        if time.monotonic() < self._next_fork:
            return
        while self._vacant_seats and self._starting < _STARTING_AT_ONCE:
            try:
                self._order_worker()
            except (OSError, MemoryError) as error:
                if self.has_served and self._workers:
                    return  # The others carry on, and the next step tries again.
                raise FleetError(f"workers cannot start: {error}") from None

    def _order_worker(self) -> None:
        with contextlib.ExitStack() as undo:
            board, board_at = self._arena.allocate(Board.SIZE)
            listing, listing_at = self._arena.allocate(ScratchFolders.SIZE)
            undo.callback(os.close, mailbox := system.anonymous_file())
            reading_end, writing_end = os.pipe()
            undo.pop_all()
        board[:] = 0
        folders, seat = ScratchFolders(listing), self._vacant_seats.popleft()
        folders.clear()
        worker = TrackedWorker(next(self._ids), seat, Board(board), folders, writing_end, mailbox)
        self._workers[worker.id] = worker
        self._starting += 1
        self._template.order(Fork(worker.id, seat, board_at, listing_at, reading_end, mailbox))
        os.close(reading_end)

    def _retire(self, worker: TrackedWorker) -> None:
        """Frees its seat. The worker exits by itself, at the end of its pipe."""
        worker.retired = True
        os.close(worker.ticket_pipe)
        self._vacant_seats.append(worker.seat)

    def _forget(self, worker: TrackedWorker, fault: str, cause: str) -> Iterator[WorkerLost]:
        """The worker's process is gone. If the node had it killed, that reason comes first."""
        del self._workers[worker.id]
        os.close(worker.mailbox)
        worker.scratch_folders.remove_all()
        if not worker.retired:
            self._retire(worker)
        if worker.ready:
            yield worker.verdict or worker.lost(fault, cause)
        else:
            self._starting -= 1

    def _start_template(self) -> None:
        self._template = TemplateProcess(self._poller, self._setup)
        self._fill_seats()

    def _replace_template(self, why: str = "") -> Iterator[WorkerLost]:
        said = self._template.last_words()
        ending = describe_exit(self._end_template())
        cause = f"the process that forks workers was lost: {why or ending}"
        for worker in list(self._workers.values()):
            yield from self._forget(worker, GONE, cause)
        self._failed_templates += 1
        if said or self._failed_templates >= _FAILED_TEMPLATES:
            raise FleetError(f"workers cannot start: {said or cause}")
        log.warning("restarting the workers: %s", cause)
        self._start_template()

    def _end_template(self) -> int:
        return self._template.end([worker.pid for worker in self._workers.values() if worker.pid])
