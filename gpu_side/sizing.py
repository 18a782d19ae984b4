"""How many samples go in a chunk: few enough to end together, enough to be worth the messages."""

import math
from dataclasses import dataclass

# Holding back less work than this costs more in messages than it gains in balance.
_WORTH_A_ROUND = 0.004
# Bounds the work that a death wastes, and the wait of a new node or another call.
_LONGEST_CHUNK = 0.5
# Even samples that cost the same end at different times, since cores differ from moment to moment.
_DRIFT = 0.05
_MEMORY = 48
# Samples that cost more than this together gain nothing from sharing a backward pass.
_GROUP_SECONDS = 0.004
_LARGEST_GROUP = 64
# What a claim on a table costs: alone, and with a backward pass of its own.
_CLAIM_SECONDS, _GROUP_CLAIM_SECONDS = 1e-5, 2e-4


@dataclass
class Cost:
    """The running time of one function's recent samples."""

    weight: float = 0.0
    seconds: float = 0.0
    squares: float = 0.0
    # Timed on workers that ran the function for the first time, and perhaps compiled it.
    provisional: bool = True

    @property
    def mean(self) -> float:
        return self.seconds / self.weight

    @property
    def spread(self) -> float:
        """The standard deviation over the mean."""
        return math.sqrt(max(0.0, self.squares / self.weight / self.mean**2 - 1))

    def observe(self, count: int, seconds: float, squares: float, first_run: bool) -> None:
        if count <= 0 or not 1e-9 < seconds < 1e9 or (first_run and not self.provisional):
            return
        kept = min(1.0, _MEMORY / self.weight) if self.weight else 0.0
        if self.provisional and not first_run:
            kept, self.provisional = 0.0, False
        self.weight = self.weight * kept + count
        self.seconds = self.seconds * kept + seconds
        self.squares = self.squares * kept + min(seconds**2, squares)


def round_size(cost: Cost, remaining: int, workers: int) -> int:
    """The size of the next chunk for each worker.

    It is a worker's share of what remains, less a reserve for later, smaller rounds. The reserve
    is about twice the amount by which such chunks' times will differ.
    """
    if not cost.weight:
        return 1
    share = math.ceil(remaining / workers)
    reserve = share * min(0.6, 2 * (_DRIFT + cost.spread / math.sqrt(share)))
    size = share if reserve * cost.mean < _WORTH_A_ROUND else math.ceil(share - reserve)
    return max(1, min(size, int(_LONGEST_CHUNK / cost.mean)))


def group_size(cost: Cost) -> int:
    """How many samples may share a backward pass."""
    return max(1, min(_LARGEST_GROUP, int(_GROUP_SECONDS / cost.mean))) if cost.weight else 1


def claim_size(cost: Cost, count: int, workers: int, in_groups: bool) -> int:
    """How many samples a worker takes from a table at a time; 0 if the call is too long for one."""
    share = math.ceil(count / workers)
    if cost.provisional or share * cost.mean > _LONGEST_CHUNK:
        return 0
    # This balances the cost of all the claims against the wait for the last one.
    overhead = _GROUP_CLAIM_SECONDS if in_groups and group_size(cost) > 1 else _CLAIM_SECONDS
    claims = round(math.sqrt(share * cost.mean / (2 * overhead)))
    return math.ceil(share / max(1, claims))


def fixed_block(count: int) -> int:
    """The chunk size when sums must not depend on the number of workers, or on luck."""
    return math.ceil(count / min(128, max(16, count // 4)))
