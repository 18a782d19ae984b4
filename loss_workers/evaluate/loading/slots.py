"""A worker's views of the shared tensors. Their memory is the machine's until `fn` writes to it."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch

from ....protocol.codec import Array
from ....protocol.leaves import ArrayLeaf, TensorLeaf
from ....protocol.machine import system
from ....protocol.machine.memory import SharedFile
from ....protocol.plans import Place
from ....protocol.tensors import to_tensor

# To compare more than this after every sample would cost more than most samples.
_CHEAP_TO_COMPARE = 16 << 20
# To copy and compare this much costs less than the system calls that map and watch it.
_CHEAPER_TO_COPY = 16 << 10


class Bundle:
    """A worker's own view of one part with shared tensors: a copy-on-write mapping, or a copy."""

    def __init__(self, part: int, file: SharedFile, address: int, size: int) -> None:
        self.part, self._file, self._address = part, file, address
        self.baseline = file.window(address, max(1, size))  # what each sample must find
        self.is_private = size <= _CHEAPER_TO_COPY  # so a write need not cause a page fault
        if self.is_private:
            self.array = _aligned_copy(self.baseline)
            self.baseline = self.baseline.copy()
        else:
            self.array = file.copy_on_write(address, size)

    def settle(self) -> None:
        """Takes what loading has written, as a `__setstate__` may, for the start of each sample."""
        if self.written():
            self.baseline, self.is_private = self.array.copy(), True

    @functools.cached_property
    def is_costly_to_check(self) -> bool:
        """Whether it is large, and the system cannot tell which pages have been written."""
        is_large = len(self.array) > _CHEAP_TO_COMPARE and not self.is_private
        return is_large and system.has_copied_pages(self.array[:1]) is None

    def written(self) -> bool:
        if len(self.array) <= _CHEAPER_TO_COPY:
            return self.array.tobytes() != self.baseline.tobytes()
        found = None if self.is_private else system.has_copied_pages(self.array)
        return self.differs(0, len(self.array)) if found is None else found

    def differs(self, offset: int, size: int) -> bool:
        sides = (system.address_of(side) + offset for side in (self.array, self.baseline))
        return bool(system.libc.memcmp(*map(ctypes.c_void_p, sides), ctypes.c_size_t(size)))

    def restore(self) -> None:
        if self.is_private:
            self.array[:] = self.baseline
        else:
            self._file.copy_on_write(self._address, len(self.array), self.array)


def _aligned_copy(block: Array) -> Array:
    """Kernels may round by alignment, which must be the same on every worker."""
    room = np.empty(len(block) + 64, np.uint8)
    copy = room[-system.address_of(room) % 64 :][: len(block)]
    copy[:] = block
    return copy


class Slot:
    """One shared tensor or array."""

    __slots__ = (
        "array",
        "bundle",
        "is_parameter",
        "is_tensor",
        "leaf",
        "offset",
        "requires_grad",
        "value",
    )

    def __init__(self, leaf: TensorLeaf | ArrayLeaf, bundle: Bundle, place: Place) -> None:
        self.leaf, self.is_tensor = leaf, isinstance(leaf, TensorLeaf)
        self.requires_grad = isinstance(leaf, TensorLeaf) and leaf.requires_grad
        self.is_parameter = self.requires_grad or (
            isinstance(leaf, TensorLeaf) and leaf.is_parameter
        )
        self.bundle: Bundle | None
        self.array: Array
        self._view(bundle, place)
        self.value: Any = self.array
        if isinstance(leaf, TensorLeaf):
            tensor = to_tensor(self.array, leaf.dtype)
            wrap = torch.nn.Parameter if leaf.is_parameter else torch.Tensor.requires_grad_
            self.value = wrap(tensor, leaf.requires_grad)

    def lies_at(self, part: int, place: Place) -> bool:
        return self.bundle is not None and (self.bundle.part, self.offset) == (part, place.offset)

    def move(self, bundle: Bundle, place: Place) -> None:
        """Gives the same tensor other contents. Views of the old ones, in kept graphs, stay."""
        self._view(bundle, place)
        self.reset()

    def reset(self) -> None:
        if self.is_tensor:
            self.value.data = to_tensor(self.array, self.leaf.dtype)

    def vacate(self) -> None:
        self.bundle, self.array = None, np.empty(0, self.array.dtype)
        self.reset()

    def _view(self, bundle: Bundle, place: Place) -> None:
        _, self.offset, dtype, shape = place
        self.bundle = bundle
        array: Array = np.ndarray(shape, dtype, bundle.array, self.offset)
        # An array in Fortran's order has travelled as its transpose.
        self.array = array.T if isinstance(self.leaf, ArrayLeaf) and self.leaf.is_fortran else array
