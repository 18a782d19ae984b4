"""Warnings for the user, attributed to their line rather than to ours."""

import functools
import sys
import warnings
from collections.abc import Iterable
from types import FrameType, FunctionType
from typing import Any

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

    def warn(self, topic: str, message: str) -> None:
        if topic not in self:
            self.add(topic)
            warn(message)


def relay(caught: Iterable[list[Any]]) -> None:
    """Repeats each of the workers' warnings once, through the trainer's own filters."""
    for ancestry, text, file, line in dict.fromkeys(map(tuple, caught)):
        warnings.warn_explicit(text, _category(ancestry), file, line, _module_of(file), _SHOWN)


def _category(ancestry: str) -> type[Warning]:
    """The nearest class that is loaded here and needs only a text. A reply imports nothing."""
    for name in ancestry.split():
        module, _, attribute = name.partition(":")
        found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        if isinstance(found, type) and issubclass(found, Warning):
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
