"""Decides, from what the workers report, whether a loss or layer goes on running in groups."""

from dataclasses import dataclass, replace

from ...protocol.work import GROUP_BYTES, Tally

_FIRST_SIZE = 32  # of a group, while its memory and time are unknown
_LARGEST = 4096
_LONGEST = 4.0  # seconds; it bounds the work that a death wastes, and the wait of another call


@dataclass(frozen=True)
class Vectorizing:
    """`cause` says why the calls have stopped trying."""

    program: int | None = None  # the one that all this was learnt from
    size: int = _FIRST_SIZE
    compared: frozenset[bool] = frozenset()  # with samples alone: without gradients, and with
    lead: float = 0.0  # of the samples that ran together over the rest; earlier calls count less
    cause: str = ""
    refusals: int = 0  # of the losses or layers before this one, in a row

    def handed_to(self, program: int | None) -> "Vectorizing":
        """A new loss may get other data, so it tries again; but not one built at every step."""
        if program != self.program:
            return Vectorizing(program)
        if self.cause and self.refusals < 2:
            return Vectorizing(program, refusals=self.refusals + 1)
        return self if self.cause else replace(self, lead=0.0, refusals=0)

    def after(
        self,
        tallies: list[Tally],
        compared: set[bool],
        timeout: float | None,
        loss: str,
        failed: int,
    ) -> "Vectorizing":
        """`loss` says what took a worker down, if anything did. `failed` counts skipped samples."""
        size, cause = self.size, self.cause
        together, alone = (
            sum(each.together for each in tallies),
            sum(each.alone for each in tallies),
        )
        if together:
            longest = min(_LONGEST, (timeout or 2 * _LONGEST) / 2)
            # Time only stops the growth: a smaller group of a sequential loss is hardly quicker.
            by_time = max(size, longest / max(1e-9, *(each.seconds for each in tallies)))
            by_memory = GROUP_BYTES / max(1, *(each.bytes for each in tallies))
            size = max(2, int(min(by_time, by_memory, _LARGEST)))
        if loss and (size := min(size, self.size) // 4) < 2:
            cause = cause or f"their groups were lost again and again: {loss}"
        lead = self.lead / 2 + together - max(0, alone - failed)
        if tallies:
            worst = max(tallies, key=lambda each: (each.differs, each.alone))
            cause = cause or (worst.cause if worst.differs or lead < 0 else "")
        compared = compared if together else set()
        return replace(
            self, size=max(2, size), compared=self.compared | compared, lead=lead, cause=cause
        )
