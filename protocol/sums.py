"""Sums of shared gradients, as workers write them and as nodes and trainers merge them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .codec import Array
from .machine import copying
from .machine.memory import aligned

# The sum stays in the processor's cache while each of the others is added to this much of it.
_TILE = 256 << 10
_PRESENT = re.compile(b"\x01+")
_THEIRS_ALONE_OR_BOTH = re.compile(b"\x01+|\x03+")


class SumPiece(NamedTuple):
    """Some bytes of a `Sum`'s block."""

    offset: int
    data: Array


class Sum:
    """A block with a flag for each tensor, then the tensors. One without its flag is undefined.

    `edges` has their offsets and their end. The first `wide` are of float64, the rest of float32;
    a complex one is pairs of those.
    """

    def __init__(self, block: Array, edges: Sequence[int], wide: int) -> None:
        self.block, self.edges, self._wide = block, edges, wide
        self.present, self.data = block[: len(edges) - 1], block[aligned(len(edges) - 1) :]

    @staticmethod
    def size(edges: Sequence[int]) -> int:
        return aligned(len(edges) - 1) + edges[-1]

    def clear(self) -> None:
        self.present[:] = 0

    def pieces(self) -> list[SumPiece]:
        """All of the block that is defined."""
        start = len(self.block) - len(self.data)
        spans = (found.span() for found in _PRESENT.finditer(self.present.tobytes()))
        edges = [(self.edges[first], self.edges[last]) for first, last in spans]
        return [SumPiece(0, self.present), *(SumPiece(start + a, self.data[a:b]) for a, b in edges)]

    def add(self, others: Sequence["Sum"]) -> None:
        """Adds them in this order."""
        steps = [step for other in others for step in self._steps(other)]

        def job(first: int, last: int) -> None:
            with np.errstate(all="ignore"):
                for tile in range(first * _TILE, last * _TILE, _TILE):
                    for source, start, stop, dtype in steps:
                        start, stop = max(start, tile), min(stop, tile + _TILE)
                        if start >= stop:
                            continue
                        if dtype is None:
                            self.data[start:stop] = source[start:stop]
                        else:
                            into: Array = self.data[start:stop].view(dtype)
                            into += source[start:stop].view(dtype)

        size = sum(stop - start for _, start, stop, _ in steps)
        copying.in_shares(job, -(-self.edges[-1] // _TILE) if steps else 0, size)

    def _steps(self, other: "Sum") -> Iterator[tuple[Array, int, int, type | None]]:
        """Ranges of bytes, each with the dtype to add them in, or None to copy them."""
        states = (2 * self.present + other.present).tobytes()
        self.present |= other.present
        for dtype, *within in ((np.float64, 0, self._wide), (np.float32, self._wide, len(states))):
            for found in _THEIRS_ALONE_OR_BOTH.finditer(states, *within):
                first, last = found.span()
                both = states[first] == 3
                yield other.data, self.edges[first], self.edges[last], dtype if both else None


class SumTree:
    """Merges the sums of ranges of units only as siblings of one binary tree.

    So the rounding depends neither on who ran them nor on when they came. The leaves are `block`
    units long, and each range must be a subtree. The left sibling's memory takes the result.
    """

    def __init__(self, block: int, units: int) -> None:
        self._block, self._units = block, units
        self.waiting: dict[tuple[int, int], Sum] = {}  # by start and width

    def add(self, start: int, stop: int, total: Sum) -> None:
        width = self._block << (-((start - stop) // self._block) - 1).bit_length()
        while width < self._units:
            is_left = start // width % 2 == 0
            sibling = start + width if is_left else start - width
            if sibling < self._units:
                if (other := self.waiting.pop((sibling, width), None)) is None:
                    break
                total, other = (total, other) if is_left else (other, total)
                total.add([other])
            start, width = min(start, sibling), 2 * width
        self.waiting[start, width] = total


def block_size(units: int, together: bool = False) -> int:
    """The tree's leaves: enough to share among workers, and few enough to merge.

    Samples that run `together` gain more from a large block than from more workers.
    """
    size = -(-units // min(128, max(16, units // 4)))
    return max(size, min(units, 16), min(units // 8, 64)) if together else size
