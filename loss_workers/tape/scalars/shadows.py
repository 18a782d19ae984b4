"""Where the value of each element of each tensor is, during a recording.

Every storage has a shadow, which holds a row of the table for each element. A tensor's elements are
found by laying its strides over the shadow, so views cost nothing and aliasing is as in torch.

A storage that is an input, or that torch is called on, also has a block. Its elements are *loaded*
from the block when a rule first reads them, and those that rules wrote are *stored* in it when a
call or an output needs them.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..native import opcodes as op
from ..obstacles import CannotRecord, NoRule
from ..tape import CallOperator, Input, View
from .table import Rows, Table, fits_registers

# The dtypes whose values a register can hold.
HELD_DTYPES = frozenset(
    getattr(torch, name)
    for name in ["float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64"]
)


@dataclass(slots=True, eq=False)
class Shadow:
    """What a recording knows about one storage."""

    block: int
    dtype: torch.dtype
    size: int
    # The row of each element, or ~element for one that is not loaded. None if no rule has used it.
    rows: Rows | None = None
    is_whole: bool = False  # Whether every element has a row.
    source: int | None = None  # What `loads` come from: a place in `Shadows.sources`.
    has_unstored: bool = False
    stored_rows: Rows | None = None  # `rows` as they were when the block last agreed with them.
    origin: int = 0  # The offset in the storage of element 0. An input may be a part of a storage.
    is_input: bool = False
    has_gaps: bool = False  # Whether some elements may belong to no input.
    why_read_only: str | None = None
    write_count: int = 0
    # For NumPy's memory, which can change unseen: the memory, and its bytes when it was met.
    borrowed: tuple[NDArray[Any], NDArray[Any]] | None = None
    # For a copy that stands for a view: the viewed storage, and its `write_count` at that time.
    original: "tuple[Shadow, int] | None" = None
    # The block of such a copy that was written, until the copy has been written back to this one.
    awaited_block: int | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """A block's contents just after one event."""

    event: int
    block: int
    size: int


@dataclass(frozen=True, slots=True)
class StoreEvent:
    """Elements go to a block. Their STORE rows begin at the event's row."""

    block: int
    dtype: torch.dtype
    size: int
    elements: NDArray[np.intp]
    is_first: bool  # Whether this makes the block.


@dataclass(frozen=True, slots=True)
class ConstantEvent:
    """A block gets values that are the same in every replay."""

    block: int
    dtype: torch.dtype
    data: bytes


@dataclass(frozen=True, slots=True)
class CallEvent:
    """Torch is called. `blocks` are those of its arguments, `written` among them."""

    call: CallOperator
    blocks: tuple[int, ...]
    written: tuple[int, ...]


Event = Input | StoreEvent | ConstantEvent | CallEvent


