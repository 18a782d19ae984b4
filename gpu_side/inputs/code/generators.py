"""Tells the random generators that a worker seeds from those that it would only copy."""

import pkgutil
import random

import numpy as np
import torch

# The generators that a worker seeds for each sample must be its own, not copies of these.
GLOBAL_GENERATORS = {
    id(pkgutil.resolve_name(name)): name
    for name in ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
}
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def is_global_generator(value: object) -> bool:
    return id(value) in GLOBAL_GENERATORS
