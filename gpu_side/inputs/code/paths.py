"""Finds the path that leads to a value that cannot travel, for its error."""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ....protocol import trees
from .names import reads
from .ownership import travels_by_value
from .pickling import cell_contents

_MOST_OBJECTS, _MOST_STEPS = 200_000, 12


def path_to(culprit: Any, roots: list[tuple[str, Any]]) -> str | None:
    """Such as "fn.__self__.bar". A function's variable starts the path anew."""
    queue = collections.deque[Any]((root, name, "", ()) for name, root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        value, root, function, steps = queue.popleft()
        if value is culprit:
            path = "".join(steps[:_MOST_STEPS]) + "..." * (len(steps) > _MOST_STEPS)
            if function:
                return f"{root} (through `{path}` in {function})"
            return f"{root} (at `{path}`)" if " " in root and path else root + path
        if id(value) in seen or type(value) in trees.SCALARS:
            continue
        seen[id(value)] = value
        queue += [
            (item, root, function, (*steps, step)[: _MOST_STEPS + 1])
            for step, item in _parts(value)
        ]
        if isinstance(value, types.FunctionType) and travels_by_value(value):
            queue += [(item, root, value.__qualname__, (name,)) for name, item in _variables(value)]
    return None


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    yield from zip(code.co_freevars, map(cell_contents, function.__closure__ or ()), strict=True)
    yield from ((name, function.__globals__.get(name)) for name in reads(code).variables)


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, (type, types.ModuleType, types.FunctionType)) and not travels_by_value(
        value
    ):
        return ()
    if isinstance(value, dict):
        return [(f"[{key!r:.40}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return [(f"[{at}]", item) for at, item in enumerate(itertools.islice(value, _MOST_OBJECTS))]
    fields = dict(vars(value)) if type(value).__dictoffset__ else {}
    if isinstance(value, torch.nn.Module):
        # A scripted module's tables are not dicts.
        tables = value._modules, value._parameters, value._buffers
        fields = {name: item for table in tables for name, item in table.items()} | fields
    # Slots, and what a method, a partial or a function holds.
    for cls in type(value).__mro__:
        for name, member in vars(cls).items():
            hidden = name in ("__globals__", "__builtins__")
            if isinstance(member, types.MemberDescriptorType) and not hidden:
                with contextlib.suppress(AttributeError):
                    fields[name] = member.__get__(value)
    if isinstance(value, types.FunctionType):
        fields |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    return [(f".{name}", item) for name, item in (fields | {"__class__": type(value)}).items()]
