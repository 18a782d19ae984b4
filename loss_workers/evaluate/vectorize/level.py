"""Puts torch in the state in which a group runs, and can take it out while fn is still running."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.overrides import TorchFunctionMode

from ....protocol.torch_internals import (
    current_transform_level,
    hidden_from_modules,
    load_vmap_decompositions,
    preserving_dispatch_keys,
    set_vmap_fallback,
    spying_on_functions_and_hooks,
    vmap_fallback_is_on,
    vmap_level,
)
from .signals import CannotVectorize, Signal


class VmapLevel:
    """One level of vmap, with guards against what fn could do unseen by a mode."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._outer_number = current_transform_level()
        self._in_inference_mode = torch.is_inference_mode_enabled()
        self._undo = contextlib.ExitStack()
        self._has_left = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[int]:
        """Gives the level's number."""
        load_vmap_decompositions()
        # A block of fn's may save the dispatcher's state inside the level, and restore it outside.
        with preserving_dispatch_keys(), self._undo:
            self._number: int = self._undo.enter_context(vmap_level(self._count, "error"))
            # vmap's own loop over the samples warns, and knows nothing of their generators.
            self._undo.callback(set_vmap_fallback, vmap_fallback_is_on())
            set_vmap_fallback(False)
            yield self._number

    def guard(self, mode: TorchFunctionMode, give_up: Callable[[Signal], None]) -> None:
        """While the level lasts, calls `give_up` just before fn does what would get past `mode`."""

        def refuse(cause: str) -> None:
            if current_transform_level() == self._number:  # Not so in other threads.
                give_up(CannotVectorize(cause))

        def refuse_function(function: type) -> None:
            refuse(f"the Function {function.__name__} has no vmap rule")

        def refuse_hooks() -> None:
            refuse("checkpointing and hooks on saved tensors need one sample at a time")

        self._undo.enter_context(spying_on_functions_and_hooks(refuse_function, refuse_hooks))
        self._undo.enter_context(hidden_from_modules(mode))

    def is_in_transform_of_fn(self) -> bool:
        """Whether fn is inside `torch.func.grad` or the like, whose level lies above this one."""
        innermost = self._outer_number if self._has_left else self._number
        return bool(current_transform_level() != innermost)

    def leave_early(self) -> None:
        """Does nothing inside an `inference_mode` of fn's, whose end would bring the level back."""
        if torch.is_inference_mode_enabled() == self._in_inference_mode:
            self._undo.close()
            self._has_left = True
