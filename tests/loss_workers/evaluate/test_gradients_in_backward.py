"""Gradients that reach `.grad` inside a backward, and fn's own uses of autograd."""

import warnings

import pytest
import torch
from plain import assert_same, leaf, loop
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lossfleet import SampleError


class Reversible(torch.autograd.Function):
    """Runs its block again in backward, where the block's weights get their gradient."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.block, ctx.x = block, x.detach()
        return block(x)

    @staticmethod
    def backward(ctx, upstream):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            (ctx.block(x) * upstream).sum().backward()
        return x.grad, None


class Fused(torch.autograd.Function):
    """Adds to its weight's `.grad` by itself."""

    @staticmethod
    def forward(ctx, x, holder):
        ctx.x, ctx.weight = x.detach(), holder[0]
        return x * holder[0]

    @staticmethod
    def backward(ctx, upstream):
        own, before = upstream * ctx.x, ctx.weight.grad
        ctx.weight.grad = own if before is None else before + own
        return upstream * ctx.weight.detach(), None


BLOCKS = {
    "reversible": lambda x, net: Reversible.apply(net[0](x), net[1]),
    "reentrant": lambda x, net: net[1](checkpoint(net[0], x, use_reentrant=True)),
    "fused": lambda x, net: net[1](Fused.apply(net[0](x), [net[0].bias])),
}


def two_blocks():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)).double()


def gradients_after(result, tensors):
    for tensor in tensors:
        tensor.grad = None
    result.backward(torch.linspace(1, 2, result.numel()).reshape(result.shape).to(result.dtype) * 3)
    return [tensor.grad for tensor in tensors]


@pytest.mark.parametrize("kind", ["sum", "none", "layer"])
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_that_write_to_grad_train_as_in_the_loop(local, name, is_shared, kind):
    def fn(x, net):
        return BLOCKS[name](x, net).square().sum()

    x = leaf(5, 3)
    nets = [two_blocks()] * 5 if is_shared else [two_blocks() for _ in x]
    tensors = [x, *nn.ModuleList(nets).parameters()]
    plain = loop(fn, x, nets)
    expected = gradients_after(plain.sum() if kind == "sum" else plain, tensors)
    call = local.layer(fn) if kind == "layer" else local.loss(fn, reduction=kind)
    for _ in range(2):
        assert_close(gradients_after(call(x, nets), tensors), expected)


@pytest.mark.filterwarnings("ignore:.*cannot be vectorized")
@pytest.mark.parametrize("name", BLOCKS)
def test_such_blocks_train_under_vectorize_too(local, name):
    def fn(x, net):
        return BLOCKS[name](x, net).square().sum()

    net, x = two_blocks(), leaf(8, 3)
    ours, tensors = local.loss(fn, vectorize=True)(x, net=net), [x, *net.parameters()]
    plain = loop(fn, x, net=net).mean()
    assert_close(gradients_after(ours, tensors), gradients_after(plain, tensors))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_a_fused_kernel_may_write_to_the_grad_of_a_samples_own_tensor(fleet, kind):
    def fn(x, weight):
        return Fused.apply(x * weight, [weight]).square().sum()

    x, weights = leaf(4, 3), [leaf(3) for _ in range(4)]
    ours = getattr(fleet, kind)(fn)(x, weights).mean()
    plain = loop(fn, x, weights).mean()
    assert_close(gradients_after(ours, [x, *weights]), gradients_after(plain, [x, *weights]))


def test_a_skipped_sample_leaves_nothing_in_grad(local):
    def fn(x, fails, net):
        hidden = net[0](x)
        if fails:
            hidden.register_hook(lambda _: 1 / 0)
        return Reversible.apply(hidden, net[1]).square().sum()

    net, x, fails = two_blocks(), leaf(12, 3), [True, False] * 6
    with pytest.warns(UserWarning, match="skipped 6"):
        ours = local.loss(fn, on_error="skip")(x, fails, net=net)
    plain, tensors = loop(fn, x[1::2], fails[1::2], net=net).mean(), list(net.parameters())
    assert_close(gradients_after(ours, tensors), gradients_after(plain, tensors))


def test_a_gradient_written_to_grad_refuses_a_second_derivative(local):
    net, x = two_blocks(), leaf(3, 3)
    loss = local.loss(lambda x: BLOCKS["fused"](x, net).square().sum())(x)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(SampleError, match="cannot be differentiated again"):
        slope.sum().backward()


def test_a_computed_tensor_that_only_a_layers_backward_reaches_raises(local):
    def fn(x, scale):
        return checkpoint(lambda x: x * scale, x, use_reentrant=True)

    output = local.layer(fn)(leaf(4, 3), scale=leaf(3) + 1)
    with pytest.raises(SampleError, match=r"shape \(3,\).*as an argument"):
        output.sum().backward()


