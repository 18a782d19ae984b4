"""Seeds every global generator for one sample. torch must be loaded."""

import contextlib
import os
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.random
from xxhash import xxh3_128_digest

# numba's public way to seed its generators needs a compilation.
_NUMBA = "numba._helperlib"
_INPUT, _OUTPUT = struct.Struct("<3Q"), struct.Struct("<4I")
# What `random.seed` does with an integer, without its tests for other types.
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_seed_python = super(random.Random, _PYTHON).seed


def seed(call_seed: int, index: int, order: int) -> None:
    # All of them are Mersenne Twisters: one seed for all would make their draws agree.
    digest = xxh3_128_digest(_INPUT.pack(call_seed, index, order))
    for_torch, for_numpy, for_python, for_numba = _OUTPUT.unpack(digest)
    sys.modules["torch"].default_generator.manual_seed(for_torch)
    numpy.random.seed(for_numpy)
    _seed_python(for_python)
    _PYTHON.gauss_next = None
    if numba := sys.modules.get(_NUMBA):
        numba.rnd_seed(numba.rnd_get_np_state_ptr(), for_numba)
        numba.rnd_seed(numba.rnd_get_py_state_ptr(), for_numba ^ for_python)


def seed_from_system() -> None:
    """For what runs outside any sample."""
    seed(int.from_bytes(os.urandom(8)), 0, 0)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Puts the generators back afterwards, for samples that run in the trainer itself."""
    import torch

    numba: Any = sys.modules.get(_NUMBA)
    pointers = [numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()] if numba else []
    compiled = [numba.rnd_get_state(pointer) for pointer in pointers]
    of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        for pointer, state in zip(pointers, compiled, strict=True):
            numba.rnd_set_state(pointer, state)
