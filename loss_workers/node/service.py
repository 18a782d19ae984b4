"""A node without its sockets and processes: it takes messages and reports, and carries them on.

It opens no payload, and reads no sample. `workers=0` runs the same service in the trainer.
"""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...protocol import messages, tickets
from ...protocol.errors import ProtocolError
from ...protocol.messages import NOWHERE, TIMEOUT, UNLOADABLE, Begun, Cancel, Drop, Message, Refused
from ...protocol.tickets import MOST_DROPS, PART_BITS, Report, Ticket
from ..processes.tracked_worker import WorkerLost
from .chunks import Chunk, Memory, Part
from .dealer import Abort, Dealer, Finish, Group, Turns, Undo

log = logging.getLogger("lossfleet")

COUNTERS = {
    "chunks": "Chunks that workers have finished.",
    "samples": "Samples that workers have run.",
    "skipped": "Samples that failed, and were left out of their call.",
    "restarts": "Workers that were replaced.",
    "bytes_received": "Bytes of payload from trainers.",
    "bytes_sent": "Bytes of payload to trainers.",
    "compute_seconds": "Seconds that workers have spent on chunks.",
}


class Workers(Protocol):
    def send(self, worker: int, ticket: Ticket) -> None: ...

    def read(self, worker: int, into: Any) -> None: ...

    def cancel(self, worker: int) -> None: ...


@dataclass(eq=False)
class Trainer(Turns):
    number: int = 0
    route: bytes = b""
    parts: dict[int, Part] = field(default_factory=dict)
    chunks: dict[int, Chunk] = field(default_factory=dict)
    early: list[Chunk] = field(default_factory=list)  # a part is still on another connection
    released: list[int] = field(default_factory=list)  # and the trainer has not been told
    refused: dict[int, str] = field(default_factory=dict)  # parts that found no room, and why


@dataclass
class _Worker:
    drops: list[tuple[Trainer, Part]] = field(default_factory=list)
    dropping: int = 0  # how many of them its ticket has
    drops_are_old: bool = False
    retired: bool = False


