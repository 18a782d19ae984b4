"""The process that forks a machine's workers, replaces them, and ends those that overrun.

It is also their template: it imports torch once and never computes, so a fork takes
milliseconds, shares its pages, and meets no thread pool. It has one thread and no ZeroMQ context.
"""

import collections
import contextlib
import gc
import math
import os
import select
import shutil
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ..protocol import crew, messages, system
from ..protocol.crew import Orders
from ..protocol.messages import CRASH, GONE, TIMEOUT, Cancel, Fatal, Forked, Kill, Lost, Message
from . import offspring
from .board import Board

_TICK_SECONDS = 0.1
# A sample of a cancelled chunk gets this long to end, which saves its worker's warm state.
_CANCEL_SECONDS = 0.3
_FAILED_STARTS = 5
# Ticks, not seconds: time in which this process was suspended too must not count.
_STOPPED_TICKS = 50


@dataclass
class _Child:
    id: int
    pid: int
    board: Board
    failed_starts: int
    cancelled_at: float = math.inf
    stopped_for: int | None = None  # ticks
    verdict: Lost | None = None  # set when the supervisor itself kills it

    def blameless(self, cause: str) -> Lost:
        return Lost(0, self.id, messages.NO_SAMPLE, GONE, cause)

    def lost(self, cause: str) -> Lost:
        board = self.board
        return Lost(board.chunk, self.id, board.sample, CRASH if board.chunk else GONE, cause)

    def judge(self, now_ns: int) -> Lost | None:
        if late := self.board.overdue(now_ns):
            return Lost(late[0], self.id, late[1], TIMEOUT, "a sample outlasted its timeout")
        if now_ns / 1e9 > self.cancelled_at + _CANCEL_SECONDS and self.board.owes_cancelled:
            return self.blameless("it was busy with a cancelled call")
        if (self.stopped_for or 0) >= _STOPPED_TICKS:
            return self.lost("it was stopped, as by SIGSTOP, and not continued")
        return None


class _Supervisor:
    def __init__(
        self, orders: Orders, channel: Connection, work: Callable[[Orders, int, Board], None]
    ) -> None:
        self._orders, self._channel, self._work = orders, channel, work
        self._children: dict[int, _Child] = {}
        self._last_id = orders.first_id
        self._unsaid: collections.deque[Message] = collections.deque()
        self._room = select.poll()
        self._room.register(channel, select.POLLOUT)
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        system.adopt_orphans()

    def run(self) -> None:
        for seat in range(self._orders.workers):
            self._fork(seat, 0)
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        # The channel alone cannot show the owner's death: its forked children hold it open.
        while os.getppid() == self._orders.owner:
            readable = dict(poll.poll(1000 * _TICK_SECONDS))
            if not readable:
                self._count_stopped_tick()
            if self._woken in readable:
                os.read(self._woken, 4096)
                self._replace_the_dead()
            if self._channel.fileno() in readable and not self._obey():
                return
            self._enforce_deadlines()
            self._say()

    def dismiss(self) -> None:
        for child in self._children.values():
            os.kill(child.pid, signal.SIGHUP)
        deadline = time.monotonic() + crew.FAREWELL_SECONDS
        while self._children and time.monotonic() < deadline:
            if not self._reap():
                time.sleep(0.002)
        self._end(list(self._children))
        for pid in self._children:
            os.waitpid(pid, 0)

    def _fork(self, seat: int, failed_starts: int) -> None:
        self._last_id += 1
        board, parent = Board(seat), os.getpid()
        pid = os.fork()
        if pid == 0:
            self._become_worker(board, parent)
        self._children[pid] = _Child(self._last_id, pid, board, failed_starts)
        self._say(Forked(self._last_id, pid))

    def _become_worker(self, board: Board, parent: int) -> NoReturn:
        code = 1
        try:
            offspring.found_family()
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

    def _say(self, *news: Message) -> None:
        """Never blocks: an owner with hundreds of workers may be writing too, and not reading."""
        self._unsaid += news
        while self._unsaid and self._room.poll(0):
            crew.write(self._channel, self._unsaid.popleft())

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
                if message.cause:
                    child.verdict = child.verdict or child.blameless(message.cause)
                self._end([child.pid])
        return True

    def _count_stopped_tick(self) -> None:
        for child in self._children.values():
            if child.stopped_for is not None:
                child.stopped_for += 1

    def _enforce_deadlines(self) -> None:
        now_ns, condemned = time.monotonic_ns(), []
        for child in self._children.values():
            if not child.verdict:
                child.verdict = child.judge(now_ns)
                if child.verdict:
                    condemned.append(child.pid)
        self._end(condemned)

    def _end(self, pids: list[int]) -> None:
        if pids:
            offspring.end_families(pids, self._children.keys() - pids)

    def _reap(self) -> list[tuple[_Child, str]]:
        """The workers that have died, and how. Adopted orphans are only buried."""
        dead = []
        with contextlib.suppress(ChildProcessError):
            while (news := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = news
                if not (child := self._children.get(pid)):
                    continue
                if os.WIFSTOPPED(status):
                    child.stopped_for = 0
                elif os.WIFCONTINUED(status):
                    child.stopped_for = None
                else:
                    del self._children[pid]
                    dead.append((child, crew.describe_exit(os.waitstatus_to_exitcode(status))))
        self._end([child.pid for child, _ in dead])
        return dead

    def _replace_the_dead(self) -> None:
        for child, cause in self._reap():
            board = child.board
            self._say(child.verdict or child.lost(cause))
            failed_starts = 0 if board.ready else child.failed_starts + 1
            if failed_starts == _FAILED_STARTS:
                raise ChildProcessError(f"{failed_starts} in a row died at once, with {cause}")
            self._fork(board.seat, failed_starts)


def _clean_up_for_the_dead(orders: Orders) -> None:
    shutil.rmtree(orders.folder, ignore_errors=True)
    if orders.memory is not None:
        system.release_file(orders.memory)


@contextlib.contextmanager
def _watching_owner(orders: Orders) -> Iterator[None]:
    """Importing torch from a cold network disk can outlast an owner by a minute."""

    def look(*_: object) -> None:
        if os.getppid() != orders.owner:
            _clean_up_for_the_dead(orders)
            os._exit(0)

    signal.signal(signal.SIGALRM, look)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def main(fields: dict[str, Any]) -> NoReturn:
    system.fill_standard_descriptors()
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
        with _watching_owner(orders):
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
    os._exit(0)


def _hung_up(channel: Connection) -> bool:
    """Whether the owner's end is closed. An owner that lives only shuts its writing side."""
    try:
        os.write(channel.fileno(), b"")
    except OSError:
        return True
    return False
