"""Copies and scales arrays, large ones on several cores.

Not with torch: its threads would go on spinning afterwards, on the workers' cores.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ..codec import Array
from .cores import default_workers

# A thread's start costs about as much as copying a tenth of this.
_BYTES_A_THREAD = 4 << 20
# More would only queue for the memory bus.
_MOST_THREADS = 8

_cores = functools.cache(default_workers)


def in_shares(job: Callable[[int, int], None], length: int, size: int) -> None:
    """Runs ``job(start, stop)`` over `length`, on as many threads as `size` bytes are worth."""
    if size < 2 * _BYTES_A_THREAD:
        job(0, length)
        return
    count = min(size // _BYTES_A_THREAD, length, _MOST_THREADS, _cores(1))
    errors: list[BaseException] = []

    def share(number: int) -> None:
        try:
            job(length * number // count, length * (number + 1) // count)
        except BaseException as error:
            errors.append(error)

    # Not a ThreadPoolExecutor: it refuses work once the main thread has ended.
    threads = [threading.Thread(target=share, args=[number]) for number in range(1, count)]
    for thread in threads:
        thread.start()
    share(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def copy(into: Array, source: Array, factors: Array | None = None) -> None:
    """`factors` is one number, or one for each row. The caller decides what an overflow does."""
    if into.nbytes >= 2 * _BYTES_A_THREAD:
        _copy_in_shares(into, source, factors)
    elif factors is None:
        into[...] = source
    else:
        np.multiply(source, factors, out=into)


def of_rows(factors: Array | None, rows: slice) -> Array | None:
    return factors[rows] if factors is not None and factors.ndim else factors


def _copy_in_shares(into: Array, source: Array, factors: Array | None) -> None:
    on_errors: Any = np.geterr()  # A new thread would not inherit it.

    def job(start: int, stop: int) -> None:
        rows = slice(start, stop)
        with np.errstate(**on_errors):
            if (own := of_rows(factors, rows)) is None:
                into[rows] = source[rows]
            else:
                np.multiply(source[rows], own, out=into[rows])

    in_shares(job, len(into), into.nbytes)
