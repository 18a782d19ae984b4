"""What one loss, layer or task remembers between its calls."""

from dataclasses import dataclass, field
from typing import Any

from . import notices
from .parts import Part
from .sizing import Cost


@dataclass
class History:
    costs: dict[tuple[int, bool], Cost] = field(default_factory=dict)
    reply_bytes: dict[tuple[int, bool], list[int]] = field(default_factory=dict)
    # The last calls' parts stay on the workers, so only what changed travels again.
    programs: dict[int, Part] = field(default_factory=dict)
    shared: list[Part] = field(default_factory=list)
    plans: dict[Any, Any] = field(default_factory=dict)  # see `repeats`
    warned: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            notices.warn(message)


def keep_latest(table: dict[Any, Any], key: Any, value: Any, most: int = 2) -> None:
    """Two by default, because training and evaluation alternate."""
    table.pop(key, None)
    table[key] = value
    for stale in list(table)[:-most]:
        table.pop(stale, None)
