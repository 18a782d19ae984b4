"""Holds the outputs that backward had to compute again against those that were used.

A gradient of some other output must never pass.
"""

from typing import Any

import numpy as np
import torch

from ..protocol.errors import SampleError
from ..protocol.work import VALUE
from .replies import Replies


def compare_reruns(first: Replies, later: Replies, loss_dtype: torch.dtype | None) -> None:
    values = first.outputs() if loss_dtype else None
    for start, _, results, *_ in later.blocks:
        for position, arrays in results.redone.items():
            index = start + position
            if values is None:
                pairs = [(first.array(key, index), now) for key, now in arrays.items()]
            else:
                dtype = np.float64 if loss_dtype is torch.float64 else np.float32
                pairs = [(np.array(values[index], dtype), arrays[VALUE])]
            if not all(_agree(then, now) for then, now in pairs):
                raise SampleError(
                    f"sample {index} had to run again for backward, and gave another output, "
                    "so its gradient would be wrong. fn must depend only on its inputs and on "
                    "the global random generators, not on time or on state in the worker.",
                    index,
                )


def _agree(then: Any, now: Any) -> bool:
    if then is None or then.shape != now.shape:
        return False
    tolerance = np.finfo(then.dtype).eps ** 0.5
    scale = np.abs(then[np.isfinite(then)]).max(initial=0)
    return bool(np.allclose(now, then, tolerance, tolerance * scale, equal_nan=True))
