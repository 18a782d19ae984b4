"""What one loss, layer or task remembers between its calls. No result depends on it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ...protocol.plans import Form
from ...protocol.trees import Tree
from ..inputs.parts import Part
from ..inputs.user_warnings import Once
from .scheduler import Speed
from .vectorizing import Vectorizing


@dataclass
class Precedent:
    """What the last requests of one order and kind were like."""

    speeds: dict[int, Speed] = field(default_factory=dict)
    record_bytes: int = 0  # for each unit
    description: Part | None = None
    # A layer's inputs, and the tree and rows that its outputs had for those.
    output: tuple[list[Form], Tree, list[Form]] = ([], None, [])

    def copy(self) -> "Precedent":
        speeds = {node: each.copy() for node, each in self.speeds.copy().items()}
        return Precedent(speeds, self.record_bytes, self.description, self.output)


@dataclass
class History:
    precedents: dict[Hashable, Precedent] = field(default_factory=dict)
    # The last calls' parts stay on the nodes, so only what changed travels again.
    programs: dict[int, Part] = field(default_factory=dict)
    shared: list[Part] = field(default_factory=list)
    warned: Once = field(default_factory=Once)
    vectorizing: Vectorizing | None = None
    inherited: Vectorizing | None = None  # from the last loss or layer of the same code

    def copy(self, warned: bool) -> "History":
        precedents = {key: each.copy() for key, each in self.precedents.copy().items()}
        once, inherited = self.warned if warned else Once(), self.vectorizing
        return History(precedents, self.programs.copy(), self.shared, once, None, inherited)

    def vectorizing_for(self, program: int | None) -> Vectorizing:
        if self.vectorizing is None:
            self.vectorizing = (self.inherited or Vectorizing()).handed_to(program)
        return self.vectorizing


def keep_latest(table: dict[Any, Any], key: Any, value: Any, most: int = 2) -> None:
    """Two by default, because training and evaluation alternate."""
    table.pop(key, None)
    table[key] = value
    for stale in list(table)[:-most]:
        table.pop(stale, None)
