"""The trainer's parts: whatever workers hold for longer than one chunk.

A part lives as long as something here refers to it. When it dies, the workers are told to drop it.
"""

import functools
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
    __slots__ = ("__del__", "__weakref__", "_unsent", "_value", "id", "payload")

    def __init__(self, store: "Store", value: Any) -> None:
        self.id = next(store.ids)
        # Not a method: Python swallows a Ctrl-C that strikes in a finalizer's bytecode.
        self.__del__ = functools.partial(store.on_drop, self.id)
        self._value = value  # the payload may only point at it
        self.payload = codec.encode(value, store.arena)
        self._unsent = max(0, getattr(value, "nbytes", 0) - codec.size_of(self.payload))

    def count_sending(self) -> int:
        """The bytes that move if it is sent now. Those in shared memory move only once."""
        size, self._unsent = codec.size_of(self.payload) + self._unsent, 0
        return size


class Store:
    """`on_drop` is called from any thread, at any moment."""

    def __init__(self, arena: Arena | None, on_drop: Callable[[int], object]) -> None:
        self.arena, self.on_drop = arena, on_drop
        self.ids = itertools.count(1)
        self._by_content: dict[Any, weakref.ref[Part]] = {}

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
        if part := self._find(content):
            return part
        copy = self.allocate(len(raw))
        copy[:] = raw
        return self._add(content, np.ndarray(array.shape, array.dtype, copy))

    def value(self, value: Any) -> Part:
        """The same for a tree, or anything else that the codec takes and that holds no array."""
        content = xxh3_128_digest(b"".join(map(bytes, codec.encode(value))))
        return self._find(content) or self._add(content, value)

    def _find(self, content: Any) -> Part | None:
        reference = self._by_content.get(content)
        return reference() if reference else None

    def _add(self, content: Any, value: Any) -> Part:
        # A WeakValueDictionary's callback is Python code, which could swallow a Ctrl-C.
        part, forget = Part(self, value), functools.partial(self._by_content.pop, content)
        self._by_content[content] = weakref.ref(part, forget)
        return part
