"""The parts that a worker holds for one trainer, and its mappings of them."""

import gc
import mmap
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

from ....protocol import records
from ....protocol.codec import Array
from ....protocol.machine.memory import Machine
from .slots import Bundle

Value = TypeVar("Value")

# A collection costs less than a private copy of this many bytes.
_WORTH_COLLECTING = 8 << 20


class Parts:
    """Where a trainer's parts lie in shared memory, and what has been read or mapped of each."""

    def __init__(self, memory: Machine) -> None:
        self.places: dict[int, Sequence[int]] = {}
        self._memory = memory
        self._values: dict[int, Any] = {}
        self._mappings: dict[int, list[weakref.ref[Array]]] = {}

    def window(self, part: int) -> Array:
        return self._memory.window(*self.places[part])

    def value(self, part: int, read: Callable[[Any], Value]) -> Value:
        """The part's record, read once. `read` gives its plain lists their types."""
        if part not in self._values:
            self._values[part] = read(records.read(self.window(part).copy()))
        return cast(Value, self._values[part])

    def map(self, part: int) -> Bundle:
        address, size = self.places[part]
        bundle = Bundle(part, self._memory.file(address), address, size)
        alive = [each for each in self._mappings.get(part, ()) if each() is not None]
        self._mappings[part] = [*alive, weakref.ref(bundle.array)]
        return bundle

    def mapped(self, parts: Collection[int]) -> dict[int, int]:
        """Those of the parts that something still views, each with its size."""
        found = ((part, each()) for part in parts for each in self._mappings.get(part, ()))
        return {part: len(array) for part, array in found if array is not None}

    def drop(self, parts: Collection[int]) -> None:
        """Their memory will be used again, so whatever fn has kept of them gets its own pages."""
        if sum(self.mapped(parts).values()) >= _WORTH_COLLECTING:
            gc.collect()
        for part in parts:
            self.places.pop(part, None)
            self._values.pop(part, None)
            for each in self._mappings.pop(part, ()):
                if (array := each()) is not None:
                    array[:: mmap.PAGESIZE] |= 0
