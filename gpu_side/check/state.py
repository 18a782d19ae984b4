"""Remembers all that a call can reach, so as to say what a run has changed and to undo it."""

import collections
import contextlib
import copyreg
import functools
import random
import re
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ...protocol import trees
from ..inputs.code.generators import is_global_generator
from ..inputs.code.names import reads
from ..inputs.code.ownership import is_own
from .watches import (
    ArrayWatch,
    ClassWatch,
    DictWatch,
    EntriesWatch,
    GeneratorWatch,
    ItemsWatch,
    SlotsWatch,
    StateWatch,
    TensorWatch,
)

_PACKAGE = __name__.partition(".")[0]
# Other objects of the standard library, such as loggers and queues, belong to the process.
_ENTERED_MODULES = ("builtins", "argparse", "collections", "functools", "types")
_GENERATORS: Any = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
# Classes that never change themselves, each with the attributes that lead on.
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    np.random.Generator: ("bit_generator",),
}


class State:
    """The objects that can be reached from some roots, as they are when it is made.

    `roots` has objects by the names that their paths start with. `hidden` are tensors that no path
    need lead to. `tensors` then has every tensor found.
    """

    def __init__(self, roots: Mapping[str, Any], hidden: Iterable[Any] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self._watches: list[StateWatch] = []
        self._seen: dict[int, Any] = {}  # by id; they are kept, so that no other object takes it
        self._ahead = collections.deque(roots.items())  # values to visit, with their paths
        self._visit_all()
        self._ahead += ((f"a tensor of shape {tuple(each.shape)}", each) for each in hidden)
        self._visit_all()

    def has_changed(self) -> bool:
        return any(watch.changes() for watch in self._watches)

    def restore(self) -> list[str]:
        """Undoes every change. Returns the paths of what had changed."""
        changed: list[str] = []
        for watch in self._watches:
            if paths := watch.changes():
                watch.restore()
                changed += paths
        return list(dict.fromkeys(map(_as_written, changed)))

    def _visit_all(self) -> None:
        while self._ahead:
            path, value = self._ahead.popleft()
            if type(value) not in trees.SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(path, value)

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._watches.append(ArrayWatch(path, value))
        elif kind is types.FunctionType:
            self._visit_function(path, value)
        elif isinstance(value, type):
            if is_own(value.__module__):
                self._watch_entries(ClassWatch(value))
                self._ahead += (("", base) for base in value.__bases__)
        elif kind in _WRAPPERS:
            self._ahead += ((f"{path}.{name}", getattr(value, name)) for name in _WRAPPERS[kind])
        elif isinstance(value, _GENERATORS):
            if not is_global_generator(value):
                self._watches.append(GeneratorWatch(path, value))
        elif not isinstance(value, types.ModuleType):
            self._visit_items(path, value)
            if _is_its_attributes(kind):
                self._visit_attributes(path, value)

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> None:
        if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            return
        self.tensors.append(tensor)
        if tensor.layout == torch.strided:
            self._watches.append(TensorWatch(path, tensor))

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch_cell(name, cell)
        self._ahead.append((f"{path}.defaults", (function.__defaults__, function.__kwdefaults__)))
        self._watch_entries(DictWatch(functools.partial(_attribute, path), vars(function)))
        if not is_own(namespace.get("__name__")):
            return
        names = reads(code).names
        self._watch_entries(DictWatch(str, namespace, names))
        for module in map(namespace.get, names):
            if isinstance(module, types.ModuleType) and is_own(module.__name__):
                path_of = functools.partial(_attribute, module.__name__)
                self._watch_entries(DictWatch(path_of, vars(module), names))

    def _visit_items(self, path: str, value: object) -> None:
        if isinstance(value, dict):
            self._watch_entries(DictWatch(lambda key: f"{path}[{key!r}]", value))
        if isinstance(value, (list, set, collections.deque, bytearray)):
            self._watches.append(ItemsWatch(path, value))
        if isinstance(value, (list, set, collections.deque, tuple, frozenset)):
            self._ahead += ((f"{path}[{position}]", item) for position, item in enumerate(value))

    def _visit_attributes(self, path: str, value: object) -> None:
        path_of = functools.partial(_attribute, path)
        self._ahead.append(("", type(value)))
        if slots := copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
            self._watch_entries(SlotsWatch(path_of, value, slots))
        if type(fields := getattr(value, "__dict__", None)) is dict:
            self._watch_entries(DictWatch(path_of, fields), not_entered=_left_behind(value))

    def _watch_cell(self, name: str, cell: types.CellType) -> None:
        self._watch_entries(SlotsWatch(lambda _: name, cell, ["cell_contents"]))

    def _watch_entries(self, watch: EntriesWatch, not_entered: Collection[str] = ()) -> None:
        self._watches.append(watch)
        for name, value in watch.saved.items():
            if type(value) not in trees.SCALARS and name not in not_entered:
                self._ahead.append((watch.path_of(name), value))


def _is_its_attributes(kind: object) -> bool:
    """Whether the attributes are all of such an object's state.

    Otherwise they may mirror compiled state, which putting them back would corrupt.
    """
    home = kind.__module__.partition(".")[0]
    if home in _ENTERED_MODULES or is_own(kind.__module__):
        return True
    if home == _PACKAGE or home in sys.stdlib_module_names:
        return False
    methods = "__new__", "__reduce__", "__reduce_ex__"
    return all(getattr(kind, name) is getattr(object, name) for name in methods)


def _left_behind(value: object) -> set[str]:
    """The attributes that do not travel, such as a LightningModule's trainer."""
    with contextlib.suppress(Exception):
        if type(sent := value.__getstate__()) is dict:
            return {key for key in vars(value) if sent.get(key) is None}
    return set()


def _attribute(path: str, name: str) -> str:
    return f"{path}.{name}"


def _as_written(path: str) -> str:
    """Spells a module's submodules, parameters and buffers as attributes."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", path)
