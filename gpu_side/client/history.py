"""What one loss, layer or task remembers between its calls. No result depends on it."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..inputs.call import Call
from ..inputs.parts import Part
from ..inputs.user_warnings import Once
from .assignments import Speed
from .compiling import Compiling
from .planning import LayerOutput, Plan
from .vectorizing import Vectorizing


@dataclass
class LastRequest:
    """What the last requests of one order and kind were like."""

    plans: tuple[Plan, ...] = ()  # the latest first
    speeds: dict[int, Speed] = field(default_factory=dict)  # by node
    record_bytes: int = 0  # for each unit
    output: LayerOutput | None = None
    compiling: Compiling = field(default_factory=Compiling)

    def copy(self) -> "LastRequest":
        speeds = {node: each.copy() for node, each in self.speeds.copy().items()}
        return replace(self, speeds=speeds, compiling=self.compiling.for_new_loss())

    def note_records(self, size: int, units: int) -> None:
        """The room that the next chunk leaves for records shrinks slowly, and grows at once."""
        self.record_bytes = max(size // units, self.record_bytes * 3 // 4)


@dataclass
class History:
    """The plans, speeds and parts of a function's last calls, and what they have warned of."""

    # By order, by whether gradients were wanted, and by whether samples ran together.
    requests: dict[tuple[int, bool, bool], LastRequest] = field(default_factory=dict)
    programs: dict[int, Part] = field(default_factory=dict)
    shared: list[Part] = field(default_factory=list)
    warned: Once = field(default_factory=Once)
    vectorizing: Vectorizing | None = None
    inherited: Vectorizing | None = None  # from the last loss or layer of the same code
    disagreement: str = ""  # how a tape differed from a plain run; then no tape is used again
    records_at_once: bool = False  # under `compile`, without waiting until that would pay

    def copy(self, warned: bool) -> "History":
        """The history for a new loss, layer or task of the same code.

        With `warned`, the new one does not repeat this one's warnings.
        """
        return History(
            requests={kind: each.copy() for kind, each in self.requests.copy().items()},
            programs=self.programs.copy(),
            shared=self.shared,
            warned=self.warned if warned else Once(),
            inherited=self.vectorizing,
            disagreement=self.disagreement,
        )

    def last_request(self, order: int, with_gradients: bool, together: bool) -> LastRequest:
        kind = order, with_gradients, together
        return self.requests.get(kind) or self.requests.setdefault(kind, LastRequest())

    @property
    def obstacle_to_compiling_backward(self) -> str:
        """Why first derivatives have stopped trying tapes; or ""."""
        last = self.requests.get((1, True, False))
        return last.compiling.cause if last else ""

    def hold_parts(self, call: Call, bundles: list[Part]) -> None:
        """Keeps a call's parts on the nodes, so that only what has changed travels again."""
        self.shared = bundles + call.keyword_parts
        if call.program:
            keep_latest(self.programs, call.program.id, call.program)

    def vectorizing_for(self, program: int | None) -> Vectorizing:
        if self.vectorizing is None:
            self.vectorizing = (self.inherited or Vectorizing()).handed_to(program)
        return self.vectorizing


def keep_latest(table: dict[Any, Any], key: object, value: object, most: int = 2) -> None:
    """Two by default, because training and evaluation alternate."""
    table.pop(key, None)
    table[key] = value
    for stale in list(table)[:-most]:
        table.pop(stale, None)
