"""A worker's process: it reads a ticket, has it evaluated, and reports."""

import contextlib
import faulthandler
import functools
import importlib
import io
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Callable
from multiprocessing import shared_memory

import torch

from ...protocol import seeding
from ...protocol.errors import FleetError
from ...protocol.machine import system
from ...protocol.machine.memory import NODE, TRAINER, Machine, SharedFile
from ...protocol.tickets import READY, REPORT, Board, Dismissed, Ticket, WorkerReport
from ..evaluate.evaluator import Evaluator
from ..evaluate.loading.process import Process
from .orders import Fork, Setup
from .scratch_folders import ScratchFolders

# A scheduler signals a job's processes one after another.
_SAME_SIGNAL_SECONDS = 0.5


def prepare(setup: Setup) -> Callable[[Fork], None]:
    """Does what all workers need, before they are forked. Returns what each of them then runs."""
    # Made first, so that it sees the settings that a preloaded module makes, and keeps them.
    process = Process(setup.options.only, inline=False)
    for name in setup.options.preload:
        _preload(name)
    process.settings.slow_imports.clear()
    # Every worker would otherwise print again what the imports have printed.
    _flush()
    return functools.partial(_work, setup, process)


def _preload(name: str) -> None:
    threads = set(threading.enumerate())
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise FleetError(
            f"the module {name!r} cannot be preloaded: {type(error).__name__}: {error}"
        ) from None
    if started := set(threading.enumerate()) - threads:
        raise FleetError(
            f"the module {name!r} cannot be preloaded: importing it starts the thread "
            f"{started.pop().name!r}, which a forked worker would lack. Leave it out of preload; "
            "each worker then imports it."
        )


def _work(setup: Setup, process: Process, fork: Fork) -> None:
    def dismiss(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise Dismissed

    if sys.stderr:
        # The trainer learns the signal, but only the worker can show the line.
        faulthandler.enable(all_threads=False)
    torch.set_num_threads(setup.options.threads)
    seeding.seed_from_system()
    _leave_shared_memory_linked()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    trainer = None if setup.trainer_memory is None else SharedFile(setup.trainer_memory, TRAINER)
    memory = Machine(SharedFile(setup.memory, NODE), trainer)
    board = Board(memory.window(fork.board, Board.SIZE))
    _handle_termination(board)
    ScratchFolders(memory.window(fork.scratch_folders, ScratchFolders.SIZE)).list_new_folders()
    mailbox = open(fork.mailbox, "wb")  # noqa: SIM115
    evaluator = Evaluator(fork.worker, memory, board, mailbox, process, setup.tape_folder)
    with contextlib.suppress(Dismissed):
        signal.signal(signal.SIGHUP, dismiss)
        _serve(setup, fork, evaluator)
    evaluator.close()
    _flush()


def _serve(setup: Setup, fork: Fork, evaluator: Evaluator) -> None:
    # A ticket is one atomic write, and the next comes only after its report.
    wait = functools.partial(os.read, fork.tickets, 512)
    next_ticket = system.on_own_core(wait, fork.seat, setup.options.size)
    system.wake_gently()
    os.write(setup.reports, REPORT.pack(*WorkerReport(READY, fork.worker)))
    while data := next_ticket():
        report = evaluator.run(Ticket.unpack(data))
        _flush()
        os.write(setup.reports, REPORT.pack(*report))


def _leave_shared_memory_linked() -> None:
    """A `SharedMemory` block outlives the worker that opened it, as it does a Pool's worker.

    Python would start a tracker for this process, which unlinks all such blocks when it exits.
    """

    def ignore(name: str, kind: str) -> None:
        pass

    vars(shared_memory)["resource_tracker"] = types.SimpleNamespace(
        register=ignore, unregister=ignore
    )


def _handle_termination(board: Board) -> None:
    """SIGTERM to the whole node drains it. To this worker alone, it is a death like any other."""

    excused = 0.0

    def on_signal(*_: object) -> None:
        # Each of the node's signals excuses one, however long native code has delayed this handler.
        nonlocal excused
        deadline = time.monotonic() + _SAME_SIGNAL_SECONDS
        while board.terminated == excused:
            if time.monotonic() > deadline:
                restore()
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.01)
        excused = board.terminated

    def restore() -> None:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, on_signal)
    os.register_at_fork(after_in_child=restore)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (OSError, ValueError, AttributeError):
            pass
    # What a solver prints from C would otherwise be lost in its buffer.
    system.libc.fflush(None)
