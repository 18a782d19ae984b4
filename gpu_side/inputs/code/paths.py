"""Finds the path that leads to a value that cannot travel, for its error."""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ....protocol import torch_internals, trees
from .names import closure_values, reads
from .ownership import travels_by_value

_MOST_OBJECTS, _MOST_STEPS = 200_000, 12


class Root(NamedTuple):
    """An object of a call, with the name of the argument that it is or lies in."""

    name: str
    value: Any


class Path(NamedTuple):
    """The way from an argument to a value."""

    text: str  # such as "fn.__self__.bar"
    objects: list[Any]  # those that it passes, from the root to the value


class _Place(NamedTuple):
    """An object that the search has reached. A function's variable starts the steps anew."""

    value: Any
    root: str
    function: str  # whose variable the steps start from, if any
    steps: tuple[str, ...]
    holder: "_Place | None"

    def path(self) -> Path:
        steps = "".join(self.steps[:_MOST_STEPS]) + "..." * (len(self.steps) > _MOST_STEPS)
        if self.function:
            text = f"{self.root} (through `{steps}` in {self.function})"
        elif " " in self.root and steps:
            text = f"{self.root} (at `{steps}`)"
        else:
            text = self.root + steps
        objects, place = [self.value], self
        while place.holder:
            place = place.holder
            objects.append(place.value)
        return Path(text, objects[::-1])


def path_to(culprit: object, roots: Sequence[Root]) -> Path | None:
    """A shortest one, if attributes, items and variables lead there."""
    queue = collections.deque(_Place(root.value, root.name, "", (), None) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        place = queue.popleft()
        value = place.value
        if value is culprit:
            return place.path()
        if id(value) in seen or type(value) in trees.SCALARS:
            continue
        seen[id(value)] = value
        for step, item in _parts(value):
            steps = (*place.steps, step)[: _MOST_STEPS + 1]
            queue.append(_Place(item, place.root, place.function, steps, place))
        if isinstance(value, types.FunctionType) and travels_by_value(value):
            for name, item in _variables(value):
                queue.append(_Place(item, place.root, value.__qualname__, (name,), place))
    return None


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    yield from closure_values(function).items()
    for name in reads(function.__code__).variables:
        yield name, function.__globals__.get(name)


def _parts(value: object) -> Iterable[tuple[str, Any]]:
    """What a pickle of the value may hold, each with the text that leads to it."""
    is_code = isinstance(value, (type, types.ModuleType, types.FunctionType))
    if is_code and not travels_by_value(value):
        return ()
    if isinstance(value, dict):
        return [(f"[{key!r:.40}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return [(f"[{at}]", item) for at, item in enumerate(itertools.islice(value, _MOST_OBJECTS))]
    return [(f".{name}", item) for name, item in _attributes(value).items()]


def _attributes(value: object) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if isinstance(value, torch.nn.Module):
        # A scripted module's tables are not dicts.
        fields.update(torch_internals.submodules_of(value).items())
        fields.update(torch_internals.parameters_of(value).items())
        fields.update(torch_internals.buffers_of(value).items())
    if type(value).__dictoffset__:
        fields.update(vars(value))
    # Slots, and what a method, a partial or a function holds.
    for cls in type(value).__mro__:
        for name, member in vars(cls).items():
            hidden = name in ("__globals__", "__builtins__")
            if isinstance(member, types.MemberDescriptorType) and not hidden:
                with contextlib.suppress(AttributeError):
                    fields[name] = member.__get__(value)
    if isinstance(value, types.FunctionType):
        fields |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    return fields | {"__class__": type(value)}
