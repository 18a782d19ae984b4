"""How long a function's samples take on one node.

The trainer keeps a `Cost` for each node and sends it with each chunk. A `Timing` comes back.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

# How many of the earlier samples an estimate rests on.
_MEMORY = 48
# Evening out fewer seconds than this costs more in tickets than it gains.
WORTH_A_TICKET = 0.001


class Timing(NamedTuple):
    """How many units of a group or a chunk have run, and how long they took."""

    ran: int = 0
    seconds: float = 0.0  # the sum of their times
    squares: float = 0.0  # the sum of the squares of their times


@dataclass(slots=True)
class Cost:
    """The running times of recent samples, in which older ones weigh less."""

    weight: float = 0.0  # how many samples it stands for; 0 if nothing is known
    seconds: float = 0.0  # the sum of their times
    squares: float = 0.0  # and of the squares of those
    # Timed on workers that ran the function for the first time, and perhaps compiled it.
    provisional: bool = True

    @property
    def mean(self) -> float:
        return self.seconds / self.weight

    @property
    def spread(self) -> float:
        """The standard deviation over the mean."""
        return math.sqrt(max(0.0, self.squares / self.weight / self.mean**2 - 1))

    @property
    def slow_sample(self) -> float:
        """The time of a typical slow sample: the mean, with each weighed by its own time."""
        return self.squares / self.seconds

    def varies_by(self, seconds: float) -> bool:
        """Whether the samples' standard deviation is more than that."""
        return self.squares / self.weight - self.mean**2 > seconds**2

    def observe(self, timing: Timing, first_run: bool) -> None:
        """Adds new samples. `first_run`: nothing was known when they were handed out."""
        count, seconds, squares = timing
        if count <= 0 or not 1e-9 < seconds < 1e9 or (first_run and not self.provisional):
            return
        kept = min(1.0, _MEMORY / self.weight) if self.weight else 0.0
        if self.provisional and not first_run:
            kept, self.provisional = 0.0, False
        self.weight = self.weight * kept + count
        self.seconds = self.seconds * kept + seconds
        self.squares = self.squares * kept + min(seconds**2, squares)
