"""The values of a call's inputs, or of some cotangents, as they were at one moment."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...protocol import records
from ...protocol.codec import Array, Frame, as_bytes
from ...protocol.machine import copying
from ...protocol.machine.memory import aligned
from ...protocol.plans import Form, InputLayout, Place, Places
from . import staging
from .batch.items import Description
from .parts import Part, Store
from .specs import ROWS, SHARED, TensorSpec

# Shared tensors travel in bundles, since each costs every worker a mapping. A change in one tensor
# sends its whole bundle, so a bundle ends once it has this size and this share of all the bytes.
_BUNDLE_BYTES, _BUNDLE_SHARE = 64 << 10, 16
_PADDING = [bytes(-size % 64) for size in range(64)]
_NO_ITEMS = Description([], None, [])
_OFFSET_BYTES = 8


class _Fetched(NamedTuple):
    """A snapshot's contents, which may still be on their way from a device."""

    specs: Sequence[TensorSpec]
    arrays: list[Array]
    items: Sequence[Description]
    lifetimes: Mapping[str, Hashable]


class Snapshot:
    """Private copies of some tensors, laid out as chunks carry them.

    What belongs to single samples lies in one `block`: each tensor of rows, then the offsets of the
    samples' records, then the records. Shared tensors lie in `bundles`, and two with different
    `lifetimes` never share one. All this exists once `finish` has run.
    """

    layout: InputLayout
    bundles: list[Part]
    block: Array
    address: int  # of the block in a local node's shared memory

    def __init__(
        self,
        store: Store,
        count: int,
        specs: Sequence[TensorSpec],
        values: Sequence[object],
        items: Sequence[Description] = (),
        lifetimes: Mapping[str, Hashable] = {},
    ) -> None:
        self._store, self._count = store, count
        # For all that has one slice a sample: where it starts in the block, and a slice's bytes.
        self._slices: list[tuple[int, int]] = []
        self.record_edges: list[int] = []  # where each sample's record starts, and the last ends
        arrays, self._waits = staging.fetch(values)
        self._fetched: _Fetched | None = _Fetched(specs, arrays, items, lifetimes)
        if not self._waits:
            self.finish()

    @property
    def in_transit(self) -> bool:
        """Whether `finish` has yet to wait for a device."""
        return self._fetched is not None

    def finish(self) -> None:
        if (fetched := self._fetched) is None:
            return
        for wait in self._waits:
            wait()
        rows: dict[str, Array] = {}
        own: dict[int, dict[str, Array]] = {}  # by sample
        shared: dict[Hashable, dict[str, Array]] = {}  # by lifetime
        for spec, array in zip(fetched.specs, fetched.arrays, strict=True):
            if spec.owner == ROWS:
                rows[spec.key] = array
            elif spec.owner == SHARED:
                shared.setdefault(fetched.lifetimes.get(spec.key), {})[spec.key] = array
            else:
                own.setdefault(spec.owner, {})[spec.key] = array
        has_records = bool(own or fetched.items)
        forms = self._fill_block(rows, self._pack(own, fetched.items) if has_records else None)
        self.bundles = []
        places = self._bundle(list(shared.values())) if shared else {}
        self.layout = InputLayout(forms, has_records, places)
        self._fetched = None

    def spans(self, first: int, stop: int) -> list[tuple[int, int]]:
        """The inputs of a chunk of those samples: each one's start in the block, and its size."""
        found = [(at + first * size, (stop - first) * size) for at, size in self._slices]
        if edges := self.record_edges:
            found.append((edges[first], edges[stop] - edges[first]))
        return found

    def _pack(
        self, arrays: dict[int, dict[str, Array]], items: Sequence[Description]
    ) -> list[list[Frame]]:
        """The pieces of each sample's record, which is a `work.Item`."""
        pack = records.Packer().pack
        return [
            pack([arrays.get(index, {}), item.trees, item.pickled, item.trainable])
            for index, item in enumerate(items or [_NO_ITEMS] * self._count)
        ]

    def _fill_block(self, rows: dict[str, Array], packed: list[list[Frame]] | None) -> list[Form]:
        count, size = self._count, 0
        for array in rows.values():
            self._slices.append((size if array.size else 0, array.nbytes // count))
            size += aligned(array.nbytes)
        if packed:
            self._slices.append((size, _OFFSET_BYTES))
            size += aligned(count * _OFFSET_BYTES)
            self.record_edges.append(size)
            for pieces in packed:
                size += sum(map(len, pieces))
                self.record_edges.append(size)
        self.block, self.address = self._store.block(size)
        forms = []
        for (key, array), (at, _) in zip(rows.items(), self._slices, strict=False):
            copying.copy(np.ndarray(array.shape, array.dtype, self.block, at), array)
            forms.append(Form(key, array.dtype.str, list(array.shape[1:])))
        if packed:
            offsets_at, _ = self._slices[-1]
            np.ndarray(count, np.int64, self.block, offsets_at)[:] = self.record_edges[:-1]
            every_piece = [piece for pieces in packed for piece in pieces]
            records.lay_out(every_piece, self.block[self.record_edges[0] :])
        return forms

    def _bundle(self, by_lifetime: list[dict[str, Array]]) -> Places:
        total = sum(array.nbytes for arrays in by_lifetime for array in arrays.values())
        enough = max(_BUNDLE_BYTES, total // _BUNDLE_SHARE)
        places = {}
        for arrays in by_lifetime:
            pieces, size = list[Frame](), 0
            # Large arrays go first, so that each has a bundle to itself.
            is_small = {key: array.nbytes < enough for key, array in arrays.items()}
            for key in sorted(arrays, key=is_small.__getitem__):
                array = arrays[key]
                places[key] = Place(len(self.bundles), size, array.dtype.str, list(array.shape))
                pieces += as_bytes(array), _PADDING[array.nbytes % 64]
                size += array.nbytes + len(pieces[-1])
                if size >= enough:
                    self.bundles.append(self._store.part(pieces))
                    pieces, size = [], 0
            if pieces:
                self.bundles.append(self._store.part(pieces))
        return places
