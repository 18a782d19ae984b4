"""Replays a tape: from NumPy arrays, through the tape's steps, to NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .native import opcodes as op
from .native.interpreter import FINISHED
from .native.kernels import load_kernels
from .obstacles import Obstacle
from .tape import (
    CallOperator,
    FillConstant,
    FreeBlocks,
    Input,
    LoadRegisters,
    Run,
    Step,
    StoreRegisters,
    Tape,
    View,
    flatten,
    numpy_dtype,
)

Array = NDArray[Any]
Action = Callable[[], None]

_LARGE_INTEGER = Obstacle("computes an integer that a tape cannot hold, of 2**53 or more")
_OVERLAP = Obstacle("was recorded with inputs whose elements overlap, and these do not")


class _Stopped(Exception):
    """Ends a replay early. Its one argument is the Obstacle."""


class Replayer:
    """One worker's registers and blocks for a tape. It replays one sample at a time."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._interpret = load_kernels().interpret
        self._registers = np.zeros(tape.register_count)
        self._registers[: len(tape.constants)] = tape.constants
        self._arrays: Sequence[Array] = ()
        # A block is a flat array until torch needs it, so a tape without calls makes no tensor.
        self._blocks: dict[int, Array | Tensor] = {}
        self._call_results: dict[int, View] = {}
        self._actions = [self._prepare(step) for step in tape.steps]

    def run(self, arrays: Sequence[Array]) -> list[Array] | Obstacle:
        """Returns the outputs as new arrays, or why this sample cannot follow the tape."""
        if len(arrays) != self._tape.input_count:
            raise ValueError(f"the tape takes {self._tape.input_count} arrays, not {len(arrays)}")
        self._arrays = arrays
        try:
            for action in self._actions:
                action()
            return [self._output(view) for view in self._tape.outputs]
        except _Stopped as stopped:
            obstacle: Obstacle = stopped.args[0]
            return obstacle
        finally:
            self._arrays = ()
            self._blocks.clear()

    def _prepare(self, step: Step) -> Action:
        indices = self._tape.indices
        match step:
            case Input():
                return functools.partial(self._take_input, step, _memory_order(step))
            case FillConstant():
                return functools.partial(self._take_constant, step)
            case LoadRegisters():
                registers = self._registers[step.registers.slice]
                return functools.partial(self._load, step, indices[step.elements.slice], registers)
            case Run():
                return functools.partial(self._run, step.instructions.start, step.instructions.stop)
            case StoreRegisters():
                elements, sources = indices[step.elements.slice], indices[step.registers.slice]
                return functools.partial(self._store, step, elements, sources)
            case CallOperator():
                return self._prepare_call(step)
            case FreeBlocks():
                return functools.partial(self._release, step.blocks)

    def _take_input(self, step: Input, order: tuple[int, ...] | None) -> None:
        arrays = [self._arrays[position] for position in step.positions]
        for position, array, view in zip(step.positions, arrays, step.views, strict=True):
            if array.shape != view.shape or array.dtype != numpy_dtype(view.dtype):
                raise ValueError(
                    f"array {position} is {array.dtype} of shape {array.shape}, but the tape was "
                    f"recorded with {view.dtype} of shape {view.shape}"
                )
        if order is not None:
            block = arrays[0].transpose(order).ravel()
            self._blocks[step.block] = block.copy() if step.is_written else block
            return
        self._blocks[step.block] = block = np.zeros(step.size, arrays[0].dtype)
        for array, view in zip(arrays, step.views, strict=True):
            _array_view(block, view)[...] = array
        for array, view in zip(arrays, step.views, strict=True):
            if _array_view(block, view).tobytes() != array.tobytes():
                raise _Stopped(_OVERLAP)

    def _take_constant(self, step: FillConstant) -> None:
        data = self._tape.data[step.data.slice]
        self._blocks[step.block] = data.copy().view(numpy_dtype(step.dtype))

    def _load(self, step: LoadRegisters, elements: Array, registers: Array) -> None:
        registers[:] = self._flat_array(step.block, step.size)[elements]

    def _run(self, start: int, stop: int) -> None:
        tape = self._tape
        stopped_at = self._interpret(tape.program, self._registers, start, stop)
        if stopped_at == FINISHED:
            return
        if tape.program[stopped_at, 0] & op.CODE_BITS != op.GUARD:
            raise _Stopped(_LARGE_INTEGER)
        guard = np.searchsorted(tape.guards[:, 0], stopped_at, side="right") - 1
        raise _Stopped(tape.obstacles[tape.guards[guard, 1]])

    def _store(self, step: StoreRegisters, elements: Array, registers: Array) -> None:
        if step.block not in self._blocks:
            self._blocks[step.block] = np.zeros(step.size, numpy_dtype(step.dtype))
        self._flat_array(step.block, step.size)[elements] = self._registers[registers]

    def _release(self, blocks: tuple[int, ...]) -> None:
        for block in blocks:
            del self._blocks[block]

    def _output(self, view: View) -> Array:
        block = self._blocks[view.block]
        is_plain = not (view.is_conjugate or view.is_negated)
        if isinstance(block, np.ndarray) and is_plain and block.dtype == numpy_dtype(view.dtype):
            return _array_view(block, view).copy()
        return self._tensor_view(view).numpy(force=True).copy()

    def _prepare_call(self, step: CallOperator) -> Action:
        operator = _operator(step.operator)
        arguments = list(step.arguments)
        makers = [(at, self._maker(item)) for at, item in enumerate(arguments) if _has_view(item)]
        keyword_makers = [(key, self._maker(item)) for key, item in step.keywords.items()]
        obstacle = self._tape.obstacles[step.obstacle]
        self._call_results |= {view.block: view for view in step.results if isinstance(view, View)}
        blocks, expected = self._blocks, step.results

        def call() -> None:
            filled = arguments.copy()
            for at, make in makers:
                filled[at] = make()
            try:
                returned = operator(*filled, **{key: make() for key, make in keyword_makers})
            except Exception:
                # The plain run will raise it again, with the user's traceback.
                raise _Stopped(obstacle) from None
            results = (returned,) if isinstance(returned, Tensor) else flatten(returned)
            if len(results) != len(expected):
                raise _Stopped(obstacle)
            for result, recorded in zip(results, expected, strict=False):
                if isinstance(recorded, View):
                    if not _has_layout(result, recorded):
                        raise _Stopped(obstacle)
                    blocks[recorded.block] = result
                elif recorded is not None and repr(result) != repr(recorded):
                    raise _Stopped(obstacle)

        return call

    def _maker(self, argument: object) -> Callable[[], Any]:
        """Returns a function that gives the argument, with a tensor for each view in it."""
        if isinstance(argument, View):
            if self._call_results.get(argument.block) == argument:
                return functools.partial(self._blocks.__getitem__, argument.block)
            return functools.partial(self._tensor_view, argument)
        if isinstance(argument, tuple):
            makers = [self._maker(item) for item in argument]
            return lambda: [make() for make in makers]
        return lambda: argument

    def _tensor_view(self, view: View) -> Tensor:
        block = self._blocks[view.block]
        if isinstance(block, np.ndarray):
            block = torch.from_numpy(block if block.flags.writeable else block.copy())
            self._blocks[view.block] = block
        if block.dtype is view.dtype and not block.is_conj():
            tensor = block.as_strided(view.shape, view.strides, view.offset)
        else:
            tensor = torch.empty(0, dtype=view.dtype)
            tensor.set_(block.untyped_storage(), view.offset, view.shape, view.strides)
        if view.is_negated:
            tensor = _operator("_neg_view.default")(tensor)
        return tensor.conj() if view.is_conjugate else tensor

    def _flat_array(self, number: int, size: int) -> Array:
        block = self._blocks[number]
        return (
            block if isinstance(block, np.ndarray) else block.as_strided((size,), (1,), 0).numpy()
        )


def _operator(name: str) -> Any:
    packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


def _has_view(argument: object) -> bool:
    return any(isinstance(leaf, View) for leaf in flatten(argument))


def _has_layout(tensor: Any, view: View) -> bool:
    return (
        tensor is not None
        and tensor.shape == view.shape
        and tensor.stride() == view.strides
        and tensor.storage_offset() == view.offset
        and tensor.dtype is view.dtype
    )


def _array_view(block: Array, view: View) -> Array:
    if 0 in view.shape:
        return np.empty(view.shape, block.dtype)
    strides = [stride * block.itemsize for stride in view.strides]
    return np.ndarray(view.shape, block.dtype, block, view.offset * block.itemsize, strides)


def _memory_order(step: Input) -> tuple[int, ...] | None:
    """The dimensions from the slowest to the fastest, if one input fills the block exactly."""
    view, *others = step.views
    order = sorted(range(len(view.shape)), key=lambda dim: -view.strides[dim])
    covered = 1
    for dim in reversed(order):
        if view.shape[dim] != 1 and view.strides[dim] != covered:
            return None
        covered *= view.shape[dim]
    return None if others or covered != step.size else tuple(order)
