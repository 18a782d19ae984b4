"""lossfleet.check passes what is right, and names what is wrong."""

import collections
import dataclasses
import itertools
import math
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import lossfleet
from lossfleet import SampleError, check


def batch(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def cubic(x):
    return (x**3).sum(), 3 * x**2


class Cubic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.slope = factor * x**2
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


def with_a_model(fleet):
    criterion = fleet.loss(lambda x, y, model: (model(x) - y).square().sum())
    return criterion, [batch(4, 3), batch(4, 2)], {"model": nn.Linear(3, 2).double()}


def with_handles(fleet):
    criterion = fleet.loss(lambda x, table, gain: gain * (table @ x).sum())
    handles = {"table": fleet.share(torch.eye(3).double()), "gain": fleet.per_worker(lambda: 2)}
    return criterion, [batch(4, 3)], handles


def with_one_tensor_twice(fleet):
    x = batch(3)
    return fleet.loss(cubic, grad="returned"), [[x, x, batch(2)]], {}


def with_related_arguments(fleet):
    x = batch(4)
    return (
        fleet.loss(lambda a, b: (a * b, (b, a)), grad="returned", argnums=(0, 1)),
        [x, x.exp()],
        {},
    )


RIGHT = {
    "related arguments": with_related_arguments,
    "model": with_a_model,
    "own backward": lambda fleet: (
        fleet.layer(lambda x, model: Cubic.apply(model(x), 3)),
        [batch(4, 3)],
        {"model": nn.Linear(3, 2).double()},
    ),
    "stopped gradient": lambda fleet: (fleet.layer(lambda x: x * x.detach()), [batch(4, 3)], {}),
    "handles": with_handles,
    "one tensor twice": with_one_tensor_twice,
    "random": lambda fleet: (fleet.layer(nn.Dropout(), batch_dims=2), [batch(2, 3, 5)], {}),
    "ragged": lambda fleet: (
        fleet.layer(lambda x: {"sums": x.cumsum(0), "best": x.argmax()}, stack=False),
        [[batch(2), batch(5)]],
        {},
    ),
    "packed": lambda fleet: (
        fleet.loss(cubic, grad="returned"),
        [pack_sequence([batch(2, 3), batch(5, 3)], enforce_sorted=False)],
        {},
    ),
    "ordered dict": lambda fleet: (
        fleet.loss(lambda d: (d["x"] ** 2, {"x": 2 * d["x"]}), grad="returned"),
        [collections.OrderedDict(x=batch(4))],
        {},
    ),
    "returned": lambda fleet: (fleet.loss(cubic, grad="returned", numpy=True), [batch(4, 3)], {}),
    "kinks": lambda fleet: (
        fleet.loss(lambda x: (x.abs().sum(), x.sign()), grad="returned"),
        [batch(4, 200, dtype=torch.float32)],
        {},
    ),
    "large constant": lambda fleet: (
        fleet.loss(lambda x: (1e6 + x.sum(), torch.ones_like(x)), grad="returned"),
        [batch(4, 3, dtype=torch.float32)],
        {},
    ),
    "at a minimum": lambda fleet: (
        fleet.loss(lambda x: ((x - 1).square().sum(), 2 * (x - 1)), grad="returned"),
        [torch.ones(4, 3, requires_grad=True)],
        {},
    ),
    "half": lambda fleet: (fleet.layer(torch.sin), [batch(4, 3, dtype=torch.bfloat16)], {}),
    "complex": lambda fleet: (fleet.layer(torch.fft.fft), [batch(4, 3, dtype=torch.cdouble)], {}),
    "vjp": lambda fleet: (
        fleet.layer("numpy:sin", grad=lambda g, _, x: g * np.cos(x), numpy=True),
        [batch(4, 3)],
        {},
    ),
    "estimated": lambda fleet: (
        fleet.layer(torch.sin, grad=lossfleet.FiniteDifferences()),
        [batch(4, 3)],
        {},
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_gradient_passes(local, name):
    x, arguments, shared = RIGHT[name](local)
    report = check(x, *arguments, **shared)
    assert report.value_error < 0.01 and report.gradient_error < 0.05
    assert f"{report.samples} samples agree" in str(report)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.2), (torch.float64, 1.001)])
