"""Runs calls in the trainer itself, for ``workers=0``, through the code that workers run."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from ..loss_workers.board import Board
from ..loss_workers.evaluate import evaluate
from ..loss_workers.session import Sessions
from ..protocol import codec, modes, seeding, work
from ..protocol.messages import Chunk
from ..protocol.parts import Ledger
from .handles import Handle
from .parts import Store
from .records import Records
from .replies import Block
from .scheduler import Accept, Finish, Instruction, Scheduler, Send
from .trip import Trip

_HOST = 1
# Samples use the process's generators and modules, whichever fleet they belong to.
_TURN = threading.RLock()


class InlineEngine:
    inline = True
    workers = 0

    def __init__(self, threads: int) -> None:
        self.store = Store(None, self._on_drop)
        self.records = Records()
        self._threads = threads
        self._sessions = Sessions(None, inline=True)
        self._ledger = Ledger()
        self._dropped: collections.deque[int] = collections.deque()
        self._running = False

    def start(self, trip: Trip, wait_for_device: bool) -> None:
        trip.prepare(self.store)
        scheduler = Scheduler()
        scheduler.host_changed(_HOST, 1)
        errors: list[BaseException] = []
        with self._turn(), _like_a_worker(self._threads):
            instructions = collections.deque(scheduler.submitted(trip.job))
            while not isinstance(instruction := instructions.popleft(), Finish):
                if isinstance(instruction, Send):
                    instructions += self._run(trip, instruction, scheduler, errors)
        trip.conclude({})
        if errors and (failure := trip.failure):
            # So that a post-mortem debugger can reach fn's own frames.
            failure.__cause__ = errors[-1]

    def cancel(self, trip: Trip) -> None:
        """A trip is over before anyone can ask."""

    def close(self) -> None:
        with self._turn():
            self._sessions.close()

    def _run(
        self, trip: Trip, sent: Send, scheduler: Scheduler, errors: list[BaseException]
    ) -> list[Instruction]:
        began, span = time.perf_counter(), sent.span
        body, _, _ = trip.body(span, sent.omit, self.store)
        parts = self._ledger.missing(trip.needs, trip.payloads)
        chunk = Chunk(sent.chunk, trip.description.id, trip.needs, parts, [], body)
        ran, reply = evaluate(self._sessions.receive(chunk), chunk, Board(), errors.append)
        results = work.read_results(codec.decode(reply))
        trip.warnings += results.warnings
        counts = self.records.node(None)
        counts["chunks"] += 1
        counts["samples"] += ran
        counts["compute_seconds"] += time.perf_counter() - began
        failures = [(unit, how, text) for unit, how, text in results.failures]
        timing = ran, results.seconds, results.squares
        instructions = scheduler.chunk_done(_HOST, sent.chunk, timing, failures, 0.0)
        if any(isinstance(instruction, Accept) for instruction in instructions):
            trip.replies.add(Block(span.start, span.stop, results, _HOST, 0))
        return instructions

    def _on_drop(self, part: int) -> None:
        self._dropped.append(part)
        if _TURN.acquire(blocking=False):
            try:
                self._drop()
            finally:
                _TURN.release()

    def _drop(self) -> None:
        """A part can die in the middle of a sample, which must not notice."""
        if self._running:
            return
        self._running = True
        try:
            while self._dropped:
                self._ledger.forget([self._dropped.popleft()])
                self._sessions.drop(0, self._ledger.take_drops())
        finally:
            self._running = False

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with _TURN:
            self._running = True
            try:
                yield
            finally:
                self._sessions.deactivate()
                self._running = False
                self._drop()


@contextlib.contextmanager
def opened(handle: Handle, numpy: bool) -> Iterator[Any]:
    """The value that a worker would get for the handle, built in this process."""
    sessions = Sessions(handle.store.arena, inline=True)
    parts = {part.id: part.payload for part in handle.parts}
    try:
        with _TURN:
            session = sessions.receive(Chunk(0, 0, [], parts, [], []))
            value = session.handle(handle.parts[0].id).value(numpy)
            sessions.deactivate()
        yield value
    finally:
        sessions.close()


@contextlib.contextmanager
def _like_a_worker(threads: int) -> Iterator[None]:
    """Sets aside what the trainer has switched on around the call, and restores it after."""
    with contextlib.ExitStack() as stack:
        stack.callback(modes.apply, modes.current())
        stack.enter_context(seeding.restored())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            # Such as checkpointing's, which would throw away what fn's own graph saves.
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept)
            stack.enter_context(hooks)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.get_num_threads() != threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield
