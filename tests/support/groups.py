"""Runs a function on a group of samples and in the plain loop, and compares the two."""

import random

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from lossfleet.loss_workers.evaluate.vectorize import SamplesDisagree, run_together


def seed(index):
    torch.default_generator.manual_seed(100 + index)
    np.random.seed(200 + index)
    random.seed(300 + index)


def together(fn, *batch, indices=None):
    indices = indices or list(range(len(batch[0])))
    stacked = [tensor[indices] for tensor in batch]
    return run_together(
        lambda sample: fn(*sample), stacked, len(indices), lambda at: seed(indices[at])
    )[0]


def loop(fn, *batch):
    results = []
    for index in range(len(batch[0])):
        seed(index)
        results.append(fn(*(tensor[index].clone() for tensor in batch)))
    return tree_map(
        lambda *each: torch.stack(each) if torch.is_tensor(each[0]) else each[0], *results
    )


def regrouping(fn, *batch):
    """For a function that returns one tensor: splits the group whenever its samples disagree."""
    results, waiting = {}, [list(range(len(batch[0])))]
    while waiting:
        indices = waiting.pop()
        try:
            rows = together(fn, *batch, indices=indices)
            results.update(zip(indices, rows, strict=True))
        except SamplesDisagree as signal:
            waiting += [[indices[at] for at in group] for group in signal.groups]
    return torch.stack([results[index] for index in sorted(results)])


def gradients(result, inputs):
    generator = torch.Generator().manual_seed(0)
    outputs = [leaf for leaf in tree_leaves(result) if getattr(leaf, "requires_grad", False)]
    weights = [torch.rand(out.shape, generator=generator).to(out.dtype) for out in outputs]
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not outputs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def assert_matches_loop(fn, *batch, shared=(), way=together, **tolerances):
    expected, got = loop(fn, *batch), way(fn, *batch)
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerances)
    inputs = [*batch, *shared]
    torch.testing.assert_close(
        gradients(got, inputs), gradients(expected, inputs), equal_nan=True, **tolerances
    )
