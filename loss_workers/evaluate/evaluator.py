"""Takes a ticket, runs its group, and makes the report. `fn`'s failures are among the results."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, BinaryIO

from ...protocol import work
from ...protocol.cost import Timing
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
    ChunkBody,
    Manifest,
    Ticket,
    WorkerReport,
)
from ...protocol.torch_internals import spy_on_autograd
from ...protocol.work import CaughtWarning, FailureRecord
from .chunk import OpenChunk
from .gradients.observer import OBSERVER
from .loading.process import Process
from .loading.session import Session
from .logs import Logs
from .loop import SampleLoop
from .tracebacks import explain, type_name, with_versions
from .writer import Mailbox, Writer

if TYPE_CHECKING:
    from .compile.known import KnownKeys

_MOST_WARNINGS = 100
_NO_TIME = Timing()


class Evaluator:
    """A worker without its pipes. With `workers=0` it runs in the trainer."""

    def __init__(
        self,
        worker: int,
        memory: Machine,
        board: Board,
        file: BinaryIO,
        process: Process,
        tape_folder: str,
    ) -> None:
        self._worker, self._memory, self._board, self._process = worker, memory, board, process
        self._mailbox = Mailbox(file)
        self._sessions: dict[int, Session] = {}
        self._loops: dict[tuple[int, int], SampleLoop] = {}  # by trainer and plan
        self._tape_folder = tape_folder
        self._chunk = 0  # the number of the chunk that `_loop` has loaded
        self._loop: SampleLoop | None = None
        self._warnings: dict[CaughtWarning, None] = {}
        self._logs = Logs(self._sample, process.inline)
        self._event, self._failed_at = FINISHED, -1
        # The last exception, where a debugger in this process can use it.
        self.errors = collections.deque[BaseException](maxlen=int(process.inline))
        if not process.inline:
            self._intercept()

    def run(self, ticket: Ticket) -> WorkerReport:
        self._board.take(ticket.number)
        self._event, self._failed_at, timing = FINISHED, -1, _NO_TIME
        drops = _by_trainer(ticket.drops) if ticket.drops else None
        if drops and self._must_close(drops):
            # Closing a `per_worker` object may take long, so another worker gets the group.
            self._board.begin(CLOSING, 0.0)
            self._event = RETURNED
        elif ticket.manifest_size and self._process.inline:
            # The trainer's own process has its logging and its torch back after each ticket.
            with self._intercept():
                timing = self._run_group(ticket)
        elif ticket.manifest_size:
            timing = self._run_group(ticket)
        if drops:
            # After the group, whose loading has put the new weights in the old ones' place.
            self._drop(drops)
        ran, seconds, squares = timing
        recorded = self._mailbox.seal()
        return WorkerReport(
            self._event,
            self._worker,
            ticket.number,
            ran,
            recorded,
            self._failed_at,
            seconds,
            squares,
        )

    def close(self) -> None:
        self._loop = None
        self._loops.clear()
        for session in self._sessions.values():
            for handle in list(session.handles.values()):
                handle.close()
        self._sessions.clear()
        self._process.deactivate()

    @functools.cached_property
    def _tapes(self) -> "KnownKeys":
        from .compile.known import KnownKeys

        return KnownKeys(self._tape_folder)

    def _must_close(self, drops: dict[int, list[int]]) -> bool:
        for trainer, parts in drops.items():
            handles = session.handles if (session := self._sessions.get(trainer)) else {}
            if any(part in handles and handles[part].has_object for part in parts):
                return True
        return False

    def _drop(self, drops: dict[int, list[int]]) -> None:
        self._chunk, self._loop = 0, None
        for trainer, parts in drops.items():
            for part in parts:
                self._loops.pop((trainer, part), None)
            if session := self._sessions.get(trainer):
                session.drop(parts)
                if not session.parts.places:
                    del self._sessions[trainer]

    def _intercept(self) -> contextlib.ExitStack:
        """Sees what fn logs and does with autograd, until the result is closed."""
        undo = contextlib.ExitStack()
        undo.callback(self._logs.intercept())
        undo.callback(spy_on_autograd(OBSERVER))
        return undo

    def _run_group(self, ticket: Ticket) -> Timing:
        # Set again for each ticket, since fn may have put its own function there.
        warnings.showwarning = self._remember  # type: ignore[assignment]
        logs = self._logs
        logs.is_collecting = True
        try:
            loop = self._loop if ticket.chunk == self._chunk else self._load(ticket)
            timing = loop.run(ticket) if loop else _NO_TIME
        finally:
            logs.is_collecting = False
        if logs.counts:
            records, logs.records, logs.counts = logs.records, [], {}
            self._mailbox.write(ticket.start, {work.LOGS: records})
        if self._warnings:
            self._mailbox.write(ticket.start, {work.WARNINGS: list(self._warnings)})
            self._warnings.clear()
        if slow_imports := self._process.settings.slow_imports:
            self._mailbox.write(ticket.start, {work.SLOW_IMPORTS: slow_imports})
            slow_imports.clear()
        return timing

    def _load(self, ticket: Ticket) -> SampleLoop | None:
        self._chunk, self._loop, memory = 0, None, self._memory
        try:
            view, at = memory.find(ticket.manifest_at, ticket.manifest_size)
            manifest = Manifest.unpack(view[at : at + ticket.manifest_size].cast("q").tolist())
            if (session := self._sessions.get(manifest.trainer)) is None:
                session = self._sessions[manifest.trainer] = Session(self._process, memory)
            session.parts.places.update(manifest.part_places())
            body = ChunkBody.unpack(manifest.body)
            if (loop := self._loops.get((manifest.trainer, body.plan))) is None:
                chunk = OpenChunk(session, memory, body.plan)
                writer = Writer(chunk, memory, self._mailbox)
                tapes = self._tapes if chunk.request.compile else None
                loop = self._loops[manifest.trainer, body.plan] = SampleLoop(
                    chunk, writer, self._board, self._fail, tapes
                )
            loop.load(manifest, body)
        except BaseException as error:
            self._fail(ticket.start, error, is_fatal=True, how=UNLOADABLE)
            return None
        self._chunk, self._loop = ticket.chunk, loop
        return self._loop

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
        unit = self._board.read().doing
        return self._loop.index(unit) if self._loop and unit >= 0 else None

    def _remember(
        self, text: object, category: type[Warning], file: str, line: int, *_: object
    ) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings[CaughtWarning(_ancestry(category), str(text), file, line)] = None


def _by_trainer(drops: Iterable[int]) -> dict[int, list[int]]:
    """The ids of a ticket's dropped parts."""
    parts: dict[int, list[int]] = {}
    for drop in drops:
        trainer, part = divmod(drop, 1 << PART_BITS)
        parts.setdefault(trainer, []).append(part)
    return parts


def _ancestry(category: type[Warning]) -> str:
    return " ".join(map(class_name, category.__mro__))
