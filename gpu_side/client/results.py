"""Gathers the replies of one request, and reads tensors out of them. No reply is trusted."""

import bisect
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...protocol import records, trees, work
from ...protocol.codec import Array
from ...protocol.errors import FleetError, ProtocolError
from ...protocol.machine.copying import copy, of_rows
from ...protocol.messages import UnitFailure
from ...protocol.plans import VALUE
from ...protocol.sums import Sum, SumTree
from ...protocol.trees import Tree
from ...protocol.work import (
    DONE,
    AuxRecord,
    CaughtWarning,
    ChangedBuffer,
    Differences,
    FailureRecord,
    OutputRecord,
    SparseGradient,
)
from ..inputs import staging
from ..inputs.buffer_pool import BufferPool
from ..inputs.specs import ROWS, SHARED, TensorSpec
from ..inputs.staging import Delivery
from .planning import Plan


class _ChunkRows(NamedTuple):
    """The marks and rows of one chunk's units."""

    start: int
    stop: int
    marks: bytes  # none once pieces have been joined
    rows: dict[str, Array]


class Results:
    """All that the workers have sent for one request.

    With `is_shared`, the replies lie in memory that is used again.
    """

    def __init__(self, plan: Plan, pool: BufferPool, is_shared: bool) -> None:
        self.plan, self._pool = plan.request, pool
        # It fixes the order of the additions, where sums must agree bit for bit.
        self._tree = SumTree(plan.node.block, plan.node.units) if plan.node.block else None
        self._owner = os.getpid() if is_shared else None
        self._columns, self._summed = plan.row_columns, plan.sum_positions
        self._blocks: list[_ChunkRows] = []
        self._total: Sum | None = None
        # Under `Perturbed`, once the request has ended: by sample and key, every draw's output.
        self.draws: dict[int, dict[str, Array]] | None = None
        # From records, by unit.
        self.trees: dict[int, Tree] = {}
        self.returned: dict[int, Tree] = {}  # for a vjp
        self.attached: dict[int, list[str]] = {}
        self.arrays: dict[int, dict[str, Array]] = {}
        self.aux: dict[int, AuxRecord] = {}  # by sample
        self.redone: dict[int, dict[str, Array]] = {}
        self._sparse: dict[str, dict[int, SparseGradient]] = {}
        self.reached: set[str] = set()
        self.error_types: dict[int, str | None] = {}  # by sample
        self.logs: list[tuple[int, list[dict[str, Any]]]] = []  # by the start of their group
        self.buffers: list[ChangedBuffer] = []
        self.differences: list[tuple[int, Differences]] = []  # with their samples
        self.slow_imports: list[str] = []
        self.not_replayed: list[work.NotReplayed] = []
        self.tallies: list[work.Tally] = []
        self.warnings: list[CaughtWarning] = []  # of failed chunks too, which they may explain

    def add_records(self, block: Array, start: int, stop: int) -> list[UnitFailure]:
        """Files a chunk's records. Returns the failures among them."""
        failures = []
        for unit, fields in records.read_all(block):
            if not start <= unit < stop:
                raise ProtocolError("it names a sample that was not in its chunk")
            for name, value in fields.items():
                if name == work.OUTPUT:
                    output = OutputRecord(*value)
                    self.trees[unit] = trees.read(output.tree)
                    self.arrays[unit], self.attached[unit] = output.arrays, output.attached
                elif name == work.AUX:
                    aux = AuxRecord(*value)
                    self.aux[unit // self.plan.pieces] = AuxRecord(trees.read(aux.tree), aux.arrays)
                elif name == work.GRADIENTS:
                    self.arrays[unit] = value
                elif name == work.SPARSE_GRADIENTS:
                    for key, pieces in value.items():
                        self._sparse.setdefault(key, {})[unit] = SparseGradient(*pieces)
                elif name == work.RETURNED_TREE:
                    self.returned[unit] = trees.read(value)
                elif name == work.REACHED:
                    self.reached.update(value)
                elif name == work.REDONE:
                    self.redone[unit // self.plan.pieces] = value
                elif name == work.DIFFERENCES:
                    self.differences.append((unit // self.plan.pieces, Differences(*value)))
                elif name == work.BUFFERS:
                    self.buffers = list(map(ChangedBuffer._make, value))
                elif name == work.LOGS:
                    self.logs.append((unit, value))
                elif name == work.SLOW_IMPORTS:
                    self.slow_imports += map(str, value)
                elif name == work.NOT_REPLAYED:
                    self.not_replayed.append(work.NotReplayed(*value))
                elif name == work.TALLY:
                    self.tallies.append(work.Tally(*value))
                elif name == work.WARNINGS:
                    self.warnings += map(CaughtWarning._make, value)
                else:
                    failure = FailureRecord(*value)
                    self.error_types[unit // self.plan.pieces] = failure.error_type
                    failures.append(UnitFailure(unit, failure.how, failure.text))
        return failures

    def add_rows(self, block: Array, start: int, stop: int, layout: work.Rows) -> int:
        """Returns how many units have not been run to their end."""
        marks = block[: (stop - start) * layout.marks].tobytes()
        bisect.insort(self._blocks, _ChunkRows(start, stop, marks, layout.views(block)))
        return stop - start - marks[:: layout.marks].count(DONE)

    def add_sum(self, total: Sum, start: int, stop: int) -> None:
        if self._tree:
            self._tree.add(start, stop, total)
            self._total = next(iter(self._tree.waiting.values()))
        elif self._total:
            self._total.add([total])
        else:
            self._total = total

    def join_pieces(self, failed: Sequence[int]) -> None:
        """Turns units into samples, whose gradients are the sums of their pieces'.

        It takes effect whole and once: `result()` may be called again after an error or Ctrl-C.
        """
        if not self._blocks[0].marks:
            return
        pieces, count = self.plan.pieces, self._blocks[-1].stop // self.plan.pieces
        marks = self._marks_by_sample()
        marks[list(failed)] = 0
        rows = {}
        for key, dtype, shape in self.plan.rows:
            each = np.empty((count, pieces, *shape), dtype)
            self._fill_rows(key, None, each.reshape(count * pieces, *shape))
            rows[key] = each.sum(1)
        arrays: dict[int, dict[str, Array]] = {}
        for unit in sorted(self.arrays):
            if unit // pieces not in failed:
                joined = arrays.setdefault(unit // pieces, {})
                for key, array in self.arrays[unit].items():
                    joined[key] = np.asarray(joined.get(key, 0) + array)
        blocks = [_ChunkRows(0, count, b"", rows)]
        self._blocks, self._marks, self.arrays = blocks, marks.tobytes(), arrays

    def replace_units(
        self,
        draws: dict[int, dict[str, Array]],
        outputs: dict[int, dict[str, Array]],
        output_trees: dict[int, Tree] | None,
    ) -> None:
        """Puts those samples' outputs in the units' place: a layer's as records, a loss's in rows.

        A loss has no `output_trees`.
        """
        marks, rows = self._marks_by_sample(), {}
        if output_trees is None:
            values = [outputs[at][VALUE] if at in outputs else 0.0 for at in range(len(marks))]
            rows[VALUE], outputs, output_trees = np.array(values), {}, {}
        else:
            marks[:] = 0
        attached: dict[int, list[str]] = {index: [] for index in outputs}
        self._blocks, self._marks = [_ChunkRows(0, len(marks), b"", rows)], marks.tobytes()
        self.trees, self.arrays, self.attached, self.draws = output_trees, outputs, attached, draws

    def marks(self, key: str) -> bytes:
        """That row's mark for each unit; none if the key has no row."""
        column = self._columns.get(key)
        return self._marks[column :: len(self._columns) + 1] if column else b""

    def rows(self, key: str) -> list[Array]:
        """Each chunk's rows with that key, in order. Only a row with a mark is defined."""
        return [block.rows[key] for block in self._blocks]

    def array(self, key: str, index: int) -> Array | None:
        """One sample's result with that key, from its record or its row."""
        if index in self.arrays and key in self.arrays[index]:
            return self.arrays[index][key]
        column = self._columns.get(key)
        if not column or not self._marks[index * (len(self._columns) + 1) + column]:
            return None
        block = self._blocks[bisect.bisect(self._blocks, (index, 1 << 62)) - 1]
        return block.rows[key][index - block.start, ...]

    def has(self, spec: TensorSpec) -> bool:
        key = spec.key
        if spec.owner == SHARED:
            return key in self._sparse or self._dense_sum(key) is not None
        if spec.owner == ROWS:
            return any(self.marks(key)) or key in self.arrays.get(0, ())
        return self.array(key, spec.owner) is not None

    def tensors(
        self, specs: Sequence[TensorSpec | None], weights: Array | None = None
    ) -> list[torch.Tensor | None]:
        """Copies of the results, or None where none came. `weights` has one, or one a sample."""
        if self._owner and self._owner != os.getpid():
            raise FleetError(
                f"this gradient lies in the shared memory of process {self._owner}, so a forked "
                "child cannot read it. Call backward() before the fork."
            )
        found = staging.deliver(
            [spec and self._delivery(spec, weights) for spec in specs], self._pool
        )
        for at, spec in enumerate(specs if self._sparse else ()):
            if spec and spec.key in self._sparse:
                sparse = self._sparse_sum(spec) * (1 if weights is None else float(weights))
                found[at] = sparse if found[at] is None else found[at] + sparse
        return found

    @functools.cached_property
    def _marks(self) -> bytes:
        return b"".join([block.marks for block in self._blocks])

    def _marks_by_sample(self) -> Array:
        """A sample has each mark that any of its units has."""
        pieces = self.plan.pieces
        by_unit = np.frombuffer(self._marks, np.uint8).reshape(-1, pieces, len(self._columns) + 1)
        marks: Array = np.bitwise_or.reduce(by_unit, 1)
        return marks

    def _delivery(self, spec: TensorSpec, weights: Array | None) -> Delivery | None:
        key, owner, shape, device, _ = spec
        if owner == ROWS:
            if not self.has(spec):
                return None
            like = self.arrays[0][key] if key in self.arrays.get(0, ()) else self.rows(key)[0]
            if weights is not None:
                dimensions = (-1, *[1] * (len(shape) - 1)) if weights.ndim else ()
                weights = weights.astype(like.dtype, copy=False).reshape(dimensions)
            return Delivery(
                shape, like.dtype, device, functools.partial(self._fill_rows, key, weights)
            )
        array = self._dense_sum(key) if owner == SHARED else self.array(key, owner)
        if array is None:
            return None
        _check(array, shape, key)
        if weights is not None:
            weights = (weights[owner, ...] if weights.ndim else weights).astype(array.dtype)
        return Delivery(shape, array.dtype, device, lambda into: copy(into, array, weights))

    def _fill_rows(self, key: str, weights: Array | None, into: Array) -> None:
        marks = self.marks(key)
        if not any(marks):
            marks = bytes(len(into))
        else:
            for start, stop, _, rows in self._blocks:
                copy(into[start:stop], rows[key], of_rows(weights, slice(start, stop)))
        unit = -1
        while (unit := marks.find(0, unit + 1)) >= 0:
            array = self.arrays.get(unit, {}).get(key)
            into[unit] = 0 if array is None else _check(array, into.shape[1:], key)

    def _dense_sum(self, key: str) -> Array | None:
        total, number = self._total, self._summed.get(key)
        if total is None or number is None or not total.present[number]:
            return None
        _, dtype, shape = self.plan.summed[number]
        return np.ndarray(shape, dtype, total.data, total.edges[number])

    def _sparse_sum(self, spec: TensorSpec) -> torch.Tensor:
        by_unit = self._sparse[spec.key]
        indices, values = zip(*(by_unit[unit] for unit in sorted(by_unit)), strict=True)
        # Not as the argument `check_invariants`, with which torch 2.11 warns that checks are off.
        with torch.sparse.check_sparse_tensor_invariants():
            total = torch.sparse_coo_tensor(
                torch.from_numpy(np.concatenate(indices, 1)),
                torch.from_numpy(np.concatenate(values)),
                spec.shape,
                device="cpu",
            )
        return total.coalesce().to(spec.device)


def _check(array: object, shape: tuple[int, ...], key: str) -> Array:
    """Autograd, like NumPy, would broadcast a wrong shape without a word."""
    if type(array) is not np.ndarray or array.shape != shape or array.dtype.kind not in "biufc":
        raise ProtocolError(f"a worker's reply for tensor {key} does not have the shape {shape}")
    return array
