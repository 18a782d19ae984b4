"""A node that serves: it relays chunks between trainers on one encrypted port and its workers.

It opens no payload and loads no torch, so nothing that a sample does can stop it.
"""

import collections
import importlib.metadata
import itertools
import logging
import os
import platform
import secrets
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import zmq

from ..protocol import addresses, codec, messages, sockets
from ..protocol.addresses import Address
from ..protocol.crew import Crew
from ..protocol.errors import FleetError, ProtocolError
from ..protocol.keys import Key
from ..protocol.link import LANES, SESSION_NAME_BYTES
from ..protocol.messages import (
    GONE,
    NO_SAMPLE,
    Cancel,
    Chunk,
    Done,
    Drop,
    Hello,
    Lost,
    Message,
    Ready,
    Refused,
    Roster,
)
from ..protocol.parts import Ledger
from .backlog import Backlog, Trainer, Turn, Waiting

log = logging.getLogger("lossfleet")

_TICK_SECONDS = 0.25
_RATE_SECONDS = 10.0

COUNTERS = {
    "chunks": "Chunks that workers have finished.",
    "samples": "Samples that workers have run.",
    "restarts": "Workers that were replaced.",
    "bytes_received": "Bytes of payload from trainers.",
    "bytes_sent": "Bytes of payload to trainers.",
    "compute_seconds": "Seconds that workers have spent on chunks.",
}


