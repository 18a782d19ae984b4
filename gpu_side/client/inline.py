"""``workers=0``: a node's service and a worker's loop, run in place by whoever makes a call."""

import collections
import contextlib
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ...loss_workers.evaluate.evaluator import Evaluator
from ...loss_workers.evaluate.loading.process import Process
from ...loss_workers.evaluate.loading.session import Session
from ...loss_workers.node.chunks import NodeMemory
from ...loss_workers.node.service import Service
from ...loss_workers.processes.scratch_folders import new_folder_name
from ...protocol import tickets, torch_internals
from ...protocol.machine import system
from ...protocol.machine.memory import NODE, Arena
from ...protocol.messages import Cancel, ChunkMessage, Drop, Message, Reply, Roster
from ...protocol.tickets import Board, Ticket, WorkerReport
from ..inputs.buffer_pool import BufferPool
from ..inputs.handles import Handle
from ..inputs.parts import Store
from .dispatcher import Dispatcher
from .links.transport import Event, Heard
from .reports.statistics import Statistics
from .request import Request
from .surroundings import set_aside_surroundings

_WORKER = 1
# Samples use the process's generators and modules, whichever fleet they belong to.
_TURN = threading.RLock()


class _Worker:
    """The one worker of `Fleet(0)`: an evaluator, and the tickets that wait for it."""

    def __init__(self, memory: NodeMemory) -> None:
        self.tickets: list[Ticket] = []
        self.process, self._file = Process(None, inline=True), open(system.anonymous_file(), "wb")  # noqa: SIM115
        self._board = Board(memory.arena.allocate(Board.SIZE)[0])
        self._tape_folder = new_folder_name()
        self.evaluator = Evaluator(
            _WORKER, memory, self._board, self._file, self.process, self._tape_folder
        )

    def send(self, worker: int, ticket: Ticket) -> None:
        self.tickets.append(ticket)

    def read(self, worker: int, into: Any) -> None:
        tickets.read_mailbox(self._file.fileno(), into)

    def cancel(self, worker: int) -> None:
        self._board.cancel(self.tickets[-1].number)

    def close(self) -> None:
        with self._file:
            self.evaluator.close()
        shutil.rmtree(self._tape_folder, ignore_errors=True)


class _InPlace:
    """The transport. It runs the node's one worker whenever it is asked for events."""

    expected, chunk_bytes = 0, 64 << 20

    def __init__(self, number: int) -> None:
        memory = NodeMemory(Arena(NODE), None)
        self.worker, self._number, self._arena = _Worker(memory), number, memory.arena
        self._heard = heard = collections.deque[Message]([Roster("", 1, "", "", False, 0, {})])
        self._service = Service(memory, self.worker, 1, lambda _, message: heard.append(message))
        self._trainer = self._service.admit(b"")
        self._service.hear(WorkerReport(tickets.READY, _WORKER), time.monotonic())

    def events(self, readable: Collection[object] = ()) -> Iterator[Event]:
        while self._heard or self.worker.tickets:
            if not self._heard:
                report = self.worker.evaluator.run(self.worker.tickets.pop())
                if report.event == tickets.EXHAUSTED:
                    report = report._replace(event=tickets.FINISHED)
                self._service.hear(report, time.monotonic())
                continue
            if type(message := self._heard.popleft()) is Reply:
                # A forked child would share the node's memory.
                message.results[:] = [block.copy() for block in message.results]
            yield Heard(self._number, message)

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        self._arena.trim(now)
        self._service.tick(now, patient=False)
        return self.events()

    def send(self, node: int, message: ChunkMessage | Drop | Cancel) -> None:
        self._service.receive(self._trainer, message, b"", time.monotonic())

    def close(self) -> None:
        self.worker.close()

    disconnect = close


class Inline:
    """The backend of `Fleet(0)`: a node's bookkeeping and a worker's loop, in this process."""

    in_place, workers = True, 0

    def __init__(self, threads: int) -> None:
        self.store, self.statistics = Store(None, self._on_drop), Statistics()
        self.store.is_local = True
        self.pool, self._threads = BufferPool(), threads
        self._dropped = collections.deque[int]()
        self._running, self._closed, self._pid = False, False, 0

    def take(self, request: Request) -> None:
        if request.ending.done:
            return
        with self._turn(), _like_a_worker(self._transport.worker.process, self._threads):
            self._dispatcher.take(request)
            self._dispatcher.handle(self._transport.events())
            errors = self._transport.worker.evaluator.errors
            if errors and request.ending.error:
                # So that a post-mortem debugger can reach fn's own frames.
                request.ending.error.__cause__ = errors[-1]
            errors.clear()

    def close(self) -> None:
        with _TURN:
            self._closed = True
            self._end_node()

    def _on_drop(self, part: int) -> None:
        """A part can die in the middle of a sample, which must not notice."""
        self._dropped.append(part)
        if self._pid == os.getpid() and _TURN.acquire(blocking=False):
            try:
                if not (self._running or self._closed):
                    with self._turn():
                        pass
            finally:
                _TURN.release()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with _TURN:
            self._running = True
            try:
                if self._pid != os.getpid():
                    self._transport, self._pid = _InPlace(next(self.store.ids)), os.getpid()
                    self._dispatcher = Dispatcher(
                        self._transport, self.store, self._dropped, self.statistics
                    )
                    self._dispatcher.handle(self._transport.events())
                yield
                while self._dropped:
                    # The node hears of the drops, and then its worker.
                    self._dispatcher.tick(time.monotonic(), patient=False)
                    self._dispatcher.tick(time.monotonic(), patient=False)
                self._transport.worker.process.deactivate()
            except BaseException:
                # Ctrl-C may have struck anywhere in the bookkeeping.
                self._end_node()
                raise
            finally:
                self.statistics.node(None)["workers"], self._running = 0, False

    def _end_node(self) -> None:
        if self._pid == os.getpid():
            self._pid = 0
            self._dispatcher.close(None)


def run_alone(message: ChunkMessage) -> BaseException | None:
    """Runs a chunk on a node of its own, in this process. Returns what a sample raised."""
    transport = _InPlace(0)
    # A node empties the message that it gets.
    message = message._replace(inputs=[*message.inputs], parts={**message.parts})
    with _TURN, _like_a_worker(transport.worker.process, 1), contextlib.closing(transport):
        transport.send(0, message)
        collections.deque(transport.events(), 0)
    errors = transport.worker.evaluator.errors
    return errors.pop() if errors else None


@contextlib.contextmanager
def opened(handle: Handle, numpy: bool) -> Iterator[Any]:
    """The value that a worker would get for the handle, built in this process."""
    memory, process = NodeMemory(Arena(NODE), None), Process(None, inline=True)
    blocks = {part.id: memory.share(part.array) for part in handle.parts}
    session = Session(process, memory)
    session.parts.places.update({part: block.place for part, block in blocks.items()})
    try:
        with _TURN:
            value = session.handle(handle.parts[0].id).value(numpy)
            process.deactivate()
        yield value
    finally:
        session.drop(blocks)


@contextlib.contextmanager
def _like_a_worker(process: Process, threads: int) -> Iterator[None]:
    """Sets aside what the trainer has switched on around the call, and restores it after."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(process.settings.in_trainer())
        stack.enter_context(set_aside_surroundings())
        stack.enter_context(torch_internals.outside_legacy_vmap())
        if torch.get_num_threads() != threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield
