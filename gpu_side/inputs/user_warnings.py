"""Warnings for the user, attributed to their line rather than to ours."""

import collections
import functools
import sys
import warnings
from collections.abc import Iterable
from types import FrameType, FunctionType
from typing import Any

from ...protocol import mirror
from ...protocol.settings import class_name
from ...protocol.work import CaughtWarning

_NOT_THE_USER = (__name__.partition(".")[0], "torch")
_SHOWN: dict[Any, Any] = {}


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class Once(set[str]):
    """The topics that one loss, layer or task has warned of."""

    def __init__(self) -> None:
        self._times = collections.Counter[str]()

    def warn_ever_less(self, topic: str, message: str) -> None:
        """The first ten times, then every tenth up to 100, every hundredth up to 1,000..."""
        self._times[topic] += 1
        if len(str(self._times[topic]).rstrip("0")) == 1:
            warn(message)

    def warn(self, topic: str, message: str) -> None:
        if topic not in self:
            self.add(topic)
            warn(message)


def relay(caught: Iterable[CaughtWarning]) -> None:
    """Repeats each of the workers' warnings once, through the trainer's own filters."""
    for ancestry, text, file, line in dict.fromkeys(caught):
        warnings.warn_explicit(text, _category(ancestry), file, line, _module_of(file), _SHOWN)


def categories(ancestry: str) -> list[type[Warning]]:
    """The named classes that are already loaded here: a reply must not cause an import."""
    loaded: list[type[Warning]] = [Warning]
    for category in loaded:
        loaded += category.__subclasses__()
    named = {
        class_name(category): category for category in loaded if category not in mirror.CLASSES
    }
    return [named[name] for name in ancestry.split() if name in named]


def _category(ancestry: str) -> type[Warning]:
    """The nearest class that needs only a text."""
    for found in categories(ancestry):
        methods = (getattr(found, method) for method in ("__new__", "__init__", "__str__"))
        if FunctionType not in map(type, methods):
            return found
    return UserWarning


@functools.lru_cache(256)
def _module_of(file: str) -> str:
    for name, module in sys.modules.copy().items():
        if getattr(module, "__dict__", {}).get("__file__") == file:
            return name
    return file.removesuffix(".py")
