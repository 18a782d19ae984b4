"""Why a run has no tape or a replay stopped, and the line of the user's code that is the cause."""

import sys
from dataclasses import dataclass
from types import FrameType

_NOT_THE_USERS = {__name__.partition(".")[0], "torch", "numpy", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Obstacle:
    """Something that fn does. `cause` is a clause whose subject is fn; `file` may be empty."""

    cause: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f" ({self.file}, line {self.line})" if self.file else ""
        return f"fn {self.cause}{place}"


class CannotRecord(Exception):
    """The run can have no tape. The text is the cause. This never reaches fn."""


class NoRule(Exception):
    """Scalar instructions do not suit this operation, so the tape calls torch for it."""


def obstacle_here(cause: str, outermost: FrameType | None) -> Obstacle:
    """Blames the innermost line of the user's code that is running, out to `outermost`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if package_of(frame) not in _NOT_THE_USERS:
            return Obstacle(cause, frame.f_code.co_filename, frame.f_lineno)
        frame = None if frame is outermost else frame.f_back
    return Obstacle(cause)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
