"""Nodes that Ray places and restarts. The arrays still travel over ZeroMQ."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..protocol.errors import ConnectError
from ..protocol.module_names import module_names
from ..protocol.network import addresses, keys
from ..protocol.network.addresses import Address
from .connect import reach
from .fleet import Fleet, Function
from .options import check_count

# Ray may have to start machines first.
_WAIT_SECONDS = 120.0
_SERVE = (
    "import sys; from lossfleet.protocol.machine.system import die_with_parent; "
    "die_with_parent(int(sys.argv.pop(1))); from lossfleet.loss_workers.cli import main; main()"
)


def launch_on_ray(
    nodes: int,
    workers: int,
    *,
    initializer: Function | None = None,
    preload: str | Iterable[str] = (),
) -> Fleet:
    """A fleet of new nodes on a Ray cluster, which end when it closes.

    It uses the cluster of ``ray.init()``, and calls that itself if you have not. Each node reserves
    one CPU for each of its workers, outside any placement group that the caller is in. lossfleet
    must be installed on the cluster's machines, and here with the extra ``ray``.

    Args:
        nodes: how many nodes.
        workers: workers in each node.
        initializer: as for :class:`Fleet`.
        preload: as for :class:`Fleet`.
    """
    nodes, workers = check_count("nodes", nodes, 1), check_count("workers", workers, 1)
    options = [f"--workers={workers}"]
    options += [f"--preload={name}" for name in module_names("preload", preload)]
    try:
        import ray
    except ImportError as error:
        raise ImportError(
            'launch_on_ray needs Ray: install lossfleet with the extra "ray".'
        ) from error
    with contextlib.ExitStack() as ending:
        if not ray.is_initialized():
            ray.init()
            ending.callback(ray.shutdown)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "key")
            keys.create(path)
            key, text = keys.read(path), path.read_text()
        # Left unsaid, the actors would inherit the trainer's placement group, which it fills.
        actor = ray.remote(num_cpus=workers, max_restarts=-1, scheduling_strategy="DEFAULT")
        keeper: Any = actor(_keeper())
        placed = _Placed([keeper.remote(text, options) for _ in range(nodes)], workers)
        ending.callback(placed.end)
        fleet = reach([placed], key, _WAIT_SECONDS, retries=2, initializer=initializer)
        fleet._running().at_close.append(ending.pop_all().close)
    # The rest join by themselves; waiting a little only spares the first call a slow start.
    deadline = time.monotonic() + 20
    while fleet.workers < nodes * workers and time.monotonic() < deadline:
        time.sleep(0.05)
    return fleet


def _keeper() -> type:
    """Made here so that it travels by value, and its process has no need to load torch."""
    serve, parse = _SERVE, addresses.parse

    class LossfleetNode:
        """The Ray actor that runs one `lossfleet serve` as its child."""

        def __init__(self, key: str, options: list[str]) -> None:
            self._key, self._options = key, options
            self._process: subprocess.Popen[str] | None = None

        def address(self) -> Address:
            """Starts the node if it is not running."""
            import ray

            if self._process is None or self._process.poll() is not None:
                listen = Address(ray.util.get_node_ip_address(), 0)
                with tempfile.NamedTemporaryFile("w") as file:
                    file.write(self._key)
                    file.flush()
                    options = f"--listen={listen}", f"--key-file={file.name}", *self._options
                    command = [sys.executable, "-c", serve, str(os.getpid()), "serve", *options]
                    self._process = subprocess.Popen(
                        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
                    )
                    assert self._process.stdout
                    line = ""
                    for line in self._process.stdout:
                        if line.startswith("lossfleet node listening on"):
                            break
                        print(line, end="", file=sys.stderr)
                    else:
                        code = self._process.wait()
                        raise RuntimeError(f"the node exited with code {code}. {line.strip()}")
                words = line.split()
                self._address = parse(words[words.index("on") + 1])
                # What samples print goes on to Ray's log; a full pipe would stop them.
                subprocess.Popen(["cat"], stdin=self._process.stdout)
                self._process.stdout.close()
            return self._address

        def end(self) -> None:
            if self._process:
                self._process.terminate()
                self._process.wait()

    return LossfleetNode


class _Placed:
    """Where the nodes are now. A restarted one may be anywhere."""

    def __init__(self, actors: list[Any], workers: int) -> None:
        self._actors, self._workers = actors, workers
        self._asked: dict[Any, Any] = {}
        self._known: dict[Any, Address] = {}
        self._has_started = False  # some node has
        # A look that came after `ray.shutdown()` would start a new Ray.
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return f"Ray, asked for {len(self._actors)} nodes of {self._workers} free CPUs"

    def __call__(self) -> list[Address]:
        with self._lock:
            return self._look()

    def _look(self) -> list[Address]:
        import ray

        failure = None
        for actor in self._actors if ray.is_initialized() else ():
            if actor not in self._asked:
                self._asked[actor] = actor.address.remote()
            if ray.wait([self._asked[actor]], timeout=0)[0]:
                try:
                    self._known[actor] = ray.get(self._asked.pop(actor))
                except ray.exceptions.RayError as error:
                    self._known.pop(actor, None)
                    failure = error
        self._has_started |= bool(self._known)
        if isinstance(failure, ray.exceptions.RayTaskError) and not self._has_started:
            raise ConnectError(str(failure.cause))
        if failure and not self._known:
            raise failure
        return list(self._known.values())

    def end(self) -> None:
        import ray

        with self._lock:
            actors, self._actors = self._actors, []
        if ray.is_initialized():
            ending = [actor.end.remote() for actor in actors if actor in self._known]
            ray.wait(ending, num_returns=len(ending), timeout=8)
            for actor in actors:
                ray.kill(actor)
