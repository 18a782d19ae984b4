"""Without autograd, only positional arguments get gradients."""

import pytest
import torch
from plain import assert_same, leaf


def test_the_remedy_for_a_trainable_keyword_gives_its_gradient(inline):
    def fn(x, k):
        return float(x @ k), (k, x)

    batch, k = leaf(4, 3), leaf(3)
    with pytest.raises(ValueError, match="requires grad") as error:
        inline.loss(fn, grad="returned")(batch, k=k)
    expanded = eval(str(error.value).split("`")[1], {"batch": batch, "k": k})
    ours = inline.loss(fn, grad="returned", argnums=(0, 1))(batch, expanded)
    assert_same(ours, torch.mean(batch @ k), [batch, k])
