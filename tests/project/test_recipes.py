"""The manual's recipes, taken from its pages, against the plain loop."""

import re
from pathlib import Path

import pytest
import torch
from plain import assert_same, leaf, loop
from torch.testing import assert_close

DOCS = Path(__file__).parents[2] / "docs"


def recipe(page, name, **names):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)
    namespace = {"__name__": "recipe", "torch": torch, **names}
    exec(next(block for block in blocks if f"def {name}(" in block), namespace)
    return namespace


def test_micro_batches_of_unequal_sizes_give_the_whole_batchs_gradient(fleet):
    names = recipe("training.md", "overlapped_backward", fleet=fleet)
    model, x, y = torch.nn.Linear(3, 2), torch.randn(10, 3), torch.randn(10, 2)
    expected = torch.autograd.grad(loop(torch.dist, model(x), y).mean(), [*model.parameters()])
    names["overlapped_backward"](model, fleet.loss(torch.dist), x, y)
    assert_close([each.grad for each in model.parameters()], expected)


@pytest.mark.slow
def test_jax_loss_gives_torchs_value_gradient_and_aux(fleet):
    jax = pytest.importorskip("jax")
    pred, target = leaf(4, 6, dtype=torch.float32), torch.randn(4, 6)
    names = recipe("gradients.md", "log_cosh", fleet=fleet, pred=pred, target=target)
    loss, aux = names["jax_criterion"](pred, target)
    assert_same(loss, (pred - target).cosh().log().sum(1).mean(), [pred])
    assert_close(aux["worst"].float(), (pred - target).abs().amax(1))

    def vjp(grad_output, output, x):
        return grad_output * jax.numpy.cos(x)

    sine = fleet.layer(lambda x: jax.numpy.sin(x), grad=vjp, numpy=True)
    assert_same(sine(pred), pred.sin(), [pred])
    [halves] = fleet.map(lambda n: jax.numpy.ones(n, "bfloat16"), [2])
    assert halves.tolist() == [1, 1]
