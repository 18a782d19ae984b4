"""A node's one loop: it joins the service to a socket for trainers and to a crew of workers."""

import collections
import functools
import importlib.metadata
import logging
import os
import platform
import secrets
import signal
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from loky import cpu_count

from ...protocol import messages
from ...protocol.errors import FleetError, ProtocolError
from ...protocol.machine.memory import NODE, TRAINER, Arena, SharedFile
from ...protocol.messages import Awaited, ChunkMessage, Hello, Message, Roster
from ...protocol.network import addresses, sockets
from ...protocol.network.addresses import Address
from ...protocol.network.connection import LANES, SESSION_NAME_BYTES
from ...protocol.network.keys import Key
from ...protocol.tickets import CLOSING, LOADING
from ..processes.crew import Crew
from ..processes.orders import WorkerOptions
from ..processes.tracked_worker import WorkerLost
from .chunks import NodeMemory, Trainer
from .service import Service

log = logging.getLogger("lossfleet")

_TICK_SECONDS = 0.1
_SETTLING_SECONDS = 0.25
_RATE_SECONDS = 10
_OVERDUE_SECONDS = 1.0
_DOINGS = {LOADING: messages.FOR_LOADING, CLOSING: messages.FOR_A_WORKER}


class _SampleCount(NamedTuple):
    """How many samples the node had run at one moment."""

    at: float
    samples: float


