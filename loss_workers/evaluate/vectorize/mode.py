"""Runs each of fn's operations for the whole group: by vmap's rule, or else sample by sample."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import ref

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled as _autocast
from torch._C._functorch import is_batchedtensor, maybe_current_level
from torch.overrides import TorchFunctionMode

from ....protocol.work import GROUP_BYTES
from .apart import run_apart
from .draws import Draws, forbid_draws_in_backward
from .operations import Kind, index_rule_is_wrong, kind_of, name_of, rule_is_wrong, written_by
from .signals import CannotVectorize, Signal, TooLarge, Unwind
from .tensors import Tensors, tensors_in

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
    def __init__(self, tensors: Tensors, draws: Draws) -> None:
        self._tensors, self._apart = tensors, functools.partial(run_apart, tensors, draws)
        self._level, self._batched = tensors.level, tensors.batched
        self._most_bytes = _MOST_BYTES // tensors.count
        self._caller = sys._getframe(1)
        self.signal: Signal | None = None

    def stop(self, signal: Signal) -> NoReturn:
        if self.signal is None:
            stack = traceback.walk_stack(sys._getframe())
            frames = list(itertools.takewhile(lambda at: at[0] is not self._caller, stack))
            signal.locate(reversed(frames))
            self.signal = signal
        raise Unwind

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        # This runs for every operation, so the common cases are told apart without a call.
        kind = kind_of(func)
        if kind is _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or _NO_KWARGS
        try:
            if maybe_current_level() != self._level:
                raise CannotVectorize("it uses a transform of torch.func")
            if self._tensors.bytes > self._most_bytes:
                raise TooLarge(f"two samples need over {_MOST_BYTES >> 20} MiB")
            if kind is _ORDINARY and (not kwargs or _AXES.issuperset(kwargs)) and not _autocast():
                if len(args) > 1:
                    first = None
                    for value in args:
                        if isinstance(value, Tensor):
                            if first is None:
                                first = value
                            elif value.dtype is not first.dtype and not (value.ndim and first.ndim):
                                return self._special(kind, func, args, kwargs)
            elif kind is not _INDEX:
                return self._special(kind, func, args, kwargs)
            elif len(args) > 2:
                return self._index(func, *args)
            elif type(index := args[1]) is not int:
                for part in index if type(index) is tuple else (index,):
                    if type(part) is not int and not _is_basic(part):
                        return self._index(func, *args)
            return self._together(func, args, kwargs, _NOTHING)
        except Signal as signal:
            self.stop(signal)
        except Exception as error:
            self.stop(CannotVectorize(f"{name_of(func)} raises {error!r}"))

    def _together(self, func: Func, args: Args, kwargs: Kwargs, written: list[Tensor]) -> Any:
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception:
            # No rule, a draw, a shape or argument that depends on values, or a sample's own error.
            return self._apart(func, args, kwargs, written)
        if type(result) is not Tensor:
            if result is not None:
                self._tensors.record(result, (*args, *kwargs.values()))
        elif is_batchedtensor(result):
            self._batched[id(result)] = ref(result)
            if not written:
                self._tensors.bytes += result.nbytes
        else:
            self._tensors.record_common(result, (*args, *kwargs.values()) if kwargs else args)
        return result

    def _special(self, kind: Kind, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if kind is Kind.REFUSED:
            raise CannotVectorize(f"it uses {name_of(func)}")
        if kind is Kind.AUTOGRAD_FLAG:
            return func(self._tensors.plain(args[0]))
        if kind is Kind.DATA:
            func = Tensor.detach
        if kwargs.get("generator") not in (None, torch.default_generator):
            raise CannotVectorize("it draws from a generator of its own")
        operands = tensors_in((*args, *kwargs.values()))
        differs = any(map(is_batchedtensor, operands))
        if kind is Kind.VALUE:
            return self._apart(func, args, kwargs, []) if differs else func(*args, **kwargs)
        if kind is Kind.CUSTOM:
            return self._custom(func, args, kwargs)
        written = written_by(kind, args, kwargs)
        if written and (origin := self._tensors.origin_of(written[0])):
            with self._tensors.writing_through(written[0]):
                result = self._special(kind, func, args, kwargs)
                self._index(Tensor.__setitem__, *origin, written[0])
            return result
        for target in written:
            self._tensors.prepare_write(target, differs)
        if differs and rule_is_wrong(kind, operands, args, kwargs):
            return self._apart(func, args, kwargs, written)
        result = self._together(func, args, kwargs, written)
        if kind is Kind.LAYOUT and is_batchedtensor(operands[0]):
            rows = self._tensors.rows(operands[0])
            if rows.stride(0) < max(rows.stride()):  # The samples' elements are interleaved.
                if not isinstance(result, Tensor):
                    raise CannotVectorize(f"it uses {name_of(func)}")
                self._tensors.record_false_copy(result, operands[0])
        return result

    def _index(self, func: Func, source: Tensor, index: Any, *value: Any) -> Any:
        """Reads `source[index]`, or assigns `value` to it."""
        tensors, written = self._tensors, [source] if value else []
        arrays = scalars = []
        if not all(map(_is_basic, _parts(index))):
            if type(index) is not list:
                index = tuple(map(self._resolve, _parts(index)))
            arrays = [part for part in _parts(index) if not _is_basic(part)]
            scalars = [part for part in arrays if isinstance(part, Tensor) and part.ndim == 0]
        if value:
            if scalars and tensors.is_selection(value[0], source, index):
                return None  # The end of `source[index] += ...`, which is written already.
            differs = any(map(is_batchedtensor, tensors_in((*value, *arrays))))
            tensors.prepare_write(source, differs)
        args = source, index, *value
        if arrays and index_rule_is_wrong(_parts(index), arrays, scalars, bool(value)):
            return self._apart(func, args, {}, written)
        result = self._together(func, args, {}, written)
        if scalars and not value:
            tensors.record_selection(result, source, index)
        return result

    def _resolve(self, part: Any) -> Any:
        """Gives the integers that the samples agree on as such, so that indexing makes a view."""
        if type(part) is slice:
            bounds = [
                self._special(Kind.VALUE, Tensor.__index__, (b,), {}) if type(b) is Tensor else b
                for b in (part.start, part.stop, part.step)
            ]
            return slice(*bounds)
        if isinstance(part, Tensor) and part.ndim == 0 and part.dtype in (torch.long, torch.int):
            first, *others = self._tensors.rows(part).tolist()
            if others.count(first) == len(others):
                return first
        return part

    def _custom(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        for tensor in tensors_in((result,)):
            if is_batchedtensor(tensor):
                self._batched[id(tensor)] = ref(tensor)
                self._tensors.bytes += tensor.nbytes
            elif tensor.grad_fn is not None:
                # Its backward would see the sum of the samples' cotangents, and may not be linear.
                raise CannotVectorize(f"it applies {name_of(func)} to shared tensors alone")
            if (plain := self._tensors.plain(tensor)).grad_fn is not None:
                plain.register_hook(forbid_draws_in_backward)
        return result


def _parts(index: Any) -> Args:
    return index if type(index) is tuple else (index,)


def _is_basic(part: Any) -> bool:
    if type(part) is slice:
        return Tensor not in (type(part.start), type(part.stop), type(part.step))
    return type(part) is int or part is None or part is Ellipsis
