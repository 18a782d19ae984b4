"""Carries the warning filters that raise from the trainer to a worker."""

import functools
import re
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

# A filter's regular expression as its text and flags; or a module's exact name; or None, for any.
_Pattern: TypeAlias = list[Any] | str | None


class _Filter(NamedTuple):
    """An entry of `warnings.filters`, as plain data."""

    raises: bool
    message: _Pattern
    category: str  # as `class_name` gives it
    module: _Pattern
    line: int


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def read(warnings: ModuleType) -> dict[str, Any]:
    """The filters up to the last that raises. Those before it may exempt a warning."""
    found = [
        _Filter(action == "error", _plain(message), class_name(category), _plain(module), line)
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]
    while found and not found[-1].raises:
        found.pop()
    # As lists, they equal those that have travelled.
    return {"filters": list(map(list, found))}


def write(warnings: ModuleType, _: str, filters: list[list[Any]]) -> None:
    """Whatever does not raise goes to the trainer, whose own filters decide what is shown."""
    warnings.resetwarnings()
    for each in map(_Filter._make, filters):
        action = "error" if each.raises else "always"
        message, module = _compiled(each.message), _compiled(each.module)
        warnings.filters.append((action, message, _category(each.category), module, each.line))
    warnings.filters.append(("always", None, Warning, None, 0))


def _plain(pattern: re.Pattern[str] | str | None) -> _Pattern:
    return [pattern.pattern, pattern.flags] if isinstance(pattern, re.Pattern) else pattern


def _compiled(pattern: _Pattern) -> re.Pattern[str] | str | None:
    return re.compile(*pattern) if isinstance(pattern, list) else pattern


class _MatchedByName(type):
    """The metaclass of a filter's category on a worker.

    The worker may have a mirror of the trainer's class, or may not have imported it yet.
    """

    def __subclasscheck__(cls, other: type) -> bool:
        return class_name(cls) in map(class_name, other.__mro__)


@functools.lru_cache(256)
def _category(name: str) -> type:
    module, _, qualified = name.partition(":")
    return _MatchedByName("Category", (), {"__module__": module, "__qualname__": qualified})