class Node:
    def __init__(
        self, listen: Address, key: Key, workers: int, threads: int, only: Collection[str] | None
    ) -> None:
        self._key, self._workers, self._restricted = key, workers, only is not None
        self._name, self._torch = secrets.token_hex(8), importlib.metadata.version("torch")
        self._context = zmq.Context(min(LANES, os.cpu_count() or 1))
        self._zap = sockets.open_socket(self._context, zmq.REP)
        self._zap.bind(sockets.ZAP_ENDPOINT)
        self._port = sockets.open_socket(self._context, zmq.ROUTER)
        sockets.secure_server(self._port, key)
        self.address = self._bind(listen)
        self._poller = zmq.Poller()
        self._poller.register(self._zap, zmq.POLLIN)
        self._poller.register(self._port, zmq.POLLIN)
        self._crew = Crew(self._context, self._poller, workers, threads, only=only)
        self._backlog = Backlog()
        self._trainers: dict[bytes, Trainer] = {}
        self._numbers = itertools.count(1)
        self._tickets: dict[int, int] = {}  # by worker; two trainers' chunk ids may be the same
        self._counts: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self._began = self._ticked = time.monotonic()
        self._history = collections.deque([(self._began, 0.0)], int(_RATE_SECONDS / _TICK_SECONDS))
        self._draining_since: float | None = None

    @property
    def ready(self) -> bool:
        return len(self._crew.ready) == self._workers

    @property
    def drained(self) -> bool:
        """Chunks that were on their way when draining began get a moment to arrive."""
        since = self._draining_since
        settled = since is not None and time.monotonic() > since + _TICK_SECONDS
        return settled and not self._backlog.running and not self._backlog.queued

    def step(self) -> None:
        """Handles what has happened, waiting a moment if nothing has."""
        readable = dict(self._poller.poll(int(1000 * _TICK_SECONDS)))
        if self._zap in readable:
            sockets.answer_zap(self._zap, self._key)
        for event in self._crew.events(readable):
            if isinstance(event, Ready):
                self._backlog.worker_free(event.worker, time.monotonic())
            elif isinstance(event, Done):
                self._on_done(event)
            elif isinstance(event, Lost):
                self._on_lost(event)
            else:
                raise FleetError(event.cause)
            self._hand_out()
        for route, *frames in sockets.waiting(self._port):
            self._from_trainer(route.bytes, frames)
            self._hand_out()
        if (now := time.monotonic()) > self._ticked + _TICK_SECONDS:
            self._tick(now)

    def drain(self) -> None:
        if self._draining_since is None:
            self._draining_since = time.monotonic()
            self._tell_trainers()

    def close(self) -> None:
        self._crew.close()
        self._zap.close()
        self._port.close(10_000 if self.drained else 0)
        self._context.term()

    def report(self) -> dict[str, Any]:
        """Safe to call from another thread."""
        now, (then, samples) = time.monotonic(), self._history[0]
        return {
            "workers": len(self._crew.ready),
            "busy": len(self._backlog.running),
            "queued": self._backlog.queued,
            "trainers": len(self._trainers),
            "draining": self._draining_since is not None,
            "samples_per_second": (self._counts["samples"] - samples) / max(now - then, 1e-3),
            "uptime_seconds": now - self._began,
            **self._counts,
        }

    def _bind(self, listen: Address) -> Address:
        try:
            # IPv4 first: that is where most trainers look for `localhost`.
            endpoint = min(addresses.resolve(listen), key=lambda each: each.ipv6)
            self._port.ipv6 = endpoint.ipv6
            self._port.bind(f"tcp://{endpoint}")
        except (zmq.ZMQError, ValueError) as error:
            self._context.destroy(0)
            cause = os.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else error
            raise FleetError(f"cannot listen on {listen}: {cause}.") from None
        bound = self._port.get_string(zmq.LAST_ENDPOINT)
        return listen._replace(port=int(bound.rpartition(":")[2]))

    def _from_trainer(self, route: bytes, frames: list[Any]) -> None:
        name = route[:SESSION_NAME_BYTES]
        try:
            message, trainer = messages.decode(frames), self._trainers.get(name)
            if isinstance(message, Hello):
                if message.trainer and not trainer:
                    self._trainers[name] = Trainer(next(self._numbers), route)
                self._reply(route, self._roster())
            elif trainer is None:
                raise ProtocolError("this trainer has not said hello, or was taken for dead")
            elif isinstance(message, Chunk):
                self._on_chunk(trainer, message, route)
            elif isinstance(message, Drop):
                trainer.forget(message.parts)
            elif isinstance(message, Cancel):
                self._cancel(trainer, message.id)
            else:
                raise ProtocolError(f"a trainer does not send {type(message).__name__}")
        except ProtocolError as error:
            log.warning("refused a message: %s", error)
            self._reply(route, Refused(str(error)))

    def _on_chunk(self, trainer: Trainer, chunk: Chunk, route: bytes) -> None:
        self._counts["bytes_received"] += sum(
            map(codec.size_of, [chunk.body, *chunk.parts.values()])
        )
        trainer.forget(chunk.drops)
        trainer.parts.update(chunk.parts)
        if chunk.worker and chunk.worker not in self._crew.ready:
            self._give_back(Waiting(chunk, route), "the worker that kept its graphs has died")
        else:
            self._backlog.add(trainer, Waiting(chunk, route), time.monotonic())

    def _cancel(self, trainer: Trainer, chunk: int) -> None:
        if waiting := self._backlog.remove(trainer, chunk):
            self._give_back(waiting, "it was cancelled")
        for turn in self._backlog.running.values():
            if turn.trainer is trainer and turn.waiting.chunk.id == chunk:
                self._crew.cancel(turn.worker, self._tickets[turn.worker])

    def _hand_out(self) -> None:
        while turn := self._backlog.next_turn():
            trainer, (chunk, _), worker = turn
            ledger = trainer.ledgers.setdefault(worker, Ledger())
            ticket = self._tickets[worker] = next(self._numbers)
            parts, drops = ledger.missing(chunk.needs, trainer.parts), ledger.take_drops()
            self._crew.send(
                worker, Chunk(ticket, chunk.call, [], parts, drops, chunk.body, 0, trainer.session)
            )

    def _on_done(self, done: Done) -> None:
        if self._tickets.get(done.worker) != done.id:
            return
        del self._tickets[done.worker]
        self._counts["chunks"] += 1
        self._counts["samples"] += done.samples
        self._counts["compute_seconds"] += done.seconds
        self._counts["bytes_sent"] += codec.size_of(done.body)
        self._pass_on(self._backlog.worker_free(done.worker, time.monotonic()), done)

    def _on_lost(self, lost: Lost) -> None:
        log.warning("restarting a worker: %s", lost.cause)
        self._counts["restarts"] += 1
        if self._tickets.pop(lost.worker, None) != lost.id:
            lost = replace(lost, sample=NO_SAMPLE, fault=GONE)
        turn, orphans = self._backlog.worker_lost(lost.worker, time.monotonic())
        for trainer in self._trainers.values():
            trainer.ledgers.pop(lost.worker, None)
        self._tell_trainers()
        self._pass_on(turn, lost)
        for waiting in orphans:
            self._give_back(waiting, lost.cause)

    def _pass_on(self, turn: Turn | None, message: Done | Lost) -> None:
        if turn:
            self._reply(turn.waiting.route, replace(message, id=turn.waiting.chunk.id))

    def _give_back(self, waiting: Waiting, cause: str) -> None:
        self._reply(waiting.route, Lost(waiting.chunk.id, 0, NO_SAMPLE, GONE, cause))

    def _reply(self, route: bytes, message: Message) -> bool:
        return sockets.send(self._port, message, route)

    def _roster(self) -> Roster:
        workers = self._workers if self._draining_since is None else 0
        python, restarts = platform.python_version(), int(self._counts["restarts"])
        return Roster(
            self._name, workers, python, self._torch, self._restricted, restarts, self.report()
        )

    def _tell_trainers(self) -> None:
        """A send that fails is also the only sign that a trainer has gone."""
        roster = self._roster()
        for name, trainer in list(self._trainers.items()):
            if not self._reply(trainer.route, roster):
                del self._trainers[name]
                trainer.queue.clear()
                for turn in self._backlog.running.values():
                    if turn.trainer is trainer:
                        self._crew.cancel(turn.worker, self._tickets[turn.worker])
                trainer.forget(list(trainer.parts))
                for worker, ledger in trainer.ledgers.items():
                    self._crew.send(worker, Drop(ledger.take_drops(), trainer.session))

    def _tick(self, now: float) -> None:
        if int(now) != int(self._ticked):
            self._tell_trainers()
        self._ticked = now
        self._history.append((now, self._counts["samples"]))
        for trainer in self._trainers.values():
            for worker, ledger in trainer.ledgers.items():
                if parts := ledger.take_stale_drops():
                    self._crew.send(worker, Drop(parts, trainer.session))
