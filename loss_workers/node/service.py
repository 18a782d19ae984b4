"""A node without its sockets and processes: it takes messages and reports, and carries them on.

It opens no payload, and reads no sample. `workers=0` runs the same service in the trainer.
"""

import itertools
import logging
from collections.abc import Callable
from typing import Protocol

from ...protocol import messages, tickets
from ...protocol.codec import Array
from ...protocol.cost import Timing
from ...protocol.errors import ProtocolError
from ...protocol.messages import NOWHERE, TIMEOUT, UNLOADABLE, Begun, Cancel, Drop, Message, Refused
from ...protocol.tickets import MOST_DROPS, PART_BITS, Ticket, WorkerReport
from ..processes.tracked_worker import WorkerLost
from .chunks import HeldChunk, HeldGroup, NodeMemory, Trainer
from .dealer import AbortGroup, Dealer, FinishChunk, ReleaseChunk, Undo
from .parts import ForwardChunk, PendingDrops, StoredPart
from .queues import GraphLocation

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
    """What the service needs from its workers, be they processes or the trainer itself."""

    def send(self, worker: int, ticket: Ticket) -> None: ...

    def read(self, worker: int, into: Array) -> None:
        """Fills the array with the records of the group that the worker has just reported."""

    def cancel(self, worker: int) -> None: ...


