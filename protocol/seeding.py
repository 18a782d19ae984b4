"""Seeds every global generator for one sample."""

import contextlib
import hashlib
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.random

_INPUT, _OUTPUT = struct.Struct("<3Q"), struct.Struct("<5I")


def seed(call_seed: int, index: int, order: int) -> None:
    import torch

    # All five are Mersenne Twisters: one seed for all would make their draws agree.
    digest = hashlib.blake2b(_INPUT.pack(call_seed, index, order), digest_size=20).digest()
    for_torch, for_numpy, for_python, *for_numba = _OUTPUT.unpack(digest)
    torch.default_generator.manual_seed(for_torch)
    numpy.random.seed(for_numpy)
    random.seed(for_python)
    if numba := _numba():
        numba.rnd_seed(numba.rnd_get_np_state_ptr(), for_numba[0])
        numba.rnd_seed(numba.rnd_get_py_state_ptr(), for_numba[1])


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Puts the generators back afterwards, for samples that run in the trainer itself."""
    import torch

    numba = _numba()
    pointers = [numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()] if numba else []
    compiled = [numba.rnd_get_state(pointer) for pointer in pointers]
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        for pointer, state in zip(pointers, compiled, strict=True):
            numba.rnd_set_state(pointer, state)


def _numba() -> Any:
    """numba's generators, if it is loaded. Its public way to seed them needs a compilation."""
    return sys.modules.get("numba._helperlib")
