"""Gathers the results of a chunk's samples into one reply, in shared memory where it can."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..protocol.codec import Array
from ..protocol.memory import Space
from ..protocol.table import Table
from ..protocol.tensors import dtype_name, to_array
from ..protocol.work import AUTOGRAD, LAYER, LOSS, VALUE, Call, Results
from .gradients import Gradients
from .outputs import Output


class Collector:
    """Copies what it is given at once: fn may reuse the memory for its next sample."""

    def __init__(self, call: Call, count: int, rows: Container[str], space: Space | None) -> None:
        self._call, self._count, self._rows, self._space = call, count, rows, space
        self.results = Results(outputs=[None] * count if call.order == 0 else [])
        self._filled: dict[str, list[int]] = {}
        self._sums: dict[str, torch.Tensor] = {}
        self._sparse: dict[str, list[torch.Tensor]] = {}

    def add_output(self, position: int, output: Output) -> None:
        results, call = self.results, self._call
        results.outputs[position] = output.tree
        if call.kind == LOSS:
            value = output.values.get(VALUE)
            if value is not None:
                self.note_dtype(value.dtype)
                if value.requires_grad and not call.eager:
                    results.attached.setdefault(VALUE, []).append(position)
            return
        stack = call.kind == LAYER and call.settings["stack"]
        for key, value in output.values.items():
            self._put(position, key, _array(value), stack)
            if call.kind == LAYER and value.requires_grad:
                results.attached.setdefault(key, []).append(position)

    def note_dtype(self, dtype: torch.dtype) -> None:
        if (name := dtype_name(dtype)) not in self.results.dtypes:
            self.results.dtypes.append(name)

    def add_redone(self, position: int, output: Output) -> None:
        values = {VALUE: np.array(output.tree)} if self._call.kind == LOSS else output.values
        self.results.redone[position] = {
            key: _array(value).copy() for key, value in values.items() if self._is_weighed(value)
        }

    def _is_weighed(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return True
        if self._call.source == AUTOGRAD:
            return value.requires_grad
        return value.is_floating_point() or value.is_complex()

    def add_gradients(self, position: int, gradients: Gradients) -> None:
        call = self._call
        for key, gradient in gradients.items():
            if key in call.shared or key in call.cotangents:
                self._add_to_sum(key, gradient)
            else:
                self._put(position, key, _array(gradient), key[0] == "r" or key in self._rows)

    def rows(
        self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> tuple[Array, list[int]]:
        """A row for each sample, and the positions filled. The first call sets the shape."""
        if key not in self._filled:
            self.results.rows[key] = self._empty((self._count, *shape), dtype)
            self._filled[key] = []
        return self.results.rows[key], self._filled[key]

    def finish(self) -> Results:
        results = self.results
        self._zero_unfilled(range(self._count))
        for key, pieces in self._sparse.items():
            total = torch.sparse_coo_tensor(
                torch.cat([piece._indices() for piece in pieces], 1),
                torch.cat([piece._values() for piece in pieces]),
                pieces[0].shape,
                check_invariants=False,
            ).coalesce()
            if key in self._sums:
                self._sums[key].add_(total)
            else:
                results.sums[key] = [to_array(total.indices()), to_array(total.values())]
        results.sums.update({key: to_array(total) for key, total in self._sums.items()})
        return results

    def _zero_unfilled(self, positions: Sequence[int]) -> None:
        for key, filled in self._filled.items():
            if len(filled) < len(positions):
                self.results.rows[key][np.setdiff1d(positions, filled)] = 0

    def _add_to_sum(self, key: str, gradient: torch.Tensor) -> None:
        if gradient.is_sparse:
            self._sparse.setdefault(key, []).append(gradient.detach())
        elif key in self._sums:
            self._sums[key].add_(gradient)
        else:
            self._sums[key] = torch.from_numpy(self._copy(to_array(gradient)))

    def _put(self, position: int, key: str, array: Array, as_row: bool) -> None:
        if as_row:
            rows, filled = self.rows(key, array.shape, array.dtype)
            if rows.shape[1:] == array.shape and rows.dtype == array.dtype:
                rows[position] = array
                filled.append(position)
                return
        self.results.singles.setdefault(position, {})[key] = self._copy(array)

    def _copy(self, array: Array) -> Array:
        copy = self._empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        room = self._space.take(math.prod(shape) * dtype.itemsize) if self._space else None
        return np.empty(shape, dtype) if room is None else np.ndarray(shape, dtype, room)


class TableCollector(Collector):
    """Leaves values and gradients in a table. The reply only says which tensors got any."""

    def __init__(self, call: Call, table: Table) -> None:
        super().__init__(call, 0, table.gradients, None)
        self.results.outputs, self.results.rows = table.values, table.gradients  # type: ignore[assignment]
        self._filled = {key: [] for key in table.gradients}
        self._claimed: list[int] = []

    def claiming(self, claims: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        for start, stop in claims:
            self._claimed += range(start, stop)
            yield start, stop

    def finish(self) -> Results:
        results = self.results
        self._zero_unfilled(self._claimed)
        results.reached = [key for key, filled in self._filled.items() if filled]
        results.outputs, results.rows = [], {}
        return results


def _array(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        return to_array(value.to_dense() if value.is_sparse else value)
    return np.asarray(value)
