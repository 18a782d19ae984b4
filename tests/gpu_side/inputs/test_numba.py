"""numba's functions run on the workers with the helpers that they were written with."""

import math
import os

import numba
import numpy as np
import pytest
from numba.extending import overload, overload_method, register_jitable

pytestmark = pytest.mark.slow


@register_jitable
def gap(a, b):
    return abs(a - b)


def squash(x):
    raise NotImplementedError


@overload(squash)
def _squash(x):
    return lambda x: gap(x, 0.0) / (1 + x)


@overload(math.dist)
def _dist(a, b):
    return lambda a, b: gap(a, b)


@overload_method(numba.types.Array, "spread_of_ends")
def _spread(series):
    return lambda series: series[-1] - series[0]


@numba.njit
def roughness(series):
    return squash(series[1]) + math.dist(series[0], series[2]) + series.spread_of_ends()


@numba.njit("int64(int64)")
def whole(x):
    return gap(x, 0)


@numba.njit("float64(float64)")
def rounded(x):
    return whole(x) + gap(x, 1.0)


@pytest.mark.parametrize("kind", ["remote", "inline"])
def test_overloads_and_jitable_helpers_travel(request, kind):
    fleet, batch = request.getfixturevalue(kind), np.arange(12.0).reshape(4, 3) ** 2
    assert fleet.map(roughness, batch) == list(map(roughness, batch))
    # Another program, with another copy of `gap`, for a function that has yet to be compiled.
    assert fleet.map(rounded, [2.5, -1.5]) == [rounded(2.5), rounded(-1.5)] == [3.5, 3.5]


def test_programs_that_come_and_go_register_an_overload_once(remote):
    def registered(_, step):
        assert whole(-step) == step
        return os.getpid(), len(numba.core.typing.templates.builtin_registry.functions)

    seen = set()
    for step in range(4):
        seen.update(remote.map(lambda _, step=step: registered(_, step), range(4)))
    assert len(seen) == len({pid for pid, _ in seen})
