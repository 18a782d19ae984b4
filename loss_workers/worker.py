"""A worker's loop: take a chunk from its owner, evaluate it, reply."""

import contextlib
import faulthandler
import io
import os
import signal
import sys
import time

import torch
import zmq

from ..protocol import messages, seeding, sockets, system
from ..protocol.crew import Orders
from ..protocol.errors import ProtocolError
from ..protocol.memory import SharedFile
from ..protocol.messages import Chunk, Done, Drop, Ready, Refused
from .board import Board, Dismissed
from .evaluate import evaluate
from .session import Sessions


def work(orders: Orders, worker: int, board: Board) -> None:
    def dismiss(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise Dismissed

    if sys.stderr:
        # The trainer learns the signal, but only the worker can show the line.
        faulthandler.enable(all_threads=False)
    torch.set_num_threads(orders.threads)
    seeding.seed(int.from_bytes(os.urandom(8)), 0, 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    memory = None if orders.memory is None else SharedFile(orders.memory)
    sessions = Sessions(memory, only=orders.only)
    with contextlib.suppress(Dismissed):
        signal.signal(signal.SIGHUP, dismiss)
        _serve(orders, worker, board, sessions)
    sessions.close()
    _flush()


def _serve(orders: Orders, worker: int, board: Board, sessions: Sessions) -> None:
    socket = sockets.open_socket(zmq.Context(), zmq.DEALER, b"w%d" % worker)
    socket.connect(orders.address)
    system.wake_gently()
    sockets.send(socket, Ready(worker))
    board.report_ready()
    while True:
        with system.waiting_at(board.seat, orders.workers):
            frames = sockets.receive(socket)
        try:
            message = messages.decode(frames)
        except ProtocolError as error:
            sockets.send(socket, Refused(str(error)))
            continue
        if isinstance(message, Drop):
            sessions.drop(message.session, message.parts)
        elif isinstance(message, Chunk):
            board.take(message.id)
            began = time.perf_counter()
            samples, body = evaluate(sessions.receive(message), message, board)
            _flush()
            sockets.send(
                socket, Done(message.id, worker, samples, time.perf_counter() - began, body)
            )
            board.finish()
            del body
        del message, frames


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    # What a solver prints from C would otherwise be lost in its buffer.
    system.libc.fflush(None)
