"""The reasons why a group gives no result, and the line of fn that each one names."""

import itertools
import os
import sysconfig
import traceback
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from types import FrameType

import numpy as np
import torch

_PACKAGE = str(Path(__file__).parents[3]) + os.sep
_PLUMBING = (_PACKAGE, *(os.path.dirname(str(each.__file__)) + os.sep for each in (np, torch)))
_LIBRARIES = sysconfig.get_path("stdlib") + os.sep, "<frozen"


# The cause of a signal that the trainer must not hold against fn.
NOT_FNS_FAULT = ""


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
        places = [(file, line) for file, line in places if not file.startswith(_PLUMBING)]
        own = [(file, line) for file, line in places if not _is_library(file)]
        if places:
            self.file, self.line = (own or places)[-1]


class CannotVectorize(Signal):
    """fn does something that only a sample on its own can do."""


class ResultsDiffer(CannotVectorize):
    """A group has failed its comparison with samples that ran alone. It names fn's first line."""

    def __init__(self, fn: object) -> None:
        super().__init__(
            "a group gave another result than its samples alone; it may read Python state that it "
            "changes, such as a counter"
        )
        if code := getattr(getattr(fn, "forward", fn), "__code__", None):
            self.file, self.line = code.co_filename, code.co_firstlineno


class SamplesDisagree(Signal):
    """`groups` splits the positions into two or more lists that agreed up to this line."""

    def __init__(self, cause: str, groups: list[list[int]]) -> None:
        super().__init__(cause)
        self.groups = groups


class TooLarge(Signal):
    """Fewer samples would fit."""


def frames_between(inner: FrameType, outer: FrameType) -> list[tuple[FrameType, int]]:
    """The frames and their lines, from `inner` outward, up to but without `outer`."""
    stack = traceback.walk_stack(inner)
    return list(itertools.takewhile(lambda entry: entry[0] is not outer, stack))


def require_agreement(outcomes: Sequence[Hashable], operation: str) -> None:
    """Raises `SamplesDisagree` unless the samples' outcomes are all equal."""
    groups: dict[Hashable, list[int]] = {}
    for position, outcome in enumerate(outcomes):
        groups.setdefault(outcome, []).append(position)
    if len(groups) > 1:
        cause = f"the samples disagree on the outcome of {operation}"
        raise SamplesDisagree(cause, list(groups.values()))


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages" in file
