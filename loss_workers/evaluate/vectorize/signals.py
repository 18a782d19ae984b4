"""The reasons why a group gives no result, and the line of fn that each one names."""

import os
import sysconfig
from collections.abc import Hashable, Iterable, Sequence
from types import FrameType

import numpy as np
import torch

_HERE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_HERE, *(os.path.dirname(str(module.__file__)) + os.sep for module in (np, torch)))
_LIBRARIES = sysconfig.get_path("stdlib") + os.sep, "<frozen"


class Signal(Exception):
    """The group has no result. `file` and `line` are None if no line can be named."""

    file: str | None = None
    line: int | None = None

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.cause}" if self.file else self.cause

    def locate(self, frames: Iterable[tuple[FrameType, int]]) -> None:
        """Names the user's innermost line, or else a library's."""
        places = [(frame.f_code.co_filename, line) for frame, line in frames]
        places = [place for place in places if not place[0].startswith(_PLUMBING)]
        own = [p for p in places if not p[0].startswith(_LIBRARIES) and "-packages" not in p[0]]
        if places:
            self.file, self.line = (own or places)[-1]


class CannotVectorize(Signal):
    """fn does something that only a sample on its own can do."""


class SamplesDisagree(Signal):
    """`groups` splits the positions into two or more lists that agreed up to this line."""

    def __init__(self, cause: str, groups: list[list[int]]) -> None:
        super().__init__(cause)
        self.groups = groups


class TooLarge(Signal):
    """Fewer samples would fit."""


def require_agreement(outcomes: Sequence[Hashable], operation: str) -> None:
    groups: dict[Hashable, list[int]] = {}
    for position, outcome in enumerate(outcomes):
        groups.setdefault(outcome, []).append(position)
    if len(groups) > 1:
        cause = f"the samples disagree on the outcome of {operation}"
        raise SamplesDisagree(cause, list(groups.values()))
