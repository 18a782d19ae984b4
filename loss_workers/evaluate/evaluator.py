"""Takes a ticket, runs its group, and makes the report. `fn`'s failures are among the results."""

import collections
import logging
import threading
import warnings
from typing import Any, BinaryIO

from ...protocol import work
from ...protocol.machine.memory import Machine
from ...protocol.messages import RAISED, UNLOADABLE
from ...protocol.settings import class_name
from ...protocol.tickets import (
    CLOSING,
    EXHAUSTED,
    FINISHED,
    PART_BITS,
    RETURNED,
    Board,
    Manifest,
    Report,
    Ticket,
)
from ...protocol.work import CaughtWarning, FailureRecord
from .chunk import Chunk
from .group import Groups
from .loading.process import Process
from .loading.session import Session
from .logs import Logs
from .tracebacks import explain, type_name, with_versions
from .writer import Mailbox, Writer

_MOST_WARNINGS = 100


class Evaluator:
    def __init__(
        self, worker: int, memory: Machine, board: Board, file: BinaryIO, process: Process
    ) -> None:
        self._worker, self._memory, self._board, self._process = worker, memory, board, process
        self._mailbox = Mailbox(file)
        self._sessions: dict[int, Session] = {}
        self._chunk = 0  # the one that is loaded
        self._groups: Groups | None = None
        self._warnings: dict[CaughtWarning, None] = {}
        self._logs = Logs(self._sample, process.inline)
        self._event, self._failed_at = FINISHED, -1
        # The last exception, where a debugger in this process can use it.
        self.errors = collections.deque[BaseException](maxlen=int(process.inline))

    def run(self, ticket: Ticket) -> Report:
        self._board.take(ticket.number)
        drops: dict[int, list[int]] = {}
        for drop in ticket.drops:
            drops.setdefault(drop >> PART_BITS, []).append(drop & ((1 << PART_BITS) - 1))
        self._event, self._failed_at, timing = FINISHED, -1, (0, 0.0, 0.0)
        if drops and self._must_close(drops):
            # That may take long, and the node then gives the group to another worker.
            self._board.begin(CLOSING, 0.0)
            self._event = RETURNED
        elif ticket.manifest_size:
            timing = self._run_group(ticket)
        # Only now: the new weights have taken the place of those that go.
        for trainer, parts in drops.items():
            self._chunk, self._groups = 0, None
            if session := self._sessions.get(trainer):
                session.drop(parts)
                if not session.parts.places:
                    del self._sessions[trainer]
        ran, *seconds = timing
        recorded = self._mailbox.seal()
        return Report(
            self._event, self._worker, ticket.number, ran, recorded, self._failed_at, *seconds
        )

    def close(self) -> None:
        self._groups = None
        for session in self._sessions.values():
            for handle in list(session.handles.values()):
                handle.close()
        self._sessions.clear()
        self._process.deactivate()

    def _must_close(self, drops: dict[int, list[int]]) -> bool:
        for trainer, parts in drops.items():
            handles = session.handles if (session := self._sessions.get(trainer)) else {}
            if any(part in handles and handles[part].has_object for part in parts):
                return True
        return False

    def _run_group(self, ticket: Ticket) -> tuple[int, float, float]:
        remember: Any = self._remember
        warnings.showwarning = remember
        logs, logger, timing = self._logs, logging.Logger, (0, 0.0, 0.0)
        logs.usual, logs.thread = logger.callHandlers, threading.get_ident()
        try:
            logger.callHandlers = logs.call_handlers  # type: ignore[method-assign]
            if groups := self._groups if ticket.chunk == self._chunk else self._load(ticket):
                timing = groups.run(ticket)
        finally:
            logger.callHandlers = logs.usual  # type: ignore[method-assign]
        if logs.counts:
            records, logs.records, logs.counts = logs.records, [], {}
            self._mailbox.write(ticket.start, {work.LOGS: records})
        if self._warnings:
            self._mailbox.write(ticket.start, {work.WARNINGS: list(self._warnings)})
            self._warnings.clear()
        return timing

    def _load(self, ticket: Ticket) -> Groups | None:
        self._chunk, self._groups, memory = 0, None, self._memory
        try:
            view, at = memory.find(ticket.manifest_at, ticket.manifest_size)
            manifest = Manifest.unpack(view[at : at + ticket.manifest_size].cast("q").tolist())
            if (session := self._sessions.get(manifest.trainer)) is None:
                session = self._sessions[manifest.trainer] = Session(self._process, memory)
            parts, description = manifest.parts, manifest.body[0]
            for at in range(0, len(parts), 3):
                session.parts.places[parts[at]] = parts[at + 1 : at + 3]
            if (groups := session.prepared.get(description)) is None:
                chunk = Chunk(session, memory, description)
                writer = Writer(chunk, memory, self._mailbox)
                groups = session.prepared[description] = Groups(
                    chunk, writer, self._board, self._fail
                )
            groups.load(manifest)
        except BaseException as error:
            self._fail(ticket.start, error, True, UNLOADABLE)
            return None
        self._chunk, self._groups = ticket.chunk, groups
        return self._groups

    def _fail(self, unit: int, error: BaseException, is_fatal: bool, how: str = RAISED) -> None:
        if isinstance(error, self._process.ending):
            raise error
        self.errors.append(error)
        mismatch = (ImportError, AttributeError) if how == UNLOADABLE else ImportError
        text = with_versions(error) if isinstance(error, mismatch) else explain(error)
        if how == RAISED and isinstance(error, Warning):
            how = f"{RAISED} {_ancestry(type(error))}"
        self._mailbox.write(unit, {work.FAILURE: FailureRecord(how, text, type_name(error))})
        if isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate" in text:
            self._event = EXHAUSTED
        if is_fatal:
            self._failed_at = unit

    def _sample(self) -> int | None:
        unit = self._board.read()[1]
        return self._groups.index(unit) if self._groups and unit >= 0 else None

    def _remember(self, text: Any, category: type[Warning], file: str, line: int, *_: Any) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings[CaughtWarning(_ancestry(category), str(text), file, line)] = None


def _ancestry(category: type[Warning]) -> str:
    return " ".join(map(class_name, category.__mro__))