@dataclass
class Shadows:
    """The shadows of a recording, and the events outside the table, each with its place in it."""

    table: Table
    events: list[tuple[int, Event]] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    input_count: int = 0
    _block_count: int = 0
    # A shadow is freed with its storage.
    _by_storage: "weakref.WeakKeyDictionary[Any, Shadow]" = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def add_inputs(self, tensors: Sequence[Tensor], reasons: Sequence[str | None]) -> None:
        """`reasons` has, for each tensor, the refusal for a write into it, or None."""
        groups: dict[Any, list[tuple[int, Tensor, str | None]]] = {}
        for tensor, reason in zip(tensors, reasons, strict=True):
            if is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg()):
                member = self.input_count, tensor, reason
                groups.setdefault(tensor.untyped_storage(), []).append(member)
            self.input_count += 1
        for storage, group in groups.items():
            places, members, group_reasons = zip(*group, strict=True)
            if storage in self._by_storage or len({each.dtype for each in members}) > 1:
                raise CannotRecord(
                    "has inputs that share their memory in a way that no tape follows"
                )
            origin = min(each.storage_offset() for each in members)
            size = max(_end(each) for each in members) - origin
            shadow = self._new(storage, members[0].dtype, size)
            shadow.origin, shadow.is_input = origin, True
            shadow.has_gaps = all(_reach(each) < size for each in members)
            shadow.why_read_only = next(filter(None, group_reasons), None)
            views = tuple(_view(shadow, each) for each in members)
            self.add_event(Input(shadow.block, size, places, views, is_written=False))
            self.renew(shadow)

    def find(self, tensor: Tensor) -> Shadow:
        shadow = self._by_storage.get(tensor.untyped_storage())
        if shadow is None:
            raise CannotRecord("reads a tensor that it was not given and did not make")
        if shadow.borrowed and not _is_unchanged(tensor, *shadow.borrowed):
            raise CannotRecord("changes a NumPy array whose memory a tensor shares")
        if shadow.awaited_block is not None:
            raise CannotRecord("indexes a tensor by a tensor, and writes into that view")
        if shadow.original and shadow.original[0].write_count != shadow.original[1]:
            raise CannotRecord(
                "indexes a tensor by a tensor, and then changes it while that view lives"
            )
        return shadow

    def is_known(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._by_storage

    def read(self, tensor: Tensor, *, any_size: bool = False) -> Rows:
        """The rows of the tensor's elements, as a view of its shadow."""
        shadow = self.find(tensor)
        if tensor.dtype is not shadow.dtype or tensor.is_neg():
            raise NoRule
        if not shadow.is_whole:
            self._load(shadow, tensor, any_size)
        return _rows_of(shadow, tensor)

    def create(self, tensor: Tensor, rows: Rows | None) -> Shadow:
        """Notes a tensor with a new storage, which holds `rows` and zeros."""
        storage = tensor.untyped_storage()
        shadow = self._new(storage, tensor.dtype, storage.nbytes() // tensor.itemsize)
        if rows is not None:
            shadow.rows = np.zeros(shadow.size, np.int32)
            shadow.is_whole = shadow.has_unstored = True
            _rows_of(shadow, tensor)[...] = rows
        return shadow

    def write(self, tensor: Tensor, rows: Rows) -> None:
        shadow = self.find(tensor)
        if tensor.dtype is not shadow.dtype or tensor.is_neg():
            raise NoRule
        self.note_write(shadow)
        all_rows = _all_rows(shadow)
        if not shadow.has_unstored:
            shadow.stored_rows, shadow.has_unstored = all_rows.copy(), True
        _rows_of(shadow, tensor)[...] = rows

    def note_write(self, shadow: Shadow) -> None:
        if shadow.why_read_only:
            raise CannotRecord(shadow.why_read_only)
        shadow.write_count += 1
        if shadow.original:
            viewed = shadow.original[0]
            self.note_write(viewed)
            viewed.awaited_block, shadow.original = shadow.block, (viewed, viewed.write_count)

    def note_stand_in(self, copy: Tensor, viewed: Tensor) -> None:
        """Notes a copy that fn takes for a view. No write may show the difference."""
        shadow, original = self.find(copy), self.find(viewed)
        shadow.original = original.original or (original, original.write_count)
        if original.original:
            shadow.why_read_only = "indexes a tensor by tensors, and writes into that view"

    def note_write_back(self, copy: Tensor) -> None:
        """Notes that a stand-in is about to be written to the place that it was copied from."""
        shadow = self.find(copy)
        if shadow.original and shadow.original[0].awaited_block == shadow.block:
            shadow.original[0].awaited_block = None

    def check_strided_view(self, tensor: Tensor) -> None:
        """`as_strided` could reach the memory around an input, which a replay is not given."""
        shadow = self.find(tensor)
        is_inside = (
            shadow.origin <= tensor.storage_offset() and _end(tensor) <= shadow.origin + shadow.size
        )
        if shadow.is_input and (shadow.has_gaps or not is_inside):
            raise CannotRecord("uses as_strided on an input that is a part of a larger tensor")

    def view_in_block(self, tensor: Tensor) -> View:
        """Brings the tensor's block up to date, and returns the tensor's place in it."""
        shadow = self.find(tensor)
        if shadow.has_unstored and shadow.rows is not None:
            is_first = shadow.stored_rows is None
            elements = np.flatnonzero(shadow.rows != (0 if is_first else shadow.stored_rows))
            self.add_event(StoreEvent(shadow.block, shadow.dtype, shadow.size, elements, is_first))
            self.table.append(elements.shape, op.STORE, shadow.rows[elements])
            shadow.has_unstored, shadow.stored_rows = False, None
        return _view(shadow, tensor)

    def create_in_block(self, tensor: Tensor) -> tuple[Shadow, View]:
        """Notes a tensor with a new storage, which the next event fills."""
        shadow = self.create(tensor, None)
        return shadow, _view(shadow, tensor)

    def add_event(self, event: Event) -> None:
        self.events.append((self.table.count, event))

    def renew(self, shadow: Shadow) -> None:
        """Notes that the last event has filled or changed the shadow's block."""
        shadow.rows, shadow.is_whole, shadow.source = None, False, len(self.sources)
        self.sources.append(Source(len(self.events) - 1, shadow.block, shadow.size))

    def _new(self, storage: object, dtype: torch.dtype, size: int) -> Shadow:
        shadow = self._by_storage[storage] = Shadow(self._block_count, dtype, size)
        self._block_count += 1
        return shadow

    def _load(self, shadow: Shadow, tensor: Tensor, any_size: bool) -> None:
        most = shadow.size if any_size else self.table.widest
        if shadow.dtype not in HELD_DTYPES or (shadow.rows is None and _reach(tensor) > most):
            raise NoRule
        if shadow.dtype is torch.int64 and not fits_registers(tensor.numpy()):
            raise NoRule
        all_rows = _all_rows(shadow)
        # All of a small block is loaded at once, which spares later reads this search.
        wanted = all_rows if shadow.size <= most else _rows_of(shadow, tensor)
        missing = wanted[wanted < 0]
        if wanted is not all_rows and 0 in tensor.stride():
            missing = np.unique(missing)
        if len(missing) > most:
            raise NoRule
        if len(missing):
            loads = self.table.append(missing.shape, op.LOAD, shadow.source, ~missing)
            if shadow.dtype is torch.int64:
                loads = self.table.append(missing.shape, op.COPY + op.TO_INTEGER, loads)
            all_rows[~missing] = loads
        shadow.is_whole = wanted is all_rows


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor in this process's memory."""
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.layout is torch.strided and tensor.is_cpu and not is_special


def _all_rows(shadow: Shadow) -> Rows:
    if shadow.rows is None:
        shadow.rows = np.arange(-1, -1 - shadow.size, -1, dtype=np.int32)
    return shadow.rows


def _rows_of(shadow: Shadow, tensor: Tensor) -> Rows:
    rows, offset, strides = (
        _all_rows(shadow),
        tensor.storage_offset() - shadow.origin,
        tensor.stride(),
    )
    if not strides:
        return rows[offset, ...]
    if tensor.is_contiguous():
        return rows[offset : offset + tensor.numel()].reshape(tensor.shape)
    return np.ndarray(tensor.shape, np.int32, rows, 4 * offset, [4 * each for each in strides])


def _view(shadow: Shadow, tensor: Tensor) -> View:
    offset = int(tensor.storage_offset())
    if shadow.origin:
        offset -= shadow.origin * shadow.dtype.itemsize // tensor.itemsize
    flags = tensor.is_conj(), tensor.is_neg()
    return View(shadow.block, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, *flags)


def _end(tensor: Tensor) -> int:
    """The offset after the tensor's last element."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return int(tensor.storage_offset()) + span


def _reach(tensor: Tensor) -> int:
    """How many elements the tensor has, counting those of an expanded dimension once."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in steps if stride)


def _is_unchanged(tensor: Tensor, memory: NDArray[Any], original: NDArray[Any]) -> bool:
    part = slice(tensor.storage_offset() * tensor.itemsize, _end(tensor) * tensor.itemsize)
    return np.array_equal(memory[part], original[part])
