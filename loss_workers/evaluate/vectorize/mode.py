"""Runs each of fn's operations for the whole group: by vmap's rule, or else sample by sample."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....protocol.plans import GROUP_BYTES
from ....protocol.torch_internals import (
    autocast_is_on,
    current_transform_level,
    is_batched,
    without_function_modes,
)
from .checked_rules import name_of
from .draws import Draws, forbid_draws_in_backward
from .level import VmapLevel
from .operations import Kind, index_rule_is_wrong, look_up, rule_is_wrong, written_by
from .per_sample_operations import run_per_sample
from .signals import CannotVectorize, Signal, TooLarge, frames_between
from .tensors import GroupTensors, tensors_in

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Func = Callable[..., Any]

# Looking up a member of an enum takes as long as the rest of the common path.
_ORDINARY, _METADATA, _INDEX = Kind.ORDINARY, Kind.METADATA, Kind.INDEX
_AXES = frozenset(("dim", "keepdim"))
_NO_KWARGS: Kwargs = {}
_NOTHING: list[Tensor] = []
_MOST_BYTES = 2 * GROUP_BYTES


class GroupMode(TorchFunctionMode):
    """The mode under which fn runs for a group. Once it has a `signal`, fn runs for one sample."""

    def __init__(self, level: VmapLevel, tensors: GroupTensors, draws: Draws) -> None:
        self._vmap, self._level = level, tensors.level
        self._tensors, self._batched = tensors, tensors.batched
        self._per_sample = functools.partial(run_per_sample, tensors, draws)
        self._most_bytes = _MOST_BYTES // tensors.count  # for one sample
        self._caller = sys._getframe(1)
        self.signal: Signal | None = None

    def give_up(self, signal: Signal) -> None:
        """Ends the group. fn goes on as the last sample, and its result will not be used."""
        if self.signal is None:
            signal.locate(reversed(frames_between(sys._getframe(), self._caller)))
            self.signal = signal
        with without_function_modes():
            self._leave_vmap([])

    def close(self) -> None:
        """Lets go of all that leads to the group's graph, since cycles keep a mode alive."""
        del self._caller, self._per_sample
        self.signal = None  # Its traceback holds the caller's frame too.

    def _leave_vmap(self, operands: list[Tensor]) -> None:
        """Among the `operands` may be batched tensors that TorchScript or a transform made."""
        if self._vmap.is_in_transform_of_fn():
            return
        self._batched.update((id(each), ref(each)) for each in filter(is_batched, operands))
        if self._batched:
            self._tensors.keep_last_sample()
        self._vmap.leave_early()

    def _for_last_sample(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        self._leave_vmap(tensors_in((*args, *kwargs.values())))
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        # This runs for every operation, so the common cases are told apart without a call.
        kind, unfit_for = look_up(func)
        if kind is _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or _NO_KWARGS
        if self.signal:
            return self._for_last_sample(func, args, kwargs)
        try:
            if current_transform_level() != self._level:
                raise CannotVectorize("it uses a transform of torch.func")
            if self._tensors.bytes > self._most_bytes:
                raise TooLarge(f"two samples need over {_MOST_BYTES >> 20} MiB")
            if (
                kind is _ORDINARY
                and (not kwargs or _AXES.issuperset(kwargs))
                and not autocast_is_on()
            ):
                if unfit_for:
                    operands = tensors_in(args)
                    for trait in unfit_for:
                        if trait(operands, kwargs):
                            return self._with_care(func, args, kwargs)
                if len(args) > 1:  # A scalar of another dtype may be promoted wrongly.
                    first = None
                    for value in args:
                        if isinstance(value, Tensor):
                            if first is None:
                                first = value
                            elif value.dtype is not first.dtype and not (value.ndim and first.ndim):
                                return self._with_care(func, args, kwargs)
            elif kind is not _INDEX:
                return self._with_care(func, args, kwargs)
            elif len(args) > 2:
                return self._index(func, *args)
            elif type(index := args[1]) is not int:
                for part in index if type(index) is tuple else (index,):
                    if type(part) is not int and not _is_basic(part):
                        return self._index(func, *args)
            return self._by_rule(func, args, kwargs, _NOTHING)
        except Signal as signal:
            self.give_up(signal)
        except Exception as error:
            self.give_up(CannotVectorize(f"{name_of(func)} raises {error!r}"))
        return self._for_last_sample(func, args, kwargs)

    def _by_rule(self, func: Func, args: Args, kwargs: Kwargs, written: list[Tensor]) -> Any:
        """Runs the operation once by vmap's rule, and notes the tensors that it made."""
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception:
            # No rule, a draw, a shape or argument that depends on values, or a sample's own error.
            return self._per_sample(func, args, kwargs, written)
        if type(result) is not Tensor:
            if result is not None:
                self._tensors.record(result, (*args, *kwargs.values()))
        elif is_batched(result):
            self._batched[id(result)] = ref(result)
            if not written:
                self._tensors.bytes += result.nbytes
        else:
            self._tensors.record_common(result, (*args, *kwargs.values()) if kwargs else args)
        return result

    def _with_care(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Runs any operation that the common path cannot pass straight to vmap's rule."""
        operation = look_up(func)
        kind = operation.kind
        if kind is Kind.REFUSED:
            raise CannotVectorize(f"it uses {name_of(func)}")
        if kind is Kind.AUTOGRAD_FLAG:
            return func(self._tensors.plain(args[0]))
        if kind is Kind.DATA:
            return self._with_care(Tensor.detach, args, kwargs)
        if kwargs.get("generator") not in (None, torch.default_generator):
            raise CannotVectorize("it draws from a generator of its own")
        operands = tensors_in((*args, *kwargs.values()))
        differs = any(map(is_batched, operands))
        if kind is Kind.VALUE:
            return self._per_sample(func, args, kwargs, []) if differs else func(*args, **kwargs)
        if kind is Kind.CUSTOM:
            return self._custom(func, args, kwargs)
        written = written_by(kind, args, kwargs)
        if written and (selection := self._tensors.selection_of(written[0])):
            with self._tensors.writing_through(written[0]):
                result = self._with_care(func, args, kwargs)
                self._index(Tensor.__setitem__, selection.source, selection.parts, written[0])
            return result
        for target in written:
            self._tensors.prepare_write(target, differs)
        if differs and rule_is_wrong(operation, operands, args, kwargs):
            result = self._per_sample(func, args, kwargs, written)
        else:
            result = self._by_rule(func, args, kwargs, written)
        if kind is Kind.LAYOUT and is_batched(operands[0]):
            self._check_layout(func, operands[0], result)
        return result

    def _check_layout(self, func: Func, source: Tensor, result: object) -> None:
        """If the samples' elements are interleaved, none has the strides that it has alone."""
        rows = self._tensors.rows(source)
        if rows.stride(0) < max(rows.stride()):
            if not isinstance(result, Tensor):
                raise CannotVectorize(f"it uses {name_of(func)}")
            self._tensors.record_false_copy(result, source)

    def _index(self, func: Func, source: Tensor, index: Any, *value: Any) -> Any:
        """Reads `source[index]`, or assigns `value` to it."""
        tensors, written = self._tensors, [source] if value else []
        arrays = scalars = []  # The index's advanced parts, and those of them with no dimension.
        if not all(map(_is_basic, _parts(index))):
            if type(index) is not list:
                index = tuple(map(self._resolve, _parts(index)))
            arrays = [part for part in _parts(index) if not _is_basic(part)]
            scalars = [part for part in arrays if isinstance(part, Tensor) and part.ndim == 0]
        if value:
            if scalars and tensors.is_selection(value[0], source, index):
                return None  # The end of `source[index] += ...`, which is written already.
            differs = any(map(is_batched, tensors_in((*value, *arrays))))
            tensors.prepare_write(source, differs)
        args = source, index, *value
        if arrays and index_rule_is_wrong(_parts(index), arrays, scalars, bool(value)):
            return self._per_sample(func, args, {}, written)
        result = self._by_rule(func, args, {}, written)
        if scalars and not value:
            tensors.record_selection(result, source, index)
        return result

    def _resolve(self, part: object) -> Any:
        """Gives the integers that the samples agree on as such, so that indexing makes a view."""
        if type(part) is slice:
            bounds = [
                self._with_care(Tensor.__index__, (bound,), {}) if type(bound) is Tensor else bound
                for bound in (part.start, part.stop, part.step)
            ]
            return slice(*bounds)
        if isinstance(part, Tensor) and part.ndim == 0 and part.dtype in (torch.long, torch.int):
            first, *others = self._tensors.rows(part).tolist()
            if others.count(first) == len(others):
                return first
        return part

    def _custom(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        """Runs the user's own Function or operator, by the vmap rule that the user gave it."""
        result = func(*args, **kwargs)
        for tensor in tensors_in((result,)):
            if is_batched(tensor):
                self._batched[id(tensor)] = ref(tensor)
                self._tensors.bytes += tensor.nbytes
            elif tensor.grad_fn is not None:
                # Its backward would see the sum of the samples' cotangents, and may not be linear.
                raise CannotVectorize(f"it applies {name_of(func)} to shared tensors alone")
            if (plain := self._tensors.plain(tensor)).grad_fn is not None:
                plain.register_hook(forbid_draws_in_backward)
        return result


def _parts(index: object) -> Args:
    return index if type(index) is tuple else (index,)


def _is_basic(part: object) -> bool:
    """Whether that part of an index makes a view, and is the same for all samples."""
    if type(part) is slice:
        return Tensor not in (type(part.start), type(part.stop), type(part.step))
    return type(part) is int or part is None or part is Ellipsis
