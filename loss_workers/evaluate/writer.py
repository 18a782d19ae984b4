"""Writes a unit's results: in its rows, in the worker's sum, or else as a record."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import torch

from ...protocol import records, work
from ...protocol.codec import Array
from ...protocol.machine.memory import Machine
from ...protocol.plans import LOSS, VALUE
from ...protocol.sums import Sum
from ...protocol.tensors import to_array
from ...protocol.tickets import Manifest
from ...protocol.torch_internals import sparse_indices_of, sparse_values_of
from ...protocol.work import ATTACHED, DONE, OMITTED, WRITTEN, OutputRecord, SparseGradient
from .chunk import OpenChunk
from .gradients.autograd import Gradients
from .outputs import Output

_PRECISION = {torch.float64: work.DOUBLE} | dict.fromkeys(
    (torch.float32, torch.float16, torch.bfloat16), work.SINGLE
)


class Mailbox:
    """The worker's own file, with the records of the group that it runs."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._packer, self._size, self._largest = file, records.Packer(), 0, 0

    def write(self, unit: int, fields: dict[str, Any]) -> None:
        """Writes a record at once, since fn may reuse an array's memory for its next sample."""
        pieces = self._packer.pack([unit, fields])
        self._size += sum(map(self._file.write, pieces))  # type: ignore[arg-type]

    def seal(self) -> int:
        """Returns how many bytes the node is to read. The next group writes over them."""
        size, self._size = self._size, 0
        if size:
            self._largest = max(size, self._largest)
            if self._largest > 4 * size + (1 << 20):
                self._largest = self._file.truncate()
            self._file.flush()
            self._file.seek(0)
        return size


class Writer:
    """Writes the results of one plan's chunks, into the chunk that it has entered."""

    def __init__(self, chunk: OpenChunk, memory: Machine, mailbox: Mailbox) -> None:
        self._chunk, self._memory, self._mailbox = chunk, memory, mailbox
        request, self._is_loss = chunk.request, chunk.call.kind == LOSS
        # By key: a shared gradient's place in the sum, and a row's among a unit's marks.
        self._summed = {form.key: number for number, form in enumerate(request.summed)}
        self._columns = {form.key: column for column, form in enumerate(request.rows, 1)}
        self._sum_edges, self._sum_wide = work.sum_layout(request.summed)
        self._layout = work.Rows(request.rows, 1)
        self._width = self._layout.marks
        self._sum_at = -1

    def enter(self, manifest: Manifest) -> None:
        self._start, count = manifest.start, manifest.stop - manifest.start
        if count != self._layout.count:
            self._layout = work.Rows(self._chunk.request.rows, count)
        view, at = self._memory.find(*manifest.results)
        self._marks, self._rows = view[at : at + count * self._width], self._layout.views(view, at)

    def units(self, start: int, stop: int, sum_at: int) -> Sequence[int]:
        """Those of a group that are to run. Their shared gradients will go to that `Sum`.

        An omitted unit has failed its sample, so the sample's later pieces do not run either.
        """
        if self._summed and sum_at != self._sum_at:
            edges, wide = self._sum_edges, self._sum_wide
            self._sum = Sum(self._memory.window(sum_at, Sum.size(edges)), edges, wide)
            self._sum_at, self._present = sum_at, self._sum.present.data
            self._totals: dict[str, torch.Tensor] = {}
        pieces = self._chunk.request.pieces
        first = max(self._start, start - start % pieces)
        marks = self._marks[:: self._width][first - self._start : stop - self._start].tobytes()
        if OMITTED not in marks:
            return range(start, stop)
        units, failed_sample = [], -1
        for unit, mark in enumerate(marks, first):
            if mark == OMITTED:
                failed_sample = unit // pieces
            elif unit >= start and unit // pieces != failed_sample:
                units.append(unit)
        return units

    def write(
        self, unit: int, output: Output | None, gradients: Gradients, fields: dict[str, Any]
    ) -> None:
        """Writes one unit's results. `fields` is the rest of its record.

        The sum is changed last, so a unit that fails here has added nothing to it.
        """
        position = unit - self._start
        rows, marks, first_mark = self._rows, self._marks, position * self._width
        if output is not None:
            if output.aux:
                fields[work.AUX] = output.aux
            if self._is_loss:
                rows[VALUE][position] = output.tree
                marks[first_mark + 1] = _mark_of_loss(output.values.get(VALUE))
            else:
                self._write_output(position, output, fields)
        dense_shared: Gradients = {}
        for key, gradient in gradients.items():
            if key in rows:
                rows[key][position] = as_array(gradient)
                marks[first_mark + self._columns[key]] = WRITTEN
            elif key not in self._summed:
                fields.setdefault(work.GRADIENTS, {})[key] = as_array(gradient)
            elif gradient.is_sparse:
                indices, values = sparse_indices_of(gradient), sparse_values_of(gradient)
                sparse = SparseGradient(to_array(indices), to_array(values))
                fields.setdefault(work.SPARSE_GRADIENTS, {})[key] = sparse
            else:
                dense_shared[key] = gradient
        if fields:
            self._mailbox.write(unit, fields)
        if dense_shared:
            self._add(dense_shared)
        marks[first_mark] = DONE

    def repeat(self, units: list[int], at: int, stacked: dict[str, Any]) -> None:
        """`units[at]` has been written in rows alone. Writes the later ones, which are like it."""
        positions = np.array(units[at:]) - self._start
        for key, rows in stacked.items():
            self._rows[key][positions] = as_array(rows)[at:]
        marks = np.asarray(self._marks).reshape(-1, self._width)
        marks[positions] = marks[positions[0]]

    def note(self, unit: int, fields: dict[str, Any]) -> None:
        self._mailbox.write(unit, fields)

    def erase(self, unit: int) -> None:
        first_mark = (unit - self._start) * self._width
        self._marks[first_mark : first_mark + self._width] = bytes(self._width)

    def _write_output(self, position: int, output: Output, fields: dict[str, Any]) -> None:
        """Puts a layer's or a task's output in the rows if it fits them, or else in `fields`."""
        values, first_mark = output.values, position * self._width
        attached = [key for key, value in values.items() if getattr(value, "requires_grad", False)]
        if (
            self._rows
            and output.tree == self._chunk.request.output
            and all(value.shape == self._rows[key].shape[1:] for key, value in values.items())
        ):
            for key, value in values.items():
                self._rows[key][position] = to_array(value)
                mark = WRITTEN | ATTACHED if key in attached else WRITTEN
                self._marks[first_mark + self._columns[key]] = mark
        else:
            arrays = {key: as_array(value) for key, value in values.items()}
            fields[work.OUTPUT] = OutputRecord(output.tree, arrays, attached)

    def _add(self, gradients: Gradients) -> None:
        for key, gradient in gradients.items():
            number = self._summed[key]
            if (total := self._totals.get(key)) is None:
                _, dtype, shape = self._chunk.request.summed[number]
                array: Array = np.ndarray(shape, dtype, self._sum.data, self._sum.edges[number])
                total = self._totals[key] = torch.from_numpy(array)
            add = total.add_ if self._present[number] else total.copy_
            add(gradient.detach() if gradient.requires_grad else gradient)
            self._present[number] = 1


def _mark_of_loss(value: torch.Tensor | None) -> int:
    """The mark of a loss's row. `value` is None if fn returned a plain number."""
    if value is None:
        return WRITTEN
    return WRITTEN | _PRECISION.get(value.dtype, 0) | ATTACHED * value.requires_grad


def as_array(value: object) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        return to_array(value.to_dense() if value.is_sparse else value)
    return np.asarray(value)
