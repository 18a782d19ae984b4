"""What the three watchers of a run share: its trace, and the first reason to refuse it."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ..obstacles import CannotRecord, Obstacle, obstacle_here
from .trace import Trace

Result = TypeVar("Result")

WRITES_SHARED = "writes into a shared tensor"


class RecordingState:
    """One recording. Once it has an obstacle, nothing more is added to its trace."""

    def __init__(self, shared: Sequence[Tensor], max_bytes: int) -> None:
        self.obstacle: Obstacle | None = None
        self.trace = Trace(max_bytes, self._blame)
        self.outermost: FrameType | None = None  # The search for the user's line ends here.
        self.operation_count = 0
        self._shared = {id(tensor): tensor for tensor in shared}
        self._numpy_state: list[Any] = []

    def refuse(self, cause: str) -> None:
        self.obstacle = self.obstacle or self._blame(cause)

    def attempt(self, action: Callable[..., Result], *arguments: object) -> Result | None:
        """Does a piece of recording, unless the run is refused. No error of it reaches fn."""
        if self.obstacle is not None:
            return None
        try:
            return action(*arguments)
        except CannotRecord as refusal:
            self.refuse(str(refusal))
        except Exception as error:
            self.refuse(f"does something that cannot be recorded ({error!r:.200})")
        return None

    def refuse_if_shared(self, changed: Tensor) -> None:
        """For a change of a tensor's shape or memory, which its storage does not show."""
        if id(changed) in self._shared:
            self.refuse(WRITES_SHARED)

    def note_numpy_state(self) -> None:
        self._numpy_state = _numpy_state()

    def refuse_if_numpy_drew(self) -> None:
        """NumPy's draws are calls that no watcher sees, so only their effect can be found."""
        if _numpy_state() != self._numpy_state:
            self.refuse("draws from NumPy's generator")

    def _blame(self, cause: str) -> Obstacle:
        return obstacle_here(cause, self.outermost)


def _numpy_state() -> list[Any]:
    """The state of NumPy's global generator, in a form that can be compared."""
    state = np.random.get_state(legacy=False)
    parts = [*state["state"].values(), state.get("has_gauss")]
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in parts]