class Service:
    """Tells the dealer what trainers and workers have said, and carries out its instructions.

    There are `size` workers, which share some `cores`. `reply` sends a message on a route.
    """

    def __init__(
        self,
        memory: NodeMemory,
        workers: Workers,
        size: int,
        reply: Callable[[bytes, Message], object],
        cores: int | None = None,
    ) -> None:
        self.counts: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self.trainers: set[Trainer] = set()
        self.dealer: Dealer[HeldChunk] = Dealer(size, cores)
        self.timeouts: dict[HeldChunk, float] = {}  # of the chunks that have one
        self._memory, self._workers, self._reply = memory, workers, reply
        self._drops: dict[int, PendingDrops] = {}  # by worker, for each that lives
        self._numbers = itertools.count(1)  # of chunks and tickets
        self._trainer_numbers = itertools.count(1)

    @property
    def queued(self) -> int:
        """Chunks that wait for a worker. Safe to read from another thread."""
        trainers = self.trainers.copy()
        return sum(len(each) for trainer in trainers for each in list(trainer.waiting.values()))

    @property
    def is_idle(self) -> bool:
        return not any(trainer.chunks for trainer in self.trainers)

    # What trainers say.

    def admit(self, route: bytes) -> Trainer:
        trainer = Trainer(number=next(self._trainer_numbers), route=route)
        self.trainers.add(trainer)
        return trainer

    def dismiss(self, trainer: Trainer, now: float) -> None:
        self.trainers.remove(trainer)
        for chunk_id in list(trainer.chunks):
            self.receive(trainer, Cancel(chunk_id), trainer.route, now)
        self._drop_parts(trainer, list(trainer.parts))

    def receive(self, trainer: Trainer, message: Message, route: bytes, now: float) -> None:
        if type(message) is messages.ChunkMessage:
            self._on_chunk(trainer, message, route, now)
        elif type(message) is Drop:
            self._drop_parts(trainer, message.ids)
        elif type(message) is not Cancel:
            raise ProtocolError(f"a trainer does not send {type(message).__name__}")
        elif chunk := trainer.chunks.get(message.id):
            trainer.awaiting_parts = [each for each in trainer.awaiting_parts if each is not chunk]
            self.dealer.cancel(chunk)
        self._advance(now)

    def refuse(
        self, trainer: Trainer, message: messages.ChunkMessage, route: bytes, cause: object
    ) -> None:
        """Tells the trainer that the chunk has found no memory. Only that call fails."""
        text = str(cause) or "out of memory"
        self._drop_parts(trainer, message.drops)
        if lost := [part_id for part_id in message.parts if part_id not in trainer.parts]:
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

    def _on_chunk(
        self, trainer: Trainer, message: messages.ChunkMessage, route: bytes, now: float
    ) -> None:
        self.counts["bytes_received"] += sum(map(len, [*message.inputs, *message.parts.values()]))
        try:
            for part_id, array in message.parts.items():
                key, block = trainer.number << PART_BITS | part_id, self._memory.share(array)
                trainer.parts[part_id] = StoredPart(part_id, key, block, trainer.released)
                trainer.refused.pop(part_id, None)
            self._drop_parts(trainer, message.drops)
            chunk = HeldChunk(message, trainer, route, self._memory, now)
            trainer.chunks[message.id] = chunk
            trainer.awaiting_parts.append(chunk)
        except MemoryError as error:
            self.refuse(trainer, message, route, error)
        self._start_complete_chunks(trainer, now)

    def _start_complete_chunks(self, trainer: Trainer, now: float) -> None:
        """Starts the chunks whose parts have all arrived."""
        chunks, trainer.awaiting_parts = trainer.awaiting_parts, []
        for chunk in chunks:
            try:
                if all(map(trainer.parts.__contains__, chunk.message.needs)):
                    self._start(chunk, now)
                elif refused := trainer.refused.keys() & chunk.message.needs:
                    raise MemoryError(trainer.refused[refused.pop()])
                else:
                    trainer.awaiting_parts.append(chunk)
            except MemoryError as error:
                self._refuse_held(chunk, error)
            except ProtocolError as error:
                self.reject(chunk.route, error)

    def _start(self, chunk: HeldChunk, now: float) -> None:
        message, parts = chunk.message, chunk.trainer.parts
        graphs: list[GraphLocation] = []
        if message.follows:
            filed_under = parts.get(message.graphs)
            if not (kept := filed_under and filed_under.kept.get(message.follows)):
                raise ProtocolError("a chunk follows one that this node does not have")
            chunk.inputs, graphs = kept.inputs + chunk.inputs, kept.graphs
            chunk.input_places = kept.input_places + chunk.input_places
        chunk.publish([parts[part_id] for part_id in message.needs], next(self._numbers))
        if chunk.plan.timeout:
            self.timeouts[chunk] = chunk.plan.timeout
        self.dealer.add(chunk, graphs, now)

    def _drop_parts(self, trainer: Trainer, ids: list[int]) -> None:
        for part_id in ids:
            if not (part := trainer.parts.pop(part_id, None)):
                continue
            for holder in part.holders:
                self._drops[holder].parts.append(part)
            if not part.holders:
                trainer.released.append(part_id)
            # A chunk that still uses the part is unwanted: its `Cancel` is on another connection.
            for chunk in trainer.chunks.values():
                if part in chunk.parts:
                    self.dealer.cancel(chunk)

    def _refuse_held(self, chunk: HeldChunk, cause: MemoryError) -> None:
        self.refuse(chunk.trainer, chunk.message, chunk.route, cause)

    # What workers say, and the passing of time.

    def hear(self, news: WorkerReport | WorkerLost, now: float) -> None:
        if isinstance(news, WorkerLost):
            self._on_lost(news, now)
        else:
            self._on_report(news, now)
        self._advance(now)

    def tick(self, now: float, patient: bool = True) -> None:
        """Sends the news of dropped parts that no ticket or reply has carried since the last tick.

        Unless `patient`, it sends even news that is fresh.
        """
        self.dealer.time_passed(now)
        for trainer in self.trainers:
            self._start_complete_chunks(trainer, now)
        self._advance(now)
        for worker, drops in self._drops.items():
            if drops.parts and worker in self.dealer.idle and (drops.are_old or not patient):
                del self.dealer.idle[worker]
                self._send_drops(drops)
            drops.are_old = bool(drops.parts)
        for trainer in self.trainers:
            if trainer.released:
                self._reply(trainer.route, Drop(trainer.take_released()))

    def _on_report(self, report: WorkerReport, now: float) -> None:
        worker, event = report.worker, report.event
        if event == tickets.READY:
            self._drops[worker] = PendingDrops(worker)
        drops = self._drops[worker]
        if drops.on_ticket:
            drops.ticket_ended()
        if group := self.dealer.running.get(worker):
            if event == tickets.RETURNED:
                self.dealer.group_returned(worker, now)
            else:
                self._on_group_finished(group, report, now)
        if event == tickets.EXHAUSTED:
            return
        if len(drops.parts) > MOST_DROPS:
            # Tickets for groups cannot keep up, and the parts' memory would pile up.
            self._send_drops(drops)
        else:
            self.dealer.worker_free(worker)

    def _on_group_finished(self, group: HeldGroup, report: WorkerReport, now: float) -> None:
        chunk = group.chunk
        try:
            if report.recorded and not chunk.over:
                self._workers.read(group.worker, chunk.room_for_records(group, report.recorded))
            if chunk.block and not chunk.over:
                chunk.merge(group)
        except MemoryError as error:
            self._refuse_held(chunk, error)
        self.counts["samples"] += report.ran
        self.counts["compute_seconds"] += report.seconds
        timing = Timing(report.ran, report.seconds, report.squares)
        self.dealer.group_finished(group.worker, timing, report.failed_at, now)

    def _on_lost(self, lost: WorkerLost, now: float) -> None:
        """A worker that the node retires is reported twice: when it is given up, and once dead."""
        worker, fault, cause = lost.worker, lost.fault, lost.cause
        group = self.dealer.running.get(worker)
        if fault == TIMEOUT and group and lost.limit != self.timeouts.get(group.chunk):
            fault, cause = UNLOADABLE, f"loading had not ended after {lost.limit:g} seconds."
        self.dealer.worker_lost(worker, lost.doing, fault, cause, now)
        if lost.dead:
            self._drops.pop(worker).worker_died()
            for trainer in self.trainers:
                for part in trainer.parts.values():
                    part.holders.discard(worker)

    # What the dealer decides.

    def _advance(self, now: float) -> None:
        """Carries out the dealer's instructions, then gives each free worker a group."""
        instructions = self.dealer.instructions
        while instructions:
            match instructions.popleft():
                case FinishChunk(chunk):
                    self._finish(chunk, now)
                case ReleaseChunk(chunk):
                    self._release(chunk)
                case Undo(undone):
                    undone.chunk.undo(undone)
                case AbortGroup(aborted):
                    self._workers.cancel(aborted.worker)
        while group := self.dealer.next_group(now):
            try:
                self._send_group(group)
            except MemoryError as error:
                self.dealer.group_returned(group.worker, now)
                self.dealer.worker_free(group.worker)
                self._refuse_held(group.chunk, error)
                self._advance(now)

    def _finish(self, chunk: HeldChunk, now: float) -> None:
        message, trainer = chunk.message, chunk.trainer
        if message.graphs and not (message.follows or chunk.has_failed):
            graphs = sorted(GraphLocation(g.start, g.stop, g.worker) for g in chunk.finished)
            trainer.parts[message.graphs].kept[message.id] = ForwardChunk(
                chunk.inputs, chunk.input_places, graphs
            )
        if chunk.skip and not chunk.has_failed:
            self.counts["skipped"] += chunk.skipped
        if not chunk.running:
            # The reply itself can say that the chunk's memory is free.
            del trainer.chunks[message.id]
            trainer.released.append(message.id)
        try:
            reply = chunk.reply(trainer.released.copy(), now)
        except MemoryError as error:
            self._refuse_held(chunk, error)
            return
        trainer.released.clear()
        self._reply(chunk.route, reply)
        self.counts["chunks"] += 1
        sent = *reply.results, *reply.records, *(piece for _, piece in reply.sum)
        self.counts["bytes_sent"] += sum(map(len, sent))

    def _release(self, chunk: HeldChunk) -> None:
        self.timeouts.pop(chunk, None)
        if chunk.trainer.chunks.pop(chunk.message.id, None):
            chunk.trainer.released.append(chunk.message.id)
        chunk.release()

    def _send_group(self, group: HeldGroup) -> None:
        chunk, worker = group.chunk, group.worker
        if worker not in chunk.dealt_to:
            if chunk.message.more and not chunk.dealt_to:
                self._reply(chunk.route, Begun(chunk.message.id))
            chunk.dealt_to.add(worker)
            for part in chunk.parts:
                part.holders.add(worker)
        drops = self._drops[worker]
        ticket = Ticket(
            number=next(self._numbers),
            chunk=chunk.number,
            manifest_at=chunk.manifest.address,
            manifest_size=len(chunk.manifest.array),
            start=group.start,
            stop=group.stop,
            sum_at=chunk.sum_for(group) if chunk.summed else NOWHERE,
            one_by_one=group.one_by_one,
            drops=drops.for_ticket() if drops.parts else (),
        )
        self._workers.send(worker, ticket)

    def _send_drops(self, drops: PendingDrops) -> None:
        self._workers.send(drops.worker, Ticket(next(self._numbers), drops=drops.for_ticket()))
