"""A group that is given up leaves nothing behind that fn would have put back."""

import contextlib
import gc
import random
import threading
import weakref

import pytest
import torch
from groups import together
from plain import loop
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lossfleet.loss_workers.evaluate.vectorize import Signal, mode, run_together


class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2))
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def branches_in_inference_mode(x):
    with torch.inference_mode():
        scale = 2.0 if x.sum() > 0 else 3.0
    return Doubles.apply(x) * scale + torch.rand(())


def recovers_from_an_error(x):
    try:
        return torch.linalg.cholesky(x.diag())
    except torch.linalg.LinAlgError:
        return x.diag()


def writes_through_a_view_afterwards(x):
    table = torch.zeros(2, 3)
    table[0] = x
    row = table[1]
    row += x * x[0].item()
    return table


OBSTACLES = {
    "a branch": lambda x: x if x.sum() > 0 else -x,
    "a branch in inference mode": branches_in_inference_mode,
    "an error in some samples": recovers_from_an_error,
    "a table": writes_through_a_view_afterwards,
    "too much memory": lambda x: x[:1].expand(1 << 25)[:3] * 2,
    "numpy": lambda x: x * x.detach().numpy().sum(),
    "a Function": lambda x: Doubles.apply(x),
    "checkpointing": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "a transform": lambda x: torch.func.grad(lambda y: (y * x).sin().sum())(x),
    "an inner vmap": lambda x: torch.vmap(torch.sin)(torch.vmap(torch.cos)(x)),
    "a backward": lambda x: torch.autograd.grad((y := x.detach().requires_grad_()) @ x, y)[0],
    "a draw by Python": lambda x: x * random.random(),
}


def signs(count):
    x = torch.rand(count, 3) + 0.5
    x[count // 2 :] *= -1
    return x.requires_grad_()


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_fn_runs_to_its_end_as_the_last_sample(obstacle):
    lock, results, x = threading.Lock(), [], signs(4)

    def fn(x):
        assert lock.acquire(blocking=False)  # No copy of Python's objects could put this back.
        results.append(OBSTACLES[obstacle](x).clone())
        lock.release()

    with pytest.raises(Signal) as caught:
        together(fn, x)
    assert not lock.locked(), caught.value.__cause__
    if obstacle not in ("a draw by Python", "a branch in inference mode"):
        assert_close(results[0], OBSTACLES[obstacle](x[-1]))
    assert torch.equal(Doubles.apply(x), 2 * x)


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.scratch, self.depth = [], 0

    def forward(self, x):
        return x * (1 + self.training + len(self.scratch) + self.depth)


def changes_and_puts_back(x, net, obstacle):
    before = net(x) * torch.tensor(0.1)
    dtype, training = torch.get_default_dtype(), net.training
    hook = net.register_forward_hook(lambda module, inputs, output: 2 * output)
    net.eval().scratch.append(None)
    net.depth += 1
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float16)
    during = obstacle(net(x)).sum()
    torch.set_default_dtype(dtype)
    torch.set_grad_enabled(True)
    net.depth -= 1
    net.train(training).scratch.clear()
    hook.remove()
    return (before + during * net(x)).square().sum()


def raises_in_a_group(x):
    """As an extension does, whose error no mode sees coming."""
    with torch._C.DisableTorchFunction():
        return x * x[0].item()


@pytest.mark.filterwarnings("ignore:.*one at a time")
@pytest.mark.parametrize("name", ["a branch", "too much memory", "a Function", "an error"])
def test_later_samples_and_calls_find_objects_and_settings_as_they_were(fleet, name):
    shared = {"net": Switched(), "obstacle": OBSTACLES.get(name, raises_in_a_group)}
    criterion = fleet.loss(changes_and_puts_back, reduction="none", vectorize=True)
    for _ in range(2):
        x = signs(16)
        got, expected = criterion(x, **shared), loop(changes_and_puts_back, x, **shared)
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, expected)))


@pytest.mark.filterwarnings("ignore:.*one at a time")
def test_sinkhorn_keeps_its_gradients_when_a_group_is_too_large(inline, monkeypatch):
    """geomloss switches autograd off and on with plain calls, and iterates in between."""
    geomloss = pytest.importorskip("geomloss")
    monkeypatch.setattr(mode, "_MOST_BYTES", 4 << 20)
    sinkhorn = geomloss.SamplesLoss("sinkhorn", diameter=2.0, backend="tensorized")
    x, y = torch.rand(16, 40, 2, requires_grad=True), torch.rand(16, 40, 2)
    got, expected = inline.loss(sinkhorn, vectorize=True)(x, y), loop(sinkhorn, x, y).mean()
    assert_close(*(torch.autograd.grad(each, x) for each in (got, expected)))


@pytest.mark.parametrize(
    "ending",
    [lambda y: y, lambda y: y.numpy(force=True), lambda y: y if y[0] > 1 else -y, lambda y: 1 / 0],
)
def test_a_groups_graph_is_freed_without_the_cycle_collector(ending):
    leaf = torch.tensor([[-1.0], [1.0]], requires_grad=True)
    held_by_the_graph = weakref.ref(leaf)
    gc.disable()
    try:
        with contextlib.suppress(Signal):
            # In a worker, `seed` leads to the graph too.
            run_together(lambda views: ending(views[0].exp()), [leaf * 1], 2, lambda _, x=leaf: x)
        del leaf
        assert held_by_the_graph() is None
    finally:
        gc.enable()
