"""Ordinary code, on which the fleet is right, passes `check` and keeps the audit quiet."""

import dataclasses
import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from plain import assert_same, leaf, loop
from torch import nn

from lossfleet import FleetError, check

pytestmark = pytest.mark.filterwarnings("error:the fleet differs")

TRAINER = os.getpid()


def test_draws_over_transposed_and_channels_last_tensors(local):
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    image, mask = torch.randn(1, 3, 4, 4), torch.randn(6, 5).T

    def fn(x, mask):
        return sum(F.dropout(each).square().sum() for each in (x, mask, model(image)))

    criterion, x = local.loss(fn, audit=True), leaf(4, 6, 5).transpose(1, 2)
    criterion(x, mask=mask)
    assert check(criterion, x, mask=mask).value_error < 1e-6
    assert not (mask.is_contiguous() or model.weight.is_contiguous())


def test_constant_from_inference_mode(local):
    with torch.inference_mode():
        teacher = torch.randn(3)
    criterion, x = local.loss(lambda x: (x * teacher).sum(), audit=True), leaf(4, 3)
    assert_same(criterion(x), (x * teacher.clone()).sum(1).mean(), [x])


@dataclasses.dataclass
class Prediction:
    scores: torch.Tensor


def test_write_into_a_tensor_inside_an_object(local):
    layer, x = local.layer(lambda each: each.scores.relu_(), audit=True), leaf(4, 8)
    batch = [Prediction(row * 2) for row in x]
    assert_same(layer(batch), 2 * x.relu(), [x])
    assert check(layer, batch).gradient_error < 1e-9
    assert torch.equal(batch[0].scores, 2 * x[0])


def test_result_taken_after_the_parametrizations_cache_has_gone(local):
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3).double()), leaf(4, 3)
    with nn.utils.parametrize.cached():
        pending = local.layer(lambda x: model(x).sin(), audit=True).submit(x)
    assert_same(pending.result(), model(x).sin(), [x, *model.parameters()])


def squared_residual(x, y, w, shift=0.0):
    """Workers add in another order, as one with other threads, or with `vectorize`, would."""
    terms = x * w if os.getpid() == TRAINER else (x * w).flip(0) + shift
    return (sum(terms) - y).square()


@pytest.fixture
def good_fit():
    x, w = torch.randn(4, 32), leaf(32, dtype=torch.float32)
    return x, (x @ w).detach() + 1e-5, w


def test_rounding_near_a_good_fit(local, good_fit):
    x, y, w = good_fit
    criterion = local.loss(lambda x, y: squared_residual(x, y, w), reduction="none", audit=True)
    plain = loop(squared_residual, x, y, w=w)
    for _ in range(4):
        assert ((criterion(x, y) - plain) / plain).abs().max() > 0.01
    assert check(criterion, x, y).value_error > 0.01


def test_small_true_difference_near_a_good_fit_is_caught(local, good_fit):
    x, y, w = good_fit
    criterion = local.loss(lambda x, y: squared_residual(x, y, w, 1e-3), audit=True)
    with pytest.warns(UserWarning, match="its value"):
        criterion(x, y)
    with pytest.raises(FleetError, match="value differs"):
        check(criterion, x, y)


def test_state_that_cannot_be_put_back_does_not_pass_for_rounding(local):
    counter = itertools.count(2)
    criterion = local.loss(
        lambda x: x.sum() * (next(counter) if os.getpid() == TRAINER else 1), audit=True
    )
    with pytest.warns(UserWarning, match="its value"):
        criterion(leaf(1, 3))


def test_seed_set_by_fn_leaves_the_devices_generator(local, accelerator, monkeypatch):
    device, module = accelerator.device, torch.get_device_module(accelerator.device)
    if device.type == "sim":  # It has no generator of its own.
        generator = torch.Generator()
        monkeypatch.setattr(module, "manual_seed_all", generator.manual_seed)
        monkeypatch.setattr(module, "get_rng_state", lambda _: generator.get_state())
        monkeypatch.setattr(module, "set_rng_state", lambda state, _: generator.set_state(state))

    def fn(x):
        torch.manual_seed(1)
        return (x * torch.rand(3)).sum()

    x, before = torch.ones(4, 3, device=device), module.get_rng_state(device)
    local.loss(fn, audit=True)(x)
    assert torch.equal(module.get_rng_state(device), before)
