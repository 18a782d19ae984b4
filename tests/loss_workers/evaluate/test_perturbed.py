"""Perturbed gives the smoothed value and its gradient, for which closed forms are known."""

import dataclasses
import math
import os
import pickle
import time

import numpy as np
import pytest
import torch
from plain import leaf
from torch.testing import assert_close

import lossfleet
from lossfleet import SPSA, FiniteDifferences, FleetError, Perturbed, SampleError, check

NORMAL = torch.distributions.Normal(0.0, 1.0)


def copies(*values, count):
    return torch.tensor(values, dtype=torch.float64).repeat(count, 1).requires_grad_()


def assert_mean_is(found, expected):
    """Within four standard errors, which must be small enough to mean something."""
    error = found.detach().std(0) / math.sqrt(len(found))
    assert ((found.mean(0) - expected).abs() <= 4 * error).all()
    assert error.max() < 0.04 * expected.abs().max()


@pytest.mark.parametrize("draws", [1, 2, 8])
def test_threshold_has_the_normal_distribution_as_value_and_its_density_as_gradient(local, draws):
    x, sigma = copies(0.2, count=4000 // draws), 0.5
    layer = local.layer(lambda x: x > 0, numpy=True, grad=Perturbed(sigma, draws))
    smoothed = layer(x)
    smoothed.sum().backward()
    assert_mean_is(smoothed, NORMAL.cdf(x[0].detach() / sigma))
    assert_mean_is(x.grad, NORMAL.log_prob(x[0].detach() / sigma).exp() / sigma)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_of_the_larger_of_two_matches_its_closed_form(local, reduction):
    x, sigma = copies(0.3, 0.0, count=300), 0.4
    loss = local.loss(np.max, numpy=True, grad=Perturbed(sigma, 8), reduction=reduction)(x)
    (3 * loss).sum().backward()
    spread = sigma * math.sqrt(2)
    gap = torch.tensor(0.3 / spread)
    expected = 0.3 * NORMAL.cdf(gap) + spread * NORMAL.log_prob(gap).exp()
    found = loss.mean() / (len(x) if reduction == "sum" else 1)
    assert found.item() == pytest.approx(expected.item(), abs=0.03)
    gradient = x.grad / 3 * (len(x) if reduction == "mean" else 1)
    assert_mean_is(gradient, torch.stack([NORMAL.cdf(gap), NORMAL.cdf(-gap)]))


def test_complex_input_has_the_gradient_that_autograd_gives(local):
    x = torch.full((300, 1), 1 - 2j, requires_grad=True)
    local.layer(lambda x: 1j * x * x, grad=Perturbed(0.1, 8))(x).real.sum().backward()
    (expected,) = torch.autograd.grad((1j * x * x).real.sum(), x)
    assert_mean_is(torch.view_as_real(x.grad), torch.view_as_real(expected[0]))


def gradient_of(layer, x, **shared):
    torch.manual_seed(1)
    output = layer(x, **shared)
    return output, torch.autograd.grad(output[:, 0].sum(), x)[0]


def test_baseline_removes_a_constant(local):
    layer, x = local.layer(lambda x, level: (x > 0) + level, grad=Perturbed(1.0)), leaf(3, 4)
    assert_close(gradient_of(layer, x, level=1e4)[1], gradient_of(layer, x, level=0.0)[1])


def test_every_fleet_and_call_gives_the_same_bits_and_no_grad_smooths_too(fleet, inline):
    x = leaf(3, 4)
    expected = gradient_of(inline.layer(torch.sign, grad=Perturbed(1.0, 5)), x)
    layer = fleet.layer(torch.sign, grad=Perturbed(1.0, 5))
    for _ in range(2):
        assert_close(gradient_of(layer, x), expected, rtol=0, atol=0)
    with torch.no_grad():
        torch.manual_seed(1)
        assert torch.equal(layer(x), expected[0]) and (expected[0].abs() < 1).any()
    assert not torch.equal(layer(x), expected[0])


def test_draws_of_one_sample_spread_and_backward_solves_nothing(local, tmp_path):
    def solve(x):
        with open(tmp_path / "solves", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(0.02)
        return x.sign()

    while len(set(local.map(lambda _: time.sleep(0.05) or os.getpid(), range(2)))) < 2:
        pass
    output = local.layer(solve, grad=Perturbed(1.0, 8))(leaf(1, 3))
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()
    solves = (tmp_path / "solves").read_text().split()
    assert len(solves) == 8 and len(set(solves)) == 2


def test_only_floats_of_argnums_get_noise_and_aux_is_the_first_draws(local):
    def fn(fixed, moved):
        return {"moved": moved["x"], "rest": (fixed, moved["n"])}, {"seen": moved["x"].sum()}

    xs, fixed = [leaf(2), leaf(5)], torch.tensor([0.5, 1.5])

    def call(draws):
        torch.manual_seed(0)
        estimator = Perturbed(0.1, draws)
        layer = local.layer(fn, grad=estimator, argnums=1, stack=False, has_aux=True)
        return layer(fixed, {"x": xs, "n": torch.tensor([3, 4])})

    (first, _), aux = call(1)
    assert_close(first["moved"].sum(), aux["seen"][0])
    assert_close(first["rest"], (fixed[0], torch.tensor(3.0)))
    outputs, later_aux = call(400)
    assert later_aux["seen"][0] == aux["seen"][0] != xs[0].sum()
    outputs[1]["moved"].sum().backward()
    assert_close(outputs[1]["moved"], xs[1], atol=0.03, rtol=0)
    assert_close(xs[1].grad, torch.ones_like(xs[1]), atol=0.5, rtol=0)
    assert xs[0].grad is None or not xs[0].grad.any()


@pytest.mark.filterwarnings("ignore:skipped")
def test_one_failed_draw_fails_its_sample(local):
    x = torch.tensor([50.0, 0.0, 60.0], requires_grad=True)
    options = {"grad": Perturbed(1.0, 12), "reduction": "none"}
    with pytest.raises(SampleError, match="sample 1 failed"):
        local.loss(math.sqrt, **options)(x)
    values = local.loss(math.sqrt, on_error="skip", **options)(x)
    values.square().sum().backward()
    assert values.isnan().tolist() == (x.grad == 0).tolist() == [False, True, False]


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("knows_the_cost", [False, True])
def test_sample_that_times_out_is_spared_its_other_draws(local, knows_the_cost):
    def solve(x):
        time.sleep(60 if x > 50 else 0)
        return x > 0

    layer = local.layer(solve, grad=Perturbed(1.0, 40), timeout=0.3, on_error="skip", default=0)
    if knows_the_cost:  # All draws then go in one chunk.
        layer(torch.zeros(3))
    x, before = torch.tensor([0.0, 99.0, 0.5], requires_grad=True), local.stats()["restarts"]
    torch.manual_seed(1)
    pending = layer.submit(x)
    (gradient,) = torch.autograd.grad(pending.result().sum(), x)
    assert list(pending.skipped) == [1] and local.stats()["restarts"] - before < 20
    torch.manual_seed(1)
    unfailing = local.layer(lambda x: x > 0, grad=Perturbed(1.0, 40))(x)
    assert_close(gradient, torch.autograd.grad(unfailing.sum(), x)[0])


@pytest.mark.filterwarnings("ignore:skipped", "error:the fleet differs")
def test_failed_sample_of_a_layer_gets_the_default(local):
    x = torch.tensor([0.0, 50.0, 60.0], requires_grad=True)
    options = {"on_error": "skip", "default": -1, "audit": True}
    layer = local.layer(math.sqrt, grad=Perturbed(1.0, 12), **options)
    for _ in range(2):
        output = layer(x)
        (gradient,) = torch.autograd.grad(output.sum(), x)
        assert_close(output, torch.tensor([-1, 50**0.5, 60**0.5]), atol=0.1, rtol=0)
        assert gradient[0] == 0 and (gradient[1:] > 0).all()


def test_outputs_that_differ_between_draws_name_the_sample(local):
    layer = local.layer(lambda x: x[x > 0], grad=Perturbed(1.0), stack=False)
    with pytest.raises(SampleError, match="sample 1's draws cannot be averaged"):
        layer(torch.tensor([[9.0, 9.0], [0.0, 0.0]]))


def test_what_cannot_work_is_refused(local):
    for wrong in (lambda: Perturbed(0), lambda: Perturbed(None), lambda: Perturbed(1.0, draws=0)):
        with pytest.raises((TypeError, ValueError), match=r"sigma|draws"):
            wrong()
    with pytest.raises(TypeError, match=r"grad=Perturbed\("):
        local.loss(torch.sum, grad=Perturbed)
    criterion, x = local.loss(torch.sum, grad=Perturbed(1.0)), leaf(2, 3)
    with pytest.raises(ValueError, match="there are none"):
        criterion(torch.arange(3))
    with pytest.raises(ValueError, match="1,600,000 evaluations"):
        criterion(torch.zeros(100_000))
    (gradient,) = torch.autograd.grad(criterion(x), x, create_graph=True)
    with pytest.raises(FleetError, match="cannot be differentiated again"):
        gradient.sum().backward()


def test_it_is_saved_with_a_model_and_works_under_torch_func(local):
    layer, x = local.layer(torch.sign, grad=Perturbed(0.5, 4)), leaf(3, 4)
    loaded = local.attach(pickle.loads(pickle.dumps(layer)))
    assert_close(gradient_of(loaded, x), gradient_of(layer, x))
    assert torch.func.grad(lambda x: layer(x).sum())(x.detach()).any()


@dataclasses.dataclass
class Problem:
    costs: torch.Tensor


@pytest.mark.filterwarnings("error:the fleet differs")
def test_check_and_audit_loop_over_the_same_noise(local):
    here, estimator = os.getpid(), Perturbed(1.0, 6)
    choose = local.layer(lambda x: x == x.max(), grad=estimator, audit=True)
    best = local.loss(lambda problem: problem.costs.max(), grad=estimator, numpy=True, audit=True)
    for x, batch in ((choose, leaf(4, 3)), (best, Problem([leaf(2), leaf(3)]))):
        x(batch)
        report = check(x, batch)
        assert max(report.value_error, report.gradient_error) < 1e-9
        assert f"draws=6, have a cosine of {report.agreement.cosine:.2f}" in str(report)
    differing = local.loss(lambda x: x.max() + (os.getpid() == here), grad=estimator, audit=True)
    with pytest.warns(UserWarning, match="the fleet differs"):
        differing(leaf(4, 3))


@pytest.mark.filterwarnings("error:the estimated gradient")
@pytest.mark.parametrize(
    ("estimator", "advice"),
    [
        (FiniteDifferences(), "eps.*Perturbed"),
        (SPSA(), "eps.*Perturbed"),
        (Perturbed(1e-3), "sigma"),
    ],
)
def test_first_estimate_that_is_all_zero_warns(local, estimator, advice):
    x = copies(1.2, 2.2, count=2)
    for build in (local.loss, local.layer):
        stepped = build(lambda x: 0.1 * x.floor().sum(), grad=estimator)
        with pytest.warns(UserWarning, match=f"zero throughout.*{advice}"):
            stepped(x).sum().backward()
        stepped(x).sum().backward()
        (0 * build(torch.sum, grad=estimator)(x)).sum().backward()


def test_inputs_on_a_device_get_their_gradient_there(local, accelerator):
    x = torch.zeros(4, 3, device=accelerator.device, dtype=torch.float16, requires_grad=True)
    for build in (local.loss, local.layer):
        output = build(lambda x: (x > 0).sum(), grad=lossfleet.Perturbed(1.0))(x)
        (gradient,) = torch.autograd.grad(output.sum(), x)
        assert (output.device, gradient.device, gradient.dtype) == (x.device, x.device, x.dtype)
        assert gradient.cpu().mean() > 0.1
