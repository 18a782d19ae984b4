"""A node's waiting chunks, and whose turn it is. It has no socket and no clock."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ..protocol.messages import Chunk, Payload
from ..protocol.parts import Ledger


class Waiting(NamedTuple):
    chunk: Chunk
    route: bytes  # the connection that it came on, which its reply takes too


@dataclass(eq=False)
class Trainer:
    session: int
    route: bytes
    parts: dict[int, Payload] = field(default_factory=dict)
    ledgers: dict[int, Ledger] = field(default_factory=dict)  # by worker
    queue: deque[Waiting] = field(default_factory=deque)
    running: int = 0
    used: float = 0.0  # workers' seconds, counted up to the backlog's last event

    def forget(self, parts: list[int]) -> None:
        if parts:
            for part in parts:
                self.parts.pop(part, None)
            for ledger in self.ledgers.values():
                ledger.forget(parts)


class Turn(NamedTuple):
    trainer: Trainer
    waiting: Waiting
    worker: int


class Backlog:
    """A free worker goes to the trainer that has had the least time."""

    def __init__(self) -> None:
        self.running: dict[int, Turn] = {}  # by worker
        self._idle: dict[int, None] = {}
        self._active: set[Trainer] = set()
        self._counted_to = 0.0

    @property
    def queued(self) -> int:
        return sum(len(trainer.queue) for trainer in self._active.copy())

    def add(self, trainer: Trainer, waiting: Waiting, now: float) -> None:
        self._count(now)
        if trainer not in self._active:
            # A pause earns a moment's head start, not the node to itself.
            least = min((other.used for other in self._active), default=0.0)
            trainer.used = min(max(trainer.used, least - 0.1), least + 1.0)
            self._active.add(trainer)
        trainer.queue.append(waiting)

    def remove(self, trainer: Trainer, chunk: int) -> Waiting | None:
        found = [waiting for waiting in trainer.queue if waiting.chunk.id == chunk]
        trainer.queue = deque(waiting for waiting in trainer.queue if waiting.chunk.id != chunk)
        return found[0] if found else None

    def worker_free(self, worker: int, now: float) -> Turn | None:
        """Returns what it ran."""
        self._count(now)
        self._idle[worker] = None
        turn = self.running.pop(worker, None)
        if turn:
            turn.trainer.running -= 1
        return turn

    def worker_lost(self, worker: int, now: float) -> tuple[Turn | None, list[Waiting]]:
        """Returns what it ran, and the chunks that no other worker can."""
        turn = self.worker_free(worker, now)
        del self._idle[worker]
        orphans = []
        for trainer in self._active:
            orphans += [each for each in trainer.queue if each.chunk.worker == worker]
            trainer.queue = deque(each for each in trainer.queue if each.chunk.worker != worker)
        return turn, orphans

    def next_turn(self) -> Turn | None:
        self._active = {trainer for trainer in self._active if trainer.queue or trainer.running}
        if not self._idle:
            return None
        # The second term shares out workers that come free at the same moment.
        for trainer in sorted(self._active, key=lambda each: each.used + 0.01 * each.running):
            for position, waiting in enumerate(trainer.queue):
                worker = waiting.chunk.worker or next(iter(self._idle))
                # A part may still be on its way over another connection.
                if worker in self._idle and all(
                    map(trainer.parts.__contains__, waiting.chunk.needs)
                ):
                    del trainer.queue[position], self._idle[worker]
                    trainer.running += 1
                    turn = self.running[worker] = Turn(trainer, waiting, worker)
                    return turn
        return None

    def _count(self, now: float) -> None:
        for trainer in self._active:
            trainer.used += trainer.running * (now - self._counted_to)
        self._counted_to = now
