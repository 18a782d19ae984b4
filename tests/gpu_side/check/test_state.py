"""lossfleet.check undoes what the plain loop changes, reports it, and names likely causes."""

import os
import random
import threading

import numpy as np
import pytest
import torch
from plain import leaf
from torch import nn
from torch.testing import assert_close

from lossfleet import SampleError, check

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CALLS = 0


class Penalised(nn.Linear):
    def forward(self, x):
        self.penalty = self.weight.square().sum()
        return super().forward(x)


class Solver:
    """It cannot travel once it has run."""

    __slots__ = ("lock",)

    def __call__(self, x):
        self.lock = threading.Lock()
        return x.sin()


class Tally:
    total = 0

    def __init__(self):
        self.seen, self.table, self.sums = [], {"old": 1}, np.zeros(2)

    def note(self, x):
        global CALLS
        CALLS += 1
        type(self).total += 1
        self.seen.append(x)
        self.table["new"] = self.table.pop("old", 0)
        self.sums += 1
        return x.sum()


class Forgetful:
    scale = 1.0

    def __reduce__(self):
        return Forgetful, ()


def test_tensor_left_on_a_module_is_reported_and_removed(fleet):
    model = nn.Sequential(Penalised(3, 2)).double()
    report = check(fleet.layer(lambda x, model: model(x)), leaf(4, 3), model=model)
    assert report.changed == ("model.0.penalty",) and "model.0.penalty" in str(report)
    assert not hasattr(model[0], "penalty")


def test_layer_that_the_loop_would_make_unsendable_still_works(local):
    layer, x = local.layer(Solver()), leaf(4, 3)
    assert check(layer, x).changed == ("fn.lock",)
    assert_close(layer(x), x.sin())


def test_globals_classes_containers_and_arrays_are_reported_and_put_back(local):
    tally = Tally()
    report = check(local.loss(tally.note), leaf(4, 3))
    fields = ("seen", "table['old']", "table['new']")
    assert {"CALLS", "Tally.total", *(f"fn.__self__.{at}" for at in fields)} <= {*report.changed}
    assert (CALLS, Tally.total, tally.seen, tally.table) == (0, 0, [], {"old": 1})
    assert not tally.sums.any()


def test_objects_in_samples_are_put_back(local):
    tallies = [Tally(), Tally()]
    report = check(local.loss(lambda x, tally: tally.note(x)), leaf(2, 3), tallies)
    assert "argument 1[1].seen" in report.changed and tallies[1].seen == []


@pytest.mark.parametrize("make", [lambda: nn.LSTM(3, 2), lambda: nn.BatchNorm1d(3)])
def test_nothing_is_reported_where_the_fleet_changes_what_the_loop_does(local, make):
    report = check(local.layer(make().double()), leaf(4, 5, 3))
    assert report.changed == () and "changes state" not in str(report)


def test_graph_and_hooks_from_before_still_work(local):
    model, heard = nn.Linear(3, 3).double(), []
    hidden = model(leaf(4, 3)).exp()
    hidden.retain_grad()
    torch.autograd.graph.get_gradient_edge(model.bias).node.register_hook(
        lambda *_: heard.append(1)
    )
    criterion = local.loss(lambda x: model(x).sum())
    check(criterion, hidden)
    assert model.bias.grad is None and not heard
    criterion(hidden).backward()
    assert heard == [1] and hidden.grad is not None


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda source: source.random()),
        (np.random.RandomState, lambda source: source.rand()),
        (random.Random, lambda source: source.random()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand((), generator=g)),
    ],
)
def test_generator_is_named_as_the_cause_and_is_put_back(local, make, draw):
    source = make(0)
    with pytest.raises(SampleError, match="likely cause: source"):
        check(local.loss(lambda x: x.sum() * draw(source)), leaf(4, 3))
    assert draw(source) == draw(make(0))


def test_difference_of_the_process_is_told_from_one_of_the_copy(local):
    here, setting = os.getpid(), Forgetful()
    setting.scale = 2.0
    with pytest.raises(SampleError, match=r"only this process has.*initializer=.$"):
        check(local.loss(lambda x: x.sum() * (os.getpid() == here)), leaf(4, 3))
    with pytest.raises(SampleError, match="cause: the copy of an object"):
        check(local.loss(lambda x: x.sum() * setting.scale), leaf(4, 3))


@pytest.mark.slow
def test_function_that_the_loop_compiles_stays_compiled(local):
    kernel = pytest.importorskip("numba").njit(lambda x: ((x**2).sum(), 2 * x))
    assert check(local.loss(kernel, grad="returned", numpy=True), leaf(4, 3)).changed == ()
    assert kernel.signatures and kernel(np.ones(3))[0] == 3
