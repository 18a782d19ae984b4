"""A vjp runs on any worker, and still gets exactly what fn returned."""

import os
import time
from typing import NamedTuple

import numpy as np
import pytest
import torch
from mishaps import kill_workers, supervisor_of


class Solution(dict):
    __getattr__ = dict.__getitem__


class Pair(NamedTuple):
    value: torch.Tensor
    steps: int


def sine(x):
    return x.detach().sin()


OUTPUTS = {
    "tensor": sine,
    "array": lambda x: np.asfortranarray(sine(x).numpy()),
    "float": lambda x: float(sine(x).sum()),
    "halves": lambda x: (sine(x).half(), sine(x).bfloat16()),
    "mixed": lambda x: {"n": 3, "y": [sine(x), None, "ok"], 7: np.float32(2), "i": x.argmax()},
    "ragged": lambda x: sine(x)[: 1 + int(x[0, 0] > 0)],
    "dict subclass": lambda x: Solution(x=sine(x)),
    "named tuple": lambda x: Pair(sine(x), 3),
    "of both kinds": lambda x: Solution(x=sine(x)) if x[0, 0] > 0 else {"x": sine(x)},
}


def exactly(value):
    if isinstance(value, dict):
        return type(value).__name__, [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value).__name__, list(map(exactly, value))
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return str(value.dtype), value.tolist(), getattr(value, "strides", None)
    return type(value), value


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_vjp_gets_what_fn_returned_and_fn_runs_once(fleet, tmp_path, name):
    make, log = OUTPUTS[name], tmp_path / "log"

    def fn(x, scale):
        with open(log, "a") as file:
            file.write("x")
        return make(x), scale

    def vjp(grad_output, output, x, scale):
        assert exactly(output) == exactly(make(x))
        return x * scale

    layer = fleet.layer(fn, grad=vjp, stack=False, has_aux=True)
    # The second call's outputs lie in rows, where the first call's were records.
    for _ in range(2):
        x = torch.randn(5, 2, 3)
        x[:, 0, 0] = torch.tensor([1, -1, 1, -1, 1])
        outputs, _ = layer(x.requires_grad_(), range(5))
        leaves = torch.utils._pytree.tree_leaves(outputs)
        sum(each.sum() for each in leaves if getattr(each, "requires_grad", False)).backward()
        torch.testing.assert_close(x.grad, x * torch.arange(5.0)[:, None, None])
    assert log.read_text() == "x" * 10


def test_the_backward_of_an_uneven_forward_is_dealt_out_anew(local):
    def fn(x, seconds):
        time.sleep(seconds)
        return x

    def vjp(grad_output, output, x, seconds):
        time.sleep(0.1)
        return torch.full_like(x, os.getpid())

    local.map(time.sleep, [0.1] * 4)
    x = torch.zeros(8, dtype=torch.float64, requires_grad=True)
    local.layer(fn, grad=vjp)(x, [0.5] + [0.0] * 7).sum().backward()
    # Following the forward, one worker would have had the slow sample alone.
    assert x.grad.unique(return_counts=True)[1].max() < 7


def test_a_death_between_the_passes_does_not_repeat_the_forward(local):
    x = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    output = local.layer(lambda x: x + os.getpid(), grad=lambda grad, output, x: output)(x)
    kill_workers(supervisor_of(local))
    output.sum().backward()
    assert torch.equal(x.grad, output)
