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
        """At once: fn may reuse an array's memory for its next sample."""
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
    def __init__(self, chunk: OpenChunk, memory: Machine, mailbox: Mailbox) -> None:
        self._chunk, self._memory, self._mailbox = chunk, memory, mailbox
        self._summed = {key: number for number, (key, _, _) in enumerate(chunk.request.summed)}
        self._layout = work.Rows(chunk.request.rows, 1)
        self._width = self._layout.marks
        self._columns = {key: column for column, (key, _, _) in enumerate(chunk.request.rows, 1)}
        self._sum_at = -1

    def enter(self, manifest: Manifest) -> None:
        self._start, count = manifest.start, manifest.stop - manifest.start
        if count != self._layout.count:
            self._layout = work.Rows(self._chunk.request.rows, count)
        view, at = self._memory.find(*manifest.results)
        self._marks, self._rows = view[at : at + count * self._width], self._layout.views(view, at)

    def units(self, start: int, stop: int, sum_at: int) -> Sequence[int]:
        """Those of a group that are not omitted. Their shared gradients will go to that `Sum`."""
        if self._summed and sum_at != self._sum_at:
            edges, wide = work.sum_layout(self._chunk.request.summed)
            self._sum = Sum(self._memory.window(sum_at, Sum.size(edges)), edges, wide)
            self._sum_at, self._present = sum_at, self._sum.present.data
            self._totals: dict[str, torch.Tensor] = {}
        marks = self._marks[:: self._width][start - self._start : stop - self._start].tobytes()
        if OMITTED in marks:
            return [unit for unit, mark in enumerate(marks, start) if mark != OMITTED]
        return range(start, stop)

    def write(
        self, unit: int, output: Output | None, gradients: Gradients, fields: dict[str, Any]
    ) -> None:
        """`fields` is the rest of its record. What may fail comes before the sum is touched."""
        position = unit - self._start
        marks, first, shared = self._marks, position * self._width, []
        if output:
            self._write_output(position, output, fields)
        for key, gradient in gradients.items():
            if key in self._rows:
                self._rows[key][position] = as_array(gradient)
                marks[first + self._columns[key]] = WRITTEN
            elif key not in self._summed:
                fields.setdefault(work.GRADIENTS, {})[key] = as_array(gradient)
            elif gradient.is_sparse:
                sparse = SparseGradient(to_array(gradient._indices()), to_array(gradient._values()))
                fields.setdefault(work.SPARSE_GRADIENTS, {})[key] = sparse
            else:
                shared.append((key, gradient.detach()))
        if fields:
            self._mailbox.write(unit, fields)
        for key, gradient in shared:
            self._add(key, gradient)
        marks[first] = DONE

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
        first = (unit - self._start) * self._width
        self._marks[first : first + self._width] = bytes(self._width)

    def _write_output(self, position: int, output: Output, fields: dict[str, Any]) -> None:
        values, first = output.values, position * self._width
        if output.aux:
            fields[work.AUX] = output.aux
        if self._chunk.call.kind == LOSS:
            mark = WRITTEN
            if values:
                value = values[VALUE]
                mark |= _PRECISION.get(value.dtype, 0) | ATTACHED * value.requires_grad
            self._rows[VALUE][position], self._marks[first + 1] = output.tree, mark
            return
        attached = [key for key, value in values.items() if getattr(value, "requires_grad", False)]
        if (
            self._rows
            and output.tree == self._chunk.request.output
            and all(value.shape == self._rows[key].shape[1:] for key, value in values.items())
        ):
            for key, value in values.items():
                self._rows[key][position] = to_array(value)
                self._marks[first + self._columns[key]] = WRITTEN | ATTACHED * (key in attached)
        else:
            arrays = {key: as_array(value) for key, value in values.items()}
            fields[work.OUTPUT] = OutputRecord(output.tree, arrays, attached)

    def _add(self, key: str, gradient: torch.Tensor) -> None:
        number = self._summed[key]
        if (total := self._totals.get(key)) is None:
            _, dtype, shape = self._chunk.request.summed[number]
            array: Array = np.ndarray(shape, dtype, self._sum.data, self._sum.edges[number])
            total = self._totals[key] = torch.from_numpy(array)
        (total.add_ if self._present[number] else total.copy_)(gradient)
        self._present[number] = 1


def as_array(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, torch.Tensor):
        return to_array(value.to_dense() if value.is_sparse else value)
    return np.asarray(value)
