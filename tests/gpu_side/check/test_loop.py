"""check's loop is the user's: inputs keep their links, and all that reaches `.grad` counts."""

import os

import pytest
import torch
from plain import leaf
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lossfleet import FleetError, SampleError, check
from lossfleet.gpu_side.check.stand_ins import Ancestor, Links, ancestors_among, cpu_copy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRAINER = os.getpid()


def slope_here(u, t):
    """Workers raise if they see the derivative, so only the trainer takes it."""
    if os.getpid() != TRAINER:
        return (t * u).sum()
    (total,) = torch.autograd.grad(u.sum(), t, create_graph=True, materialize_grads=True)
    return (t * u).sum() + total.sum()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_derivative_of_one_input_by_another_is_seen(local, dtype):
    times = [torch.rand(3, dtype=dtype, requires_grad=True) for _ in range(2)]
    criterion = local.loss(slope_here)
    assert check(criterion, [t.detach().exp().requires_grad_() for t in times], times).samples == 2
    with pytest.raises(SampleError, match="value differs"):
        check(criterion, [t.exp() for t in times], times)
    with pytest.raises(SampleError, match="value differs"):
        check(criterion, torch.stack([times[0].exp(), times[0].sin()]), t=times[0])
    with pytest.raises(SampleError, match="value differs"):
        check(local.loss(lambda t, u: slope_here(u, t)), times, u=times[0] * times[1])
    assert [t.grad for t in times] == [None, None]


def test_linked_copies_have_the_derivatives_of_the_originals():
    t = leaf(3)
    u = t.sin()
    v = (u * t).exp()
    ancestors, links, copies = ancestors_among([t, u, v]), Links(), {}
    for each in (t, u, v):
        behind = [Ancestor(other, copies[id(other)]) for other in ancestors.get(id(each), ())]
        copies[id(each)] = links.copy(cpu_copy(each).requires_grad_(), each, behind)

    def derivatives(t, u, v):
        (first,) = torch.autograd.grad((v * u).sum(), t, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), t, retain_graph=True)

    assert_close(derivatives(*copies.values()), derivatives(t, u, v))


def test_linked_inputs_stay_writable_and_no_hook_fires(local):
    model, heard = nn.Linear(3, 3).double(), []
    times = [leaf(3), leaf(3)]
    outputs = [model(t) for t in times]
    for each in (*times, *outputs, model.weight):
        each.register_hook(heard.append)
    model.bias.grad = torch.ones_like(model.bias)
    criterion = local.loss(lambda u, t, model: model(u.mul_(2) + t.add_(1)).square().sum())
    assert check(criterion, outputs, times, model=model).gradient_error < 1e-9
    assert not heard and model.weight.grad is None and model.bias.grad.tolist() == [1, 1, 1]
    torch.stack(outputs).sum().backward()
    assert len(heard) == 5


def test_gradient_made_inside_a_backward_counts(local):
    def fn(x, model, trains_on_workers):
        with torch.set_grad_enabled(trains_on_workers or os.getpid() == TRAINER):
            hidden = checkpoint(model[0], x.detach().requires_grad_(), use_reentrant=True)
        return model[1](hidden).square().sum()

    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).double()
    criterion, x = local.loss(fn), leaf(4, 3).detach()
    assert check(criterion, x, model=model, trains_on_workers=True).gradient_error < 1e-9
    with pytest.raises(FleetError, match=r"gradient of the input of shape \(4"):
        check(criterion, x, model=model, trains_on_workers=False)
    assert model[0].weight.grad is None


def test_backward_that_fn_calls_itself_counts(local):
    def fn(x, w):
        w.square().sum().backward()
        return (x * w).sum()

    with pytest.raises(FleetError, match=r"Does fn call backward\(\) itself"):
        check(local.loss(fn), leaf(4, 3), w=leaf(3))


def test_backward_that_reads_the_latest_forward_is_right_in_a_loss_alone(local):
    class Stateful(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Stateful.latest = x.detach()
            return x.square().sum()

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * Stateful.latest

    assert check(local.loss(Stateful.apply), leaf(8, 3)).gradient_error < 1e-4
    with pytest.raises(FleetError, match="another sample's forward"):
        check(local.layer(Stateful.apply), leaf(8, 3))


def test_what_fn_does_to_a_shared_tensor_stays_off_the_users(local):
    hooked, plain, frozen, constant, heard = leaf(3), leaf(3), leaf(3), torch.ones(3).double(), []
    hooked.register_hook(lambda _: heard.append("before"))

    def fn(pair):
        assert pair[0] is pair[1]
        for each in (hooked, plain):
            each.register_hook(torch.neg).remove()
        frozen.requires_grad_(False), constant.requires_grad_()
        return (pair[0][0] * hooked * plain * frozen * constant).sum()

    check(local.loss(fn), [[[x]] * 2 for x in leaf(2, 3)])
    assert frozen.requires_grad and not constant.requires_grad and constant.grad is None
    for each in (hooked, plain):
        each.register_hook(lambda _: heard.append("after"))
    (hooked * plain).sum().backward()
    assert sorted(heard) == ["after", "after", "before"]