def test_wrong_returned_gradient_is_traced_to_its_sample(fleet, dtype, factor):
    criterion = fleet.loss(lambda x, by: (cubic(x)[0], by * cubic(x)[1]), grad="returned")
    with pytest.raises(SampleError, match="sample 2's gradient is wrong") as caught:
        check(criterion, batch(4, 5, dtype=dtype), [1, 1, factor, 1])
    assert caught.value.index == 2


@pytest.mark.parametrize(
    "vjp",
    [lambda g, _, x: g.cumsum(0), lambda g, _, x: 0 * g, lambda g, _, x: math.nan * g],
    ids=["not transposed", "zero", "nan"],
)
def test_wrong_vjp_is_caught(local, vjp):
    with pytest.raises(SampleError, match="gradient is wrong"):
        check(local.layer(lambda x: x.cumsum(0), grad=vjp), batch(3, 4))


def test_wrong_backward_of_a_custom_function_is_caught(local):
    criterion = local.loss(lambda x, factor: Cubic.apply(x, factor).sum())
    with pytest.raises(SampleError, match="sample 1's gradient is wrong"):
        check(criterion, batch(3, 4), [3, 2, 3])


def test_large_value_does_not_hide_a_wrong_gradient(local):
    criterion = local.loss(lambda x: (1e4 + x.sum(), torch.full_like(x, 2)), grad="returned")
    with pytest.raises(SampleError, match="gradient is wrong"):
        check(criterion, batch(4, 3, dtype=torch.float32))


def test_counter_between_samples_is_caught(fleet):
    calls = itertools.count()
    with pytest.raises(SampleError, match="must be independent"):
        check(fleet.loss(lambda x: x.sum() + next(calls)), batch(4, 3))


def test_dependence_on_the_previous_sample_is_caught(local):
    last = [0.0]

    def smoothed(x):
        last[0], value = x.sum().item(), x.sum() + last[0]
        return value

    with pytest.raises(SampleError, match="must be independent"):
        check(local.loss(smoothed), batch(4, 3))


@pytest.mark.parametrize("elsewhere", [0.0, math.inf, math.nan])
def test_value_that_differs_on_the_workers_is_caught(local, elsewhere):
    here = os.getpid()
    criterion = local.loss(lambda x: x.sum() * (1 if os.getpid() == here else elsewhere))
    with pytest.raises(SampleError, match="differs between the fleet and the plain loop"):
        check(criterion, batch(4, 3))


def test_backward_that_differs_on_the_workers_is_caught(local):
    here = os.getpid()

    def fn(x):
        x.register_hook(lambda gradient: gradient * (1 if os.getpid() == here else 2))
        return x.sum()

    with pytest.raises(lossfleet.FleetError, match=r"gradient of the input of shape \(4, 3\)"):
        check(local.loss(fn), batch(4, 3))


@pytest.mark.filterwarnings("ignore:fn changed shared buffers")
def test_nothing_is_left_changed(fleet):
    model, x = nn.BatchNorm1d(3).double(), batch(4, 5, 3)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    check(fleet.layer(model), x)
    assert_close([model.state_dict(), torch.get_rng_state()], [before, random_state])
    assert [x.grad, model.weight.grad] == [None, None]


def test_report_says_when_the_fleet_is_slower_or_no_gradient_was_checked(local):
    report = check(local.loss(torch.sum, grad=lossfleet.SPSA()), batch(2, 3))
    assert "gradient error: not checked (no input requires grad, or SPSA" in str(report)
    assert "slower" in str(dataclasses.replace(report, loop_seconds=1, fleet_seconds=2))
    assert "2.00 times as fast" in str(dataclasses.replace(report, loop_seconds=2, fleet_seconds=1))


