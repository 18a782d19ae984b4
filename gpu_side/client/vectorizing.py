"""Decides, from what the workers report, whether a loss or layer goes on running in groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...protocol.plans import GROUP_BYTES
from ...protocol.work import Tally

_FIRST_SIZE = 32  # of a group, while its memory and time are unknown
_LARGEST = 4096
_LONGEST = 4.0  # seconds; it bounds the work that a death wastes, and the wait of another call


def fitting_size(size: int, tallies: Sequence[Tally], timeout: float | None) -> int:
    """The most samples for a group, given how groups of up to `size` have fared."""
    if not any(tally.together for tally in tallies):
        return size
    longest = min(_LONGEST, timeout / 2) if timeout else _LONGEST
    # Time only stops the growth: a smaller group of a sequential loss is hardly quicker.
    by_time = max(size, longest / max(1e-9, *(tally.seconds for tally in tallies)))
    by_memory = GROUP_BYTES / max(1, *(tally.bytes for tally in tallies))
    return max(2, int(min(by_time, by_memory, _LARGEST)))


@dataclass(frozen=True)
class Vectorizing:
    """What the calls of one loss or layer have shown under `vectorize=True`."""

    program: int | None = None  # the one that all this was learnt from
    size: int = _FIRST_SIZE  # the most samples in a group
    # Has False once a call without gradients has been compared with samples run alone, and True
    # once a call with gradients has.
    compared: frozenset[bool] = frozenset()
    lead: float = 0.0  # of the samples that ran together over the rest; earlier calls count less
    cause: str = ""  # why the calls have stopped trying, with fn's line; empty while they try
    refusals: int = 0  # how many losses or layers of this code in a row had stopped before this one

    def handed_to(self, program: int | None) -> "Vectorizing":
        """What a new loss starts with. It may get other data, so it tries again, but only twice."""
        if program != self.program:
            return Vectorizing(program)
        if not self.cause:
            return replace(self, lead=0.0, refusals=0)
        return Vectorizing(program, refusals=self.refusals + 1) if self.refusals < 2 else self

    def after(
        self,
        tallies: list[Tally],
        compared: set[bool],
        timeout: float | None,
        last_crash: str,
        skipped: int,
    ) -> "Vectorizing":
        """Adds one request's facts. `last_crash` says what took a worker down, if anything did."""
        together = sum(tally.together for tally in tallies)
        alone = sum(tally.alone for tally in tallies)
        size, cause = fitting_size(self.size, tallies, timeout), self.cause
        if last_crash:
            size = min(size, self.size) // 4
            if size < 2:
                cause = cause or f"their groups were lost again and again: {last_crash}"
        # A sample that fails must run alone, and says nothing about the others.
        lead = self.lead / 2 + together - max(0, alone - skipped)
        if tallies and not cause:
            worst = max(tallies, key=lambda tally: (tally.differs, tally.alone))
            cause = worst.cause if worst.differs or lead < 0 else ""
        return replace(
            self,
            size=max(2, size),
            compared=self.compared | compared if together else self.compared,
            lead=lead,
            cause=cause,
        )
