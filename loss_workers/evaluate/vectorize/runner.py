"""Runs those of a ticket's samples that can run together, and leaves the rest to the loop."""

import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ....protocol import work
from ....protocol.plans import COMPARE
from ....protocol.torch_internals import load_vmap_decompositions
from ..steps import Steps
from .attempt import Attempt
from .signals import CannotVectorize, ResultsDiffer, SamplesDisagree, Signal, TooLarge
from .stacked import UNLIKE, StackedSamples


class Candidate(NamedTuple):
    """Samples that may be able to run together."""

    units: list[int]
    cause: str  # why they are apart from the ticket's other samples, if they are


@dataclass
class Progress:
    """What has become of one ticket's samples so far."""

    largest_group: int
    must_compare: bool
    left: list[int] = field(default_factory=list)  # the units that the loop must run
    causes: list[str] = field(default_factory=list)  # one for each of those that has a cause
    difference: str = ""  # set when a group has failed its comparison
    bytes: int = 0  # the most that one sample of a group took
    seconds: float = 0.0  # likewise

    def leave(self, units: list[int], cause: str) -> None:
        self.left += units
        if cause:
            self.causes += [cause] * len(units)

    def tally(self, count: int) -> work.Tally:
        return work.Tally(
            together=count - len(self.left),
            alone=len(self.causes),
            cause=self.difference or statistics.mode(self.causes or [""]),
            differs=bool(self.difference),
            bytes=self.bytes,
            seconds=self.seconds,
        )


class Vectorizer:
    """The part of a plan's loop that runs samples in groups."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._chunk = steps, steps.chunk
        load_vmap_decompositions()  # Now, because it would count against a sample's timeout.

    def run(self, units: list[int]) -> list[int]:
        """Returns the units that are left, in order. Their errors will show when they run alone."""
        progress = Progress(len(units), must_compare=self._chunk.request.vectorize == COMPARE)
        waiting = self._sort_by_likeness(units, progress)
        while waiting:
            waiting += self._run_or_split(waiting.pop(), progress)
        tally = progress.tally(len(units))
        if tally.together or tally.alone:
            self._steps.writer.note(units[0], {work.TALLY: tally})
        return sorted(progress.left)

    def _sort_by_likeness(self, units: list[int], progress: Progress) -> list[Candidate]:
        """A derivative keeps the groups of its forward pass, whose graphs it needs."""
        chunk, kept = self._chunk, self._chunk.graphs
        alike: dict[Hashable, list[int]] = {}
        for unit in units:
            if unit in kept.samples:
                progress.left.append(unit)
            else:
                likeness = StackedSamples.likeness(chunk, unit), id(kept.groups.get(unit))
                alike.setdefault(likeness, []).append(unit)
        return [Candidate(group, UNLIKE if len(alike) > 1 else "") for group in alike.values()]

    def _run_or_split(self, candidate: Candidate, progress: Progress) -> list[Candidate]:
        """Returns the candidates to try in its place, if there are any."""
        units, cause = candidate
        if len(units) > (largest := progress.largest_group):
            return [Candidate(units[largest:], cause), Candidate(units[:largest], cause)]
        if len(units) < 2 or progress.difference:
            progress.leave(units, cause)
            return []
        try:
            self._run_group(units, progress)
        except SamplesDisagree as signal:
            return [Candidate([units[at] for at in each], str(signal)) for each in signal.groups]
        except TooLarge as signal:
            progress.largest_group = len(units) // 2
            return [Candidate(units, str(signal))]
        except Signal as signal:
            progress.leave(units, str(signal) if signal.cause else "")
            if isinstance(signal, ResultsDiffer):
                progress.difference = str(signal)
        return []

    def _run_group(self, units: list[int], progress: Progress) -> None:
        """Writes the results of all the units, or raises a signal and writes none."""
        try:
            attempt = Attempt(self._steps, units)
            progress.bytes = max(progress.bytes, attempt.run_forward())
            if progress.must_compare:
                attempt.compare()
                progress.must_compare = False
            attempt.run_backward()
            attempt.write_first()
        except BaseException as error:
            self._steps.abandon(units[0], error)
            if isinstance(error, (Signal, self._chunk.session.process.ending)):
                raise
            raise CannotVectorize(f"a group of them raises {error!r}") from None
        attempt.write_others()
        progress.seconds = max(progress.seconds, attempt.seconds / len(units))
