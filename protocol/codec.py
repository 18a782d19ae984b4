"""Turns msgpack values that hold NumPy arrays into frames, and back.

Frame 0 is the msgpack header. An array in it is a descriptor that says where its elements are,
always in C order: behind the descriptor, in the frames that follow, or in memory that both see.
A header that fills its frame goes on in the last one, and so backwards, up to one that is not full.
Tuples come back as lists, and members of an enum as their values.
Decoding runs no code, and either succeeds or raises ProtocolError.
"""

import enum
import functools
import math
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgpack
import numpy as np
from numpy.typing import NDArray

from .errors import ProtocolError

Array: TypeAlias = NDArray[Any]
Frame: TypeAlias = bytes | Array

# Below this size, a copy into the header is cheaper than a frame of its own.
INLINE_BYTES = 32 * 1024
# Heartbeats are only seen between frames, so a frame must cross a slow link in a few seconds.
FRAME_BYTES = 512 * 1024
# Below this size, a copy into the header is cheaper than finding the array in memory.
LOCATED_BYTES = 1024
# Booleans, numbers, fixed-width text, dates and durations: the dtypes that hold no pointers.
PLAIN_KINDS = "biufcSUMm"
# NumPy parses much more: structures, which may hold objects, and units that divide by zero.
_PLAIN_NAME = re.compile(rf"[<>|][{PLAIN_KINDS}][1-9]\d*(\[([1-9]\d*)?[A-Za-z]+\])?".encode())

_ARRAY, _SCALAR, _COMPLEX, _BIG_INT = range(4)
_IN_HEADER, _IN_FRAMES, _IN_MEMORY = range(3)
# The dtype's name follows, such as "<f4"; then 8 bytes a dimension; then any inline elements.
_DESCRIPTOR = struct.Struct("<BBBQ")  # place, length of the dtype's name, dimensions, position
# NumPy raises SystemError for a character beyond Unicode.
_MALFORMED = (
    ValueError,
    TypeError,
    IndexError,
    OverflowError,
    BufferError,
    SystemError,
    struct.error,
)


class Memory(Protocol):
    """Memory that the sender and the receiver both see."""

    def locate(self, array: Array) -> int | None:
        """The offset at which the receiver finds a contiguous array's bytes, if there is one."""

    def window(self, offset: int, size: int) -> Array:
        """The bytes at an offset, or ProtocolError if they do not exist."""


def encode(value: object, memory: Memory | None = None) -> list[Frame]:
    """Large arrays are not copied: they must stay as they are until the frames are sent."""
    frames: list[Frame] = [b""]

    def place(array: Array) -> tuple[int, int]:
        size = array.nbytes
        if memory and size >= LOCATED_BYTES and (offset := memory.locate(array)) is not None:
            return _IN_MEMORY, offset
        if size <= INLINE_BYTES:
            return _IN_HEADER, 0
        first, raw = len(frames), as_bytes(array)
        frames.extend(raw[at : at + FRAME_BYTES] for at in range(0, size, FRAME_BYTES))
        return _IN_FRAMES, first

    frames[0] = header = _Packer(default=functools.partial(_extend, place)).pack(value)
    if len(header) > INLINE_BYTES:
        raw = np.frombuffer(header, np.uint8)
        frames[0], *rest = (
            raw[at : at + FRAME_BYTES] for at in range(0, len(raw) + 1, FRAME_BYTES)
        )
        frames += reversed(rest)
    return frames


def pack(value: object) -> bytes:
    """A header alone, with any array inside it. Equal bytes mean values of the same types too."""
    packed: bytes = _Packer(default=_extend_in_header).pack(value)
    return packed


def header_packer(keep: Callable[[Array], int]) -> Callable[[Any], bytes]:
    """Makes headers alone, for many values. `keep` gives each large array an offset in memory."""

    def place(array: Array) -> tuple[int, int]:
        return (_IN_HEADER, 0) if array.nbytes < LOCATED_BYTES else (_IN_MEMORY, keep(array))

    pack: Callable[[Any], bytes] = _Packer(default=functools.partial(_extend, place)).pack
    return pack


