"""A TCP relay on loopback that delays bytes, as a long link does, without limiting their rate."""

import contextlib
import queue
import socket
import threading
import time

PATIENCE = 120.0  # seconds of silence after which a listener or a connection ends
CONNECTIONS = 64  # that one listener accepts


class Relay(contextlib.ExitStack):
    """Adds half of ``round_trip`` seconds in each direction."""

    def __init__(self, round_trip: float) -> None:
        super().__init__()
        self._delay = round_trip / 2

    def forward(self, port: int) -> int:
        """Open a loopback port that leads to another loopback port, and return its number."""
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(PATIENCE)
        threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()
        return listener.getsockname()[1]

    def _accept(self, listener: socket.socket, port: int) -> None:
        with contextlib.suppress(OSError):
            for _ in range(CONNECTIONS):
                near = self.enter_context(listener.accept()[0])
                far = self.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
                for source, sink in ((near, far), (far, near)):
                    source.settimeout(PATIENCE)
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                    for pump, end in ((self._read, source), (self._write, sink)):
                        threading.Thread(target=pump, args=(end, line), daemon=True).start()

    def _read(self, source: socket.socket, line: queue.SimpleQueue) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                line.put((time.monotonic() + self._delay, data))
        line.put((0.0, b""))

    def _write(self, sink: socket.socket, line: queue.SimpleQueue) -> None:
        with contextlib.suppress(OSError):
            for due, data in iter(line.get, (0.0, b"")):
                time.sleep(max(0.0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
