"""The five jobs on the path that macOS takes, which uses nothing that only Linux has."""

import copy
import functools
import os
import sys

import pytest
import torch
from plain import loop
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import lossfleet

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def portable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOSSFLEET_PORTABLE", "1")
        with lossfleet.Fleet(2) as fleet:
            yield fleet


class Plain:
    """A fleet's builders, as the plain loop."""

    def loss(self, fn, reduction="mean"):
        return lambda *batch, **shared: getattr(self.layer(fn)(*batch, **shared), reduction)()

    def layer(self, fn, batch_dims=1):
        each = fn if batch_dims == 1 else self.layer(fn, batch_dims - 1)
        return functools.partial(loop, each)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def error(x, model):
    return model(x).sin().square().mean()


def loss_at_the_end(fleet, model):
    # Large enough to go through shared memory.
    pred, target = model(torch.randn(6, 5000, 4)), torch.randn(6, 5000, 4)
    return fleet.loss(lambda pred, target: (pred - target).cumsum(1).square().mean())(pred, target)


def function_over_slices(fleet, model):
    return fleet.layer(Square.apply, batch_dims=2)(model(torch.randn(3, 2, 4))).mean()


def packed_sequences(fleet, model):
    sequences = [model(torch.randn(length, 4)) for length in (2, 5, 3)]
    if not isinstance(fleet, Plain):
        sequences = pack_sequence(sequences, enforce_sorted=False)
    return fleet.layer(lambda sequence: sequence.cumsum(0).tanh().sum(0))(sequences).mean()


def ragged_samples(fleet, model):
    samples = [{"x": torch.randn(length, 4), "weight": length} for length in (1, 7, 3)]
    criterion = fleet.loss(
        lambda each, model: each["weight"] * error(each["x"], model), reduction="sum"
    )
    return criterion(samples, model=model)


def whole_batches(fleet, model):
    return fleet.loss(error)([torch.randn(8, 4) for _ in range(3)], model=model)


def per_sample_model(fleet, model):
    return fleet.loss(error)(torch.randn(20, 4), model=model)


@pytest.mark.parametrize(
    "job",
    [
        loss_at_the_end,
        function_over_slices,
        packed_sequences,
        ragged_samples,
        whole_batches,
        per_sample_model,
    ],
)
def test_job_trains_as_the_plain_loop(portable, job):
    start, ends = nn.Linear(4, 4), []
    for fleet in (portable, Plain()):
        model = copy.deepcopy(start)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step in range(3):
            torch.manual_seed(step)
            optimizer.zero_grad()
            job(fleet, model).backward()
            optimizer.step()
        ends.append([(each, each.grad) for each in model.parameters()])
    assert_close(*ends, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_have_nothing_from_linux(portable):
    def marks(_):
        import ctypes

        parent_death_signal = ctypes.c_int()
        ctypes.CDLL(None).prctl(2, ctypes.byref(parent_death_signal))
        with open("/proc/self/maps") as maps:
            return parent_death_signal.value, "memfd:lossfleet" in maps.read()

    assert portable.map(marks, torch.zeros(2, 100_000)) == [(0, False)] * 2


def test_crash_names_its_sample_and_the_fleet_goes_on(portable):
    with pytest.raises(lossfleet.WorkerCrashError, match="sample 1"):
        portable.map(lambda code: code and os._exit(code), [0, 3])
    assert portable.map(abs, [-1]) == [1]
