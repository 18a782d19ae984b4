"""How many samples go on one ticket."""

import math

from ...protocol.cost import Cost

# Holding back less work than this costs more in tickets than it gains in balance.
_WORTH_A_ROUND = 0.001
# Bounds the work that a death wastes, and the wait of another call.
_LONGEST_GROUP = 0.5
# Even samples that cost the same end at different times, since cores differ from moment to moment.
_DRIFT = 0.05


def group_size(cost: Cost, remaining: int, workers: int, together: int = 0) -> int:
    """The size of the next group for each worker.

    It is a worker's share of what remains, less a reserve for later, smaller rounds. The reserve
    is about twice the amount by which such groups' times will differ.
    """
    share = math.ceil(remaining / workers)
    if together:
        # A small group would take about as long as a large one, so there is no reserve.
        return math.ceil(share / math.ceil(share / together))
    if not cost.weight:
        return 1
    reserve = share * min(0.6, 2 * (_DRIFT + cost.spread / math.sqrt(share)))
    size = share if reserve * cost.mean < _WORTH_A_ROUND else math.ceil(share - reserve)
    return max(1, min(size, int(_LONGEST_GROUP / cost.mean)))
