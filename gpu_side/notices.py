"""Warnings for the user, attributed to their line rather than to ours."""

import builtins
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

_NOT_THE_USER = (__name__.partition(".")[0], "torch")
_SHOWN: dict[Any, Any] = {}


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def relay(caught: Iterable[list[Any]]) -> None:
    """Repeats each of the workers' warnings once, through the trainer's own filters."""
    for name, text, file, line in dict.fromkeys(map(tuple, caught)):
        category = getattr(builtins, name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = UserWarning
        warnings.warn_explicit(text, category, file, line, registry=_SHOWN)
