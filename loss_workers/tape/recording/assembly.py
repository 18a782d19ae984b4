"""Makes a tape of a trace: runs the passes, and lays the steps around the program."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..native import opcodes as op
from ..native.kernels import load_kernels
from ..native.passes import UNASSIGNED
from ..scalars.shadows import CallEvent, ConstantEvent, Event, Source, StoreEvent
from ..tape import FillConstant, Input, LoadRegisters, Run, Span, Step, StoreRegisters, Tape, View
from .call_passes import improve
from .trace import Trace, checked_numpy_dtype


def assemble(trace: Trace, outputs: Sequence[View]) -> Tape:
    return _Assembly(trace, tuple(outputs)).tape()


class _Assembly:
    """The making of one tape. The registers are the constants, the loads, and then the rest."""

    def __init__(self, trace: Trace, outputs: tuple[View, ...]) -> None:
        self._trace, self._outputs = trace, outputs
        self._indices: list[NDArray[np.integer]] = [np.zeros(0, np.int64)]
        self._index_count = 0
        self._data = bytearray()
        trace.table.simplify()
        self._rows = trace.table.rows[: trace.table.count]
        self._register_of = np.full(len(self._rows), UNASSIGNED, np.int32)
        self._needed_blocks = {view.block for view in outputs}
        self._changed_blocks: set[int] = set()  # Those that change after they are made.
        self._live_stores: set[int] = set()

    def tape(self) -> Tape:
        trace, rows, kernels = self._trace, self._rows, load_kernels()
        uses = self._mark_stores()
        kernels.count_uses(rows, uses)
        uses[0] = 1
        live = np.flatnonzero(uses)
        codes = rows[live, 0]
        constants, loads = live[codes == op.CONSTANT], live[codes == op.LOAD]
        instructions = live[codes > op.STORE]
        loads = loads[rows[loads, 1].argsort(kind="stable")]
        fixed_count = len(constants) + len(loads)
        self._register_of[np.concatenate([constants, loads])] = np.arange(fixed_count)
        program = np.empty((len(instructions), 4), np.uint32)
        register_count = kernels.allocate(rows, uses, self._register_of, fixed_count, program)
        steps = self._steps(instructions, self._loads_by_event(loads, len(constants)))
        guards = np.array(trace.guards, np.int64).reshape(-1, 2)
        guards[:, 0] = np.searchsorted(instructions, guards[:, 0])
        return Tape(
            program=program,
            constants=trace.table.values[constants, 1],
            indices=np.concatenate(self._indices, dtype=np.int64),
            guards=guards,
            data=np.frombuffer(self._data, np.uint8),
            steps=tuple(improve(steps, self._outputs, self._changed_blocks)),
            outputs=self._outputs,
            obstacles=tuple(trace.obstacles),
            register_count=register_count,
            input_count=trace.shadows.input_count,
            draws=trace.draws,
        )

    def _mark_stores(self) -> NDArray[np.int32]:
        """Marks the rows of the stores that a later call or an output reads.

        Every call is kept, since it may raise or draw.
        """
        uses = np.zeros(len(self._rows), np.int32)
        for number, (row, event) in reversed(list(enumerate(self._trace.shadows.events))):
            if isinstance(event, CallEvent):
                self._needed_blocks.update(event.blocks)
                self._changed_blocks.update(event.written)
            elif isinstance(event, StoreEvent) and event.block in self._needed_blocks:
                uses[row : row + len(event.elements)] = 1
                if not event.is_first:
                    self._changed_blocks.add(event.block)
                self._live_stores.add(number)
        return uses

    def _loads_by_event(
        self, loads: NDArray[np.intp], first: int
    ) -> dict[int, list[LoadRegisters]]:
        """One step for each source, to follow the event that made it. `loads` are sorted so."""
        by_event: dict[int, list[LoadRegisters]] = {}
        numbers, starts, counts = np.unique(
            self._rows[loads, 1], return_index=True, return_counts=True
        )
        elements = self._add_indices(self._rows[loads, 2]).start
        for number, start, count in np.column_stack([numbers, starts, counts]).tolist():
            source: Source = self._trace.shadows.sources[number]
            places = Span(elements + start, elements + start + count)
            registers = Span(first + start, first + start + count)
            load = LoadRegisters(source.block, source.size, places, registers)
            by_event.setdefault(source.event, []).append(load)
            self._needed_blocks.add(source.block)
        return by_event

    def _steps(
        self, instructions: NDArray[np.intp], loads: dict[int, list[LoadRegisters]]
    ) -> list[Step]:
        events = self._trace.shadows.events
        places = np.searchsorted(instructions, [row for row, _ in events]).tolist()
        # Inputs and constants come first, so that they do not interrupt the program.
        first: list[Step] = []
        rest: list[Step] = []
        done = 0
        for number, (row, event) in enumerate(events):
            step = self._step(number, row, event)
            if isinstance(step, (Input, FillConstant)):
                first += [step, *loads.get(number, ())]
            elif step is not None:
                if places[number] > done:
                    rest.append(Run(Span(done, places[number])))
                    done = places[number]
                rest += [step, *loads.get(number, ())]
        if len(instructions) > done:
            rest.append(Run(Span(done, len(instructions))))
        return first + rest

    def _step(self, number: int, row: int, event: Event) -> Step | None:
        """The event as a step, unless the tape does not need it."""
        match event:
            case CallEvent():
                return event.call
            case StoreEvent() if number in self._live_stores:
                stored = self._rows[row : row + len(event.elements), 1]
                elements = self._add_indices(event.elements)
                registers = self._add_indices(self._register_of[stored])
                return StoreRegisters(event.block, event.dtype, event.size, elements, registers)
            case Input() if event.block in self._needed_blocks:
                checked_numpy_dtype(event.views[0].dtype)
                return dataclasses.replace(event, is_written=event.block in self._changed_blocks)
            case ConstantEvent() if event.block in self._needed_blocks:
                start = len(self._data)
                self._data += event.data
                return FillConstant(event.block, event.dtype, Span(start, len(self._data)))
        return None

    def _add_indices(self, indices: NDArray[np.integer]) -> Span:
        self._indices.append(indices)
        self._index_count += len(indices)
        return Span(self._index_count - len(indices), self._index_count)
