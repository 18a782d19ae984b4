"""What a worker's copies lose is warned of once, and ordinary code is not."""

import contextlib
import functools
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

pytestmark = pytest.mark.filterwarnings("error", "ignore::FutureWarning")


@contextlib.contextmanager
def warns_once(words):
    with pytest.warns(UserWarning, match=words) as caught:
        yield
    assert len(caught) == 1


class Penalized(nn.Linear):
    def forward(self, x):
        self.penalty = self.weight.square().sum()
        return super().forward(x)


def test_a_tensor_left_on_a_module_warns(fleet):
    layer = fleet.layer(nn.Sequential(Penalized(3, 1)))
    with warns_once(r"Penalized\.penalty.*return it"):
        for size in (2, 8, 8):
            layer(torch.ones(size, 3))


class Cached(nn.Linear):
    gram = None

    def forward(self, x):
        if self.gram is None:
            self.gram, self.ones = self.weight.T @ self.weight, torch.ones(3)
        return x @ self.gram + self.ones


def pruned():
    return prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5)


ORDINARY = {
    "lstm": lambda: nn.LSTM(3, 3),
    "normed lstm": lambda: nn.utils.weight_norm(nn.LSTM(3, 3), "weight_hh_l0"),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "weight norm by hook": lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
    "pruning": pruned,
    "cache": lambda: Cached(3, 3),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_modules_do_not_warn(local, name):
    model = ORDINARY[name]()
    model.register_buffer("scale", nn.Buffer(torch.ones(1)))
    loss = local.loss(lambda x, model: model(x)[0].sum())(torch.ones(4, 2, 3), model=model)
    assert loss.requires_grad


def test_a_penalty_that_fn_adds_itself_does_not_warn(local):
    model = Penalized(3, 1)
    assert local.loss(lambda x: model(x).sum() + model.penalty)(torch.ones(4, 3)).requires_grad


@functools.cache
def head():
    return nn.Linear(3, 1)


def test_parameters_made_on_the_worker_warn(fleet):
    x = torch.ones(4, 3, requires_grad=True)
    with warns_once(r"weight of shape \(1, 3\).*never train"):
        fleet.loss(lambda v: head()(v).sum())(x)
    with warns_once("never train"):
        fleet.loss(lambda v, net: net(v).sum())(x, net=fleet.per_worker(lambda: nn.Linear(3, 1)))


def test_a_frozen_or_temporary_network_does_not_warn(fleet):
    frozen = fleet.per_worker(lambda: nn.Linear(3, 3).requires_grad_(False))
    criterion = fleet.loss(lambda v, net: nn.Linear(3, 1)(net(v)).sum())
    assert criterion(torch.ones(4, 3, requires_grad=True), net=frozen).requires_grad


def test_backward_in_a_task_warns_unless_fn_reads_the_gradient(fleet):
    def train(x, model):
        model.zero_grad()
        model(x).sum().backward()

    def per_sample_gradient(x, model):
        train(x, model)
        return model.bias.grad.item()

    x, model = torch.ones(4, 3), nn.Linear(3, 1)
    with warns_once(r"backward\(\).*fleet.loss"):
        fleet.map(train, x, model=model)
    assert fleet.map(per_sample_gradient, x, model=model) == [1.0] * 4


def test_a_generator_warns_wherever_it_lies(inline):
    generator = np.random.default_rng(0)
    with warns_once("sample 1 holds a random generator"):
        inline.map(len, [{}, {"rng": generator}])
    with warns_once("shared value holds a random generator"):
        inline.share([generator])
    with warns_once("factory holds a random generator"):
        inline.per_worker(lambda: generator)


class Body:
    def __init__(self, zeros):
        self.state = zeros(4)
        self.position = self.state[:2]

    def push(self, amount):
        self.state += amount
        return float(self.position.sum())


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_write_into_overlapping_arrays_warns(fleet, zeros):
    with warns_once(r"shape \(4,\) that shares memory with one of shape \(2,\)"):
        fleet.task(Body.push)([Body(zeros), Body(zeros)], [2.0, 3.0])
    with pytest.warns(UserWarning, match="shares memory"):
        warnings.filterwarnings("ignore", "fn changed shared buffers")
        fleet.task(Body(zeros).push)([2.0])


def test_slices_of_a_data_set_do_not_warn(fleet):
    series = np.arange(10.0)
    start = series[:4]
    windows = [(series[at : at + 3], series[at + 1 : at + 4]) for at in range(4)]

    def fn(pair):
        return float(pair[0].sum() + pair[1].sum() + series[0] + start[1])

    assert fleet.map(fn, windows) == list(map(fn, windows))


class Volume(torch.Tensor):
    pass


def test_a_tensor_that_loses_its_attributes_or_class_warns(inline):
    image = torch.ones(3)
    image.spacing = 2.0
    with warns_once("its attribute 'spacing'"):
        inline.task(len)([image, image])
    with warns_once("its class Volume"):
        inline.task(len)(torch.ones(2, 3).as_subclass(Volume))


@pytest.mark.filterwarnings("error")
def test_a_pruned_layer_that_the_result_does_not_depend_on_is_silent(fleet):
    gate = prune.l1_unstructured(torch.nn.Linear(3, 2), "weight", 0.5)
    x = torch.randn(4, 3, requires_grad=True)
    ours = fleet.loss(lambda row: row[gate(row).argmax()], reduction="none")(x)
    assert ours.tolist() == [row[gate(row).argmax()].item() for row in x]