class Service:
    """`reply` sends a message on a route."""

    def __init__(
        self, memory: Memory, workers: Workers, size: int, reply: Callable[[bytes, Message], object]
    ) -> None:
        self.counts: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self.trainers: set[Trainer] = set()
        self.dealer = Dealer(size)
        self.timeouts: dict[Chunk, float] = {}
        self._memory, self._crew, self._reply = memory, workers, reply
        self._workers: dict[int, _Worker] = {}
        self._numbers = itertools.count(1)
        self._trainer_numbers = itertools.count(1)

    @property
    def queued(self) -> int:
        """Chunks that wait for a worker. Safe to read from another thread."""
        trainers = self.trainers.copy()
        return sum(len(each) for trainer in trainers for each in list(trainer.waiting.values()))

    @property
    def is_idle(self) -> bool:
        return not any(trainer.chunks for trainer in self.trainers)

    def admit(self, route: bytes) -> Trainer:
        trainer = Trainer(number=next(self._trainer_numbers), route=route)
        self.trainers.add(trainer)
        return trainer

    def dismiss(self, trainer: Trainer, now: float) -> None:
        self.trainers.remove(trainer)
        for chunk in list(trainer.chunks):
            self.receive(trainer, Cancel(chunk), trainer.route, now)
        self._forget(trainer, list(trainer.parts))

    def receive(self, trainer: Trainer, message: Message, route: bytes, now: float) -> None:
        if type(message) is messages.Chunk:
            self._on_chunk(trainer, message, route, now)
        elif type(message) is Drop:
            self._forget(trainer, message.ids)
        elif type(message) is not Cancel:
            raise ProtocolError(f"a trainer does not send {type(message).__name__}")
        elif chunk := trainer.chunks.get(message.id):
            trainer.early = [each for each in trainer.early if each is not chunk]
            self.dealer.cancel(chunk)
        self._advance(now)

    def refuse(
        self, trainer: Trainer, message: messages.Chunk, route: bytes, cause: object
    ) -> None:
        """There is no room for something of that chunk's. Its call fails, and no other."""
        text = str(cause) or "out of memory"
        self._forget(trainer, message.drops)
        if lost := [number for number in message.parts if number not in trainer.parts]:
            # The trainer sends them again. Chunks that are already on their way must not wait.
            trainer.refused.update(dict.fromkeys(lost, text))
            self._reply(route, Drop(lost))
        self._reply(route, Refused(text, message.id))
        if chunk := trainer.chunks.get(message.id):
            self.dealer.cancel(chunk)
        else:
            trainer.released.append(message.id)

    def reject(self, route: bytes, cause: Exception) -> None:
        """A message cannot be used. Its trainer starts afresh, and the others are not affected."""
        log.warning("refused a message: %s", cause)
        self._reply(route, Refused(str(cause)))

    def hear(self, news: Report | WorkerLost, now: float) -> None:
        if isinstance(news, WorkerLost):
            self._on_lost(news, now)
        else:
            self._on_report(news, now)
        self._advance(now)

    def tick(self, now: float, patient: bool = True) -> None:
        """While calls run, tickets and replies carry the news of dropped parts for free."""
        self.dealer.time_passed(now)
        for trainer in self.trainers:
            self._start_early(trainer, now)
        self._advance(now)
        for number, worker in self._workers.items():
            if (
                worker.drops
                and number in self.dealer.idle
                and (worker.drops_are_old or not patient)
            ):
                del self.dealer.idle[number]
                self._send_drops(number)
            worker.drops_are_old = bool(worker.drops)
        for trainer in self.trainers:
            if trainer.released:
                released, trainer.released = trainer.released, []
                self._reply(trainer.route, Drop(released))

    def _on_chunk(
        self, trainer: Trainer, message: messages.Chunk, route: bytes, now: float
    ) -> None:
        self.counts["bytes_received"] += sum(map(len, [*message.inputs, *message.parts.values()]))
        try:
            for number, array in message.parts.items():
                trainer.parts[number] = Part(number, self._memory.share(array))
                trainer.refused.pop(number, None)
            self._forget(trainer, message.drops)
            chunk = trainer.chunks[message.id] = Chunk(message, trainer, route, self._memory, now)
            trainer.early.append(chunk)
        except MemoryError as error:
            self.refuse(trainer, message, route, error)
        self._start_early(trainer, now)

    def _start_early(self, trainer: Trainer, now: float) -> None:
        chunks, trainer.early = trainer.early, []
        for chunk in chunks:
            try:
                if all(map(trainer.parts.__contains__, chunk.message.needs)):
                    self._start(trainer, chunk, now)
                elif refused := trainer.refused.keys() & chunk.message.needs:
                    raise MemoryError(trainer.refused[refused.pop()])
                else:
                    trainer.early.append(chunk)
            except MemoryError as error:
                self.refuse(trainer, chunk.message, chunk.route, error)
            except ProtocolError as error:
                self.reject(chunk.route, error)

    def _start(self, trainer: Trainer, chunk: Chunk, now: float) -> None:
        message, homes = chunk.message, list[tuple[int, int, int]]()
        if message.follows:
            graphs = trainer.parts.get(message.graphs)
            if not graphs or message.follows not in graphs.kept:
                raise ProtocolError("a chunk follows one that this node does not have")
            inputs, homes = graphs.kept[message.follows]
            chunk.inputs = inputs + chunk.inputs
        parts = [trainer.parts[number] for number in message.needs]
        chunk.publish(trainer.number, parts, next(self._numbers))
        if message.timeout:
            self.timeouts[chunk] = message.timeout
        self.dealer.add(chunk, homes, now)

    def _forget(self, trainer: Trainer, parts: list[int]) -> None:
        for number in parts:
            if part := trainer.parts.pop(number, None):
                for holder in part.holders:
                    self._workers[holder].drops.append((trainer, part))
                if not part.holders:
                    trainer.released.append(number)
                # Its call has ended, but the cancellation is still on another connection.
                for chunk in trainer.chunks.values():
                    if part in chunk.parts:
                        self.dealer.cancel(chunk)

    def _let_go(self, worker: int, drops: list[tuple[Trainer, Part]]) -> None:
        for trainer, part in drops:
            part.holders.remove(worker)
            if not part.holders:
                trainer.released.append(part.id)

    def _on_report(self, report: Report, now: float) -> None:
        number, dealer = report.worker, self.dealer
        if report.event == tickets.READY:
            self._workers[number] = _Worker()
        if (worker := self._workers[number]).dropping:
            self._let_go(number, worker.drops[: worker.dropping])
            worker.drops, worker.dropping = worker.drops[worker.dropping :], 0
        if (group := dealer.running.get(number)) and report.event == tickets.RETURNED:
            dealer.group_returned(number, now)
        elif group:
            chunk: Any = group.chunk
            try:
                if not chunk.over:
                    if report.recorded:
                        self._crew.read(number, chunk.room_for_records(group, report.recorded))
                    chunk.merge(group)
            except MemoryError as error:
                self.refuse(chunk.trainer, chunk.message, chunk.route, error)
            self.counts["samples"] += report.ran
            self.counts["compute_seconds"] += report.seconds
            timing = report.ran, report.seconds, report.squares
            dealer.group_finished(number, timing, report.failed_at, now)
        if report.event == tickets.EXHAUSTED:
            return
        if len(worker.drops) > MOST_DROPS:
            # Tickets for groups cannot keep up, and the parts' memory would pile up.
            self._send_drops(number)
        else:
            dealer.worker_free(number)

    def _on_lost(self, lost: WorkerLost, now: float) -> None:
        number, fault, cause = lost.worker, lost.fault, lost.cause
        if not (worker := self._workers[number]).retired:
            worker.retired = True
            group: Any = self.dealer.running.get(number)
            if fault == TIMEOUT and group and lost.limit != group.chunk.message.timeout:
                fault, cause = UNLOADABLE, f"loading had not ended after {lost.limit:g} seconds."
            self.dealer.worker_lost(number, lost.doing, fault, cause, now)
        if lost.dead:
            self._let_go(number, self._workers.pop(number).drops)
            for trainer in self.trainers:
                for part in trainer.parts.values():
                    part.holders.discard(number)

    def _advance(self, now: float) -> None:
        instructions = self.dealer.instructions
        while instructions:
            instruction = instructions.popleft()
            subject: Any = instruction[0]
            if type(instruction) is Undo:
                subject.chunk.undo(subject)
            elif type(instruction) is Abort:
                self._crew.cancel(subject.worker)
            elif type(instruction) is Finish:
                self._finish(subject.trainer, subject, now)
            else:
                self.timeouts.pop(subject, None)
                if subject.trainer.chunks.pop(subject.message.id, None):
                    subject.trainer.released.append(subject.message.id)
                subject.release()
        while group := self.dealer.next_group(now):
            try:
                self._deal(group)
            except MemoryError as error:
                chunk: Any = group.chunk
                self.dealer.group_returned(group.worker, now)
                self.dealer.worker_free(group.worker)
                self.refuse(chunk.trainer, chunk.message, chunk.route, error)
                self._advance(now)

    def _finish(self, trainer: Trainer, chunk: Chunk, now: float) -> None:
        message = chunk.message
        if message.graphs and not message.follows and chunk.failed_at == float("inf"):
            homes = [(group.start, group.stop, group.worker) for group in chunk.finished]
            trainer.parts[message.graphs].kept[message.id] = chunk.inputs, sorted(homes)
        if message.skip and chunk.failed_at == float("inf"):
            self.counts["skipped"] += chunk.skipped
        if not chunk.running:
            # The reply can say so itself.
            trainer.released.append(trainer.chunks.pop(message.id).message.id)
        try:
            reply = chunk.reply(trainer.released, now)
        except MemoryError as error:
            self.refuse(trainer, message, chunk.route, error)
            return
        trainer.released = []
        self._reply(chunk.route, reply)
        self.counts["chunks"] += 1
        sent = *reply.results, *reply.records, *(piece for _, piece in reply.sum)
        self.counts["bytes_sent"] += sum(map(len, sent))

    def _deal(self, group: Group) -> None:
        chunk: Any = group.chunk
        worker = group.worker
        if worker not in chunk.visited:
            if chunk.message.more and not chunk.visited:
                self._reply(chunk.route, Begun(chunk.message.id))
            chunk.visited.add(worker)
            for part in chunk.parts:
                part.holders.add(worker)
        fields = *chunk.manifest.place, group.start, group.stop, chunk.sum_for(group)
        self._send(worker, chunk.number, *fields, group.start in chunk.one_by_one)

    def _send_drops(self, number: int) -> None:
        self._send(number, 0, 0, 0, 0, 0, NOWHERE, 0)

    def _send(self, number: int, *fields: int) -> None:
        worker, drops = self._workers[number], tuple[int, ...]()
        if worker.drops:
            listed = worker.drops[:MOST_DROPS]
            drops = tuple(trainer.number << PART_BITS | part.id for trainer, part in listed)
            worker.dropping, worker.drops_are_old = len(drops), len(worker.drops) > len(drops)
        self._crew.send(number, Ticket._make((next(self._numbers), *fields, drops)))
