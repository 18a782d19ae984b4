"""Gradients from values alone, against autograd on the same function."""

import math
import os
import warnings

import numpy as np
import pytest
import torch
from mishaps import until
from torch.testing import assert_close

import lossfleet
from lossfleet import SPSA, FiniteDifferences

ESTIMATORS = [FiniteDifferences(), SPSA(draws=4)]


def bumpy(x):
    return x.cumsum(0).sin().sum() + x.square().sum()


def gradient(call, x, **shared):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(call(x, **shared).sum(), x)[0]


def exact(fn, x):
    return gradient(lambda batch: torch.stack(list(map(fn, batch))), x.double())


def estimated(fleet, fn, x, estimator=ESTIMATORS[0]):
    """The estimator sees values alone."""
    return gradient(fleet.loss(lambda x: fn(x).item(), reduction="sum", grad=estimator), x).double()


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float64, 1e-8)])
def test_default_step_suits_the_dtype_and_the_scale(fleet, dtype, tolerance, scale):
    x = scale * torch.randn(3, 6, dtype=dtype)

    def fn(x):
        return bumpy(x / scale)

    assert_close(scale * estimated(fleet, fn, x), scale * exact(fn, x), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_perturbed_as_float32(local, dtype):
    x = torch.randn(3, 6).to(dtype)
    assert_close(estimated(local, bumpy, x), exact(bumpy, x), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_coordinates_of_very_different_scales_each_get_their_own_step(local, dtype):
    x = torch.tensor([[1e3, 1e-3, 5e2, 2e4, 3e-7]], dtype=dtype)
    assert_close(estimated(local, lambda x: x.log().sum(), x), 1 / x.double(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("start", [0.0, 1e-30, 1e-6])
def test_input_that_starts_near_zero_still_gets_its_gradient(local, estimator, start):
    x = torch.tensor([[start]])
    found = estimated(local, lambda x: (x - 3).square().sum(), x, estimator)
    assert_close(found.item(), -6.0, rtol=2e-3, atol=0)


def test_coordinate_that_is_tiny_by_chance_gets_every_outputs_gradient(local):
    layer = local.layer(lambda x: torch.cat([x, x + 1]), grad=FiniteDifferences())
    found = gradient(layer, torch.tensor([[1.0, 1e-9, -2.0]]))
    assert_close(found, torch.full((1, 3), 2.0), rtol=2e-3, atol=0)


@pytest.mark.parametrize("values", [[-1e-3, 2e-3, -3e-3], [-1e-3, -2e-3]])
def test_step_is_not_widened_across_a_kink(local, values):
    x = torch.tensor([values])
    assert_close(estimated(local, lambda x: x.relu().sum(), x), (x > 0).double(), rtol=1e-3, atol=0)


def test_step_is_widened_where_the_value_cancels_to_zero(local):
    found = estimated(local, lambda x: x.exp() - 1, torch.tensor([1e-30]))
    assert found.item() == pytest.approx(1, rel=1e-3)


def test_infinite_output_that_is_not_used_does_no_harm(local):
    layer = local.layer(lambda x: torch.stack([3 * x, x - math.inf]), grad=FiniteDifferences())
    found = gradient(lambda x: layer(x)[:, 0], torch.ones(2, dtype=torch.float64))
    assert found.tolist() == pytest.approx([3, 3])


def test_padding_that_is_not_finite_gets_a_zero_gradient(local):
    x = torch.tensor([[1.0, math.nan, 2.0, math.inf]], dtype=torch.float64)

    def fn(x):
        return x[x.isfinite()].square().sum()

    assert_close(estimated(local, fn, x), exact(fn, x))
    assert estimated(local, fn, x, SPSA()).isfinite().all()


def test_given_step_is_used_as_it_is(local):
    x = torch.tensor([[2.0], [0.0]], dtype=torch.float64)
    for estimator in (FiniteDifferences(eps=0.5), SPSA(eps=0.5)):
        assert_close(estimated(local, lambda x: x**3, x, estimator), 3 * x**2 + 0.25)


def test_step_that_the_dtype_cannot_take_raises(local):
    with pytest.raises(lossfleet.SampleError, match=r"sample 1 .*lost in the rounding"):
        estimated(local, bumpy, torch.tensor([[0.0], [1.0]]), FiniteDifferences(eps=1e-9))


def test_spsa_is_right_on_average(local):
    x = torch.randn(1, 4, dtype=torch.float64)
    draws = estimated(local, bumpy, x.expand(200, 4), SPSA(draws=4))
    assert (draws.std(0) > 0).all()
    assert ((draws.mean(0) - exact(bumpy, x)).abs() < 4 * draws.std(0) / 200**0.5).all()


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_estimate_is_the_same_on_any_fleet(local, remote, inline, estimator):
    x, found = torch.randn(3, 5), []
    for fleet in (local, remote, inline):
        torch.manual_seed(1)
        found.append(estimated(fleet, bumpy, x, estimator))
    assert_close(found, [found[0]] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_noise_cancels_within_a_sample(fleet, kind, estimator):
    def noisy(x):
        return 3 * x + np.random.randn() + torch.randn(()).item()

    x = torch.ones(4, dtype=torch.float64)
    call = getattr(fleet, kind)(noisy, grad=estimator, numpy=True)
    assert call(x).sum() != call(x).sum()
    assert_close(gradient(call, x), (0.75 if kind == "loss" else 3) * x)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("kind", ["local", "remote"])
def test_one_samples_evaluations_spread_over_all_workers(request, tmp_path, kind, estimator):
    def meet(x, folder):
        (folder / str(os.getpid())).touch()
        until(lambda: len(os.listdir(folder)) == 2)
        return float(x.sum())

    criterion = request.getfixturevalue(kind).loss(meet, grad=estimator)
    gradient(criterion, torch.ones(1, 8), folder=tmp_path)
    assert len(os.listdir(tmp_path)) == 2


def test_perturbed_copies_are_made_on_the_workers(remote):
    x, before = torch.randn(1, 1000, dtype=torch.float64), remote.stats()["bytes_sent"]
    assert_close(estimated(remote, torch.sum, x), torch.ones_like(x))
    assert remote.stats()["bytes_sent"] - before < 50 * x.nbytes


def test_layer_estimates_ragged_and_complex_inputs_for_several_outputs(fleet):
    def fn(xs, label, z):
        return {"a": xs.cumsum(0) * z, "b": (label * xs.sum()).sin(), "label": label}

    xs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (1, 0, 5)]
    z = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    layer = fleet.layer(fn, stack=False, grad=FiniteDifferences(), argnums=(0, 2))
    found, expected = (
        torch.autograd.grad(sum(each["a"].sin().abs().sum() + each["b"] for each in side), [*xs, z])
        for side in (layer(xs, torch.arange(3), z), map(fn, xs, torch.arange(3), z))
    )
    assert_close(found, expected)


def test_unreduced_loss_weighs_each_samples_estimate(fleet):
    x, weights = torch.randn(3, 4, dtype=torch.float64), torch.tensor([2.0, 0.0, -1.0])
    criterion = fleet.loss(bumpy, reduction="none", grad=FiniteDifferences())
    assert_close(gradient(lambda x: weights * criterion(x), x), weights[:, None] * exact(bumpy, x))


def test_sample_that_fails_only_when_perturbed_is_skipped_whole(fleet):
    x = torch.tensor([[1.0, 4.0], [9.0, 0.0], [4.0, 1.0]], dtype=torch.float64, requires_grad=True)
    criterion = fleet.loss(lambda x: sum(map(math.sqrt, x)), grad=ESTIMATORS[0], on_error="skip")
    with pytest.warns(UserWarning, match=r"skipped 1 of 3 samples \(1\)"):
        loss = criterion(x)
    expected = x[::2].sqrt().sum(1).mean()
    assert_close([loss, torch.autograd.grad(loss, x)], [expected, torch.autograd.grad(expected, x)])


def test_nothing_is_perturbed_without_grad(inline, tmp_path):
    def logged(x, log):
        with log.open("a") as file:
            file.write(".")
        return 0.0

    criterion, x = inline.loss(logged, grad=SPSA(draws=3)), torch.ones(2, 5, requires_grad=True)
    with torch.no_grad():
        criterion(x, log=tmp_path / "values")
    criterion(x, log=tmp_path / "gradients")
    assert len((tmp_path / "values").read_text()) == 2
    assert len((tmp_path / "gradients").read_text()) == 2 * (1 + 2 * 3)


def test_default_step_shrinks_to_stay_inside_the_domain(local):
    def surprise(p):
        return -torch.log1p(-p).sum()

    p = torch.tensor([[0.5, 0.999]])
    assert_close(estimated(local, surprise, p), exact(surprise, p), rtol=2e-3, atol=0)


def test_error_at_a_moved_input_says_that_it_was_moved(local):
    with pytest.raises(lossfleet.SampleError, match=r"(?s)ValueError.*had moved the inputs"):
        estimated(local, lambda x: torch.tensor(math.sqrt(x.item())), torch.zeros(1, 1))


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_absurd_request_is_refused_with_its_count(local, kind):
    x, before = torch.zeros(8, 300, 300, requires_grad=True), local.stats()["bytes_sent"]
    with pytest.raises(ValueError, match=r"1,440,000 evaluations.*SPSA"):
        getattr(local, kind)(torch.sum, grad=FiniteDifferences())(x)
    assert local.stats()["bytes_sent"] == before
    assert gradient(getattr(local, kind)(torch.sum, grad=SPSA(draws=1)), x).isfinite().all()


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda fleet: FiniteDifferences(eps=0), ValueError),
        (lambda fleet: FiniteDifferences(eps="small"), TypeError),
        (lambda fleet: SPSA(eps=math.nan), ValueError),
        (lambda fleet: SPSA(draws=0), ValueError),
        (lambda fleet: SPSA(draws=2.5), TypeError),
        (lambda fleet: fleet.layer(torch.sum, grad=SPSA), TypeError),
    ],
)
def test_wrong_settings_are_refused(inline, build, error):
    with pytest.raises(error, match=r"eps|draws|instance"):
        build(inline)


@pytest.mark.parametrize("grad", ESTIMATORS)
def test_a_result_that_raised_can_be_asked_for_again(fleet, grad):
    x = torch.tensor([[1.0] * 4, [-1.0] * 4], dtype=torch.float64, requires_grad=True)
    criterion = fleet.loss(lambda row: math.log(row.sum()), grad=grad, on_error="skip")
    torch.manual_seed(1)
    pending = criterion.submit(x)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="skipped 1"):
        pending.result()
    with warnings.catch_warnings(action="ignore"):
        (found,) = torch.autograd.grad(pending.result(), x)
        torch.manual_seed(1)
        assert_close(found, gradient(criterion, x))
    assert found[0].any()
