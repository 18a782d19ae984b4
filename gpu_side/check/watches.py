"""The kinds of thing that a run can change. Each remembers its value, and can put that back."""

import collections
import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ...protocol import trees
from ...protocol.codec import Array
from ...protocol.tensors import to_array
from ..inputs.specs import widened

_ABSENT = object()


class StateWatch(ABC):
    """One thing that can change, as it was when the watch was made."""

    @abstractmethod
    def changes(self) -> list[str]:
        """The paths of what differs now."""

    @abstractmethod
    def restore(self) -> None:
        """Undoes the changes."""


class TensorWatch(StateWatch):
    """A dense tensor's shape and elements. A CPU copy may stand in for the tensor meanwhile."""

    def __init__(self, path: str, tensor: torch.Tensor) -> None:
        self._path, self._tensor = path, tensor
        self._saved: torch.Tensor = widened(tensor.detach().to("cpu", copy=True))

    def changes(self) -> list[str]:
        now = widened(self._tensor.detach().cpu())
        return [] if _same_bytes(to_array(now), to_array(self._saved)) else [self._path]

    def restore(self) -> None:
        # Through `data`, which leaves the version alone, and so the graphs that hold the tensor.
        if self._saved.shape == self._tensor.shape:
            self._tensor.data.copy_(self._saved)
        else:
            self._tensor.data = self._saved.to(self._tensor, copy=True)


class ArrayWatch(StateWatch):
    """A writable array's elements."""

    def __init__(self, path: str, array: Array) -> None:
        self._path, self._array, self._saved = path, array, array.copy()

    def changes(self) -> list[str]:
        return [] if _same_bytes(self._array, self._saved) else [self._path]

    def restore(self) -> None:
        np.copyto(self._array, self._saved)


class GeneratorWatch(StateWatch):
    """A random generator's state."""

    def __init__(self, path: str, generator: Any) -> None:
        self._path, self._generator = path, generator
        self._saved = self._pickled()

    def changes(self) -> list[str]:
        return [] if self._pickled() == self._saved else [self._path]

    def restore(self) -> None:
        self._generator.__setstate__(pickle.loads(self._saved))

    def _pickled(self) -> bytes:
        _maker, _arguments, state, *_ = self._generator.__reduce__()
        return pickle.dumps(state)


class ItemsWatch(StateWatch):
    """Which objects a list, set, deque or bytearray holds."""

    def __init__(self, path: str, items: list[Any] | set[Any] | collections.deque[Any] | bytearray):
        self._path, self._items, self._saved = path, items, list(items)

    def changes(self) -> list[str]:
        is_same = len(self._items) == len(self._saved) and all(map(_same, self._items, self._saved))
        return [] if is_same else [self._path]

    def restore(self) -> None:
        self._items.clear()
        if isinstance(self._items, set):
            self._items.update(self._saved)
        else:
            self._items.extend(self._saved)


class EntriesWatch(StateWatch):
    """Which object stands under each name. `path_of` gives a name's path."""

    def __init__(self, path_of: Callable[[Any], str]) -> None:
        self.path_of = path_of
        self.saved = self._read()

    def changes(self) -> list[str]:
        return list(map(self.path_of, self._changed_names()))

    def restore(self) -> None:
        for name in self._changed_names():
            if name in self.saved:
                self._put(name, self.saved[name])
            else:
                self._drop(name)

    def _changed_names(self) -> list[Any]:
        now, then = self._read(), self.saved
        return [
            name
            for name in then | now
            if not _same(now.get(name, _ABSENT), then.get(name, _ABSENT))
        ]

    @abstractmethod
    def _read(self) -> dict[Any, Any]: ...

    @abstractmethod
    def _put(self, name: Any, value: Any) -> None: ...

    @abstractmethod
    def _drop(self, name: Any) -> None: ...


class DictWatch(EntriesWatch):
    """A dict's entries: those with the `names`, or all."""

    def __init__(
        self,
        path_of: Callable[[Any], str],
        entries: dict[Any, Any],
        names: Iterable[str] | None = None,
    ) -> None:
        self._entries, self._names = entries, names
        super().__init__(path_of)

    def _read(self) -> dict[Any, Any]:
        if self._names is None:
            return dict(self._entries)
        return {name: self._entries[name] for name in self._names if name in self._entries}

    def _put(self, name: Any, value: Any) -> None:
        self._entries[name] = value

    def _drop(self, name: Any) -> None:
        del self._entries[name]


class SlotsWatch(EntriesWatch):
    """Attributes that lie in no dict: an object's slots, or a cell's contents."""

    def __init__(self, path_of: Callable[[Any], str], holder: object, names: list[str]) -> None:
        self._holder, self._names = holder, names
        super().__init__(path_of)

    def _read(self) -> dict[Any, Any]:
        found = {}
        for name in self._names:
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot, or cell
                found[name] = getattr(self._holder, name)
        return found

    def _put(self, name: Any, value: Any) -> None:
        object.__setattr__(self._holder, name, value)

    def _drop(self, name: Any) -> None:
        delattr(self._holder, name)


class ClassWatch(EntriesWatch):
    """A class's attributes, without those that Python notes on it as it is used."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        super().__init__(lambda name: f"{cls.__name__}.{name}")

    def _read(self) -> dict[Any, Any]:
        fields: Mapping[str, Any] = vars(self._cls)
        return {name: each for name, each in fields.items() if name[:2] != "__" or callable(each)}

    def _put(self, name: Any, value: Any) -> None:
        type.__setattr__(self._cls, name, value)

    def _drop(self, name: Any) -> None:
        delattr(self._cls, name)


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) in trees.SCALARS and one == other)


def _same_bytes(one: Array, other: Array) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
