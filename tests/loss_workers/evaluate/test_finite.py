"""`check_finite=True`: a NaN or an infinity is its sample's failure."""

import math

import pytest
import torch
from plain import assert_same, leaf, loop

import lossfleet


def root(x, w=1.0):
    return (x * w).sqrt().sum()


def batch(middle):
    return torch.tensor([[1.0], [middle], [4.0]], dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    ("middle", "words"),
    [(-1, "its value .* NaN"), (math.inf, "its value .* infinity"), (0, "gradient of argument 0")],
)
def test_error_names_the_sample_and_what_is_not_finite(fleet, middle, words):
    with pytest.raises(lossfleet.SampleError, match=f"sample 1 .*{words}"):
        fleet.loss(root, check_finite=True)(batch(middle))


@pytest.mark.parametrize("middle", [-1, 0])
def test_skipped_sample_leaves_shared_gradients_finite(fleet, middle):
    x, w = batch(middle), leaf().detach().abs().requires_grad_()
    with pytest.warns(UserWarning, match="skipped 1 of 3"):
        loss = fleet.loss(root, check_finite=True, on_error="skip")(x, w=w)
    assert_same(loss, loop(root, x[::2], w=w).mean(), [x, w])


def test_unchecked_nan_passes_as_in_the_loop(inline):
    assert inline.loss(root)(batch(-1)).isnan()


@pytest.mark.parametrize(
    ("fn", "grad"),
    [
        (lambda x: (1.0, x * math.nan), "returned"),
        (lambda x: float(root(x)), lossfleet.FiniteDifferences(eps=0.1)),
        (lambda x: 1e300 * (1 - x.item()), "autograd"),
    ],
)
def test_plain_numbers_and_other_sources_are_checked(inline, fn, grad):
    with pytest.raises(lossfleet.SampleError, match="not finite"):
        inline.loss(fn, grad=grad, check_finite=True)(batch(0).float())


def test_sparse_shared_gradient_is_checked(inline):
    table = torch.nn.Embedding.from_pretrained(torch.eye(2), freeze=False, sparse=True)
    with pytest.raises(lossfleet.SampleError, match=r"gradient of a tensor of shape \(2, 2\)"):
        inline.loss(lambda i: root(table(i)), check_finite=True)(torch.tensor([[0]]))


def test_layer_is_checked_both_ways_but_not_blamed_for_an_overflow_after_it(fleet):
    layer = fleet.layer(torch.sqrt, check_finite=True)
    with pytest.raises(lossfleet.SampleError, match=r"sample 1 .*its output"):
        layer(batch(-1))
    with pytest.raises(lossfleet.SampleError, match="sample 1 failed in backward"):
        layer(batch(0)).sum().backward()
    x = batch(2)
    (layer(x).sum() * math.inf).backward()
    assert x.grad.isinf().all()
