"""lossfleet.check takes tensors and modules on a device, and leaves them there."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lossfleet import SampleError, check

SURROUNDINGS = {
    "plain": lambda accelerator: contextlib.nullcontext(),
    "default device": lambda accelerator: accelerator.device,
    "autocast": lambda accelerator: torch.autocast(accelerator.device.type),
    "no float64": lambda accelerator: accelerator.without_float64(),
}


@pytest.fixture(params=SURROUNDINGS)
def device(accelerator, request):
    with SURROUNDINGS[request.param](accelerator):
        yield accelerator.device


def test_model_and_closure_agree_and_stay_as_they_were(local, device):
    model, gain = nn.Linear(3, 3).to(device), torch.randn(3, device=device, requires_grad=True)
    held = (gain.exp(), torch.arange(3, device=device))
    before = [(each.data_ptr(), each.detach().clone()) for each in (model.weight, *held)]
    criterion = local.loss(lambda x, model: (model(x) * held[0] + held[1]).sin().sum())
    hidden = model(torch.randn(4, 3, device=device))
    report = check(criterion, hidden, model=model)
    assert report.gradient_error < 1e-3 and report.changed == ()
    assert_close([(each.data_ptr(), each) for each in (model.weight, *held)], before)
    criterion(hidden, model=model).backward()
    assert gain.grad.device == model.weight.grad.device == device


def test_hand_written_gradient_is_judged(local, device):
    xs = [torch.randn(size, device=device, requires_grad=True) for size in (2, 5, 3)]
    criterion = local.loss(lambda x, by: (x @ x, by * x), grad="returned", numpy=True)
    assert check(criterion, xs, [2, 2, 2]).gradient_error < 0.01
    with pytest.raises(SampleError, match="sample 1's gradient is wrong"):
        check(criterion, xs, [2, 3, 2])
    assert {x.device for x in xs} == {device}


def test_half_precision_model_is_checked_as_the_workers_run_it(local, accelerator):
    model = nn.Linear(3, 2).to(accelerator.device, torch.bfloat16)
    x = torch.randn(4, 3).to(model.weight)
    assert check(local.layer(model), x).gradient_error < 1e-3
    assert model.weight.dtype == torch.bfloat16
