"""The node behind ``Fleet()``: a subprocess, reached over ipc, that shares the trainer's memory."""

import itertools
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import zmq

from ...protocol import system
from ...protocol.errors import FleetError, ProtocolError, describe_exit
from ...protocol.memory import Arena
from ...protocol.messages import Cancel, Chunk, Drop, Roster
from .link import Link
from .transport import Event, Heard, Left, Stranded

log = logging.getLogger("lossfleet")

_BOOT = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    "from lossfleet.loss_workers.node.local import main; main(*arguments)"
)
_FAREWELL_SECONDS = 8.0


class LocalTransport:
    chunk_bytes = 1 << 40

    def __init__(self, poller: zmq.Poller, workers: int, threads: int, arena: Arena) -> None:
        self.expected, self._threads, self._poller, self._arena = workers, threads, poller, arena
        self._context = zmq.Context()
        self._numbers = itertools.count(1)
        self._owners: dict[Any, Link] = {}
        self._link: Link | None = None
        self._launch()
        weakref.finalize(arena, _release_at_exit, os.getpid(), arena.descriptor)

    def events(self, readable: Collection[Any]) -> Iterator[Event]:
        for socket in readable:
            if link := self._owners.get(socket):
                try:
                    for message in link.read(socket):
                        if type(message) is Roster:
                            link.roster = message
                        yield Heard(link.number, message)
                except (ProtocolError, EOFError) as error:
                    yield from self._lose(link, str(error))

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        if self._link and self._process.poll() is not None:
            yield from self._lose(self._link, "")
        elif waiting and not self._link:
            try:
                self._launch()
            except FleetError as error:
                yield Stranded(error)

    def send(self, node: int, message: Chunk | Drop | Cancel) -> None:
        if self._link:
            self._link.send(message)

    def close(self) -> None:
        if self._link:
            self._stop(self._link, _FAREWELL_SECONDS)
        self._context.destroy(0)

    def _launch(self) -> None:
        try:
            # The path of a socket ends at about 100 bytes.
            short = len(os.fsencode(tempfile.gettempdir())) < 70
            self._folder = tempfile.mkdtemp(prefix="lossfleet-", dir=None if short else "/tmp")
            socket, memory = Path(self._folder, "node"), self._arena.descriptor
            reading, causes = os.pipe()
            os.set_blocking(reading, False)
            self._causes = open(reading, "rb", 0)  # noqa: SIM115
            arguments = str(socket), os.getpid(), memory, causes, self.expected, self._threads
            boot = json.dumps([list(map(os.fspath, sys.path)), arguments])
            with open(causes, "wb"):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, boot],
                    stdin=subprocess.DEVNULL,
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                    pass_fds=[memory, causes],
                    # Ctrl-C is not for it. A session would also be a scheduling group of its own.
                    process_group=0,
                )
        except OSError as error:
            raise FleetError(f"workers cannot start: {error}") from None
        number = next(self._numbers)
        self._link = Link(self._context, self._poller, self._owners, number, socket, self._arena)

    def _lose(self, link: Link, cause: str) -> Iterator[Event]:
        said, code = self._stop(link, 1.0)
        cause = f"the node's process ended with {describe_exit(code)}" if code else cause
        if said or not link.roster:
            yield Stranded(FleetError(said or f"workers cannot start: {cause}"))
        else:
            log.warning("restarting the workers: %s", cause)
        yield Left(link.number, cause)

    def _stop(self, link: Link, seconds: float) -> tuple[str, int]:
        """Returns why workers could not start, if that was so, and the exit code."""
        self._link = None
        self._process.send_signal(signal.SIGHUP)
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            code = self._process.wait()
        link.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        with self._causes:
            return (self._causes.read(4096) or b"").decode(errors="replace"), code


def _release_at_exit(owner: int, memory: int) -> None:
    """Not at close: a loss computed before it still reads its gradient from there."""
    if os.getpid() == owner and not threading.main_thread().is_alive():
        system.release_file(memory)
