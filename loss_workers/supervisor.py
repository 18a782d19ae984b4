"""The process that forks a machine's workers, replaces them, and ends those that overrun.

It is also their template: it imports torch once and never computes, so a fork takes
milliseconds, shares its pages, and meets no thread pool. It has one thread and no ZeroMQ context.
"""

import contextlib
import gc
import mmap
import os
import select
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from ..protocol import crew, messages, system
from ..protocol.crew import Orders
from ..protocol.messages import CRASH, GONE, TIMEOUT, Cancel, Fatal, Forked, Kill, Lost
from .board import Board

_TICK_SECONDS = 0.1
# A sample of a cancelled chunk gets this long to end, which saves its worker's warm state.
_CANCEL_SECONDS = 0.3
_FAILED_STARTS = 5


@dataclass
class _Child:
    id: int
    pid: int
    board: Board
    failed_starts: int
    cancelled_at: float | None = None
    verdict: Lost | None = None  # set when the supervisor itself kills it


class _Supervisor:
    def __init__(
        self, orders: Orders, channel: Connection, work: Callable[[Orders, int, Board], None]
    ) -> None:
        self._orders, self._channel, self._work = orders, channel, work
        self._children: dict[int, _Child] = {}
        self._last_id = orders.first_id
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        for _ in range(self._orders.workers):
            self._fork(0)
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        # The channel alone cannot show the owner's death: its forked children hold it open.
        while os.getppid() == self._orders.owner:
            readable = dict(poll.poll(1000 * _TICK_SECONDS))
            if self._woken in readable:
                os.read(self._woken, 4096)
                self._replace_the_dead()
            if self._channel.fileno() in readable and not self._obey():
                return
            self._enforce_deadlines()

    def dismiss(self) -> None:
        for child in self._children.values():
            os.kill(child.pid, signal.SIGHUP)
        deadline = time.monotonic() + crew.FAREWELL_SECONDS
        while self._children and time.monotonic() < deadline:
            if not self._reap():
                time.sleep(0.002)
        for child in self._children.values():
            _kill_tree(child.pid)
            os.waitpid(child.pid, 0)

    def _fork(self, failed_starts: int) -> None:
        self._last_id += 1
        board, parent = Board(), os.getpid()
        pid = os.fork()
        if pid == 0:
            self._become_worker(board, parent)
        self._children[pid] = _Child(self._last_id, pid, board, failed_starts)
        crew.write(self._channel, Forked(self._last_id, pid))

    def _become_worker(self, board: Board, parent: int) -> NoReturn:
        code = 1
        try:
            # Its own group, so that whatever a sample starts can be ended with it.
            os.setpgid(0, 0)
            system.die_with_parent(parent)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            self._channel.close()
            os.close(self._woken)
            os.close(self._waker)
            self._work(self._orders, self._last_id, board)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _obey(self) -> bool:
        try:
            message = messages.decode([self._channel.recv_bytes()])
        except (EOFError, OSError):
            return False
        for child in self._children.values():
            if isinstance(message, Cancel) and child.id == message.worker:
                child.board.cancel(message.id)
                child.cancelled_at = time.monotonic()
            elif isinstance(message, Kill) and child.id == message.worker:
                self._condemn(child, None)
        return True

    def _enforce_deadlines(self) -> None:
        now_ns = time.monotonic_ns()
        for child in self._children.values():
            if late := child.board.overdue(now_ns):
                self._condemn(child, Lost(late[0], child.id, late[1], TIMEOUT, "it overran"))
            elif child.cancelled_at and now_ns / 1e9 > child.cancelled_at + _CANCEL_SECONDS:
                # A worker that has not begun the chunk yet will see the mark when it does.
                child.cancelled_at = None
                if child.board.cancelled():
                    cause = "it was busy with a cancelled call"
                    self._condemn(child, Lost(0, child.id, messages.NO_SAMPLE, GONE, cause))

    def _condemn(self, child: _Child, verdict: Lost | None) -> None:
        child.verdict = child.verdict or verdict
        _kill_tree(child.pid)

    def _reap(self) -> tuple[_Child, str] | None:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid not in self._children:
            return None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return self._children.pop(pid), crew.describe_exit(os.waitstatus_to_exitcode(status))

    def _replace_the_dead(self) -> None:
        while dead := self._reap():
            child, cause = dead
            board = child.board
            lost = Lost(board.chunk, child.id, board.sample, CRASH if board.chunk else GONE, cause)
            crew.write(self._channel, child.verdict or lost)
            failed_starts = 0 if board.ready else child.failed_starts + 1
            if failed_starts == _FAILED_STARTS:
                raise ChildProcessError(f"{failed_starts} in a row died at once, with {cause}")
            self._fork(failed_starts)


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(pid)
        # Those that left its group can only be found while it lives.
        for process in [worker, *worker.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _clean_up_for_the_dead(orders: Orders) -> None:
    shutil.rmtree(orders.folder, ignore_errors=True)
    # The owner's forked children may keep the file open, but need not keep its pages.
    if orders.memory is not None and (size := os.fstat(orders.memory).st_size):
        system.release_pages(mmap.mmap(orders.memory, size), 0, size)


def main(fields: dict[str, Any]) -> NoReturn:
    orders = Orders(**fields)
    channel = Connection(orders.channel)
    for descriptor in (orders.channel, orders.memory):
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
    # A job's scheduler signals every process; the owner decides when the work is over.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    supervisor = None
    try:
        gc.disable()
        from .worker import work

        # A collection would otherwise touch, and so copy, every page of the template.
        gc.freeze()
        gc.enable()
        supervisor = _Supervisor(orders, channel, work)
        supervisor.run()
    except Exception as error:
        crew.write(channel, Fatal(traceback.format_exception_only(error)[-1].strip()[:2000]))
    finally:
        if supervisor:
            supervisor.dismiss()
        # The channel of a dying owner can close a moment before this process is given away.
        if os.getppid() != orders.owner or _hung_up(channel):
            _clean_up_for_the_dead(orders)
    sys.stderr.flush()
    os._exit(0)


def _hung_up(channel: Connection) -> bool:
    """Whether the owner's end is closed. An owner that lives only shuts its writing side."""
    try:
        os.write(channel.fileno(), b"")
    except OSError:
        return True
    return False
