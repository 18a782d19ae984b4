"""check suits its step to the noise in fn, and its advice can be followed."""

import itertools
import os
import re
import time

import numpy as np
import pytest
import torch
from plain import leaf

from lossfleet import SPSA, FiniteDifferences, SampleError, check


def printed(digits):
    return lambda x: float(f"{np.sum(x**3):.{digits}g}")


def bisected(x):
    """The sum of cubes, as a solver with a tolerance of 1e-5 finds it."""
    low, high = -50.0, 50.0
    while high - low > 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if middle < np.sum(x**3) else (low, middle)
    return low


def iterated(x):
    """The same by a slow iteration: smooth while its count stays, but with a slope a little off."""
    found = 0.0
    while abs(step := 0.3 * (np.sum(x**3) - found)) > 1e-3:
        found += step
    return found


def jittery(x):
    return np.sum(x**3) + 1e-5 * np.sin(1e9 * x.sum())


def points(samples=4, dtype=torch.float64):
    return (0.2 + torch.rand(samples, 4, dtype=dtype)).requires_grad_()


def with_gradient(fleet, cost):
    return fleet.loss(lambda x, by: (cost(x), by * 3 * x**2), grad="returned", numpy=True)


@pytest.mark.parametrize("cost", [printed(6), printed(4), bisected, iterated, jittery])
def test_exact_gradient_of_a_noisy_value_passes_and_one_20_percent_off_fails(local, cost):
    report = check(with_gradient(local, cost), points(), [1] * 4)
    assert report.gradient_error < 0.05 and not report.inconclusive
    for factor in (0.8, 1.2):
        with pytest.raises(SampleError, match="sample 2's gradient is wrong"):
            check(with_gradient(local, cost), points(), [1, 1, factor, 1])


@pytest.mark.filterwarnings("error:the fleet differs")
def test_warm_start_is_reported_but_is_no_dependence_between_samples(local):
    start = [0.0]

    def cost(x):
        while abs(step := 0.5 * (np.sum(x**3) - start[0])) > 1e-6:
            start[0] += step
        return start[0], 3 * x**2

    criterion = local.loss(cost, grad="returned", numpy=True, audit=True)
    report = check(criterion, points())
    assert report.changed == ("start",) and report.gradient_error < 0.03
    criterion(points())
    built = local.loss(lambda x, solver: solver(x), grad="returned", numpy=True)
    assert check(built, points(), solver=local.per_worker(lambda: cost)).gradient_error < 0.03


@pytest.mark.parametrize("jitter", [0.0, 1e-9])
def test_solvers_noise_in_a_gradient_of_zero_passes(local, jitter):
    def clipped(x):
        return np.minimum(x, 1).sum() + jitter * np.sin(1e9 * x.sum()), (x < 1) + 1e-6

    x = torch.tensor([[0.3, 0.5], [3.0, 4.0]], dtype=torch.float64, requires_grad=True)
    for batch in (x, x[1:]):
        assert check(local.loss(clipped, grad="returned", numpy=True), batch).samples == len(batch)


@pytest.mark.parametrize(
    "error",
    [lambda at: 0.02 * at % 2e-4, lambda at: 1e-4 * at],
    ids=["smooth between jumps", "slight"],
)
def test_slope_of_a_solvers_error_does_not_refute_a_gradient_of_zero(local, error):
    def clipped(x):
        return np.minimum(x, 1).sum() + (x[0] > 1) * error(x[0]), 1.0 * (x < 1)

    x = torch.tensor([[0.3, 0.5], [1.055, 1.05]], dtype=torch.float64, requires_grad=True)
    assert check(local.loss(clipped, grad="returned", numpy=True), x).inconclusive == (1,)


def test_noise_in_solutions_of_zero_is_no_dependence_between_samples(local):
    def build():
        calls = itertools.count(1)
        return lambda x: (x.relu() + 1e-9 * (next(calls) % 4), x.sum())

    layer, x = local.layer(lambda x, solver: solver(x)), torch.tensor([[-1.0], [-2.0], [1.0]])
    assert check(layer, x, solver=local.per_worker(build)).samples == 3


