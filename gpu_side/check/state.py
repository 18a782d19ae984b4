"""Remembers all that a call can reach, so as to say what a run has changed and to undo it."""

import collections
import contextlib
import copyreg
import functools
import operator
import pickle
import random
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ...protocol import trees
from ...protocol.tensors import to_array
from ..inputs.code.generators import is_global_generator
from ..inputs.code.names import reads
from ..inputs.code.ownership import is_own

_PACKAGE = __name__.partition(".")[0]
_ABSENT = object()
# Other objects of the standard library, such as loggers and queues, belong to the process.
_ENTERED = ("builtins", "argparse", "collections", "functools", "types")
_GENERATORS: Any = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_LINKS = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    np.random.Generator: ("bit_generator",),
}


class _Watch(NamedTuple):
    """One thing that can change. `read` gives a value that `write` takes."""

    path: str
    saved: Any
    read: Callable[[], Any]
    write: Callable[[Any], object]
    same: Callable[[Any, Any], bool]


class State:
    """`roots` has objects by the names that paths start with. No path need lead to `hidden`."""

    def __init__(self, roots: Mapping[str, Any], hidden: Iterable[torch.Tensor]) -> None:
        self.tensors: list[torch.Tensor] = []
        self._watches: list[_Watch] = []
        self._seen: dict[Any, Any] = {}
        self._ahead = collections.deque(roots.items())
        while self._ahead:
            path, value = self._ahead.popleft()
            if type(value) not in trees.SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(path, value)
        for tensor in hidden:
            if id(tensor) not in self._seen:
                self._seen[id(tensor)] = tensor
                self._tensor(f"a tensor of shape {tuple(tensor.shape)}", tensor)

    def restore(self) -> list[str]:
        """Returns the paths of what had changed."""
        changed: list[str] = []
        for path, saved, read, write, same in self._watches:
            if not same(now := read(), saved):
                write(saved)
                is_table = type(saved) is dict
                changed += map(path.format, _differing(now, saved)) if is_table else [path]
        return list(dict.fromkeys(map(_as_written, changed)))

    def _watch(self, path: str, read: Any, write: Any, same: Any) -> Any:
        self._watches.append(_Watch(path, saved := read(), read, write, same))
        return saved

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            self._tensor(path, value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                write = functools.partial(np.copyto, value)
                self._watch(path, value.copy, write, lambda a, b: a.tobytes() == b.tobytes())
        elif kind is types.FunctionType:
            self._function(path, value)
        elif isinstance(value, type):
            if is_own(value.__module__):
                self._attributes(value.__name__ + ".{}", value, lambda: _public(vars(value)))
                self._ahead += (("", base) for base in value.__bases__)
        elif kind in _LINKS:
            self._ahead += ((f"{path}.{name}", getattr(value, name)) for name in _LINKS[kind])
        elif isinstance(value, _GENERATORS):
            if not is_global_generator(value):
                self._watch(
                    path,
                    lambda: pickle.dumps(value.__reduce__()[2]),
                    lambda saved: value.__setstate__(pickle.loads(saved)),
                    operator.eq,
                )
        elif not isinstance(value, types.ModuleType):
            self._object(path, value)

    def _tensor(self, path: str, tensor: torch.Tensor) -> None:
        def write(saved: torch.Tensor) -> None:
            # Through `data`, which leaves the version alone, and so the graphs that hold it.
            if saved.shape == tensor.shape:
                tensor.data.copy_(saved)
            else:
                tensor.data = saved.to(tensor.device, copy=True)

        def same(*pair: torch.Tensor) -> bool:
            return len({(each.shape, to_array(each).tobytes()) for each in pair}) == 1

        if not (tensor.is_nested or tensor.is_quantized or tensor.is_meta):
            self.tensors.append(tensor)
            if tensor.layout == torch.strided:
                self._watch(path, lambda: tensor.detach().to("cpu", copy=True), write, same)

    def _function(self, path: str, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._attributes(name, cell, functools.partial(_present, cell, ["cell_contents"]))
        self._ahead.append((f"{path}.defaults", (function.__defaults__, function.__kwdefaults__)))
        self._table(_escaped(path) + ".{}", vars(function))
        if not is_own(namespace.get("__name__")):
            return
        names = reads(code).names
        self._table("{}", namespace, names)
        for module in map(namespace.get, names):
            if isinstance(module, types.ModuleType) and is_own(module.__name__):
                self._table(module.__name__ + ".{}", vars(module), names)

    def _object(self, path: str, value: Any) -> None:
        kind, prefix = type(value), _escaped(path)
        if isinstance(value, dict):
            self._table(prefix + "[{!r}]", value)
        elif isinstance(value, (list, set, collections.deque, bytearray, tuple, frozenset)):
            refill = functools.partial(_refill, value)
            items = self._watch(path, lambda: list(value), refill, _same_items)
            self._ahead += ((f"{path}[{at}]", item) for at, item in enumerate(items))
        if not _is_its_attributes(kind):
            return
        self._ahead.append(("", kind))
        if slots := copyreg._slotnames(kind):  # type: ignore[attr-defined]
            self._attributes(prefix + ".{}", value, lambda: _present(value, slots))
        if type(fields := getattr(value, "__dict__", None)) is dict:
            self._table(prefix + ".{}", fields, skip=_left_behind(value))

    def _table(self, path: str, table: Any, keys: Any = None, skip: Iterable[str] = ()) -> None:
        def read() -> dict[Any, Any]:
            return dict(table) if keys is None else {at: table[at] for at in keys if at in table}

        self._entries(path, read, table.__setitem__, table.__delitem__, skip)

    def _attributes(self, path: str, holder: Any, read: Callable[[], dict[Any, Any]]) -> None:
        put = type.__setattr__ if isinstance(holder, type) else object.__setattr__
        self._entries(
            path, read, functools.partial(put, holder), functools.partial(delattr, holder)
        )

    def _entries(self, path: str, read: Any, put: Any, drop: Any, skip: Iterable[str] = ()) -> None:
        """`path` is a format, for the keys."""

        def write(saved: dict[Any, Any]) -> None:
            for key in _differing(read(), saved):
                put(key, saved[key]) if key in saved else drop(key)

        saved = self._watch(path, read, write, lambda *pair: not _differing(*pair))
        self._ahead += ((path.format(key), saved[key]) for key in saved if key not in skip)


def _is_its_attributes(kind: Any) -> bool:
    """Otherwise they may mirror compiled state, which putting them back would corrupt."""
    home = kind.__module__.partition(".")[0]
    if home in _ENTERED or is_own(kind.__module__):
        return True
    if home == _PACKAGE or home in sys.stdlib_module_names:
        return False
    methods = "__new__", "__reduce__", "__reduce_ex__"
    return all(getattr(kind, name) is getattr(object, name) for name in methods)


def _left_behind(value: Any) -> set[str]:
    """The attributes that do not travel, such as a LightningModule's trainer."""
    with contextlib.suppress(Exception):
        if type(sent := value.__getstate__()) is dict:
            return {key for key in vars(value) if sent.get(key) is None}
    return set()


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in trees.SCALARS and one == other)


def _same_items(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(_same, one, other))


def _differing(now: dict[Any, Any], then: dict[Any, Any]) -> list[Any]:
    return [key for key in then | now if not _same(now.get(key, _ABSENT), then.get(key, _ABSENT))]


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _present(holder: Any, names: list[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot, or an empty cell
            found[name] = getattr(holder, name)
    return found


def _public(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without what Python notes on a class as it is used."""
    return {key: each for key, each in fields.items() if key[:2] != "__" or callable(each)}


def _escaped(path: str) -> str:
    return path.replace("{", "{{").replace("}", "}}")


def _as_written(path: str) -> str:
    return re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", path)
