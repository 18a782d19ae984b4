"""The process that forks a node's workers, ends them when told, and says how each one died.

It imports torch and the modules to preload, and never computes. So a fork takes milliseconds,
shares its pages, and meets no thread pool. It has one thread and no ZeroMQ context.
"""

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ...protocol.errors import FleetError
from ...protocol.machine import system
from ...protocol.machine.memory import NODE, SharedFile
from ...protocol.tickets import CONTINUED, EXITED, FORKED, NOT_FORKED, REPORT, STOPPED, WorkerReport
from . import child_processes, orders
from .orders import FAREWELL_SECONDS, Fork, Setup
from .scratch_folders import ScratchFolders

Work = Callable[[Fork], None]  # a worker's whole life


class _Template:
    """The template's loop. It waits for the node's orders, and for news of its children."""

    def __init__(self, setup: Setup, channel: socket.socket, work: Work | None) -> None:
        self._setup, self._channel, self._work = setup, channel, work
        self._workers: dict[int, Fork] = {}  # by process id
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        system.adopt_orphans()

    def run(self) -> None:
        poll = select.poll()
        for source in (self._channel, self._woken):
            poll.register(source, select.POLLIN)
        while True:
            readable = dict(poll.poll())
            if self._woken in readable:
                os.read(self._woken, 4096)
                self._reap()
            if self._channel.fileno() in readable:
                if (order := orders.receive(self._channel)) is None:
                    return
                if isinstance(order, Fork):
                    self._fork(order)
                else:
                    self._end(
                        [pid for pid, each in self._workers.items() if each.worker == order.worker]
                    )

    def dismiss(self) -> None:
        """Asks the workers to close their objects and exit, then kills those that have not."""
        dismissed = list(self._workers.values())
        for pid in self._workers:
            os.kill(pid, signal.SIGHUP)
        deadline = time.monotonic() + FAREWELL_SECONDS
        while self._workers and time.monotonic() < deadline:
            self._reap()
            time.sleep(0.002)
        self._end(list(self._workers))
        for pid in self._workers:
            os.waitpid(pid, 0)
        # The node does this for a worker that dies, but now it hears no more, or is gone.
        memory = SharedFile(self._setup.memory, NODE)
        for order in dismissed:
            ScratchFolders(memory.window(order.scratch_folders, ScratchFolders.SIZE)).remove_all()
        shutil.rmtree(self._setup.tape_folder, ignore_errors=True)

    def _fork(self, order: Fork) -> None:
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            self._report(WorkerReport(NOT_FORKED, order.worker, error.errno or 0))
        else:
            if pid == 0:
                self._become_worker(order, parent)
            self._workers[pid] = order
            self._report(WorkerReport(FORKED, order.worker, pid))
        os.close(order.tickets)
        os.close(order.mailbox)

    def _become_worker(self, order: Fork, parent: int) -> NoReturn:
        code = 1
        try:
            child_processes.begin_family()
            system.die_with_parent(parent)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            self._channel.close()
            os.close(self._woken)
            os.close(self._waker)
            for descriptor in (order.tickets, order.mailbox):
                os.set_inheritable(descriptor, False)
            work = self._work or _load_worker(self._setup)
            work(order)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _report(self, report: WorkerReport) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._setup.reports, REPORT.pack(*report))

    def _end(self, pids: list[int]) -> None:
        if pids:
            child_processes.end_families(pids, self._workers.keys() - pids)

    def _reap(self) -> None:
        """Reports the workers that have died, stopped or gone on. Orphans are only waited for."""
        dead = {}
        with contextlib.suppress(ChildProcessError):
            while (news := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = news
                if pid not in self._workers:
                    continue
                if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                    event = STOPPED if os.WIFSTOPPED(status) else CONTINUED
                    self._report(WorkerReport(event, self._workers[pid].worker))
                else:
                    code = os.waitstatus_to_exitcode(status)
                    dead[pid] = WorkerReport(EXITED, self._workers.pop(pid).worker, code)
        # First, since a forked child of a worker could still write to the shared memory.
        self._end(list(dead))
        for report in dead.values():
            self._report(report)


def _load_worker(setup: Setup) -> Work:
    """This is the slow part of a start: it imports torch."""
    from . import worker

    return worker.prepare(setup)


@contextlib.contextmanager
def _watching(node: int) -> Iterator[None]:
    """Importing torch from a cold network disk can outlast the node by a minute."""
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == node or os._exit(0))
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


@contextlib.contextmanager
def _in_a_folder() -> Iterator[None]:
    """MKL ends a process that loads it in a working folder that has been deleted."""
    with contextlib.ExitStack() as stack:
        try:
            os.getcwd()
        except FileNotFoundError:
            stack.callback(os.close, deleted := os.open(".", os.O_RDONLY))
            stack.callback(os.chdir, deleted)
            os.chdir("/")
        yield


def main(fields: list[Any]) -> NoReturn:
    system.fill_standard_descriptors()
    setup = Setup.from_json(fields)
    channel = socket.socket(fileno=setup.orders)
    for descriptor in setup.descriptors:
        os.set_inheritable(descriptor, False)
    # A job's scheduler signals every process; the node decides when the work is over. Not SIG_IGN:
    # the programs that a sample starts would inherit that.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    template = work = None
    try:
        # On macOS, autograd's first run loads Metal, which aborts in a child that was forked after
        # torch's frameworks were. There each worker imports torch for itself.
        if sys.platform != "darwin":
            gc.disable()
            with _watching(setup.node_pid), _in_a_folder():
                work = _load_worker(setup)
            # A collection would otherwise touch, and so copy, every page of the template.
            gc.freeze()
            gc.enable()
        template = _Template(setup, channel, work)
        template.run()
    except Exception as error:
        line = traceback.format_exception_only(error)[-1].strip()
        said = str(error) if isinstance(error, FleetError) else line
        with contextlib.suppress(OSError):
            channel.sendall(said[:2000].encode(errors="replace"))
    finally:
        if template:
            template.dismiss()
    os._exit(0)
