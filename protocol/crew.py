"""A machine's workers as their owner sees them: a local trainer, or a node that serves.

The owner talks to each worker over a socket in a private folder. It starts a supervisor, which
forks the workers, replaces them and says how each one died; and it replaces the supervisor.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from typing import Any

import zmq

from . import messages, sockets
from .errors import ProtocolError
from .messages import (
    GONE,
    NO_SAMPLE,
    Cancel,
    Done,
    Fatal,
    Forked,
    Kill,
    Lost,
    Message,
    Ready,
    Refused,
)

log = logging.getLogger("lossfleet")

# How long workers get to close their `per_worker` objects.
FAREWELL_SECONDS = 3.0

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
# glibc otherwise returns each large tensor to the kernel, and every sample pays for fresh pages.
_KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# The user's own folders come first on their path, so nothing is imported before it is in place.
_BOOT = (
    "import json, sys; orders = json.loads(sys.argv[1]); sys.path[:] = orders['path']; "
    "from lossfleet.loss_workers.supervisor import main; main(orders)"
)


@dataclass(frozen=True)
class Orders:
    """What a supervisor is started with. `channel` and `memory` are inherited descriptors."""

    workers: int
    threads: int
    folder: str
    owner: int
    first_id: int
    channel: int
    memory: int | None
    only: list[str] | None
    path: list[str]

    @property
    def address(self) -> str:
        return _address(self.folder)


def _socket_path(folder: str) -> str:
    return f"{folder}/s"


def _address(folder: str) -> str:
    return f"ipc://{_socket_path(folder)}"


def describe_exit(code: int) -> str:
    """`code` as `subprocess` gives it."""
    if code >= 0:
        return f"exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if -code == signal.SIGKILL:
        return f"{name}, which often means that the machine ran out of memory"
    return name


def write(channel: Connection, message: Message) -> None:
    """Tells the other end of a supervisor's channel. If that is gone, a read will show it."""
    with contextlib.suppress(OSError):
        channel.send_bytes(bytes(messages.encode(message)[0]))


