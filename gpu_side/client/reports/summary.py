"""Says where the time of some calls went, what limits a step, and what to change."""

import math
from collections import Counter
from dataclasses import dataclass, field

from ....protocol.work import COMPARED, NEW, REFUSED, SLOWER, WAITING

_SHORT_WAIT = 0.003  # seconds a call, of which a round trip is a large share
_WORTH_VECTORIZING = 4  # samples a worker
_REPLAYS_A_SAMPLE = 30  # about how many take as long as one sample that runs as it is


@dataclass(slots=True)
class Period:
    """From the start of a call to the end of a later one. The times are the trainer's."""

    began: float = math.inf
    ended: float = -math.inf
    waiting: float = 0.0
    packing: float = 0.0  # in taking calls apart, and in assembling their results
    has_plain_autograd: bool = False  # a call could have had `compile` or `vectorize`
    spread: int = 0  # units beyond one a sample, as an estimator's evaluations are
    # Samples under `compile` that were not replayed, by reason.
    not_replayed: Counter[str] = field(default_factory=Counter)
    refusal: str = ""  # the last cause of a sample that can have no tape

    @property
    def awaited_a_tape(self) -> int:
        """How many samples ran as they are because their tape was yet to be recorded."""
        return self.not_replayed[NEW] + self.not_replayed[WAITING]


def summarize(period: Period, counts: dict[str, float], workers: int, nodes: int) -> str:
    """`counts` has what `stats` gained in the period."""
    elapsed, compute = period.ended - period.began, counts["compute_seconds"]
    if elapsed <= 0 or not compute:
        return "No sample has run since the last summary, start-up aside."
    waiting, packing, calls = period.waiting, period.packing, max(1, counts["calls"])
    if not workers:
        waiting, packing = compute, max(0.0, packing - compute)
    busy = compute / max(1, workers)
    own = max(0.0, elapsed - waiting - packing)
    if packing > max(waiting, own):
        limit = "taking the inputs apart and copying them, in the trainer"
        change = "pass constants through fleet.share, and one tensor in place of many small ones"
    elif own > 2 * waiting:
        limit = "the trainer's own work (model, data loading), not the fleet"
        change = "speed up the trainer; more workers would gain little"
    elif not workers:
        limit, change = "the samples, which run in the trainer", "use workers: lossfleet.Fleet()"
    elif _REPLAYS_A_SAMPLE * period.awaited_a_tape > counts["replayed"]:
        limit = "the samples that ran before their tapes were recorded"
        change = "nothing yet; if that lasts, pass what changes as tensors, in a few shapes"
    elif busy > 0.7 * waiting:
        limit = "the workers' computing"
        change = "add workers or nodes"
        if period.has_plain_autograd:
            change += "; for a loss of many small torch operations, compile=True"
            if counts["samples"] >= _WORTH_VECTORIZING * workers * calls:
                change += " or vectorize=True"
            change += " (lossfleet.check tries it)"
    elif counts["samples"] + period.spread < workers * calls:
        limit = "too few samples a call to give each worker one"
        change = "use larger batches, or submit several calls at once"
    elif waiting < _SHORT_WAIT * calls:
        limit = "the round trip, since the calls are very short"
        change = "use larger batches; a loss this cheap may be faster as a plain loop"
    elif counts["transfer_seconds"] > 0.4 * waiting * nodes:
        limit = "moving inputs and results"
        change = "send less: pass constants through fleet.share, and return only what you need"
    else:
        limit = "the slowest samples, loading code, or other trainers on the same nodes"
        change = "put slow samples first or use larger batches; fleet.trace shows which it is"
    if workers and min(own, waiting) > elapsed / 4:
        change += ". Micro-batches with submit would overlap the trainer's work with the fleet's"

    def share(seconds: float) -> str:
        return f"{min(1.0, seconds / elapsed):.0%}"

    skipped = f", {counts['skipped']:,} skipped" if counts["skipped"] else ""
    return (
        f"{calls:,} call{'s' * (calls != 1)} in {elapsed:.3g} s "
        f"({counts['samples']:,} samples{skipped}), on {workers} worker{'s' * (workers != 1)}\n"
        f"  Workers: busy {share(busy)} of the time\n"
        f"  Trainer: waited {share(waiting)}, packed {share(packing)}, own work {share(own)}\n"
        f"{_tapes(period, counts['replayed'])}"
        f"  Limit:   {limit}\n"
        f"  Change:  {change}."
    )


def _tapes(period: Period, replayed: float) -> str:
    """A line on the samples that ran under `compile`, if any did."""
    others = period.not_replayed
    if not (replayed or others):
        return ""
    reasons = {
        "awaited a recording": period.awaited_a_tape,
        "ran to test a tape": others[COMPARED],
        "ran faster without a tape": others[SLOWER],
        f"can have no tape: {period.refusal}": others[REFUSED],
    }
    clauses = [f"{count:,} {reason}" for reason, count in reasons.items() if count]
    return f"  Tapes:   {'; '.join([f'{replayed:,} samples replayed', *clauses])}\n"


def advise_preload(modules: list[str], is_local: bool) -> str:
    """A line for the summary, on modules that each worker has taken long to import."""
    # Importing a module imports its package too.
    names = [name for name in modules if not any(each.startswith(f"{name}.") for each in modules)]
    option = f"preload={names!r}" if is_local else f"serve --preload {','.join(names)!r}"
    return f"\n  Preload: each worker imports large packages; with {option} they would share them."
