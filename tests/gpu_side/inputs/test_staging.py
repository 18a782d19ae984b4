"""The way to and from a GPU, on the CPU: a fake device's copies end only when waited for."""

import math
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lossfleet.gpu_side.inputs import staging


class FakeCuda:
    """Takes every tensor for a device's. A copy reads its source in stream order."""

    def __init__(self):
        self.log, self.queued, self.broken = [], [], False
        self.idle = threading.Event()
        self.idle.set()

    def serves(self, device):
        return True

    def pinned(self, shape, dtype):
        return torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype)

    def fetch(self, tensor, into):
        self.log.append(("fetch", *tensor.shape))
        self.queued.append((into, tensor.clone()))

    def mark(self, device):
        copies, self.queued = self.queued, []

        def wait():
            assert self.idle.wait(60), "the caller waited for a busy device"
            if self.broken:
                raise RuntimeError("device-side assert triggered")
            self.log.append("wait")
            for into, source in copies:
                into.copy_(source)

        return wait

    def send(self, host, device):
        self.log.append(("send", *host.shape))
        return host.clone()


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(staging, "cuda", fake := FakeCuda())
    yield fake
    fake.idle.set()


@pytest.fixture(params=["local", "remote"])
def background(request):
    """The fleets whose `submit` returns before the samples have run."""
    return request.getfixturevalue(request.param)


def energy(x):
    return x.cumsum(0).square().sum()


def value_and_gradients(value, *inputs):
    return value, torch.autograd.grad(value.sin().sum(), inputs)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_loss_of_a_dense_batch_takes_one_copy_each_way_and_one_wait(fleet, device, reduction):
    x = torch.randn(50, 3, dtype=torch.float64, requires_grad=True)
    found = value_and_gradients(fleet.loss(energy, reduction=reduction)(x), x)
    expected = torch.stack(list(map(energy, x)))
    assert_close(found, value_and_gradients(expected.sum() if reduction == "sum" else expected, x))
    assert device.log == [("fetch", 50, 3), "wait", ("send", *found[0].shape), ("send", 50, 3)]


def test_layer_takes_one_copy_each_way_and_one_wait_for_each_trip(fleet, device):
    x = torch.randn(50, 3, requires_grad=True)
    found = value_and_gradients(fleet.layer(lambda x: x[1:].exp())(x), x)
    assert_close(found, value_and_gradients(x[:, 1:].exp(), x))
    forward = [("fetch", 50, 3), "wait", ("send", 50, 2)]
    assert device.log == [*forward, ("fetch", 50, 2), "wait", ("send", 50, 3)]


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_ragged_samples_and_a_model_share_one_wait(fleet, device, reduction):
    model = nn.Linear(2, 2).double()
    xs = [torch.randn(length, 2, dtype=torch.float64, requires_grad=True) for length in (1, 4, 2)]
    found = fleet.loss(lambda x, model: energy(model(x)), reduction=reduction)(xs, model=model)
    assert device.log.count("wait") == 1
    expected = torch.stack([energy(model(x)) for x in xs])
    sides = found, expected.sum() if reduction == "sum" else expected
    assert_close(*(value_and_gradients(side, *xs, *model.parameters()) for side in sides))


def test_submit_does_not_wait_and_later_writes_change_nothing(background, device):
    x, gain = torch.randn(5, 3, requires_grad=True), torch.tensor(2.0)
    expected, hidden = value_and_gradients(sum(energy(gain * each) for each in x) / 5, x), x + 0
    device.idle.clear()
    pending = background.loss(lambda x, gain: energy(gain * x)).submit(hidden, gain=gain)
    hidden.zero_(), gain.zero_()
    assert not pending.done() and "wait" not in device.log
    device.idle.set()
    assert_close(value_and_gradients(pending.result(), x), expected)


def test_call_is_cancelled_while_its_copy_is_under_way(background, device):
    task = background.task(lambda x: int(x))
    device.idle.clear()
    assert task.submit(torch.arange(3)).cancel()
    device.idle.set()
    assert task.submit(torch.arange(3)).result() == [0, 1, 2]


def test_error_of_the_device_reaches_the_caller(background, device):
    device.broken = True
    with pytest.raises(RuntimeError, match="device-side assert"):
        background.loss(energy).submit(torch.ones(2, 3)).result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_scaled_before_it_is_narrowed(fleet, device, dtype):
    x = torch.ones(2, 3, dtype=dtype, requires_grad=True)
    (2**20 * fleet.loss(lambda x: 2**-30 * x.sum(), reduction="sum")(x)).backward()
    assert_close(x.grad, torch.full_like(x, 2**-10), rtol=0, atol=0)


def test_skipped_sample_has_a_zero_gradient(fleet, device):
    x = torch.tensor([1.0, 0.0, 2.0], requires_grad=True)
    criterion = fleet.loss(
        lambda x: x / x.item() * (1 / x.item()), reduction="none", on_error="skip"
    )
    with pytest.warns(UserWarning, match="skipped 1 of 3"):
        criterion(x).square().nansum().backward()
    assert x.grad.tolist() == [2, 0, 0.25]


def test_shared_constant_is_complete_before_it_is_used(fleet, device):
    table = fleet.share(torch.arange(3.0))
    assert fleet.map(lambda at, table: float(table[at]), [2, 1], table=table) == [2, 1]