class Crew:
    def __init__(
        self,
        context: sockets.Context,
        poller: zmq.Poller,
        workers: int,
        threads: int,
        memory: int | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        self.ready: set[int] = set()
        self._poller, self._workers, self._threads = poller, workers, threads
        self._memory, self._only = memory, None if only is None else list(only)
        # The path of a socket ends at about 100 bytes.
        short = len(os.fsencode(tempfile.gettempdir())) < 70
        self._folder = tempfile.mkdtemp(prefix="lossfleet-", dir=None if short else "/tmp")
        self._socket = sockets.open_socket(context, zmq.ROUTER)
        self._socket.backlog = 4096
        self._socket.bind(_address(self._folder))
        poller.register(self._socket, zmq.POLLIN)
        self._pids: dict[int, int] = {}
        self._stillborn: set[int] = set()
        self._generation = 0
        self._early_deaths = 0
        self._supervisor: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._failed_launch: OSError | None = None
        try:
            self._launch()
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        """Starts the supervisor, unless it runs. If it cannot, a Fatal follows."""
        try:
            if not self._supervisor:
                self._launch()
        except OSError as error:
            self._failed_launch = error

    def _launch(self) -> None:
        self._generation += 1
        ours, theirs = socket.socketpair()
        orders = Orders(
            self._workers,
            self._threads,
            self._folder,
            os.getpid(),
            self._generation << 32,
            theirs.fileno(),
            self._memory,
            self._only,
            [os.fspath(entry) for entry in sys.path],
        )
        threads = dict.fromkeys(_THREAD_VARIABLES, str(self._threads))
        with ours, theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps(asdict(orders))],
                stdin=subprocess.DEVNULL,
                env={**_KEEP_HEAP, **os.environ, **threads, "CUDA_VISIBLE_DEVICES": ""},
                pass_fds=[fd for fd in (orders.channel, self._memory) if fd is not None],
                # Ctrl-C is for the owner alone.
                start_new_session=True,
            )
            channel = Connection(ours.detach())
        self._poller.register(channel.fileno(), zmq.POLLIN)
        self._supervisor = process, channel

    def send(self, worker: int, message: Message) -> None:
        """If the message cannot arrive, a Lost for the worker follows."""
        if not sockets.send(self._socket, message, b"w%d" % worker):
            self._tell(Kill(worker))

    def cancel(self, worker: int, chunk: int) -> None:
        self._tell(Cancel(chunk, worker))

    def events(self, readable: Collection[Any]) -> Iterator[Ready | Done | Lost | Fatal]:
        """Each worker gives Ready, any number of Done, then Lost. After Fatal, none is left."""
        if self._socket in readable:
            yield from self._from_workers()
        if self._supervisor and self._supervisor[1].fileno() in readable:
            yield from self._from_supervisor(self._supervisor[1])
        if error := self._failed_launch:
            self._failed_launch = None
            yield Fatal(f"workers cannot start: {error}")

    def close(self) -> None:
        self._end_supervisor()
        self._socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _tell(self, message: Message) -> None:
        if self._supervisor:
            write(self._supervisor[1], message)

    def _from_workers(self) -> Iterator[Ready | Done]:
        for sender, *frames in sockets.waiting(self._socket):
            try:
                message = messages.decode(frames)
                if isinstance(message, Refused):
                    raise ProtocolError(message.cause)
            except ProtocolError as error:
                cause = f"a message to or from a worker was refused: {error}"
                log.warning("%s", cause)
                # It may have been the reply that a chunk waits for.
                if (name := sender.bytes[1:]).isdigit():
                    self._tell(Kill(int(name), cause))
                continue
            if isinstance(message, Done) and message.worker in self.ready:
                yield message
            elif isinstance(message, Ready) and self._is_new(message.worker):
                self._early_deaths = 0
                self.ready.add(message.worker)
                yield message

    def _is_new(self, worker: int) -> bool:
        """The news of a worker's death comes another way, and may have come first."""
        known = worker in self.ready or worker in self._stillborn
        return worker >> 32 == self._generation and not known

    def _from_supervisor(self, channel: Connection) -> Iterator[Lost | Fatal]:
        try:
            message = messages.decode([channel.recv_bytes()])
        except (EOFError, OSError):
            yield from self._replace_supervisor(None)
            return
        except ProtocolError as error:
            message = Fatal(f"{error}; was lossfleet upgraded while this process ran?")
        if isinstance(message, Forked):
            self._pids[message.worker] = message.pid
            self._mend_socket()
        elif isinstance(message, Fatal):
            yield from self._replace_supervisor(message.cause)
        elif isinstance(message, Lost):
            self._pids.pop(message.worker, None)
            if message.worker in self.ready:
                self.ready.remove(message.worker)
                yield message
            else:
                self._stillborn.add(message.worker)

    def _mend_socket(self) -> None:
        """Cleaners of /tmp remove old files, and a new worker would then knock for ever."""
        if not os.path.exists(_socket_path(self._folder)):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            if os.lstat(self._folder).st_uid != os.geteuid():
                raise PermissionError(f"another user has taken the folder {self._folder}")
            self._socket.bind(_address(self._folder))

    def _replace_supervisor(self, fatal: str | None) -> Iterator[Lost | Fatal]:
        cause = f"its node ended with {describe_exit(self._end_supervisor())}"
        self._generation += 1
        while self.ready:
            yield Lost(0, self.ready.pop(), NO_SAMPLE, GONE, cause)
        self._early_deaths += 1
        if fatal or self._early_deaths > 2:
            self._early_deaths = 0
            yield Fatal(f"workers cannot start: {fatal or cause}")
        else:
            log.warning("restarting the workers: %s", cause)
            self.start()

    def _end_supervisor(self) -> int:
        if not self._supervisor:
            return 0
        process, channel = self._supervisor
        self._supervisor = None
        self._poller.unregister(channel.fileno())
        # Closing would not do: a child that the owner forked may hold this end open.
        with socket.socket(fileno=os.dup(channel.fileno())) as end, contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_WR)
        try:
            # With no worker yet it is still importing, and has nothing to put away.
            code = process.wait(FAREWELL_SECONDS + 2 if self._pids or channel.poll() else 0)
        except subprocess.TimeoutExpired:
            process.kill()
            code = process.wait()
        channel.close()
        if code != 0:
            for pid in self._pids.values():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
        self._pids.clear()
        self._stillborn.clear()
        return code
