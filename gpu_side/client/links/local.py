"""The node behind ``Fleet()``: a subprocess, reached over ipc, that shares the trainer's memory."""

import contextlib
import itertools
import json
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import zmq

from ....protocol.errors import FleetError, ProtocolError, describe_exit
from ....protocol.machine import system
from ....protocol.machine.memory import Arena
from ....protocol.machine.stops import STOPPED, STOPPED_SECONDS, StopWatch
from ....protocol.messages import Cancel, ChunkMessage, Drop, Roster
from .link import Link
from .transport import Event, Heard, Left, Stranded

log = logging.getLogger("lossfleet")

_BOOT = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    "from lossfleet.loss_workers.node.local import main; main(*arguments)"
)
_FAREWELL_SECONDS = 8.0
_QUIET_SECONDS = 30.0


class LocalTransport:
    """The node that `Fleet()` starts as a subprocess, and the ipc link to it."""

    chunk_bytes = 1 << 40

    def __init__(
        self, poller: zmq.Poller, workers: int, threads: int, preload: list[str], arena: Arena
    ) -> None:
        self.expected, self._threads, self._preload = workers, threads, preload
        self._poller, self._arena = poller, arena
        self._context = zmq.Context()
        self._numbers = itertools.count(1)
        self._owners: dict[Any, Link] = {}
        self._link: Link | None = None
        self._quiet_until = math.inf
        # If it fails, the first call tries again, and raises.
        with contextlib.suppress(FleetError):
            self._launch()
        weakref.finalize(arena, _release_at_exit, os.getpid(), arena.descriptor)

    def events(self, readable: Collection[object]) -> Iterator[Event]:
        for socket in readable:
            if link := self._owners.get(socket):
                try:
                    for message in link.read(socket):
                        if type(message) is Roster:
                            link.roster = message
                        yield Heard(link.number, message)
                except (ProtocolError, EOFError) as error:
                    yield from self._lose(link, str(error), died=isinstance(error, EOFError))

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        if self._link and self._process.poll() is not None:
            yield from self._lose(self._link, "")
        elif self._link and self._watch.seconds() >= STOPPED_SECONDS:
            self._process.kill()
            yield from self._lose(self._link, STOPPED)
        elif waiting and self._link and now > self._quiet_until and not self._link.roster:
            self._quiet_until = math.inf
            log.warning("still waiting for the node, process %d, to start", self._process.pid)
        elif waiting and not self._link:
            try:
                self._launch()
            except FleetError as error:
                yield Stranded(error)

    def send(self, node: int, message: ChunkMessage | Drop | Cancel) -> None:
        if self._link:
            self._link.send(message)

    def disconnect(self) -> None:
        if self._link:
            self._stop(_FAREWELL_SECONDS)

    def close(self) -> None:
        self.disconnect()
        self._context.destroy(0)

    def _launch(self) -> None:
        try:
            with contextlib.ExitStack() as held:
                # The path of a socket ends at about 100 bytes.
                short = len(os.fsencode(tempfile.gettempdir())) < 70
                folder = tempfile.mkdtemp(prefix="lossfleet-", dir=None if short else "/tmp")
                held.callback(_remove, socket := Path(folder, "node"))
                number = next(self._numbers)
                link = Link(self._context, self._poller, self._owners, number, socket, self._arena)
                held.callback(link.close)
                reading, causes = os.pipe()
                os.set_blocking(reading, False)
                self._causes = held.enter_context(open(reading, "rb", 0))
                with open(causes, "wb"):
                    self._process = self._spawn(socket, causes)
                self._link, self._held = link, held.pop_all()
        except OSError as error:
            raise FleetError(f"workers cannot start: {error}") from None
        self._watch = StopWatch(self._process.pid)
        self._quiet_until = time.monotonic() + _QUIET_SECONDS

    def _spawn(self, socket: Path, causes: int) -> "subprocess.Popen[bytes]":
        memory = self._arena.descriptor
        workers = self.expected, self._threads, self._preload
        arguments = str(socket), os.getpid(), memory, causes, *workers
        boot = json.dumps([list(map(os.fspath, sys.path)), arguments])
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, boot],
            stdin=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            pass_fds=[memory, causes],
            # Ctrl-C is not for it. A session would also be a scheduling group of its own.
            process_group=0,
        )

    def _lose(self, link: Link, cause: str, died: bool = True) -> Iterator[Event]:
        said, code = self._stop(1.0)
        was_stopped = cause == STOPPED
        ending = describe_exit(code) if code and not was_stopped else cause
        cause = f"the node's process was lost: {ending or 'it exited'}"
        if said or not (link.roster or was_stopped):
            yield Stranded(FleetError(said or f"workers cannot start: {cause}"))
        else:
            log.warning("restarting the workers: %s", cause)
        yield Left(link.number, cause, died)

    def _stop(self, seconds: float) -> tuple[str, int]:
        """Returns why workers could not start, if that was so, and the exit code."""
        self._link = None
        with self._held:
            for number in (signal.SIGHUP, signal.SIGCONT):
                self._process.send_signal(number)
            try:
                code = self._process.wait(seconds)
            except subprocess.TimeoutExpired:
                self._process.kill()
                code = self._process.wait()
            return (self._causes.read(4096) or b"").decode(errors="replace"), code


def _remove(socket: Path) -> None:
    """Removes the socket and its folder. Unlike `shutil.rmtree`, this needs no descriptor."""
    with contextlib.suppress(OSError):
        socket.unlink(missing_ok=True)
        socket.parent.rmdir()


def _release_at_exit(owner: int, memory: int) -> None:
    """Not at close: a loss computed before it still reads its gradient from there."""
    if os.getpid() == owner and not threading.main_thread().is_alive():
        system.release_file(memory)
