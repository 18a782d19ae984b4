"""torch.func gives the same answers through a fleet as through the plain loop."""

import time

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import lossfleet


def wave(x, gain):
    return (gain * x).cumsum(0).sin()


def energy(x, gain):
    return wave(x, gain).square().sum()


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def total(f):
    return lambda *arguments: f(*arguments).square().sum()


def backward(output, *inputs):
    return torch.autograd.grad(output.square().sum(), inputs)


def vmap_then_backward(f, x, gain):
    inputs = torch.stack([x, 2 * x]).requires_grad_(), gain.clone().requires_grad_()
    return backward(vmap(f, (0, None))(*inputs), *inputs)


def grad_then_backward(f, x, gain):
    gain = gain.clone().requires_grad_()
    return backward(grad(lambda x: total(f)(x, 2 * gain))(x), gain)


TRANSFORMS = {
    "grad": lambda f, x, gain: grad(total(f), (0, 1))(x, gain),
    "vjp": lambda f, x, gain: vjp(f, x, gain)[1](f(x, gain)),
    "jacrev": lambda f, x, gain: jacrev(f, (0, 1))(x, gain),
    "jacrev of jacrev": lambda f, x, gain: jacrev(jacrev(total(f), 1), (0, 1))(x, gain),
    "vmap": lambda f, x, gain: vmap(f, (2, None))(torch.stack([x, 2 * x], 2), gain),
    "vmap over a keyword": lambda f, x, gain: vmap(f, (None, 0))(x, x),
    "vmap of vmap": lambda f, x, gain: vmap(vmap(f, (None, 0)), (0, None))(x[None], x),
    "vmap of grad": lambda f, x, gain: vmap(grad(total(f), 1), (0, None))(x[:, None], gain),
    "grad of vmap": lambda f, x, gain: grad(total(vmap(f, (0, None))), (0, 1))(x[:, None], gain),
    "grad of another grad": lambda f, x, gain: grad(total(grad(total(f))), 1)(x, gain),
    "vmap then backward": vmap_then_backward,
    "grad then backward": grad_then_backward,
}


@pytest.mark.parametrize("kind", ["mean", "none", "layer"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_agrees_with_the_plain_loop(fleet, name, kind):
    call = fleet.layer(wave) if kind == "layer" else fleet.loss(energy, reduction=kind)

    def plain(batch, gain):
        outputs = torch.stack([call.fn(x, gain) for x in batch])
        return outputs.mean() if kind == "mean" else outputs

    x, gain = random(2, 3), random(3)
    found = TRANSFORMS[name](lambda x, gain: call(x, gain=gain), x, gain)
    assert_close(found, TRANSFORMS[name](plain, x, gain))


def test_functional_call_gives_per_sample_gradients_of_a_module_fn(fleet):
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 1, 3)

    def per_sample(module):
        parameters = {name: value.detach() for name, value in module.named_parameters()}
        loss = total(lambda parameters, x: functional_call(module, parameters, x))
        return list(vmap(grad(loss), (None, 0))(parameters, x).values())

    assert_close(per_sample(fleet.layer(model)), per_sample(model))


def test_ragged_samples_and_several_outputs_are_differentiated(fleet):
    def fn(x):
        return {"sums": x.cumsum(0), "best": x.argmax(), "unused": x.exp()}

    def loss(apply):
        return lambda xs: sum(each["sums"][each["best"]].sin() for each in apply(xs))

    xs = [random(2), random(4)]
    assert_close(
        grad(loss(fleet.layer(fn, stack=False)))(xs), grad(loss(lambda xs: map(fn, xs)))(xs)
    )


@pytest.mark.parametrize("source", ["returned", lossfleet.FiniteDifferences()])
def test_gradient_without_autograd_has_one_order(fleet, source):
    def fn(x):
        return ((x**3).sum(), 3 * x**2) if source == "returned" else (x**3).sum()

    criterion, x = fleet.loss(fn, reduction="sum", grad=source, numpy=True), random(2, 3)
    assert_close(grad(criterion)(x), 3 * x**2)
    with pytest.raises(lossfleet.FleetError, match="second derivative"):
        grad(total(grad(criterion)))(x)


def test_every_row_of_a_jacobian_meets_the_same_random_draws(fleet):
    dropout = fleet.layer(nn.Dropout())
    jacobian, output = jacrev(lambda x: (dropout(x),) * 2, has_aux=True)(torch.ones(1, 12))
    assert_close(jacobian.reshape(12, 12), output[0].diag())


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_randomness_holds_for_values_and_gradients(fleet, randomness):
    dropout = fleet.layer(nn.Dropout())

    def summed(x):
        return (output := dropout(x)).sum(), output

    x = torch.ones(2, 1, 40)
    inner, outputs = vmap(grad(summed, has_aux=True), randomness=randomness)(x)
    assert torch.equal(*outputs) == (randomness == "same")
    assert_close(inner, outputs)
    outputs, pull = vjp(vmap(dropout, randomness=randomness), x)
    assert_close(pull(x)[0], outputs)


def test_vmap_draws_anew_when_only_the_randomness_differs(fleet):
    dropout, ones = fleet.layer(nn.Dropout()), torch.ones(1, 40)
    outputs = vmap(lambda x: x * dropout(ones), randomness="different")(torch.ones(2))
    assert not torch.equal(*outputs)


def dual(f, x):
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    "forward",
    [lambda f, x: jvp(f, (x,), (x,)), lambda f, x: jacfwd(f)(x), lambda f, x: hessian(f)(x), dual],
    ids=["jvp", "jacfwd", "hessian", "dual"],
)
def test_forward_mode_raises_and_points_to_reverse_mode(local, forward):
    with pytest.raises(NotImplementedError, match="jacrev"):
        forward(local.loss(lambda x: x.sin().sum()), random(2, 3))


def test_fn_that_cuts_the_graph_warns(local):
    with pytest.warns(UserWarning, match=r"\.item\(\)"):
        assert not grad(local.loss(lambda x: x.sum().item()))(random(2, 3)).any()


def test_task_runs_under_a_transform(fleet):
    def f(x):
        return x[:, fleet.map(lambda row: int(row.argmax()), x)].square().sum()

    x = random(2, 3)
    assert_close(grad(f)(x), grad(lambda x: x[:, x.argmax(1)].square().sum())(x))


def test_skipping_is_refused_under_a_transform(local):
    with pytest.raises(ValueError, match='use "raise"'):
        grad(local.loss(torch.sum, on_error="skip"))(random(2, 3))


def test_task_under_vmap_points_to_a_layer(local):
    with pytest.raises(ValueError, match=r"fleet\.layer"):
        vmap(local.task(len))(random(2, 3, 4))


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_gradient_is_that_of_the_value_that_was_returned(fleet, kind):
    call = getattr(fleet, kind)(lambda x: (x * (2 + time.time_ns() % 1009)).sum())
    gradient, value = torch.func.grad_and_value(lambda x: call(x).sum())(torch.ones(1, 1))
    assert gradient.item() == value.item()


def test_sample_that_runs_again_under_a_transform_is_compared_with_its_first_run(fleet):
    criterion = fleet.loss(lambda x: (x * (time.time_ns() % 1_000_003)).square().sum())
    with pytest.raises(lossfleet.SampleError, match="gave another output"):
        torch.func.jacrev(torch.func.grad(criterion))(torch.ones(3, 1))
