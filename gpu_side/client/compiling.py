"""Decides, from what the workers report, whether a loss or layer goes on trying to use tapes."""

from dataclasses import dataclass, field

from ...protocol.plans import CallPlan
from ...protocol.work import NEW, REFUSED, NotReplayed

DETERMINISTIC = (
    "torch.use_deterministic_algorithms(True) is on, and a tape rounds otherwise than torch"
)
# After this many calls in a row whose samples mostly had new keys, no tape is going to be used.
_MOST_NEW_CALLS = 64
_NOTHING = NotReplayed({}, "", False)


@dataclass(frozen=True)
class Compiling:
    """What the requests of one order and kind have shown. `cause` says why they stopped trying."""

    calls: int = 0
    lead: float = 0.0  # of the other samples over the refused; earlier calls count less
    new_calls: int = 0  # in a row
    plan: CallPlan | None = None  # of the last call
    cause: str = ""
    # Of the last request.
    replayed: int = 0
    not_replayed: dict[str, int] = field(default_factory=dict)  # by reason
    last_cause: str = ""  # of those that were refused, even if they are few

    def for_new_loss(self) -> "Compiling":
        """A new loss of the same code may get other data, so it tries again.

        One that is built anew at every step goes on counting the calls with new keys.
        """
        return Compiling(new_calls=self.new_calls if self.calls == 1 else 0, plan=self.plan)

    def after(self, plan: CallPlan, samples: int, reports: list[NotReplayed]) -> "Compiling":
        """`samples` counts those that succeeded."""
        counts: dict[str, int] = {}
        for report in reports:
            for reason, count in report.counts.items():
                counts[reason] = counts.get(reason, 0) + count
        worst = max(reports, key=_gravity, default=_NOTHING)
        lead = self.lead / 2 + samples - 2 * counts.get(REFUSED, 0)
        new_calls = self.new_calls + 1 if 2 * counts.get(NEW, 0) > samples else 0
        cause = self.cause or (worst.cause if worst.differs or lead < 0 else "")
        if self.plan and new_calls >= _MOST_NEW_CALLS:
            cause = cause or _what_changes(self.plan, plan)
        return Compiling(
            calls=self.calls + 1,
            lead=lead,
            new_calls=new_calls,
            plan=plan,
            cause=cause,
            replayed=max(0, samples - sum(counts.values())),
            not_replayed=counts,
            last_cause=worst.cause,
        )


def _gravity(report: NotReplayed) -> tuple[bool, int]:
    return report.differs, report.counts.get(REFUSED, 0)


def _what_changes(before: CallPlan, now: CallPlan) -> str:
    needs = "changes at every call, and each value needs a tape of its own"
    for name, tree in now.keywords.items():
        if tree != before.keywords.get(name):
            return f"keyword {name!r} {needs}. Pass numbers that change as tensors"
    if now.program != before.program:
        return (
            f"a Python value that fn captures or reads {needs}. Pass numbers that change as tensors"
        )
    return (
        f"a shape, a Python value or a NumPy array {needs}. Pad the samples to a few lengths, and "
        "pass numbers and arrays as tensors"
    )
