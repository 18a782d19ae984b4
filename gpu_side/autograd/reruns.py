"""Holds the outputs that backward had to compute again against those that were used.

A gradient of some other output must never pass.
"""

from typing import Any

import numpy as np

from ...protocol.errors import SampleError
from ...protocol.plans import LOSS
from ..client.request import Request
from ..client.results import Results
from .outputs import loss_dtype

_MAGNIFIES = " If fn magnifies rounding errors, as a chaotic system does, leave out compile=True."


def compare_reruns(forward_pass: Request, later: Results) -> None:
    results, call = forward_pass.exchange.results, forward_pass.call
    precision = loss_dtype(call, results) if call.options.kind == LOSS else None
    # A forward that was replayed has rounded otherwise, and fn may have magnified that.
    is_compiled = forward_pass.exchange.plan.request.compile
    power = 0.25 if is_compiled else 0.5
    for index, arrays in sorted(later.redone.items()):
        if not all(
            _agree(results.array(key, index), now, precision, power) for key, now in arrays.items()
        ):
            raise SampleError(
                f"sample {index} had to run again for backward, and gave another output, "
                "so its gradient would be wrong. fn must depend only on its inputs and on "
                "the global random generators, not on time or on state in the worker."
                + (_MAGNIFIES if is_compiled else ""),
                index,
            )


def _agree(then: Any, now: Any, precision: Any, power: float) -> bool:
    if then is None or then.shape != now.shape:
        return False
    tolerance = np.finfo(then.dtype if precision is None else precision).eps ** power
    scale = np.abs(then[np.isfinite(then)]).max(initial=0)
    return bool(np.allclose(now, then, tolerance, tolerance * scale, equal_nan=True))