def decode(frames: Sequence[object], memory: Memory | None = None, hollow: bool = False) -> Any:
    """Arrays come back aligned and writable. Those in frames or shared memory are views.

    With `hollow` they come back empty, for a receiver that has no room for them.
    """
    try:
        return msgpack.unpackb(
            frames[0] if len(frames) == 1 else _whole_header(frames),
            ext_hook=_nothing if hollow else functools.partial(_read_extension, frames, memory),
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except _MALFORMED as error:
        raise ProtocolError(f"a message is cut or malformed: {error!r}") from error


def _whole_header(frames: Sequence[Any]) -> Any:
    pieces = [frames[0]]
    while len(pieces) < len(frames) and len(pieces[-1]) == FRAME_BYTES:
        pieces.append(frames[-len(pieces)])
    return pieces[0] if len(pieces) == 1 else b"".join(pieces)


def as_bytes(array: Array) -> Array:
    """The array's bytes in C order; a view if they already are."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


_Packer = functools.partial(msgpack.Packer, strict_types=True, unicode_errors="surrogatepass")


def _extend(place: Callable[[Array], tuple[int, int]], item: object) -> Any:
    if isinstance(item, tuple):
        return list(item)
    if isinstance(item, np.ndarray):
        return _Extension((_ARRAY, _describe(item, place)))
    if isinstance(item, enum.Enum):
        return item.value
    if isinstance(item, np.generic):
        return _Extension((_SCALAR, _describe(np.asarray(item), place)))
    if type(item) is complex:
        return _Extension((_COMPLEX, struct.pack("<2d", item.real, item.imag)))
    if type(item) is int:
        return _Extension((_BIG_INT, item.to_bytes(item.bit_length() // 8 + 1, signed=True)))
    raise TypeError(f"{type(item).__qualname__} is not plain data")


# ExtType's own constructor checks its arguments in Python.
_Extension = functools.partial(tuple.__new__, msgpack.ExtType)
_extend_in_header = functools.partial(_extend, lambda _: (_IN_HEADER, 0))


def _describe(array: Array, place: Callable[[Array], tuple[int, int]]) -> bytes:
    where, position = place(array if array.flags.c_contiguous else array.copy())
    descriptor = _pack_descriptor(where, position, array.dtype, array.shape)
    return descriptor + array.tobytes() if where == _IN_HEADER else descriptor


def _nothing(code: int, data: bytes) -> Array:
    return np.empty(0, np.uint8)


def _read_extension(frames: Sequence[object], memory: Memory | None, code: int, data: bytes) -> Any:
    if code == _ARRAY:
        return _read(frames, memory, data)
    if code == _SCALAR:
        return _read(frames, memory, data).reshape(())[()]
    if code == _COMPLEX:
        return complex(*struct.unpack("<2d", data))
    if code == _BIG_INT:
        return int.from_bytes(data, signed=True)
    raise ProtocolError(f"unknown msgpack extension {code}")


def _read(frames: Sequence[Any], memory: Memory | None, data: bytes) -> Array:
    end = _DESCRIPTOR.size + data[1] + 8 * data[2]
    place, position, dtype, shape, size = _unpack_descriptor(data[:end])
    raw: Any
    if place == _IN_HEADER:
        raw = bytearray(data[end:])
    elif place == _IN_FRAMES and position > 0:
        pieces = frames[position : position - (-size // FRAME_BYTES)]
        views = [np.frombuffer(piece, np.uint8) for piece in pieces]
        raw = views[0] if len(views) == 1 else np.concatenate(views)
    elif place == _IN_MEMORY and memory:
        raw = memory.window(position, size)
    else:
        raise ProtocolError("an array lies in a place that this side cannot read")
    if len(raw) != size:
        raise ProtocolError(f"an array of shape {shape} needs {size} bytes; {len(raw)} came")
    array: Array = np.ndarray(shape, dtype, raw)
    return array if array.flags.behaved else array.copy()


class _Descriptor(NamedTuple):
    """Where an array's elements are, and what they are like."""

    place: int
    position: int  # its first frame, or its offset in memory
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int  # in bytes


# The samples of a ragged batch have the same few shapes, step after step.
@functools.lru_cache(4096)
def _pack_descriptor(
    place: int, position: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> bytes:
    if not _PLAIN_NAME.fullmatch(name := dtype.str.encode()):
        raise TypeError(f"an array of dtype {dtype} is not plain data")
    start = _DESCRIPTOR.pack(place, len(name), len(shape), position)
    return start + name + struct.pack(f"<{len(shape)}Q", *shape)


@functools.lru_cache(4096)
def _unpack_descriptor(packed: bytes) -> _Descriptor:
    place, name_size, dimensions, position = _DESCRIPTOR.unpack_from(packed)
    shape_at = _DESCRIPTOR.size + name_size
    if not _PLAIN_NAME.fullmatch(name := packed[_DESCRIPTOR.size : shape_at]):
        raise ProtocolError(f"{name!r} is not a plain dtype")
    dtype, shape = np.dtype(name.decode()), struct.unpack_from(f"<{dimensions}Q", packed, shape_at)
    return _Descriptor(place, position, dtype, shape, math.prod(shape) * dtype.itemsize)
