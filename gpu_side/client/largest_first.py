"""Which of a chunk's samples start before the others.

A call lasts until its last worker ends, so a long sample must not start late. How long a sample
will take is unknown, but one with more bytes mostly takes longer: a sequence, a graph, a mesh.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

# So many samples for each worker start in the order of their size. Any others are small beside a
# worker's share, and follow in the batch's order, in groups.
ORDERED_PER_WORKER = 4
# Sizes within this many bytes may differ only in their padding.
_PADDING = 16


class SampleSizes(NamedTuple):
    """The bytes of a request's samples. With no `edges`, all are of one size."""

    edges: Sequence[int] = ()  # were they laid end to end: where each starts, and the last ends
    pieces: int = 1  # units for each sample

    def differ(self, start: int, stop: int) -> bool:
        """Whether those units are not all of one size."""
        sizes = self._of_units(start, stop)
        return bool(sizes) and max(sizes) - min(sizes) > _PADDING

    def largest_first(self, start: int, stop: int, block: int, workers: int) -> list[int]:
        """The units among those that should start first, in order; or the starts of such blocks."""
        width = block or 1
        if not (1 < workers < (stop - start) / width and self.differ(start, stop)):
            return []
        sizes = self._of_units(start, stop)
        starts = range(start, stop, width)
        if block:
            sizes = [sum(sizes[at - start : at - start + block]) for at in starts]
        order = heapq.nlargest(ORDERED_PER_WORKER * workers, range(len(sizes)), sizes.__getitem__)
        return [starts[position] for position in order]

    def _of_units(self, start: int, stop: int) -> list[int]:
        edges, pieces = self
        units = range(start, stop) if edges else ()
        return [edges[unit // pieces + 1] - edges[unit // pieces] for unit in units]


EQUAL_SIZES = SampleSizes()
