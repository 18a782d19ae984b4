"""The values of a call's inputs, or of some cotangents, as they were at one moment."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ...protocol import records
from ...protocol.codec import Array, Frame, as_bytes
from ...protocol.machine import copying
from ...protocol.plans import Form, Place, Places
from . import staging
from .parts import Part, Store
from .specs import ROWS, SHARED, TensorSpec

# Shared tensors travel in bundles, since each costs every worker a mapping. A change in one tensor
# sends its whole bundle, so a bundle ends once it has this size and this share of all the bytes.
_BUNDLE_BYTES, _BUNDLE_SHARE = 64 << 10, 16
_PADDING = [bytes(-size % 64) for size in range(64)]


class Snapshot:
    """It is complete once `finish` has run, which waits if it is `in_transit` from a device.

    `items` has, for each sample, the fields of its `work.Item` but for the arrays. Shared tensors
    with different `lifetimes` never share a bundle.
    """

    def __init__(
        self,
        store: Store,
        count: int,
        specs: Sequence[TensorSpec],
        values: Sequence[Any],
        items: Sequence[list[Any]] = (),
        lifetimes: Mapping[str, Hashable] = {},
    ) -> None:
        self.row_forms: list[Form] = []
        self.places: Places = {}
        self.bundles: list[Part] = []
        self.bytes = 0  # of rows and records
        self._rows: list[Array] = []
        self._records: tuple[Array, Array] | None = None  # their offsets, and their bytes
        self._store, self._count = store, count
        arrays, self._waits = staging.fetch(values)
        self._fetched: Any = specs, arrays, items, lifetimes
        if not self._waits:
            self.finish()

    @property
    def in_transit(self) -> bool:
        return self._fetched is not None

    @property
    def has_records(self) -> bool:
        return self._records is not None

    def finish(self) -> None:
        if self._fetched is None:
            return
        for wait in self._waits:
            wait()
        specs, arrays, items, lifetimes = self._fetched
        own: dict[int, dict[str, Array]] = {}
        shared: dict[Hashable, dict[str, Array]] = {}
        for (key, owner, *_), array in zip(specs, arrays, strict=True):
            if owner == ROWS:
                self._take_rows(key, array)
            elif owner == SHARED:
                shared.setdefault(lifetimes.get(key), {})[key] = array
            else:
                own.setdefault(owner, {})[key] = array
        if own or items:
            self._take_records(own, items)
        if shared:
            self._take_shared(list(shared.values()))
        self._fetched = None

    def inputs(self, first: int, last: int) -> list[Array]:
        """The bytes of those samples, as a chunk carries them."""
        found = [rows[first:last].reshape(-1) for rows in self._rows]
        if self._records:
            offsets, block = self._records
            found += offsets[first:last].view(np.uint8), block[offsets[first] : offsets[last]]
        return found

    def _take_rows(self, key: str, array: Array) -> None:
        block = self._store.allocate(array.nbytes)
        copying.copy(np.ndarray(array.shape, array.dtype, block), array)
        self.row_forms.append(Form(key, array.dtype.str, list(array.shape[1:])))
        self._rows.append(block.reshape(self._count, len(block) // self._count))
        self.bytes += len(block)

    def _take_records(self, own: dict[int, dict[str, Array]], items: Sequence[list[Any]]) -> None:
        pack, pieces, sizes = records.Packer().pack, list[Frame](), [0]
        for index, item in enumerate(items or itertools.repeat([[], None, []], self._count)):
            record = pack([own.get(index, {}), *item])
            pieces += record
            sizes.append(sum(map(len, record)))
        self._records = np.cumsum(sizes), self._store.joined(pieces)
        self.bytes += len(self._records[1])

    def _take_shared(self, kinds: list[dict[str, Array]]) -> None:
        total = sum(array.nbytes for arrays in kinds for array in arrays.values())
        enough = max(_BUNDLE_BYTES, total // _BUNDLE_SHARE)
        for arrays in kinds:
            pieces, size = list[Frame](), 0
            for key, array in sorted(arrays.items(), key=lambda pair: pair[1].nbytes < enough):
                self.places[key] = Place(
                    len(self.bundles), size, array.dtype.str, list(array.shape)
                )
                pieces += as_bytes(array), _PADDING[array.nbytes % 64]
                size += array.nbytes + len(pieces[-1])
                if size >= enough:
                    self.bundles.append(self._store.part(pieces))
                    pieces, size = [], 0
            if pieces:
                self.bundles.append(self._store.part(pieces))