def test_wrong_arguments_are_refused(local):
    with pytest.raises(TypeError, match=r"fleet\.loss or fleet\.layer"):
        check(torch.sum, batch(2, 3))
    with pytest.raises(ValueError, match="at least one sample"):
        check(local.loss(torch.sum), batch(0, 3))


@pytest.mark.parametrize("factor", [3, 2])
def test_aux_is_set_aside_for_every_source_of_gradients(local, factor):
    returned = local.loss(
        lambda x: (((x**3).sum(), {"pid": os.getpid()}), factor * x**2),
        grad="returned",
        has_aux=True,
    )
    by_autograd = local.layer(lambda x: (Cubic.apply(x, factor), os.getpid()), has_aux=True)
    for x in (returned, by_autograd):
        if factor == 3:
            assert check(x, batch(4, 3)).gradient_error < 1e-4
        else:
            with pytest.raises(SampleError, match="gradient is wrong"):
                check(x, batch(4, 3))


def test_check_finite_names_its_sample(local):
    criterion, x = local.loss(torch.log, check_finite=True), batch(3).abs()
    assert check(criterion, x).value_error < 1e-9
    with pytest.raises(SampleError, match="sample 1"):
        check(criterion, x * torch.tensor([1, -1, 1]))


class Foreign:
    """Another library's array."""

    def __init__(self, array):
        self._array, self.shape = np.asarray(array), np.shape(array)

    def __array__(self, dtype=None, copy=None):
        return self._array.copy()


def test_other_libraries_arrays_are_compared(local):
    criterion = local.loss(lambda x: tuple(map(Foreign, cubic(x))), grad="returned", numpy=True)
    layer = local.layer(
        lambda x: Foreign(x**2), grad=lambda g, _, x: Foreign(2 * g * x), numpy=True
    )
    assert max(check(x, batch(4, 3)).gradient_error for x in (criterion, layer)) < 1e-4


def test_report_says_what_vectorizing_would_gain(fleet):
    report = check(fleet.loss(lambda x: x.cumsum(0).sin().sum()), batch(8, 3))
    assert report.obstacle is None and report.vectorized_seconds > 0
    assert "With vectorize=True it takes" in str(report)


@pytest.mark.filterwarnings("ignore:.*one at a time")
@pytest.mark.parametrize("vectorize", [False, True])
def test_report_names_the_line_that_prevents_vectorizing(local, vectorize):
    def fn(x):
        order = np.argsort(x.detach().numpy())
        return x[order[0]]

    report = check(local.loss(fn, vectorize=vectorize), batch(8, 3))
    assert f"test_check.py:{fn.__code__.co_firstlineno + 1}: it uses numpy" in report.obstacle
    assert report.obstacle in str(report)


def test_report_advises_compiling_at_one_sample_a_worker(local):
    def fn(x):
        for _ in range(300):
            x = x.sin() + 0.1
        return x.sum()

    report = check(local.loss(fn), batch(2, 3))
    assert report.best_option == "compile"
    assert "At 1 sample a worker, use compile=True" in str(report)


def test_report_names_the_line_that_prevents_compiling(inline):
    def fn(x):
        return (x.detach().sum().item() * x).sum()

    trial = check(inline.loss(fn), batch(16, 3)).trials[0]
    assert trial.option == "compile"
    assert f"test_check.py, line {fn.__code__.co_firstlineno + 1})" in trial.obstacle


def test_compiling_is_not_advised_if_each_sample_needs_its_own_tape(inline):
    def fn(x, label):
        for _ in range(20):
            x = x.sin() + label
        return x.sum()

    report = check(inline.loss(fn), batch(3, 3), [0.1, 0.2, 0.3])
    assert report.best_option != "compile"
    assert "differ from all others" in report.trials[0].obstacle
    assert not check(inline.loss(fn), batch(3, 3), torch.rand(3)).trials[0].obstacle


def test_vectorizing_is_not_tried_with_a_hand_written_gradient(local):
    assert "vectorize" not in str(check(local.loss(cubic, grad="returned"), batch(4, 3)))
