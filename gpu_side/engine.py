"""The thread that moves a fleet's calls along, while the trainer does something else.

It alone touches the sockets and the scheduler. Signals reach only the main thread, so Ctrl-C can
never leave half a message or half a decision behind.
"""

import collections
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

import zmq

from ..protocol.errors import FleetError
from ..protocol.memory import Arena
from .dispatch import Dispatcher
from .parts import Store
from .records import Records
from .spares import Spares
from .transport import Transport
from .trip import Trip

_TICK_SECONDS = 0.1


class Engine:
    inline = False

    def __init__(self, transport: Callable[[zmq.Poller], Transport], arena: Arena | None) -> None:
        self._dropped: collections.deque[int] = collections.deque()
        self.store = Store(arena, self._dropped.append)
        self.records = Records()
        self._spares = Spares()
        self._poller = zmq.Poller()
        self._transport = transport(self._poller)
        self._dispatcher = Dispatcher(self._transport, self.store, self.records)
        self._inbox: collections.deque[Trip] = collections.deque()
        self._ending: FleetError | None = None
        # Files, not bare descriptors: a late write must fail, not reach a number's next owner.
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self._woken, self._waker = open(reading, "rb", 0), open(writing, "wb", 0)  # noqa: SIM115
        self._poller.register(reading, zmq.POLLIN)
        self._stager = ThreadPoolExecutor(1, "lossfleet-staging")
        self._thread = threading.Thread(target=self._run, name="lossfleet", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        return self._dispatcher.workers

    def start(self, trip: Trip, wait_for_device: bool) -> None:
        trip.replies.spares = self._spares
        if trip.in_transit and not wait_for_device:
            self._stager.submit(self._start_late, trip)
            return
        trip.prepare(self.store)
        self._post(trip)

    def cancel(self, trip: Trip) -> None:
        if not trip.done and trip.settle(CancelledError()):
            self._post(trip)

    def close(self) -> None:
        self._ending = self._ending or FleetError("the fleet was closed before the call had ended.")
        self._wake()
        self._stager.shutdown(wait=False)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start_late(self, trip: Trip) -> None:
        try:
            self.start(trip, wait_for_device=True)
        except Exception as error:
            trip.settle(error)

    def _post(self, trip: Trip) -> None:
        self._inbox.append(trip)
        self._wake()
        if self._ending:
            trip.settle(self._ending)

    def _wake(self) -> None:
        with contextlib.suppress(ValueError, OSError):
            self._waker.write(b".")

    def _run(self) -> None:
        dispatcher = self._dispatcher
        try:
            next_tick = 0.0
            while not self._ending:
                readable = dict(self._poller.poll(int(1000 * _TICK_SECONDS)))
                if self._woken.fileno() in readable:
                    self._woken.read(4096)
                if self._dropped:
                    dispatcher.forget([self._dropped.popleft() for _ in range(len(self._dropped))])
                while self._inbox:
                    dispatcher.take(self._inbox.popleft())
                dispatcher.handle(self._transport.events(readable))
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + _TICK_SECONDS
                    dispatcher.tick(now)
                    self._spares.trim(now)
        except Exception as error:
            self._ending = FleetError(f"the fleet stopped after an internal error: {error!r}")
            self._ending.__cause__ = error
        finally:
            while self._inbox:
                self._inbox.popleft().settle(self._ending)
            dispatcher.close(self._ending)
            self._spares.trim(math.inf)
            self._woken.close()
            self._waker.close()
