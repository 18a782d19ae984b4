"""Decides what the loss of a worker means for the group that it was running."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocol.messages import CRASH, GONE, LOAD_CRASH, TIMEOUT, UNLOADABLE
from ...protocol.tickets import SEVERAL

# The process that forks workers is seldom lost through a sample's fault. But it may be, every time.
_SPARE_LOSSES = 10


class Verdict(NamedTuple):
    """What follows from one loss. By default, the group just runs again."""

    cuts: Sequence[int] = ()  # where to divide the group before it does
    failure: tuple[int, str] | None = None  # a unit that is given up, and how it failed
    in_loading: bool = False  # no sample was to blame


@dataclass(eq=False)
class Deaths:
    """The workers that one chunk has lost. The first three fields are the chunk's own."""

    retries: int
    block: int
    together: int

    crashes: Counter[int] = field(default_factory=Counter)  # by unit
    # By the group's start, so that workers that were loading side by side count as one attempt.
    load_crashes: Counter[int] = field(default_factory=Counter)
    # By unit, how often it has been lost through no fault of its own.
    chance_losses: Counter[int] = field(default_factory=Counter)
    # By their starts: blocks whose samples were lost together, and those that now run one by one.
    blocks_lost: set[int] = field(default_factory=set)
    blocks_to_run_apart: set[int] = field(default_factory=set)

    def judge(self, units: range, doing: int, fault: str) -> Verdict:
        """`units` are the group's, and `doing` is what the worker's board said."""
        if fault == GONE:
            return self._lost_by_chance(max(doing, units.start))
        # Samples that died together use no retry, but only where they will next run one by one.
        # Otherwise the group could kill workers for ever.
        if doing == SEVERAL and len(units) == 1:
            doing = units.start
        elif doing == SEVERAL and not self.block:
            return Verdict(cuts=units)
        elif doing == SEVERAL and self.together and units.start not in self.blocks_to_run_apart:
            return self._block_lost(units.start, fault)
        if doing in units and fault in (CRASH, TIMEOUT):
            return self._sample_died(doing, fault)
        return self._died_loading(units.start, fault)

    def _lost_by_chance(self, unit: int) -> Verdict:
        self.chance_losses[unit] += 1
        is_hopeless = self.chance_losses[unit] > self.retries + _SPARE_LOSSES
        return Verdict(failure=(unit, GONE) if is_hopeless else None)

    def _block_lost(self, start: int, fault: str) -> Verdict:
        # One by one, its samples round otherwise; so a death that may be chance does not decide it.
        if fault != CRASH or start in self.blocks_lost:
            self.blocks_to_run_apart.add(start)
        self.blocks_lost.add(start)
        return Verdict()

    def _sample_died(self, unit: int, fault: str) -> Verdict:
        self.crashes[unit] += 1
        is_hopeless = fault == TIMEOUT or self.crashes[unit] > self.retries
        # On its own, a suspect cannot take its neighbours' work down with it again.
        cuts = () if self.block else (unit, unit + 1)
        return Verdict(cuts, (unit, fault) if is_hopeless else None)

    def _died_loading(self, start: int, fault: str) -> Verdict:
        self.load_crashes[start] += 1
        if fault != CRASH:
            return Verdict(failure=(start, UNLOADABLE), in_loading=True)
        is_hopeless = self.load_crashes[start] > self.retries
        return Verdict(failure=(start, LOAD_CRASH) if is_hopeless else None, in_loading=True)
