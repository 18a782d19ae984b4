"""The thread that moves a fleet's requests along, while the trainer does something else.

It alone touches the sockets and the scheduler. Signals reach only the main thread, so Ctrl-C can
never leave half a message or half a decision behind.
"""

import collections
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable

import zmq

from ...protocol.errors import FleetError
from ...protocol.machine.memory import Arena
from ..inputs.buffer_pool import BufferPool
from ..inputs.parts import Store
from .dispatcher import Dispatcher
from .links.transport import Transport
from .reports.statistics import Statistics
from .request import Request

log = logging.getLogger("lossfleet")

_TICK_SECONDS = 0.1


class ClientThread:
    """The `Driver` of a fleet with workers. `arena` is the memory that a local node shares."""

    in_place = False

    def __init__(self, transport: Callable[[zmq.Poller], Transport], arena: Arena | None) -> None:
        dropped = collections.deque[int]()
        self.store, self.statistics = Store(arena, dropped.append), Statistics()
        self.pool = BufferPool()
        self._inbox: collections.deque[Request] = collections.deque()
        self._ending: FleetError | None = None
        # Files, not bare descriptors: a late write must fail, not reach a number's next owner.
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self._woken, self._waker = open(reading, "rb", 0), open(writing, "wb", 0)  # noqa: SIM115
        self._poller = zmq.Poller()
        self._poller.register(reading, zmq.POLLIN)
        self._transport = transport(self._poller)
        self._dispatcher = Dispatcher(self._transport, self.store, dropped, self.statistics)
        self._thread = threading.Thread(target=self._run, name="lossfleet", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        return self._dispatcher.workers

    def take(self, request: Request) -> None:
        self._inbox.append(request)
        self._wake()
        if self._ending:
            request.ending.settle(self._ending)

    def close(self) -> None:
        self._ending = self._ending or FleetError("the fleet was closed before the call had ended.")
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wake(self) -> None:
        with contextlib.suppress(ValueError, OSError):
            self._waker.write(b".")

    def _run(self) -> None:
        try:
            while not self._ending:
                try:
                    self._serve()
                except Exception as error:
                    self._start_afresh(error)
        finally:
            self._ending = self._ending or FleetError("the fleet's thread has failed.")
            self._refuse_inbox(self._ending)
            self._dispatcher.close(self._ending)
            self._trim(math.inf)
            self._woken.close()
            self._waker.close()

    def _serve(self) -> None:
        dispatcher, next_tick = self._dispatcher, 0.0
        while not self._ending:
            readable = dict(self._poller.poll(int(1000 * _TICK_SECONDS)))
            if self._woken.fileno() in readable:
                self._woken.read(4096)
            while self._inbox:
                dispatcher.take(self._inbox.popleft())
            dispatcher.handle(self._transport.events(readable))
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                dispatcher.tick(now)
                self._trim(now)

    def _start_afresh(self, cause: Exception) -> None:
        """The error may have struck half way through anything, so no session goes on."""
        log.warning("the fleet starts afresh after %r", cause)
        error = FleetError(f"the call was ended by an error in the fleet's thread: {cause!r}")
        error.__cause__ = cause
        self._refuse_inbox(error)
        self._dispatcher.reset(error)
        time.sleep(_TICK_SECONDS)

    def _refuse_inbox(self, error: FleetError) -> None:
        while self._inbox:
            self._inbox.popleft().ending.settle(error)

    def _trim(self, now: float) -> None:
        self.pool.trim(now)
        if self.store.arena:
            self.store.arena.trim(now)
