"""Compares a fleet's result with the plain loop's."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def loop(fn, *batch, **shared):
    return torch.stack([fn(*sample, **shared) for sample in zip(*batch, strict=True)])


def assert_same(ours, plain, inputs):
    """Values, and gradients under random weights. An unused input must be unused in both."""
    assert_close(ours, plain)
    pairs = list(zip(tree_leaves(ours), tree_leaves(plain), strict=True))
    assert [a.requires_grad for a, _ in pairs] == [b.requires_grad for _, b in pairs]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    weights = [torch.randn_like(a) for a, _ in pairs]
    found, expected = (
        torch.autograd.grad(side, inputs, weights, allow_unused=True, retain_graph=True)
        for side in zip(*pairs, strict=True)
    )
    assert any(gradient is not None for gradient in expected)
    assert_close(found, expected)
