"""A tape: a program of scalar instructions, the steps around it, and the file that holds them.

A replay has two kinds of memory. *Registers* hold the scalars that the program works on. *Blocks*
stand for whole storages of the recorded run: the inputs, the outputs, and what torch is called on.
"""

import dataclasses
import functools
import mmap
import os
import struct
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

from .obstacles import Obstacle

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Span:
    """A range of one of the tape's arrays, or of the registers."""

    start: int
    stop: int

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)


@dataclass(frozen=True, slots=True)
class View:
    """A tensor, as a place in a block. Strides and offset count elements."""

    block: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int
    is_conjugate: bool = False
    is_negated: bool = False


@dataclass(frozen=True, slots=True)
class Input:
    """Fills a block from the replay's arrays: several of them, if they shared a storage."""

    block: int
    size: int
    positions: tuple[int, ...]
    views: tuple[View, ...]
    is_written: bool


@dataclass(frozen=True, slots=True)
class FillConstant:
    """Fills a block from a span of `Tape.data`."""

    block: int
    dtype: torch.dtype
    data: Span


@dataclass(frozen=True, slots=True)
class LoadRegisters:
    """Copies a block's elements, listed in `Tape.indices`, to a span of the registers."""

    block: int
    size: int
    elements: Span
    registers: Span


@dataclass(frozen=True, slots=True)
class Run:
    """Runs a span of the program."""

    instructions: Span


@dataclass(frozen=True, slots=True)
class StoreRegisters:
    """Copies registers to a block's elements, both listed in `Tape.indices`.

    A block that does not exist yet starts as zeros.
    """

    block: int
    dtype: torch.dtype
    size: int
    elements: Span
    registers: Span


@dataclass(frozen=True, slots=True)
class CallOperator:
    """Calls an ATen operator, with a `View` for each tensor.

    `results` has one item for each value that the operator returns, with lists flattened: a `View`
    of a new block, None for a tensor that is not new, or the Python value that must come again.
    """

    operator: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[Any, ...]
    obstacle: int


@dataclass(frozen=True, slots=True)
class FreeBlocks:
    """Frees blocks that no later step reads."""

    blocks: tuple[int, ...]


Step = Input | FillConstant | LoadRegisters | Run | StoreRegisters | CallOperator | FreeBlocks

_RECORDS = {
    kind.__name__: kind
    for kind in (
        Span,
        View,
        Input,
        FillConstant,
        LoadRegisters,
        Run,
        StoreRegisters,
        CallOperator,
        FreeBlocks,
        Obstacle,
    )
}
_TORCH_NAMES = (torch.dtype, torch.layout, torch.memory_format)
_MAGIC = b"lftape01"
_PREFIX = struct.Struct("<8sQ")
_ARRAYS = {
    "program": np.dtype((np.uint32, 4)),
    "constants": np.dtype(np.float64),
    "indices": np.dtype(np.int64),
    "guards": np.dtype((np.int64, 2)),
    "data": np.dtype(np.uint8),
}
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Tape:
    """All that a replay needs. It holds no code, and is never written after it is made."""

    program: NDArray[np.uint32]
    constants: NDArray[np.float64]  # The values of the first registers.
    indices: NDArray[np.int64]
    guards: NDArray[np.int64]  # Rows of (a guard's first instruction, its place in `obstacles`).
    data: NDArray[np.uint8]
    steps: tuple[Step, ...]
    outputs: tuple[View, ...]
    obstacles: tuple[Obstacle, ...]
    register_count: int
    input_count: int
    draws: bool  # Whether a replay uses torch's global generator.

    @property
    def nbytes(self) -> int:
        """The size of the arrays, and about that of one replayer's registers and steps."""
        arrays = sum(int(getattr(self, name).nbytes) for name in _ARRAYS)
        return arrays + 8 * self.register_count + 1000 * len(self.steps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a msgpack header, and then the arrays."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        header = msgpack.packb(
            fields | {name: len(fields[name]) for name in _ARRAYS}, default=_encode
        )
        with open(path, "wb") as file:
            file.write(_PREFIX.pack(_MAGIC, len(header)) + header)
            for name in _ARRAYS:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.write(fields[name].data)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Tape":
        """Maps a saved tape, so that all processes share one copy of its arrays."""
        try:
            with open(path, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            magic, length = _PREFIX.unpack_from(memory)
            if magic != _MAGIC:
                raise ValueError("it does not start as one")
            offset = _PREFIX.size + length
            header = memory[_PREFIX.size : offset]
            fields = msgpack.unpackb(header, use_list=False, object_hook=_decode)
            for name, dtype in _ARRAYS.items():
                offset += -offset % _ALIGNMENT
                fields[name] = np.frombuffer(memory, dtype, fields[name], offset)
                offset += fields[name].nbytes
            return Tape(**fields)
        except (ValueError, struct.error) as error:
            raise ValueError(f"{os.fspath(path)} is not a whole tape: {error}") from None


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Raises TypeError if NumPy has no such dtype."""
    return np.dtype(_NUMPY_NAMES.get(dtype, "no such dtype"))


_NUMPY_NAMES = {
    getattr(torch, name): name
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


def flatten(value: object) -> list[Any]:
    """The items of an operator's arguments or results, out of their lists and tuples."""
    if not isinstance(value, (list, tuple)):
        return [value]
    return [leaf for item in value for leaf in flatten(item)]


def can_be_saved(value: object) -> bool:
    """Whether a tape can hold this argument of an operator, which is no tensor and no list."""
    kinds = (bool, int, float, complex, str, torch.device, *_TORCH_NAMES)
    return value is None or isinstance(value, kinds)


def _encode(value: Any) -> dict[str, Any]:
    """The key "" marks what `_decode` must build. No operator has a keyword of that name."""
    if isinstance(value, _TORCH_NAMES):
        return {"": ("torch", str(value).removeprefix("torch."))}
    if isinstance(value, torch.device):
        return {"": ("device", str(value))}
    if isinstance(value, complex):
        return {"": ("complex", value.real, value.imag)}
    return {"": (type(value).__name__, *(getattr(value, name) for name in value.__match_args__))}


def _decode(mapping: dict[str, Any]) -> Any:
    if "" not in mapping:
        return mapping
    kind, *fields = mapping[""]
    return _BUILDERS[kind](*fields)


_BUILDERS: dict[str, Any] = {
    **_RECORDS,
    "torch": vars(torch).__getitem__,
    "device": torch.device,
    "complex": complex,
}