def test_a_backward_inside_fn_is_no_part_of_the_gradient(fleet):
    def fn(x, net):
        net(x).sum().backward()
        size = net[0].weight.grad.norm()
        net.zero_grad()
        net(x).sum().backward()
        return net(x).square().sum() / size

    def expected(x, net):
        (inner,) = torch.autograd.grad(net(x).sum(), net[0].weight)
        return net(x).square().sum() / inner.norm()

    net, x = two_blocks(), leaf(6, 3)
    ours = fleet.loss(fn)(x, net=net)
    assert_same(ours, loop(expected, x, net=net).mean(), [x, *net.parameters()])


def scaled_by_gradient(x, net):
    size = sum(each.grad.norm() for each in net.parameters() if each.grad is not None)
    return net(x).sum() / (1 + size)


def test_reading_a_grad_warns_once_the_trainer_has_one(fleet):
    net, x, criterion = two_blocks(), leaf(4, 3), fleet.loss(scaled_by_gradient)
    with warnings.catch_warnings(action="error"):
        criterion(x, net=net).backward()
    with pytest.warns(UserWarning, match=r"read the \.grad.*as a keyword") as caught:
        criterion(x, net=net)
    assert len(caught) == 1


def with_inner_gradient(x, net):
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return slope.square().sum() + net(x).sum()


def per_sample_gradient(x, net):
    for each in net.parameters():
        if each.grad is not None:
            each.grad.zero_()
    net(x).sum().backward()
    return net[0].bias.grad.clone()


@pytest.mark.filterwarnings("error")
def test_gradients_that_pile_up_in_the_trainer_are_no_cause_to_warn(fleet):
    net, x = two_blocks(), leaf(4, 3)
    for _ in range(2):
        fleet.loss(with_inner_gradient)(x, net=net).backward()
        fleet.loss(lambda x: BLOCKS["fused"](x, net).sum())(x).backward()
        fleet.loss(lambda x: net.zero_grad() or net(x).sum())(x).backward()
        ours = fleet.map(per_sample_gradient, x.detach(), net=net)
    assert_close(ours, [per_sample_gradient(row, net) for row in x.detach()])


def residual(u, t):
    y = 1 + t * u
    (slope,) = torch.autograd.grad(y.sum(), t, create_graph=True)
    return (slope + y).square().sum()


def by_backward(u, t):
    t.retain_grad()
    (t * u).sum().backward(retain_graph=True)
    return (t.grad * u).sum()


LINKED = {
    "items": lambda loss, ts: loss(residual)([t.sin() for t in ts], ts),
    "rows": lambda loss, ts: loss(residual)((t := torch.stack(ts)).sin(), t),
    "shared variable": lambda loss, ts: loss(residual)([ts[0] * 2], t=ts[0]),
    "shared value": lambda loss, ts: loss(lambda t, u: residual(u, t))(ts, u=ts[0].exp()),
    "submitted": lambda loss, ts: loss(residual).submit([t.sin() for t in ts], ts).result(),
    "backward": lambda loss, ts: loss(by_backward)([t.sin() for t in ts], ts),
}


@pytest.mark.parametrize("name", LINKED)
def test_a_derivative_by_an_input_that_another_came_from_raises(fleet, name):
    with pytest.raises(SampleError, match=r"sample 0 .*Call the model inside fn") as caught:
        LINKED[name](fleet.loss, [leaf(2) for _ in range(3)])
    assert caught.value.index == 0


def test_a_value_that_depends_only_on_the_computed_input_gets_the_same_advice(local):
    t = leaf(2)
    with pytest.raises(SampleError, match="Call the model inside fn"):
        local.loss(lambda u, t: torch.autograd.grad(u.sum(), t)[0].sum())([t.sin()], [t])


def apart(u, t):
    (slope,) = torch.autograd.grad(t.pow(3).sum(), t, create_graph=True)
    return (slope * u).sum()


UNLINKED = {
    "no derivative": (lambda u, t: (u * t).sum(), lambda t, other: (t.sin(), t)),
    "by the later input": (lambda u, t: residual(t, u), lambda t, other: (t.sin(), t)),
    "of a value without it": (apart, lambda t, other: (t.sin(), t)),
    "independent inputs": (residual, lambda t, other: (other.sin(), t)),
    "siblings": (residual, lambda t, other: (t * other).expand(2, 2).unbind()),
}


@pytest.mark.parametrize("name", UNLINKED)
def test_other_derivatives_inside_fn_are_the_loops(local, name):
    (fn, make), ts, other = UNLINKED[name], [leaf(2) for _ in range(3)], leaf(2)
    batch = [list(column) for column in zip(*(make(t, other) for t in ts), strict=True)]
    assert_same(local.loss(fn)(*batch), loop(fn, *batch).mean(), [*ts, other])