class Node:
    """A node's process: its sockets, its workers, and the service between them.

    `listen` is an address and the key that encrypts it; or a socket's path, and the descriptor of
    a local trainer's memory.
    """

    def __init__(
        self, listen: tuple[Address, Key] | tuple[Path, int], workers: WorkerOptions
    ) -> None:
        self._restricted = workers.only is not None
        self._name = secrets.token_hex(8)
        where, access = listen
        self._key = access if isinstance(access, Key) else None
        shared = None if isinstance(access, Key) else access
        self._context = zmq.Context(min(LANES, os.cpu_count() or 1) if self._key else 1)
        self._zap = sockets.open_socket(self._context, zmq.REP)
        self._zap.bind(sockets.ZAP_ENDPOINT)
        self._port = sockets.open_socket(self._context, zmq.ROUTER)
        if isinstance(where, Path):
            self._port.handshake_ivl = 0
            self._port.bind(f"ipc://{where}")
        else:
            self.address = self._bind(where)
        self._poller = zmq.Poller()
        if self._key:
            # Each socket costs every poll system calls, and only a key is ever asked about.
            self._poller.register(self._zap, zmq.POLLIN)
        self._poller.register(self._port, zmq.POLLIN)
        self._memory = NodeMemory(
            Arena(NODE), None if shared is None else SharedFile(shared, TRAINER)
        )
        self._crew = Crew(self._poller, self._memory.arena, workers, shared)
        self._service = Service(self._memory, self._crew, workers.size, self._reply, cpu_count())
        self._trainers: dict[bytes, Trainer] = {}  # by the name of their session
        self._retired: set[int] = set()  # workers that have been replaced, and still live
        self._began = self._ticked = self._watched = time.monotonic()
        self._sample_counts = collections.deque([_SampleCount(self._began, 0.0)], _RATE_SECONDS)
        self._draining_since: float | None = None

    @property
    def ready(self) -> bool:
        return self._crew.has_served

    @property
    def drained(self) -> bool:
        """Chunks that were on their way when draining began get a moment to arrive."""
        since = self._draining_since
        return bool(
            since and time.monotonic() > since + _SETTLING_SECONDS and self._service.is_idle
        )

    def handle_signals(self, stop: Collection[int], heard: list[int]) -> None:
        """Appends the signals in `stop` to `heard`, and survives the others that a job gets."""

        def on_signal(number: int, _: object) -> None:
            if number == signal.SIGTERM:
                self._crew.note_termination()
            if number in stop:
                heard.append(number)

        for number in {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, *stop}:
            signal.signal(number, on_signal)

    def step(self) -> None:
        """Handles what has happened, waiting a moment if nothing has."""
        service, period = self._service, _TICK_SECONDS
        if service.timeouts:
            period = min(period, max(0.001, min(service.timeouts.values()) / 10))
        readable = dict(self._poller.poll(int(1000 * period)))
        now = time.monotonic()
        if self._port in readable:
            for route, *frames in sockets.waiting(self._port):
                self._from_trainer(route.bytes, frames, now)
        for news in self._crew.events(readable):
            if type(news) is WorkerLost:
                self._note_restart(news)
            service.hear(news, now)
        if self._key and self._zap in readable:
            sockets.answer_zap(self._zap, self._key)
        if now >= self._watched + period:
            # A longer gap is time in which this process, and so the whole job, was suspended.
            seconds, self._watched = min(now - self._watched, 2 * period), now
            for lost in self._crew.watch(seconds):
                self._note_restart(lost)
                service.hear(lost, now)
        if now >= self._ticked + _TICK_SECONDS:
            self._tick(now)

    def drain(self) -> None:
        """Asks the trainers to send no more, and goes on with the chunks that it has."""
        if self._draining_since is None:
            self._draining_since = time.monotonic()
            self._tell_trainers()

    def close(self) -> None:
        self._crew.close()
        self._zap.close()
        self._port.close(10_000 if self.drained else 0)
        self._context.term()

    def report(self) -> dict[str, Any]:
        """The figures for `status` and the metrics page. Safe to call from another thread."""
        now, oldest, counts = time.monotonic(), self._sample_counts[0], self._service.counts
        return {
            "workers": self._crew.ready,
            "busy": len(self._service.dealer.running),
            "queued": self._service.queued,
            "trainers": len(self._trainers),
            "draining": self._draining_since is not None,
            "samples_per_second": (counts["samples"] - oldest.samples) / max(now - oldest.at, 1e-3),
            "uptime_seconds": now - self._began,
            **counts,
        }

    def _bind(self, listen: Address) -> Address:
        assert self._key
        sockets.secure_server(self._port, self._key)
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

    def _from_trainer(self, route: bytes, frames: list[Any], now: float) -> None:
        name = route[:SESSION_NAME_BYTES]
        trainer = self._trainers.get(name)
        try:
            try:
                message = messages.decode(frames, self._memory.trainer)
            except MemoryError as error:
                message = messages.decode(frames, hollow=True)
                if not trainer or type(message) is not ChunkMessage:
                    raise
                self._service.refuse(trainer, message, route, error)
                return
            if type(message) is Hello:
                if message.trainer and not trainer:
                    self._trainers[name] = self._service.admit(route)
                self._reply(route, self._roster())
            elif trainer is None:
                raise ProtocolError("this trainer has not said hello, or was taken for dead")
            else:
                self._service.receive(trainer, message, route, now)
        except (ProtocolError, MemoryError) as error:
            self._service.reject(route, error)

    def _note_restart(self, lost: WorkerLost) -> None:
        """Before the reply that tells of its chunk, so that the trainer's counts agree."""
        if lost.worker not in self._retired:
            log.warning("restarting a worker: %s", lost.cause)
            self._service.counts["restarts"] += 1
            self._tell_trainers()
        if lost.dead:
            self._retired.discard(lost.worker)
        else:
            self._retired.add(lost.worker)

    def _reply(self, route: bytes, message: Message) -> bool:
        return sockets.send(self._port, message, route)

    def _roster(self) -> Roster:
        workers = self._crew.expected if self._draining_since is None else 0
        python, restarts = platform.python_version(), int(self._service.counts["restarts"])
        return Roster(
            self._name, workers, python, _torch(), self._restricted, restarts, self.report()
        )

    def _tell_trainers(self) -> None:
        """A send that fails is also the only sign that a trainer has gone."""
        roster = self._roster()
        for name, trainer in list(self._trainers.items()):
            if not self._reply(trainer.route, roster):
                self._service.dismiss(self._trainers.pop(name), time.monotonic())

    def _say_what_is_awaited(self, trainer: Trainer, now: float) -> None:
        """Tells the trainer what its oldest chunk waits for, if that has waited for a while."""
        chunk = next((chunk for chunk in trainer.chunks.values() if not chunk.over), None)
        if not chunk or now < chunk.arrived + _OVERDUE_SECONDS:
            return
        what, unit = messages.FOR_A_WORKER if self._crew.ready else messages.FOR_STARTING, 0
        if chunk.running:
            group = min(chunk.running, key=lambda each: each.began)
            doing = self._crew.doing(group.worker)
            what, unit = _DOINGS.get(doing, messages.FOR_A_SAMPLE), max(doing, group.start)
        self._reply(chunk.route, Awaited(chunk.message.id, now - chunk.arrived, what, unit))

    def _tick(self, now: float) -> None:
        is_new_second = int(now) != int(self._ticked)
        if is_new_second:
            self._tell_trainers()
            for trainer in self._trainers.values():
                self._say_what_is_awaited(trainer, now)
            self._sample_counts.append(_SampleCount(now, self._service.counts["samples"]))
            self._memory.arena.trim(now)
        self._ticked = now
        self._service.tick(now)


@functools.cache
def _torch() -> str:
    return importlib.metadata.version("torch")
