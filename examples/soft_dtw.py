"""Soft dynamic time warping between two series, with its gradient, in numba.

Soft-DTW (Cuturi and Blondel, 2017) scores a forecast by the best ways to align it with the target,
so a peak that comes a little late costs little. Each cell of its table depends on three
neighbours, which makes it sequential work that suits one CPU core::

    criterion = fleet.loss(soft_dtw, grad="returned", numpy=True)
    criterion(pred, target, gamma=0.1).backward()
"""

import math

import numba
import numpy as np

# The size of the problem in forecast.py and in the benchmarks.
HORIZON = 208  # four years of weeks
BATCH = 32


@numba.njit
def soft_dtw(pred, target, gamma=0.1):
    """Return the soft-DTW of two 1-D arrays under squared distance, and its gradient in `pred`.

    The lengths may differ. As `gamma` goes to 0, the value goes to that of plain DTW.
    """
    n, m = len(pred), len(target)
    if n == 0 or m == 0 or gamma <= 0:
        raise ValueError("soft_dtw needs two non-empty series and gamma > 0")

    # Forward. Keeping each soft minimum's weights spares the backward pass every exponential,
    # and then two rows of the table are enough.
    weights = np.empty((n, m, 3))
    sharpness = 1.0 / gamma
    above, row = np.full(m + 1, np.inf), np.empty(m + 1)
    above[0] = 0.0
    for i in range(n):
        row[0] = np.inf
        for j in range(m):
            diagonal, up, left = above[j], above[j + 1], row[j]
            least = min(diagonal, up, left)
            a = math.exp((least - diagonal) * sharpness)
            b = math.exp((least - up) * sharpness)
            c = math.exp((least - left) * sharpness)
            total = a + b + c
            weights[i, j, 0] = a / total
            weights[i, j, 1] = b / total
            weights[i, j, 2] = c / total
            row[j + 1] = (pred[i] - target[j]) ** 2 + least - gamma * math.log(total)
        above, row = row, above
    value = above[m]

    # Backward. row[j + 1] is the probability that an alignment matches pred[i] with target[j].
    gradient = np.empty_like(pred)
    row[:] = 0.0
    row[m] = 1.0
    for i in range(n - 1, -1, -1):
        above[:] = 0.0
        slope = 0.0
        for j in range(m - 1, -1, -1):
            match = row[j + 1]
            above[j] += match * weights[i, j, 0]
            above[j + 1] += match * weights[i, j, 1]
            row[j] += match * weights[i, j, 2]
            slope += match * 2.0 * (pred[i] - target[j])
        gradient[i] = slope
        above, row = row, above
    return value, gradient
