"""A tape's key, and its inputs. All that fn can see of a call is in one or the other."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128

from ....protocol import codec
from ....protocol.codec import Array
from ....protocol.leaves import ArrayLeaf, PartLeaf, RowLeaf
from ....protocol.trees import leaves
from ..chunk import OpenChunk
from ..gradients.autograd import Cotangents
from ..loading.slots import Slot
from ..sample import Sample


class Keys:
    """Makes the keys of one plan's samples. They are equal on all of a node's workers."""

    def __init__(self, chunk: OpenChunk, trainer: int) -> None:
        self._chunk = chunk
        self._of_plan = self._of_chunk = _hash_of_plan(chunk, trainer)
        self._array_rows = [
            leaf.key
            for tree in chunk.call.arguments
            for leaf in leaves(tree)
            if isinstance(leaf, RowLeaf) and leaf.dtype is None
        ]

    def enter(self) -> None:
        """Takes in the shared values of the chunk that has been loaded."""
        values = self._chunk.values
        # An object may have kept what it read of a tensor while it was unpickled.
        constant = [
            slot.array
            for key, slot in sorted(self._chunk.loaded.slots.items())
            if not slot.is_tensor or key in values.program.read_in_loading
        ]
        self._of_chunk = hash_of(self._of_plan, constant) if constant else self._of_plan

    def of(self, sample: Sample, cotangents: Cotangents) -> bytes:
        item = sample.item_record
        if not (item.trees or self._array_rows or cotangents):
            return self._of_chunk
        weighed = [[key, each.dtype.str, each.shape] for key, each in flatten(cotangents).items()]
        description = codec.pack([item.trees, item.pickled, item.trainable, weighed])
        arrays = [*self._array_rows, *_arrays_of_item(sample)]
        return hash_of(self._of_chunk + description, map(sample.arrays.__getitem__, arrays))


def shared_tensors(chunk: OpenChunk) -> list[Slot]:
    """Every tensor that all the samples can reach, in an order that all workers agree on."""
    tables = [chunk.loaded.slots]
    tables += [handle.slots for handle in chunk.session.handles_within(chunk.call.handles)]
    return [table[key] for table in tables for key in sorted(table) if table[key].is_tensor]


def flatten(cotangents: Cotangents) -> dict[str, Array]:
    """Those of a first derivative, by the keys of the outputs that they weigh."""
    return dict(sorted(cotangents[0].items())) if cotangents else {}


def _arrays_of_item(sample: Sample) -> list[str]:
    """The keys of the NumPy arrays in the sample's share of the positional lists."""
    item = sample.item_record
    if item.pickled is None:
        found = (leaf for tree in item.trees for leaf in leaves(tree))
        return [leaf.key for leaf in found if isinstance(leaf, ArrayLeaf)]
    # Only the pickle knows which of its leaves are tensors.
    sample.build()
    return [key for key, value in sample.made.items() if isinstance(value, np.ndarray)]


def _hash_of_plan(chunk: OpenChunk, trainer: int) -> bytes:
    """Parts count by their contents: one that is dropped and made again has a new id."""
    call, request, window = chunk.call, chunk.request, chunk.session.parts.window
    parts = [] if call.program is None else [call.program]
    parts += [tree.part for tree in call.keywords.values() if isinstance(tree, PartLeaf)]
    keywords: dict[str, Any] = {
        name: [] if isinstance(tree, PartLeaf) else tree for name, tree in call.keywords.items()
    }
    call = call._replace(program=None, keywords=keywords, timeout=None, skip=False)
    # A handle's id means something only within its trainer.
    description = codec.pack([trainer, call, request.mode.value, request.inputs[0].rows])
    return hash_of(description, map(window, parts))


def hash_of(description: bytes, arrays: Iterable[Array]) -> bytes:
    hashed = xxh3_128(description)
    for array in arrays:
        hashed.update(array.tobytes())
    return hashed.digest()
