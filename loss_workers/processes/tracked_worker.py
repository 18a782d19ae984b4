"""What a node knows of one worker's process, and when it gives up on that worker."""

from dataclasses import dataclass
from typing import NamedTuple

from ...protocol.machine.stops import STOPPED, STOPPED_SECONDS
from ...protocol.messages import CRASH, GONE, TIMEOUT
from ...protocol.tickets import CLOSING, LOADING, Board
from .scratch_folders import ScratchFolders

# A sample of a cancelled chunk gets this long to end, which saves its worker's warm state.
_CANCEL_SECONDS = 0.3
# A `per_worker` object that takes longer to close goes on with that, beside a new worker.
_CLOSING_SECONDS = 0.5
_LONGEST_CLOSING_SECONDS = 600.0


class WorkerLost(NamedTuple):
    """The news that a worker takes no more tickets, and touches no chunk."""

    worker: int
    doing: int | None  # as on its board; None if it had not begun its ticket
    fault: str  # CRASH, TIMEOUT or GONE
    cause: str
    limit: float = 0.0  # the seconds that it was allowed for what it was doing
    dead: bool = True  # if not, it still maps its parts, and a second WorkerLost follows


@dataclass(eq=False, slots=True)
class TrackedWorker:
    """One worker's process, from the order to fork it until the news of its death."""

    id: int
    seat: int  # its place among the node's workers, which its replacement takes
    board: Board
    scratch_folders: ScratchFolders
    ticket_pipe: int
    mailbox: int  # the file that it writes records to

    pid: int = 0
    ready: bool = False
    retired: bool = False  # it has been replaced, and is left to exit by itself
    ticket: int = 0  # the number of the one that it holds, or 0
    verdict: WorkerLost | None = None  # why the node has ordered it killed

    # The seconds count only while the node is awake, so a suspended job loses no worker.
    step: int = -1  # as on its board at the last look
    seconds_in_step: float = 0.0
    seconds_cancelled: float | None = None
    seconds_stopped: float | None = None

    @property
    def needs_watching(self) -> bool:
        is_idle = not (self.ticket or self.retired) and self.seconds_stopped is None
        return not (is_idle or self.verdict)

    def lost(self, fault: str, cause: str) -> WorkerLost:
        """The news of its loss, with what its board says that it was doing."""
        state = self.board.read()
        has_begun = self.ticket == state.ticket != 0 and state.doing != CLOSING
        return WorkerLost(self.id, state.doing if has_begun else None, fault, cause, state.limit)

    def judge(self, seconds: float) -> WorkerLost | None:
        """Counts the time since the last look. Returns why the worker must go, if it must.

        A worker that the news calls `dead` is to be killed, and any other to be retired.
        """
        state = self.board.read()
        holds_ticket = state.ticket == self.ticket
        self._count(seconds, state.step, holds_ticket)
        if (self.seconds_stopped or 0) >= STOPPED_SECONDS:
            return self.lost(CRASH, STOPPED)
        if self.retired:
            if self.seconds_in_step > _LONGEST_CLOSING_SECONDS:
                return self.lost(GONE, "a per_worker object never closed")
        elif state.doing == CLOSING and holds_ticket:
            if self.seconds_in_step > _CLOSING_SECONDS:
                return self.retirement("a per_worker object is slow to close")
        elif 0 < state.limit < self.seconds_in_step:
            is_loading = state.doing == LOADING
            cause = "loading outlasted its limit" if is_loading else "a sample timed out"
            return WorkerLost(self.id, state.doing, TIMEOUT, cause, state.limit)
        elif self.ticket and (self.seconds_cancelled or 0) > _CANCEL_SECONDS:
            return self.lost(GONE, "it was busy with a cancelled call")
        return None

    def retirement(self, cause: str) -> WorkerLost:
        return WorkerLost(self.id, None, GONE, cause, dead=False)

    def _count(self, seconds: float, step: int, holds_ticket: bool) -> None:
        if step != self.step or not (holds_ticket or self.retired):
            self.step, self.seconds_in_step = step, 0.0
        elif self.seconds_stopped is None:
            self.seconds_in_step += seconds
        if self.seconds_cancelled is not None:
            self.seconds_cancelled += seconds
        if self.seconds_stopped is not None:
            self.seconds_stopped += seconds
