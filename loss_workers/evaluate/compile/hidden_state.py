"""Finds state that fn's result may depend on, and that neither a key nor a recording would show."""

import gc
import random
from collections.abc import Iterable
from multiprocessing.managers import BaseProxy
from multiprocessing.shared_memory import SharedMemory
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ....protocol import mirror, trees
from ..chunk import OpenChunk

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_STATEFUL: dict[Any, str] = {
    (*_GENERATORS, torch.Generator): "a random generator of its own",
    BaseProxy: "a multiprocessing proxy",
    SharedMemory: "shared memory",
}
# The recording sees whether these are drawn from.
_GLOBAL_GENERATORS: list[Any] = [
    random.seed.__self__,  # type: ignore[attr-defined]
    np.random.mtrand._rand,
    torch.default_generator,
]


def reachable_state(chunk: OpenChunk, arguments: list[Any]) -> str:
    """Names a thing within fn's reach whose contents do not travel with the call; or ""."""
    if any(handle.has_object for handle in chunk.session.handles_within(chunk.call.handles)):
        return "a per_worker object"
    loaded = chunk.loaded
    ahead: list[Any] = [loaded.fn, loaded.keywords, arguments]
    ahead += [values for program in loaded.programs for _, values in program.scope.globals]
    seen = set(map(id, _GLOBAL_GENERATORS))
    while ahead:
        value = ahead.pop()
        if type(value) in trees.SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        for kinds, name in _STATEFUL.items():
            if issubclass(type(value), kinds):
                return name
        ahead += _held_by(value)
    return ""


def _held_by(value: Any) -> Iterable[Any]:
    """What has travelled with a value. Installed modules and classes are only named."""
    kind = type(value)
    if issubclass(kind, ModuleType) or (issubclass(kind, type) and value not in mirror.CLASSES):
        return ()
    if kind is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__
    return gc.get_referents(value)


def changed_state(before: list[tuple[Any, Any]], after: list[tuple[Any, Any]]) -> str:
    """Compares two `InitialState.contents`. Returns a clause about fn, or "" for no change.

    A tensor in a tensor's place does not count: a tape would show if fn read the old one.
    """
    for (name, old), (new_name, new) in zip(before, after, strict=False):
        is_equal = type(old) is type(new) and type(old) in trees.SCALARS and old == new
        if not (old is new or is_equal or (torch.is_tensor(old) and torch.is_tensor(new))):
            is_named = type(name) is str and name == new_name != "cell_contents"
            return f"changes Python state in each sample{f' ({name})' if is_named else ''}"
    return "" if len(before) == len(after) else "changes Python state in each sample"
