"""Reuses the plan of a call that differs from an earlier one only in its tensors' values.

That takes dense positional tensors, scalar keywords, and code that reaches nothing mutable. Such
code is unchanged as long as every name that it reads is bound to the same object, which is much
cheaper to see than pickling it again.
"""

import functools
import itertools
import operator
import os
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..protocol import modes
from ..protocol.trees import SCALARS
from .history import History, keep_latest
from .options import Options
from .ownership import reads
from .parts import Store
from .pickling import Reach, cell_contents, travels_by_value
from .plan import Plan

# Their `repr` tells every two values apart; `==` takes 1 for True, and 0.0 for -0.0.
_KEYWORDS = frozenset({type(None), bool, int, float, str})
_FIXED = SCALARS | {types.CodeType, types.ModuleType, np.ufunc, torch.dtype, object}
_UNBOUND = itertools.repeat(object())


def plan_for(
    store: Store,
    options: Options,
    history: History,
    functions: tuple[Any, Any],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> Plan:
    fn, vjp = functions
    bound: dict[str, Any] = {}
    if type(fn) is functools.partial and not fn.args and vjp is None:
        # As keywords they follow `numpy=True`, and a new value does not reload the code.
        bound, fn = fn.keywords, fn.func
    form = _form(store, (fn, vjp), arguments, bound | keywords)
    entry: tuple[Plan | None, _Bindings | None] = history.plans.get(form, (None, None))
    known, before = entry
    if known and before and before.unchanged():
        return known.again(list(arguments))
    plan = Plan(store, options, history, (fn, vjp), arguments, keywords, bound)
    if not form or options.batch_dims > 1 or len(plan.ports) != len(arguments):
        return plan
    if not (after := _Bindings((fn, vjp), plan.reach)).suffice:
        return plan
    # Another thread may rebind a name during the pickling, so it takes a reading on each side.
    if not (before and _identical(before.seen, after.seen)):
        keep_latest(history.plans, form, (None, after))
        return plan
    keep_latest(history.plans, form, (plan, after))
    originals, plan.originals = plan.originals, []
    return plan.again(originals)


def _form(
    store: Store, functions: tuple[Any, Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, ...] | None:
    """Everything but the code's state that a plan depends on, for a call that may repeat."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return None
    if not _KEYWORDS.issuperset(map(type, keywords.values())):
        return None
    form = [store, *map(id, functions), repr(keywords), *modes.current(), os.getcwd(), *sys.path]
    for value in arguments:
        if type(value) is not torch.Tensor or value.is_nested:
            return None
        form.append((value.shape, value.dtype, value.device, value.layout, value.requires_grad))
    return tuple(form)


def _identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class _Bindings:
    """The objects that pickled code reads. `suffice`: none of them can change in place."""

    def __init__(self, roots: tuple[Any, ...], reach: Reach) -> None:
        self._roots = roots  # their ids are in the form
        self._functions = reach.functions
        self._names: list[tuple[dict[str, Any], Iterable[str]]] = [
            *((f.__globals__, reads(f.__code__).variables) for f in reach.functions),
            *((vars(m), reach.names) for m in reach.modules if travels_by_value(m)),
        ]
        self.suffice = reach.foreseen and all(map(self._is_fixed, [*roots, *self._read()]))
        # Of an installed package, only which submodules it has imported is part of the pickle.
        self._names += [(vars(m), reach.names) for m in reach.modules if not travels_by_value(m)]
        self.seen = self._read()

    def unchanged(self) -> bool:
        return _identical(self._read(), self.seen)

    def _read(self) -> list[Any]:
        found: list[Any] = []
        for function in self._functions:
            found += function.__code__, function.__defaults__
            for table in (function.__kwdefaults__, vars(function)):
                if table:
                    found += *table, *table.values()
            found += map(cell_contents, function.__closure__ or ())
        for namespace, names in self._names:
            found += map(namespace.get, names, _UNBOUND)
        return found

    def _is_fixed(self, value: Any) -> bool:
        kind = type(value)
        if kind in (tuple, frozenset):
            return all(map(self._is_fixed, value))
        if kind is types.BuiltinFunctionType:
            return self._is_fixed(value.__self__)
        if kind is types.FunctionType or isinstance(value, type):
            return value in self._functions or not travels_by_value(value)
        # numba freezes what a function reads when it compiles it.
        return kind in _FIXED or kind.__module__ == "numba.core.registry"
