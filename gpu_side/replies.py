"""Gathers the replies of one trip, and reads tensors out of them. Nothing in a reply is trusted."""

import bisect
from typing import Any, NamedTuple

import numpy as np
import torch

from ..protocol.codec import Array
from ..protocol.errors import ProtocolError
from ..protocol.work import Results
from . import staging
from .copying import copy, of_rows
from .ports import ROWS, SHARED, Port
from .spares import Spares


class Block(NamedTuple):
    start: int
    stop: int
    results: Results
    host: int
    worker: int


def checked(array: Any, shape: tuple[int, ...], key: str) -> Array:
    """Autograd, like NumPy, would broadcast a wrong shape without a word."""
    if type(array) is not np.ndarray or array.shape != shape or array.dtype.kind not in "biufc":
        raise ProtocolError(f"a worker's reply for tensor {key} does not have the shape {shape}")
    return array


class Replies:
    """With `in_order`, sums are added in the order of the samples rather than of arrival."""

    def __init__(self, in_order: bool) -> None:
        self.blocks: list[Block] = []
        self.spares: Spares | None = None
        self._in_order = in_order
        self._waiting: dict[int, tuple[int, dict[str, Any]]] = {}
        self._summed_to = 0
        self._sums: dict[str, Array] = {}
        self._sparse: dict[str, list[list[Array]]] = {}

    def add(self, block: Block) -> None:
        results = block.results
        sums, results.sums = results.sums, {}
        if sums:
            # Let go of the reply's memory, or it would grow with chunks times parameters.
            results.rows = _copied(results.rows)
            results.singles = {at: _copied(arrays) for at, arrays in results.singles.items()}
            results.redone = {at: _copied(arrays) for at, arrays in results.redone.items()}
            results.buffers = [[place, array.copy()] for place, array in results.buffers]
        bisect.insort(self.blocks, block, key=_start)
        if not self._in_order:
            self._add_sums(sums)
            return
        self._waiting[block.start] = block.stop, sums
        while self._summed_to in self._waiting:
            self._summed_to, sums = self._waiting.pop(self._summed_to)
            self._add_sums(sums)

    def outputs(self) -> list[Any]:
        found = []
        for start, stop, results, *_ in self.blocks:
            if len(results.outputs) != stop - start:
                raise ProtocolError("a worker's reply does not have one output for each sample")
            found += results.outputs
        return found

    def array(self, key: str, index: int) -> Array | None:
        """One sample's, wherever the worker put it."""
        block = self.blocks[bisect.bisect(self.blocks, index, key=_start) - 1]
        position, results = index - block.start, block.results
        single = results.singles.get(position, {}).get(key)
        if single is None and key in results.rows:
            return results.rows[key][position, ...]
        return single

    def has(self, port: Port) -> bool:
        if port.owner == ROWS:
            return any(port.key in block.results.rows for block in self.blocks)
        if port.owner == SHARED:
            return port.key in self._sums or port.key in self._sparse
        return self.array(port.key, port.owner) is not None

    def tensor(self, port: Port, weights: Array | None = None) -> torch.Tensor | None:
        """A tensor of its own, times one weight for all samples or one for each. None if none came.

        Always a copy: shared memory would stay shared with a child that the user forks.
        """
        key, shape = port.key, port.shape
        if not self.has(port):
            return None
        if port.owner == SHARED and key in self._sparse:
            total = self._sparse_sum(port)
            return total if weights is None else total * float(weights)
        pieces: list[tuple[Any, Array | None]]
        if port.owner == ROWS:
            pieces = [
                (
                    slice(start, stop),
                    checked(results.rows[key], (stop - start, *shape[1:]), key)
                    if key in results.rows
                    else None,
                )
                for start, stop, results, *_ in self.blocks
            ]
            if weights is not None and weights.ndim:
                weights = weights.reshape(-1, *[1] * (len(shape) - 1))
        else:
            whole = self._sums[key] if port.owner == SHARED else self.array(key, port.owner)
            pieces = [(..., checked(whole, shape, key))]
            if weights is not None and weights.ndim:
                weights = weights[port.owner, ...]
        dtype = next(array.dtype for _, array in pieces if array is not None)
        factors = None if weights is None else weights.astype(dtype, copy=False)

        def fill(into: Array) -> None:
            for where, array in pieces:
                if array is None:
                    into[where] = 0
                else:
                    copy(into[where], array, of_rows(factors, where))

        return staging.deliver(shape, dtype, port.device, fill, self.spares)

    def join_pieces(self, pieces: int, failed: set[int]) -> None:
        """Turns units into samples, whose gradients are the sums of their pieces'."""
        count = self.blocks[-1].stop // pieces
        joined = Results(outputs=[None] * count)
        for start, stop, results, *_ in self.blocks:
            joined.dtypes += results.dtypes
            joined.buffers += results.buffers
            for position in range(stop - start):
                index, piece = divmod(start + position, pieces)
                if index in failed:
                    continue
                if piece == 0 and results.outputs:
                    joined.outputs[index] = results.outputs[position]
                if position in results.redone:
                    joined.redone[index] = results.redone[position]
                for key, rows in results.rows.items():
                    if key not in joined.rows:
                        joined.rows[key] = np.zeros((count, *rows.shape[1:]), rows.dtype)
                    joined.rows[key][index] += rows[position]
                for key, array in results.singles.get(position, {}).items():
                    arrays = joined.singles.setdefault(index, {})
                    arrays[key] = np.asarray(arrays.get(key, 0) + array)
        self.blocks = [Block(0, count, joined, 0, 0)]

    def _add_sums(self, sums: dict[str, Any]) -> None:
        for key, array in sums.items():
            if type(array) is list:
                self._sparse.setdefault(key, []).append([piece.copy() for piece in array])
            elif key in self._sums:
                with np.errstate(all="ignore"):
                    self._sums[key] += checked(array, self._sums[key].shape, key)
            else:
                self._sums[key] = array.copy()

    def _sparse_sum(self, port: Port) -> torch.Tensor:
        indices, values = zip(*self._sparse[port.key], strict=True)
        total = torch.sparse_coo_tensor(
            torch.from_numpy(np.concatenate(indices, 1)),
            torch.from_numpy(np.concatenate(values)),
            port.shape,
            device="cpu",
            check_invariants=True,
        ).coalesce()
        if port.key in self._sums:
            total = torch.from_numpy(checked(self._sums[port.key], port.shape, port.key)) + total
        return total.to(port.device)


def _start(block: Block) -> int:
    return block.start


def _copied(arrays: dict[str, Array]) -> dict[str, Array]:
    return {key: array.copy() for key, array in arrays.items()}
