"""Turns msgpack values that hold NumPy arrays into frames, and back.

Frame 0 is the msgpack header. An array in it is a descriptor that says where its elements are,
always in C order: behind the descriptor, in the frames that follow, or in shared memory.
Tuples come back as lists. Decoding runs no code, and either succeeds or raises ProtocolError.
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import msgpack
import numpy as np
from numpy.typing import NDArray

from .errors import ProtocolError

Array: TypeAlias = NDArray[Any]
Frame: TypeAlias = bytes | Array

# Below this size, a copy into the header is cheaper than a frame of its own.
INLINE_BYTES = 32 * 1024
# Heartbeats are only seen between frames, so a frame must cross a slow link in a few seconds.
FRAME_BYTES = 4 * 1024 * 1024
# Booleans, numbers, fixed-width text, dates and durations: the dtypes that hold no pointers.
PLAIN_KINDS = "biufcSUMm"

_ARRAY, _SCALAR, _COMPLEX, _BIG_INT = range(4)
_IN_HEADER, _IN_FRAMES, _IN_MEMORY = range(3)
_DESCRIPTOR = struct.Struct("<BBBQ")  # place, length of the dtype's name, dimensions, position


class Memory(Protocol):
    """Memory that the sender and the receiver both see."""

    def locate(self, array: Array) -> int | None:
        """The offset at which the receiver finds a contiguous array's bytes, if there is one."""

    def window(self, offset: int, size: int) -> Array:
        """The bytes at an offset, or ProtocolError if they do not exist."""


def encode(value: Any, memory: Memory | None = None) -> list[Frame]:
    """Large arrays are not copied: they must stay as they are until the frames are sent."""
    frames: list[Frame] = [b""]
    header_room = FRAME_BYTES

    def describe(array: Array) -> bytes:
        nonlocal header_room
        name = _name(array.dtype)
        if not array.flags.c_contiguous:
            array = array.copy()
        size, elements = array.nbytes, b""
        position = memory.locate(array) if memory and size >= 1024 else None
        if position is not None:
            place = _IN_MEMORY
        elif size <= min(INLINE_BYTES, header_room):
            place, position, elements = _IN_HEADER, 0, array.tobytes()
            header_room -= size
        else:
            place, position = _IN_FRAMES, len(frames)
            raw = array.reshape(-1).view(np.uint8)
            frames.extend(raw[at : at + FRAME_BYTES] for at in range(0, size, FRAME_BYTES))
        start = _DESCRIPTOR.pack(place, len(name), array.ndim, position)
        return b"".join((start, name, struct.pack(f"<{array.ndim}Q", *array.shape), elements))

    def extend(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return msgpack.ExtType._make((_ARRAY, describe(item)))
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, np.generic):
            return msgpack.ExtType(_SCALAR, describe(np.asarray(item)))
        if type(item) is complex:
            return msgpack.ExtType(_COMPLEX, struct.pack("<2d", item.real, item.imag))
        if type(item) is int:
            return msgpack.ExtType(_BIG_INT, item.to_bytes(item.bit_length() // 8 + 1, signed=True))
        raise TypeError(f"{type(item).__qualname__} is not plain data")

    header = msgpack.packb(value, default=extend, strict_types=True, unicode_errors="surrogatepass")
    frames[0] = header if len(header) <= INLINE_BYTES else np.frombuffer(header, np.uint8)
    return frames


def decode(frames: Sequence[Any], memory: Memory | None = None) -> Any:
    """Arrays come back aligned and writable. Those in frames or shared memory are views."""

    def read(data: bytes) -> Array:
        place, name_size, dimensions, position = _DESCRIPTOR.unpack_from(data)
        shape_at = _DESCRIPTOR.size + name_size
        dtype = _dtype(data[_DESCRIPTOR.size : shape_at])
        shape = struct.unpack_from(f"<{dimensions}Q", data, shape_at)
        size = math.prod(shape) * dtype.itemsize
        if place == _IN_HEADER:
            raw = np.frombuffer(data, np.uint8, offset=shape_at + 8 * dimensions)
        elif place == _IN_FRAMES and position > 0:
            pieces = frames[position : position - (-size // FRAME_BYTES)]
            views = [np.frombuffer(piece, np.uint8) for piece in pieces]
            raw = views[0] if len(views) == 1 else np.concatenate(views)
        elif place == _IN_MEMORY and memory:
            raw = memory.window(position, size)
        else:
            raise ProtocolError("an array lies in a place that this side cannot read")
        if raw.nbytes != size:
            raise ProtocolError(f"an array of shape {shape} needs {size} bytes; {raw.nbytes} came")
        array: Array = np.ndarray(shape, dtype, raw)
        flags = array.flags
        return array if flags.writeable and flags.aligned else array.copy()

    def extension(code: int, data: bytes) -> Any:
        if code == _ARRAY:
            return read(data)
        if code == _SCALAR:
            return read(data).reshape(())[()]
        if code == _COMPLEX:
            return complex(*struct.unpack("<2d", data))
        if code == _BIG_INT:
            return int.from_bytes(data, signed=True)
        raise ProtocolError(f"unknown msgpack extension {code}")

    try:
        return msgpack.unpackb(
            frames[0], ext_hook=extension, strict_map_key=False, unicode_errors="surrogatepass"
        )
    except (ValueError, TypeError, IndexError, OverflowError, BufferError, struct.error) as error:
        raise ProtocolError(f"a message is cut or malformed: {error!r}") from error


def size_of(frames: Sequence[Frame]) -> int:
    return sum(map(len, frames))


@functools.lru_cache(256)
def _name(dtype: np.dtype[Any]) -> bytes:
    if dtype.kind not in PLAIN_KINDS:
        raise TypeError(f"an array of dtype {dtype} is not plain data")
    return dtype.str.encode()


@functools.lru_cache(256)
def _dtype(name: bytes) -> np.dtype[Any]:
    text = name.decode()
    # NumPy parses a name with commas or brackets as a structure, which may hold objects.
    if text[:1] not in "<>|" or text[1] not in PLAIN_KINDS or "," in text or "(" in text:
        raise ProtocolError(f"{text!r} is not a plain dtype")
    return np.dtype(text)
