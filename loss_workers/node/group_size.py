"""How many samples go on one ticket."""

import math

from ...protocol.cost import WORTH_A_TICKET, Cost

# A group lasts at most this many times `worth_a_round`, so its ticket costs next to nothing. A
# longer one would waste more at a death, delay other calls, and hold more behind a slow sample.
_LONG_ENOUGH = 50
_LONGEST_SECONDS = 0.5
# Even samples that cost the same end at different times, since cores differ from moment to moment.
_DRIFT = 0.05


def worth_a_round(workers: int, cores: int) -> float:
    """The seconds of imbalance for which one more ticket to each worker pays.

    Workers that share a core also wait for each other's tickets.
    """
    return WORTH_A_TICKET * max(1.0, workers / cores)


def group_size(
    cost: Cost, remaining: int, workers: int, together: int = 0, worth: float = WORTH_A_TICKET
) -> int:
    """The size of the next group for each worker. `worth` is from `worth_a_round`.

    It is a worker's share of what remains, less a reserve for later, smaller rounds. The reserve
    is about twice the amount by which such groups' times will differ.
    """
    share = math.ceil(remaining / workers)
    if together:
        # A small group would take about as long as a large one, so there is no reserve.
        return math.ceil(share / math.ceil(share / together))
    if not cost.weight:
        return 1
    mean, spread = cost.mean, cost.spread
    reserve = share * min(0.6, 2 * (_DRIFT + spread / math.sqrt(share)))
    size = share if reserve * mean < worth else math.ceil(share - reserve)
    if workers > 1 and cost.varies_by(worth):
        # Slow samples may be neighbours. Even a group of nothing else must end within the time of
        # a share, or some would still wait in it when the other workers are idle.
        size = min(size, int(share * mean / cost.slow_sample))
    longest = min(_LONG_ENOUGH * worth, _LONGEST_SECONDS)
    return max(1, min(size, int(longest / mean)))
