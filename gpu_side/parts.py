"""The trainer's parts: whatever workers hold for longer than one chunk.

A part lives as long as something here refers to it. When it dies, the workers are told to drop it.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from ..protocol import codec
from ..protocol.codec import Array
from ..protocol.memory import Arena


class Part:
    __slots__ = ("__weakref__", "_on_drop", "_unsent", "_value", "id", "payload")

    def __init__(self, store: "Store", value: Any) -> None:
        self.id, self._on_drop = next(store.ids), store.on_drop
        self._value = value  # the payload may only point at it
        self.payload = codec.encode(value, store.arena)
        self._unsent = max(0, getattr(value, "nbytes", 0) - codec.size_of(self.payload))

    def count_sending(self) -> int:
        """The bytes that move if it is sent now. Those in shared memory move only once."""
        size, self._unsent = codec.size_of(self.payload) + self._unsent, 0
        return size

    def __del__(self) -> None:
        self._on_drop(self.id)


class Store:
    """`on_drop` is called from any thread, at any moment."""

    def __init__(self, arena: Arena | None, on_drop: Callable[[int], object]) -> None:
        self.arena, self.on_drop = arena, on_drop
        self.ids = itertools.count(1)
        self._by_content: weakref.WeakValueDictionary[Any, Part] = weakref.WeakValueDictionary()

    def allocate(self, size: int) -> Array:
        if self.arena and size > codec.INLINE_BYTES:
            return self.arena.allocate(size)
        return np.empty(size, np.uint8)

    def array(self, array: Array) -> Part:
        """A part with the array's present content: the same one as before, if that still lives."""
        if not array.flags.c_contiguous:
            array = array.copy()
        raw = array.reshape(-1).view(np.uint8)
        content = xxh3_128_digest(raw.data), array.dtype, array.shape
        part = self._by_content.get(content)
        if part is None:
            copy = self.allocate(len(raw))
            copy[:] = raw
            part = self._by_content[content] = Part(
                self, np.ndarray(array.shape, array.dtype, copy)
            )
        return part

    def value(self, value: Any) -> Part:
        """The same for a tree, or anything else that the codec takes and that holds no array."""
        content = xxh3_128_digest(b"".join(map(bytes, codec.encode(value))))
        part = self._by_content.get(content)
        if part is None:
            part = self._by_content[content] = Part(self, value)
        return part
