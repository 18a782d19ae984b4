"""Runs fn once for a group, and checks what the single operations cannot show."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.predispatch import lazy_load_decompositions
from torch._functorch.vmap import vmap_increment_nesting
from torch.utils._pytree import tree_map

from .draws import Draws
from .mode import GroupMode
from .signals import CannotVectorize, Signal, Unwind
from .tensors import Tensors

# Any other object could hold a tensor, which would not be stacked.
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, torch.Size, torch.dtype)


def run_together(
    run: Callable[[list[Tensor]], Any],
    stacked: list[Tensor],
    count: int,
    seed: Callable[[int], None],
) -> tuple[Any, int]:
    """Calls `run` once for `count` samples, with one sample's view of each `stacked` tensor.

    Returns the result, and the bytes that one sample took. In the result, every tensor has the
    samples along a new dimension 0, and every other leaf is a value that all samples have.
    `seed(position)` seeds the global generators for one sample.

    Raises:
        SamplesDisagree: its groups may each run together.
        TooLarge: fewer samples may.
        CannotVectorize: the samples must run one at a time. So must they after an error in fn,
            which is then the `__cause__`, and after any error in the result's backward.

    `stacked` may be written into, and so may a shared tensor, by TorchScript for one. Only one
    thread may call it at a time.
    """
    draws = Draws(count, seed)
    lazy_load_decompositions()
    with vmap_increment_nesting(count, "error") as level:
        tensors = Tensors(count, level)
        mode = GroupMode(tensors, draws)
        try:
            with _refusing(mode), mode:
                result = run([tensors.wrap(rows) for rows in stacked])
            result = tree_map(lambda leaf: _stack(leaf, tensors), result)
        except (Exception, Unwind) as error:
            if mode.signal or isinstance(error, Signal):
                raise mode.signal or error from None
            signal = CannotVectorize(f"it raises {error!r}")
            signal.locate(traceback.walk_tb(error.__traceback__))
            raise signal from error
        finally:
            tensors.release()
    if mode.signal:
        raise mode.signal
    draws.check(lambda: run([rows[-1].clone() for rows in stacked]))
    return result, tensors.bytes


def _stack(leaf: Any, tensors: Tensors) -> Any:
    if isinstance(leaf, Tensor):
        return tensors.rows(leaf)
    if isinstance(leaf, _PLAIN) or (type(leaf) is np.ndarray and not leaf.dtype.hasobject):
        return leaf
    raise CannotVectorize(f"it returns a {type(leaf).__name__}")


class _MissingRule:
    """Stands for the `setup_context` of a custom Function that has none, and so no vmap rule.

    `Function.apply` looks it up and then raises, unseen by any mode, an error that fn could catch.
    """

    def __init__(self, mode: GroupMode) -> None:
        self._mode, self._level = mode, _functorch.maybe_current_level()
        self._inherited = torch.autograd.Function.setup_context

    def __get__(self, instance: object, owner: type) -> Any:
        if _functorch.maybe_current_level() == self._level:  # Not so in other threads.
            self._mode.stop(CannotVectorize(f"the Function {owner.__name__} has no vmap rule"))
        return self._inherited


@contextlib.contextmanager
def _refusing(mode: GroupMode) -> Iterator[None]:
    """Refuses what would get past the mode."""
    function: Any = torch.autograd.Function
    functorch: Any = _functorch
    with contextlib.ExitStack() as undo:
        function.setup_context = _MissingRule(mode)
        undo.callback(delattr, function, "setup_context")
        # vmap's own loop over the samples warns, and knows nothing of their generators.
        undo.callback(functorch._set_vmap_fallback_enabled, functorch._is_vmap_fallback_enabled())
        functorch._set_vmap_fallback_enabled(False)
        message = "checkpointing and hooks on saved tensors need one sample at a time"
        undo.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(message))
        yield
