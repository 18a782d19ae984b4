"""The process behind ``Fleet()``: a node for the trainer that started it, which ends with it."""

import contextlib
import logging
import os
import shutil
import signal
from pathlib import Path

import zmq

from ...protocol.errors import FleetError
from ...protocol.machine import system
from ..processes.orders import WorkerOptions
from .server import Node


def main(
    socket: str,
    trainer: int,
    memory: int,
    causes: int,
    workers: int,
    threads: int,
    preload: list[str],
) -> None:
    """`memory` and `causes` are descriptors. The second is for why workers cannot start."""
    # The trainer logs what happens here.
    logging.disable(logging.WARNING)
    # A process group in the background would otherwise be stopped for printing to a terminal.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for descriptor in (memory, causes):
        os.set_inheritable(descriptor, False)
    signals: list[int] = []
    options = WorkerOptions(workers, threads, preload=preload)
    try:
        with contextlib.closing(Node((Path(socket), memory), options)) as node:
            node.handle_signals([signal.SIGHUP], signals)
            while not signals and os.getppid() == trainer:
                node.step()
    except FleetError as error:
        os.write(causes, str(error).encode()[:4000])
    except (OSError, zmq.ZMQError) as error:
        os.write(causes, f"the node failed: {error}".encode()[:4000])
    finally:
        if os.getppid() != trainer:
            shutil.rmtree(Path(socket).parent, ignore_errors=True)
            system.release_file(memory)
