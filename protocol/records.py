"""Values laid end to end in memory, each readable without the others.

A record is two lengths, the codec's header, and the large arrays that the header points to. Parts,
samples' items and results that have no row all take this form.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import codec
from .codec import Array, Frame
from .errors import ProtocolError
from .machine import copying

# The header's length, and the whole record's. With no header, the record is a gap.
_LENGTHS = struct.Struct("<2Q")
_ALIGNMENT = 16
_PADDING = [bytes(-size % _ALIGNMENT) for size in range(_ALIGNMENT)]


class Packer:
    """Makes records, one after another."""

    def __init__(self) -> None:
        # Each large array and its padding, behind the offset at which it ends.
        self._kept = kept = list[tuple[int, Array, bytes]]()

        def keep(array: Array) -> int:
            offset, padding = kept[-1][0] if kept else 0, _PADDING[array.nbytes % _ALIGNMENT]
            kept.append((offset + array.nbytes + len(padding), codec.as_bytes(array), padding))
            return offset

        self._header = codec.header_packer(keep)

    def pack(self, value: object) -> list[Frame]:
        """The pieces of one record. Its large arrays are not copied."""
        kept = self._kept
        try:
            header = self._header(value)
            padded = header + _PADDING[len(header) % _ALIGNMENT]
            size = _LENGTHS.size + len(padded) + (kept[-1][0] if kept else 0)
            pieces: list[Frame] = [_LENGTHS.pack(len(header), size) + padded]
            for _, array, padding in kept:
                pieces += array, padding
            return pieces
        finally:
            kept.clear()


def lay_out(pieces: list[Frame], block: Array) -> None:
    """Copies the pieces into the block, end to end."""
    view, at = block.data, 0
    for piece in pieces:
        if type(piece) is bytes:
            view[at : at + len(piece)] = piece
        else:
            copying.copy(block[at : at + len(piece)], np.asarray(piece))
        at += len(piece)


def blank(records: Array) -> None:
    """Makes readers pass over them."""
    _LENGTHS.pack_into(records.data, 0, 0, len(records))


def read(block: Array, at: int = 0) -> Any:
    """The value of the record that starts there. Its large arrays are views."""
    return _RecordMemory(block, at).value()


def read_all(block: Array) -> Iterator[Any]:
    at = 0
    while at < len(block):
        record = _RecordMemory(block, at)
        if record.header:
            yield record.value()
        at = record.stop


class _RecordMemory:
    """The codec's `Memory`, for the arrays behind a header."""

    __slots__ = ("_block", "_start", "header", "stop")

    def __init__(self, block: Array, at: int) -> None:
        start = at + _LENGTHS.size
        header, size = _LENGTHS.unpack_from(block.data, at) if start <= len(block) else (0, 0)
        if not start + header <= at + size <= len(block):
            raise ProtocolError("a record is cut or malformed")
        self._block, self._start, self.header, self.stop = block, start, header, at + size

    def value(self) -> Any:
        return codec.decode([self._block.data[self._start : self._start + self.header]], self)

    def locate(self, array: Array) -> None:
        return None

    def window(self, offset: int, size: int) -> Array:
        start = self._start + self.header + -self.header % _ALIGNMENT + offset
        if start + size > self.stop:
            raise ProtocolError(f"{size} bytes at {offset} lie outside their record")
        return self._block[start : start + size]
