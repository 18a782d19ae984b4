"""What a suite is asked for, and what it hands back."""

import math
from dataclasses import dataclass, field

LEVEL = 0.9  # a speed within a tenth of another's is a tie
FLAT_MB = 5  # counts as no growth; the mistakes that it guards against cost over 100 MB


@dataclass(frozen=True)
class Options:
    workers: int
    contenders: tuple[str, ...]
    quick: bool = False
    rounds: int | None = None  # in place of each workload's own number

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def laps(self, usual: int) -> int:
        return self.rounds or self.size(usual, 1)


@dataclass(frozen=True)
class Timing:
    """One contender's timed steps on one workload, with the setting that its trial chose."""

    median_ms: float
    quartiles_ms: tuple[float, float]
    steps: int
    setting: dict[str, object] = field(default_factory=dict)
    cpu_ms: float | None = None  # the median for the trainer alone, all its threads


@dataclass(frozen=True)
class Figure:
    """One number, with its target if it has one. A value of None was not measured."""

    measure: str
    value: float | None
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.value is None or (self.at_least is None and self.at_most is None):
            return None
        low = -math.inf if self.at_least is None else self.at_least
        high = math.inf if self.at_most is None else self.at_most
        return bool(low <= self.value <= high)


@dataclass(frozen=True)
class Result:
    name: str
    description: str
    figures: list[Figure]
    timings: dict[str, Timing] = field(default_factory=dict)
