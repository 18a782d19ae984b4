"""Copies and scales arrays, large ones on several cores.

Not with torch: its threads would go on spinning afterwards, on the workers' cores.
"""

import functools
import threading
from typing import Any

import numpy as np

from ..protocol.codec import Array
from ..protocol.cores import default_workers

# A thread's start costs about as much as copying a tenth of this.
_BYTES_A_THREAD = 4 << 20
# More would only queue for the memory bus.
_MOST_THREADS = 4

_cores = functools.cache(default_workers)


def copy(into: Array, source: Array, factors: Array | None = None) -> None:
    """`factors` is one number, or one for each row."""
    if into.nbytes < 2 * _BYTES_A_THREAD:
        _copy(into, source, factors)
        return
    count = min(into.nbytes // _BYTES_A_THREAD, len(into), _MOST_THREADS, _cores(1))
    errors: list[BaseException] = []

    def share(number: int) -> None:
        rows = slice(len(into) * number // count, len(into) * (number + 1) // count)
        try:
            _copy(into[rows], source[rows], of_rows(factors, rows))
        except BaseException as error:
            errors.append(error)

    # Not a ThreadPoolExecutor: it refuses work once the main thread has ended.
    helpers = [threading.Thread(target=share, args=[number]) for number in range(1, count)]
    for helper in helpers:
        helper.start()
    share(0)
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def of_rows(factors: Array | None, rows: Any) -> Array | None:
    return factors[rows] if factors is not None and factors.ndim else factors


def _copy(into: Array, source: Array, factors: Array | None) -> None:
    if factors is None:
        into[...] = source
        return
    # An overflow is for GradScaler to find.
    with np.errstate(all="ignore"):
        np.multiply(source, factors, out=into)
