"""Puts torch in the state in which a group runs, and can take it out while fn is still running."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.predispatch import lazy_load_decompositions
from torch._functorch.vmap import vmap_increment_nesting
from torch.overrides import TorchFunctionMode

from .signals import CannotVectorize, Signal


class VmapLevel:
    """One level of vmap, with guards against what fn could do unseen by a mode."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._outer_number = _functorch.maybe_current_level()
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self._undo = contextlib.ExitStack()
        self._has_left = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[int]:
        """Gives the level's number."""
        lazy_load_decompositions()
        # A block of fn's may save the dispatcher's state inside the level, and restore it outside.
        with torch._C._PreserveDispatchKeyGuard(), self._undo:
            self._number = self._undo.enter_context(vmap_increment_nesting(self._count, "error"))
            yield self._number

    def guard(self, mode: TorchFunctionMode, give_up: Callable[[Signal], None]) -> None:
        """While the level lasts, calls `give_up` just before fn does what would get past `mode`."""
        push_hooks = torch.autograd.graph.saved_tensors_hooks.__enter__
        has_torch_function = torch.overrides.has_torch_function

        def refuse(cause: str) -> None:
            if _functorch.maybe_current_level() == self._number:  # Not so in other threads.
                give_up(CannotVectorize(cause))

        def refuse_hooks(hooks: Any) -> None:
            refuse("checkpointing and hooks on saved tensors need one sample at a time")
            push_hooks(hooks)

        def answer_as_if_alone(values: Iterable[Any]) -> bool:
            # Torch's transformers ask this, and under a mode take a path with other results.
            is_module = sys._getframe(1).f_globals["__name__"].startswith("torch.nn.")
            if not is_module or torch.overrides._get_current_function_mode() is not mode:
                return has_torch_function(values)
            with torch.overrides._pop_mode_temporarily():
                return has_torch_function(values)

        self._replace(torch.autograd.Function, "setup_context", _MissingRule(refuse))
        self._replace(torch.autograd.graph.saved_tensors_hooks, "__enter__", refuse_hooks)
        self._replace(torch.overrides, "has_torch_function", answer_as_if_alone)
        # vmap's own loop over the samples warns, and knows nothing of their generators.
        functorch: Any = _functorch
        had_fallback = functorch._is_vmap_fallback_enabled()
        self._undo.callback(functorch._set_vmap_fallback_enabled, had_fallback)
        functorch._set_vmap_fallback_enabled(False)

    def is_in_transform_of_fn(self) -> bool:
        """Whether fn is inside `torch.func.grad` or the like, whose level lies above this one."""
        innermost = self._outer_number if self._has_left else self._number
        return _functorch.maybe_current_level() != innermost

    def leave_early(self) -> None:
        """Does nothing inside an `inference_mode` of fn's, whose end would bring the level back."""
        if torch.is_inference_mode_enabled() == self._in_inference_mode:
            self._undo.close()
            self._has_left = True

    def _replace(self, owner: Any, name: str, value: object) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)


class _MissingRule:
    """Stands for the `setup_context` of a custom Function that has none, and so no vmap rule.

    `Function.apply` looks it up and would then raise, unseen by any mode.
    """

    def __init__(self, refuse: Callable[[str], None]) -> None:
        self._refuse, self._inherited = refuse, torch.autograd.Function.setup_context

    def __get__(self, instance: object, owner: type) -> Any:
        self._refuse(f"the Function {owner.__name__} has no vmap rule")
        return self._inherited