def test_large_value_does_not_vouch_for_a_wrong_gradient(local):
    criterion = with_gradient(local, lambda x: 1e6 + float(np.sum(x**3)))
    report = check(criterion, points(dtype=torch.float32), [1.2] * 4)
    assert report.inconclusive == (0, 1, 2, 3)
    with pytest.raises(SampleError, match="gradient is wrong"):
        check(criterion, points(), [1.2] * 4)


def test_loss_is_timed_without_the_estimate_that_the_loop_lacks(local, tmp_path):
    def cost(x):
        with open(tmp_path / str(os.getpid()), "a") as file:
            file.write(".")
        return np.sum(x**2)

    check(local.loss(cost, grad=FiniteDifferences(), numpy=True), leaf(1, 50))
    on_workers = [each for each in tmp_path.iterdir() if each.name != str(os.getpid())]
    assert 100 < sum(each.stat().st_size for each in on_workers) < 200  # one estimate in all


def test_values_too_coarse_for_any_step_are_inconclusive(local):
    criterion = with_gradient(local, lambda x: float(f"{1000 + np.sum(x**3):.3g}"))
    report = check(criterion, points(), [1] * 4)
    assert report.inconclusive == (0, 1, 2, 3) and "gradient error: unknown" in str(report)
    assert "inconclusive for 4 of 4 samples" in str(report)


def test_step_that_leaves_the_domain_is_no_failure(local):
    def cost(x):
        if (x > 1.001).any():
            raise ValueError("infeasible")
        return printed(9)(x)

    x = torch.ones(2, 4, dtype=torch.float64, requires_grad=True)
    assert check(with_gradient(local, cost), x, [1, 1]).gradient_error < 0.01


def test_surrogate_gradient_of_a_choice_does_not_pass(local):
    layer = local.layer(lambda x: (x == x.max()).double(), grad=lambda g, _, x: g)
    with pytest.raises(SampleError, match="surrogate"):
        check(layer, leaf(8, 3))


@pytest.mark.filterwarnings("ignore:.*is zero throughout")
@pytest.mark.parametrize("cost", [printed(6), printed(4), bisected])
def test_eps_that_is_advised_gives_the_gradient(local, cost):
    x = points()
    with pytest.raises(SampleError, match="step does not suit") as caught:
        check(local.loss(cost, grad=FiniteDifferences(), numpy=True), x)
    eps = float(re.search(r"eps=(.*)\)", str(caught.value))[1])
    criterion = local.loss(cost, grad=FiniteDifferences(eps), numpy=True, reduction="sum")
    assert not check(criterion, x).inconclusive
    criterion(x).backward()
    assert (x.grad - 3 * x**2).norm() < 0.02 * x.grad.norm()


def test_draws_that_are_advised_make_two_estimates_agree(local):
    def agreement(draws):
        return check(local.loss(np.sum, grad=SPSA(0.1, draws), numpy=True), leaf(8, 6)).agreement

    few = agreement(2)
    assert few.cosine < 0.5 and 25 < few.enough_draws < 90
    assert 0.8 < agreement(few.enough_draws).cosine < 0.97
    report = check(local.loss(np.sum, grad=SPSA(draws=1), numpy=True), leaf(2, 200))
    assert re.search(r"cosine of -?0\.[01]\d\. About draws=1800 would", str(report))


@pytest.mark.parametrize("raises", [False, True])
def test_race_on_a_scratch_file_is_named(local, tmp_path, raises):
    def cost(x):
        own = tmp_path / str(os.getpid())
        own.write_text(repr(x.item()))
        own.replace(tmp_path / "input")
        time.sleep(0.03)
        read = float((tmp_path / "input").read_text())
        if raises and read != x.item():
            raise ValueError("the input is another sample's")
        return x * read

    while len(set(local.map(lambda _: time.sleep(0.05) or os.getpid(), range(2)))) < 2:
        pass
    with pytest.raises(SampleError, match="at the same time share something, such as a scratch"):
        check(local.loss(cost), torch.arange(1.0, 5.0))
