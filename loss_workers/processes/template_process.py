"""The node's end of its template: starting it, giving it orders, and ending it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import zmq

from ...protocol.errors import FleetError
from ...protocol.machine import environment
from ...protocol.machine.stops import StopWatch
from . import orders
from .orders import FAREWELL_SECONDS, Fork, Kill, Setup

# The user's own folders come first on their path, so nothing is imported before it is in place.
_BOOT = (
    "import json, sys; sys.path[:], setup = json.loads(sys.argv[1]); "
    "from lossfleet.loss_workers.processes.template import main; main(setup)"
)


class TemplateProcess:
    """A running template. Its channel becomes readable only when it has failed or died."""

    def __init__(self, poller: zmq.Poller, setup: Setup) -> None:
        self._channel, theirs = socket.socketpair()
        setup = setup._replace(orders=theirs.fileno())
        path = [os.fspath(entry) for entry in sys.path]
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, json.dumps([path, setup])],
                    stdin=subprocess.DEVNULL,
                    env=environment.for_workers(setup.options.threads),
                    pass_fds=setup.descriptors,
                    # Ctrl-C is not for it. A session would also be a scheduling group of its own.
                    process_group=0,
                )
        except OSError as error:
            self._channel.close()
            raise FleetError(f"workers cannot start: {error}") from None
        self.descriptor = self._channel.fileno()
        self.stop_watch = StopWatch(self._process.pid)
        self._poller = poller
        poller.register(self.descriptor, zmq.POLLIN)

    def order(self, order: Fork | Kill) -> None:
        # If the template is gone, its channel shows that.
        with contextlib.suppress(OSError):
            orders.send(self._channel, order)

    def kill(self) -> None:
        self._process.kill()

    def last_words(self) -> str:
        """Why it failed, if it lived to say so."""
        try:
            return self._channel.recv(4096).decode(errors="replace")
        except OSError:
            return ""

    def end(self, worker_pids: list[int]) -> int:
        """Returns its exit code. None of those workers runs after this."""
        if self._channel.fileno() >= 0:
            self._poller.unregister(self.descriptor)
            self._channel.close()
        try:
            # With no worker yet it is still importing, and has nothing to put away.
            code = self._process.wait(FAREWELL_SECONDS + 2 if worker_pids else 0.05)
        except subprocess.TimeoutExpired:
            self._process.kill()
            code = self._process.wait()
        if code:
            for pid in worker_pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
        return code
