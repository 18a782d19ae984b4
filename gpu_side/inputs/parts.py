"""The trainer's parts: whatever nodes hold for longer than one chunk.

A part's bytes never change. It lives as long as something here refers to it; when it dies, the
nodes are told to drop it.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_128

from ...protocol import records
from ...protocol.codec import LOCATED_BYTES, Array, Frame
from ...protocol.machine.memory import Arena
from ...protocol.messages import NOWHERE


class Part:
    """Bytes that never change, and the id that nodes know them by."""

    __slots__ = ("__del__", "__weakref__", "array", "id")

    def __init__(self, store: "Store", array: Array) -> None:
        self.id, self.array = next(store.ids), array
        # Not a method: Python swallows a Ctrl-C that strikes in a finalizer's bytecode.
        self.__del__ = functools.partial(store.on_drop, self.id)


class Store:
    """Makes a fleet's parts, and finds them again by their content.

    `arena` is the memory of a local node. `on_drop` is called from any thread, at any moment.
    """

    def __init__(self, arena: Arena | None, on_drop: Callable[[int], object]) -> None:
        self.arena, self.on_drop = arena, on_drop
        self.is_local = arena is not None  # the workers are on this machine
        self.initializer: Any = None  # the handle that every call needs first
        self.ids = itertools.count(1)
        self._by_content: dict[bytes, weakref.ref[Part]] = {}

    def block(self, size: int) -> tuple[Array, int]:
        """Bytes to fill, and their address for a local node."""
        return self.arena.allocate(size) if self.arena else (np.empty(size, np.uint8), NOWHERE)

    def joined(self, pieces: list[Frame]) -> Array:
        size = sum(map(len, pieces))
        # A message carries a copy of a small part, wherever that lies.
        block = self.block(size)[0] if size >= LOCATED_BYTES else np.empty(size, np.uint8)
        records.lay_out(pieces, block)
        return block

    def part(self, pieces: list[Frame]) -> Part:
        """A part with the pieces' present bytes: the same one as before, if that still lives."""
        hashed = xxh3_128()
        for piece in pieces:
            hashed.update(piece)  # type: ignore[arg-type]
        content = hashed.digest()
        if (known := self._by_content.get(content)) and (part := known()):
            return part
        # A WeakValueDictionary's callback is Python code, which could swallow a Ctrl-C.
        part = Part(self, self.joined(pieces))
        self._by_content[content] = weakref.ref(
            part, functools.partial(self._by_content.pop, content)
        )
        return part

    def record(self, value: object) -> Part:
        return self.part(records.Packer().pack(value))

    def unique(self, value: object) -> Part:
        """A part that is nobody else's, for workers to file what they build under."""
        return Part(self, self.joined(records.Packer().pack(value)))
