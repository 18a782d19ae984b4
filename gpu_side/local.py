"""The way to workers on this machine: one hop each, with large arrays in shared memory."""

import os
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import zmq

from ..protocol import system
from ..protocol.crew import Crew
from ..protocol.errors import FleetError
from ..protocol.memory import Arena
from ..protocol.messages import Chunk, Done, Drop, Lost, Ready
from .transport import Event, Joined, Left, Replied, Restarted, Stranded


class LocalTransport:
    chunk_bytes = 1 << 30

    def __init__(self, poller: zmq.Poller, workers: int, threads: int, arena: Arena) -> None:
        self.expected = workers
        self._arena = arena
        self._context = zmq.Context()
        self._crew = Crew(self._context, poller, workers, threads, arena.descriptor)
        weakref.finalize(arena, _release_at_exit, os.getpid(), arena.descriptor)

    def events(self, readable: Collection[Any]) -> Iterator[Event]:
        for message in self._crew.events(readable):
            if isinstance(message, Done):
                yield Replied(message.worker, message)
            elif isinstance(message, Ready):
                yield Joined(message.worker, 1, None)
            elif isinstance(message, Lost):
                # No slots first, or the lost chunk would be handed straight back.
                yield Joined(message.worker, 0, None)
                yield Restarted(message.worker, 1, message.cause)
                yield Replied(message.worker, message)
                yield Left(message.worker, message.cause)
            else:
                yield Stranded(FleetError(message.cause))

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        self._arena.trim(now)
        if waiting:
            self._crew.start()
        return iter(())

    def send(self, host: int, message: Chunk | Drop) -> None:
        self._crew.send(host, message)

    def cancel(self, host: int, chunk: int) -> None:
        self._crew.cancel(host, chunk)

    def close(self) -> None:
        self._crew.close()
        self._context.destroy(0)
        self._arena.trim(float("inf"))


def _release_at_exit(owner: int, memory: int) -> None:
    """Not at close: a loss computed before it still reads its gradient from there."""
    if os.getpid() == owner and not threading.main_thread().is_alive():
        system.release_file(memory)
