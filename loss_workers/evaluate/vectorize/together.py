"""Runs fn once for a group, and checks what the single operations cannot show."""

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....protocol.torch_internals import tree_map
from .draws import Draws
from .level import VmapLevel
from .mode import GroupMode
from .signals import CannotVectorize
from .tensors import GroupTensors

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

    No signal passes through `run`: a group that is given up goes on to the end as its last sample
    alone, so that fn puts back what it has changed.

    `stacked` may be written into, and so may a shared tensor. Calls must not overlap.
    """
    draws, level = Draws(count, seed), VmapLevel(count)
    with level.entered() as level_number:
        tensors = GroupTensors(count, level_number)
        mode = GroupMode(level, tensors, draws)
        level.guard(mode, mode.give_up)
        try:
            views = [tensors.wrap(rows) for rows in stacked]
            with mode:
                result = run(views)
        except Exception as error:
            raise mode.signal or _signal_for(error) from error
        else:
            if mode.signal:
                raise mode.signal
            result = tree_map(lambda leaf: _stack(leaf, tensors), result)
        finally:
            mode.close()
            tensors.release()
    draws.check(lambda: run([rows[-1].clone() for rows in stacked]))
    return result, tensors.bytes


def _signal_for(error: Exception) -> CannotVectorize:
    signal = CannotVectorize(f"it raises {error!r}")
    signal.locate(traceback.walk_tb(error.__traceback__))
    return signal


def _stack(leaf: object, tensors: GroupTensors) -> Any:
    if isinstance(leaf, Tensor):
        return tensors.rows(leaf)
    if isinstance(leaf, _PLAIN) or (type(leaf) is np.ndarray and not leaf.dtype.hasobject):
        return leaf
    raise CannotVectorize(f"it returns a {type(leaf).__name__}")
