"""Runs fn once for a group, and checks what the single operations cannot show."""

import contextlib
import traceback
from collections.abc import Callable, Collection, Iterator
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
    shared: Collection[Tensor],
) -> Any:
    """Calls `run` once for `count` samples, with one sample's view of each `stacked` tensor.

    In the result, every tensor has the samples along a new dimension 0, and every other leaf is a
    value that all samples have. `seed(position)` seeds the global generators for one sample.

    Raises:
        SamplesDisagree: its groups may each run together.
        CannotVectorize: the samples must run one at a time. So must they after an error in fn,
            which is then the `__cause__`, and after any error in the result's backward.

    After a signal, `stacked` may have been written into.
    """
    versions = _versions(shared)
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
    if _versions(shared) != versions:
        raise CannotVectorize("it wrote into a tensor that the samples share")
    draws.check(lambda: run([rows[-1].clone() for rows in stacked]))
    return result


def _versions(tensors: Collection[Tensor]) -> list[int]:
    """They show a write that the mode cannot see, such as one by TorchScript."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _stack(leaf: Any, tensors: Tensors) -> Any:
    if isinstance(leaf, Tensor):
        return tensors.rows(leaf)
    if isinstance(leaf, _PLAIN) or (type(leaf) is np.ndarray and not leaf.dtype.hasobject):
        return leaf
    raise CannotVectorize(f"it returns a {type(leaf).__name__}")


@contextlib.contextmanager
def _refusing(mode: GroupMode) -> Iterator[None]:
    """Refuses what would get past the mode."""
    module: Any = torch.autograd.function
    has_setup_context = module._is_setup_context_defined
    level = _functorch.maybe_current_level()

    def require_setup_context(method: Any) -> bool:
        # Otherwise Function.apply raises before any mode sees it, and fn could catch that error.
        if not has_setup_context(method) and _functorch.maybe_current_level() == level:
            mode.stop(CannotVectorize("it uses a custom Function that has no vmap rule"))
        return bool(has_setup_context(method))

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, module, "_is_setup_context_defined", has_setup_context)
        module._is_setup_context_defined = require_setup_context
        # vmap's own loop over the samples warns, and knows nothing of their generators.
        functorch: Any = _functorch
        undo.callback(functorch._set_vmap_fallback_enabled, functorch._is_vmap_fallback_enabled())
        functorch._set_vmap_fallback_enabled(False)
        message = "checkpointing and hooks on saved tensors need one sample at a time"
        undo.enter_context(torch.autograd.graph.disable_saved_tensors_hooks(message))
        yield
