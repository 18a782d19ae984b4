"""Streams, devices and threads of a real GPU. test_staging.py has the same logic on a fake one."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.cuda


def wave(x):
    return x.cumsum(0).sin()


def energy(x):
    return wave(x).square().sum()


def plain(batch):
    return torch.stack([energy(wave(x)) for x in batch]).mean()


def random(*shape, device="cuda"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def keep_busy():
    """Fills the current stream for some seconds, so that a missing wait reads stale memory."""
    torch.cuda._sleep(4_000_000_000)


class Late(torch.autograd.Function):
    """Its output and its gradient both come at the end of a long queue."""

    @staticmethod
    def forward(ctx, x):
        keep_busy()
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        keep_busy()
        return 2 * gradient


def value_and_gradients(loss, *inputs):
    return loss, torch.autograd.grad(loss, inputs)


def test_values_and_gradients_stay_on_the_device(fleet):
    x = random(5, 4)
    found = fleet.loss(energy)(fleet.layer(wave)(x))
    assert_close(value_and_gradients(found, x), value_and_gradients(plain(x), x))


def test_workers_see_no_gpu(local):
    found = local.map(lambda x: (x.device.type, torch.cuda.device_count()), random(1, 2))
    assert found == [("cpu", 0)]


def test_model_on_the_device_gets_its_gradients_there(fleet):
    model, x = nn.Linear(4, 4).double().cuda(), random(5, 4)
    found = fleet.loss(lambda x, model: energy(wave(model(x))))(x, model=model)
    inputs = x, *model.parameters()
    assert_close(value_and_gradients(found, *inputs), value_and_gradients(plain(model(x)), *inputs))


@pytest.mark.slow
def test_side_stream_is_awaited_in_forward_and_backward(local):
    x, stream = random(5, 4), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loss = local.loss(energy)(Late.apply(local.layer(wave)(Late.apply(x))))
    # From the default stream: autograd must bring backward to the stream of forward.
    torch.cuda.current_stream().wait_stream(stream)
    found = value_and_gradients(loss, x)
    expected = torch.stack([energy(wave(each + 1) + 1) for each in x]).mean()
    assert_close(found, (expected, torch.autograd.grad(4 * expected, x)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_each_gradient_returns_to_its_own_device(fleet):
    x, y, gain = random(5, 4, device="cuda:1"), random(5, 4, device="cuda:0"), random(device="cpu")
    found = fleet.loss(lambda x, y, gain: energy(wave(gain * x + y)))(x, y, gain=gain)
    sides = found, plain(gain * x + y.to(x.device))
    assert_close(*(value_and_gradients(side, x, y, gain) for side in sides))


@pytest.mark.parametrize("reentrant", [True, False])
def test_backwards_own_thread_makes_trips_and_replays_random_calls(fleet, reentrant):
    x, threads = torch.ones(6, 20, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    dropout = fleet.layer(nn.Dropout())
    output = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=reentrant)
    output.sum().backward()
    assert threads and threading.get_ident() not in threads
    assert_close(x.grad, 2 * output.detach())


@pytest.mark.slow
def test_submit_does_not_stall_the_gpu_and_fixes_its_inputs(local):
    x, criterion = random(5, 4), local.loss(lambda x: energy(wave(x)))
    # The first use of a kernel, or of pinned memory, may wait for the device by itself.
    criterion.submit(Late.apply(x).zero_()).result()
    hidden, reached = Late.apply(x), torch.cuda.Event()
    reached.record()
    pending = criterion.submit(hidden)
    assert not reached.query()
    hidden.zero_()
    assert_close(pending.result(), plain(x + 1))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_of_a_loss_never_waits_for_the_device(local, reduction):
    x = random(5, 4)
    loss = local.loss(lambda x: energy(wave(x)), reduction=reduction)(x).mean()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close((x.grad,), torch.autograd.grad(plain(x), x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_small_gradients(fleet, dtype):
    ours, x = nn.Linear(4, 4).cuda(), torch.randn(5, 4, device="cuda")
    theirs, scale = copy.deepcopy(ours), 2.0**16
    with torch.autocast("cuda", dtype):
        hidden = fleet.layer(torch.tanh)(ours(x))
        loss = fleet.loss(lambda x: 1e-8 * energy(x))(hidden)
        reference = theirs(x).float().tanh().to(dtype)
    expected = 1e-8 * torch.stack(list(map(energy, reference.float()))).mean()
    assert (hidden.dtype, loss.dtype) == (dtype, torch.float32)
    (scale * (loss + expected)).backward()
    assert ours.weight.grad.any()
    assert_close(ours.weight.grad, theirs.weight.grad, rtol=0.05, atol=2e-5)


def test_overflow_reaches_the_scaler(fleet):
    weight = nn.Parameter(torch.ones(3, 2, device="cuda"))
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cuda", 2.0**20)
    scaler.scale(fleet.loss(torch.sum)(weight.half())).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**19
    assert weight.eq(1).all()
