"""Calls with tensors on a device: the simulated one, and a GPU where there is one."""

import copy
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
from plain import assert_same, loop
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lossfleet


@pytest.fixture
def device(accelerator):
    return accelerator.device


@pytest.fixture
def leaf(device):
    def make(*shape, dtype=torch.float64, device=device):
        return torch.randn(shape, dtype=dtype).to(device).requires_grad_()

    return make


def wave(x):
    return x.cumsum(0).sin()


def energy(x):
    return wave(x).square().sum()


def recorded():
    return torch.accelerator.current_stream().record_event()


def traffic(counts):
    return counts.copies_down, counts.copies_up


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_ragged_samples_a_model_and_a_closure_match_the_loop(fleet, device, leaf, reduction):
    model, gain = nn.Linear(2, 2).double().to(device), leaf(2)
    xs = [leaf(1, 2), leaf(0, 2), leaf(2, 4).T, leaf(2, 2)]
    masks = [torch.arange(len(x), device=device) != 1 for x in xs]

    def fn(x, mask, model):
        return energy(gain * model(x) * mask[:, None])

    found = fleet.loss(fn, reduction=reduction)(xs, masks, model=model)
    expected = loop(fn, xs, masks, model=model)
    inputs = *xs, gain, *model.parameters()
    assert_same(found, expected.sum() if reduction == "sum" else expected, inputs)


def test_first_and_second_derivatives_of_a_layer_and_a_loss_match_the_loop(fleet, leaf):
    x = leaf(5, 4)
    sides = fleet.loss(energy)(fleet.layer(wave)(x)), loop(energy, loop(wave, x)).mean()
    assert_same(*sides, x)
    assert_same(*(torch.autograd.grad(side, x, create_graph=True)[0] for side in sides), x)


def test_transforms_match_the_loop(local, leaf):
    x, jacrev = leaf(3, 2).detach(), torch.func.jacrev
    assert_close(jacrev(local.layer(wave))(x).cpu(), jacrev(lambda x: loop(wave, x))(x.cpu()))


@pytest.mark.parametrize("ragged", [False, True])
def test_conjugated_and_negated_views_arrive_with_their_values(accelerator, local, leaf, ragged):
    z, w = leaf(3, 4, dtype=torch.cdouble), leaf(3, 4, dtype=torch.cdouble)
    views = [list(view) if ragged else view for view in (z.conj(), z.conj().imag)]
    accelerator.keep_busy()
    assert_same(local.layer(torch.mul)(*views), z.conj() * z.conj().imag, z)
    assert_same(local.layer(torch.square)(z).conj() * w, z.square().conj() * w, z)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_each_trip_of_a_loss_takes_one_copy(accelerator, local, leaf, reduction):
    xs = [leaf(1 + at % 5) for at in range(200)]
    with accelerator.counting() as forward:
        loss = local.loss(energy, reduction=reduction)(xs).sum()
    with accelerator.counting() as backward:
        loss.backward()
    assert [traffic(forward), traffic(backward), backward.waits] == [(1, 1), (0, 1), 0]


def test_each_trip_of_a_layer_takes_one_copy_each_way_for_each_dtype(accelerator, local, leaf):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20))).to(accelerator.device)
    xs = [leaf(at, 3) for at in range(1, 9)]
    with accelerator.counting() as forward:
        outputs = local.layer(lambda x: model(x.float()).double(), stack=False)(xs)
    with accelerator.counting() as backward:
        torch.cat(outputs).sum().backward()
    assert [traffic(forward), traffic(backward)] == [(2, 1), (1, 2)]


def test_model_on_the_cpu_reads_the_weight_of_its_gradients_once(accelerator, local, leaf):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5))).double()
    loss = local.loss(lambda x: energy(model(x)))(leaf(4, 3))
    with accelerator.counting() as counts:
        loss.backward()
    assert traffic(counts) == (1, 1)


def test_outputs_that_came_in_one_copy_are_tensors_of_their_own(local, leaf):
    x = leaf(2, 3)
    first, second = local.layer(wave, stack=False)(x)
    found = second.square() + first.mul_(2)
    assert first.untyped_storage().nbytes() == first.nbytes
    assert_same(found, wave(x[1]).square() + 2 * wave(x[0]), x)


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
def test_side_stream_is_awaited_in_forward_and_backward(accelerator, local, leaf):
    class Late(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            accelerator.keep_busy()
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            accelerator.keep_busy()
            return 2 * gradient

    x, side = leaf(5, 4), torch.Stream()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        loss = local.loss(energy)(Late.apply(local.layer(wave)(Late.apply(x))))
    # From the default stream: autograd must bring backward to the stream of forward.
    torch.accelerator.current_stream().wait_stream(side)
    found = loss, torch.autograd.grad(loss, x)
    expected = loop(energy, loop(wave, x + 1) + 1).mean()
    assert_close(found, (expected, torch.autograd.grad(4 * expected, x)))


def test_each_gradient_returns_to_its_own_device(accelerator, fleet, leaf):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    x, y = leaf(5, 4, device=f"{accelerator.device.type}:1"), leaf(5, 4)
    gain = leaf(device="cpu")
    accelerator.keep_busy()
    found = fleet.loss(lambda x, y, gain: energy(gain * x + y))(x, y + 0, gain=gain)
    assert_same(found, loop(energy, gain * x + y.to(x.device)).mean(), (x, y, gain))


@pytest.mark.parametrize("reentrant", [True, False])
def test_backwards_own_thread_makes_trips_and_replays_random_calls(fleet, device, reentrant):
    x, threads = torch.ones(6, 20, device=device, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    dropout = fleet.layer(nn.Dropout())
    output = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=reentrant)
    output.sum().backward()
    assert threads and threading.get_ident() not in threads
    assert_close(x.grad, 2 * output.detach())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_ctrl_c_ends_a_hung_backward_once_and_the_fleet_goes_on(local, leaf, checkpointed):
    trainer = os.getpid()

    def hang(gradient, output, x):
        time.sleep(0.25)
        os.kill(trainer, signal.SIGINT)
        time.sleep(600)

    x, layer = leaf(1, 3), local.layer(wave, grad=hang)
    output = checkpoint(layer, x, use_reentrant=True) if checkpointed else layer(x)
    with pytest.raises(KeyboardInterrupt):
        output.sum().backward()
    assert_same(local.layer(wave)(x), loop(wave, x), x)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_users_own_handler_of_ctrl_c_still_runs(local, leaf):
    trainer, heard, x = os.getpid(), [], leaf(1, 3)
    layer = local.layer(torch.clone, grad=lambda g, *_: os.kill(trainer, signal.SIGINT) or g)
    before = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    try:
        layer(x).sum().backward()
    finally:
        signal.signal(signal.SIGINT, before)
    assert heard == [signal.SIGINT] and x.grad.eq(1).all()


def test_submit_does_not_wait_and_later_writes_change_nothing(accelerator, local, leaf):
    x, gain = leaf(5, 4), torch.tensor(2.0)
    criterion = local.loss(lambda x, gain: energy(gain * x))
    # The first use of a kernel, or of pinned memory, may wait for the device by itself.
    criterion.submit((x + 1).zero_(), gain=gain).result()
    accelerator.keep_busy(5)
    hidden, reached = x + 1, recorded()
    pending = criterion.submit(hidden, gain=gain)
    hidden.zero_(), gain.zero_()
    assert not reached.query() and not pending.done()
    accelerator.settle()
    assert_same(pending.result(), loop(energy, 2 * (x + 1)).mean(), x)


def test_call_is_cancelled_while_its_copy_is_under_way(accelerator, local):
    task, numbers = local.task(int), torch.arange(3, device=accelerator.device)
    accelerator.keep_busy(5)
    assert task.submit(numbers).cancel()
    accelerator.settle()
    assert task.submit(numbers).result() == [0, 1, 2]


ENDINGS = {
    "awaited": lambda fleet, x: fleet.layer(wave).submit(x).result().sum().backward(),
    "cancelled": lambda fleet, x: fleet.loss(energy).submit(x).cancel(),
    "never awaited": lambda fleet, x: fleet.loss(energy).submit(x),
    "imap left early": lambda fleet, x: next(fleet.imap(float, x.detach()[:, 0].repeat(20))),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_events_are_released_with_their_own_device_selected(accelerator, local, leaf, ending):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    with accelerator.counting() as counts, torch.accelerator.device_index(1):
        x = leaf(4, 3, device=f"{accelerator.device.type}:1")
        for _ in range(10):
            accelerator.keep_busy(0.005)
            ENDINGS[ending](local, x)
        assert_close(local.loss(energy)(x), loop(energy, x).mean())
    assert counts.strays == 0


def test_an_event_released_on_another_thread_is_counted_as_a_stray(accelerator):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    with accelerator.counting() as counts, torch.accelerator.device_index(1):
        events = [recorded()]
        (thread := threading.Thread(target=events.clear)).start()
        thread.join()
    assert counts.strays == 1


@pytest.mark.parametrize(("is_sorted", "waits"), [(True, 0), (False, 1)])
def test_submit_of_packed_sequences_waits_only_for_their_order(
    accelerator, local, leaf, is_sorted, waits
):
    sequences = [leaf(length, 2) for length in ((3, 2, 1) if is_sorted else (2, 1, 3))]
    packed = pack_sequence(sequences, enforce_sorted=is_sorted)
    with accelerator.counting() as counts:
        accelerator.keep_busy()
        pending = local.loss(energy, reduction="none").submit(packed)
    assert counts.waits == waits
    assert_same(pending.result(), loop(energy, sequences), sequences)


@pytest.mark.filterwarnings("ignore:skipped 1 of 3")
def test_backward_with_a_skipped_sample_does_not_wait(accelerator, local):
    x = torch.tensor([1.0, 0.0, 2.0], device=accelerator.device, requires_grad=True)
    criterion = local.loss(lambda x: x * (1 / x.item()), reduction="none", on_error="skip")
    loss = criterion(x).nansum()
    with accelerator.counting() as counts:
        loss.backward()
    assert (counts.waits, x.grad.tolist()) == (0, [1, 0, 0.5])


def test_shared_constant_is_complete_before_it_is_used(accelerator, fleet):
    table = torch.arange(3.0, device=accelerator.device)
    accelerator.keep_busy()
    assert fleet.map(lambda at, t: float(t[at]), [2, 1], t=fleet.share(table)) == [2, 1]


@pytest.mark.filterwarnings("ignore:fn changed shared buffers")
def test_changed_buffers_return_to_the_device(local, device, leaf):
    ours, theirs = (nn.BatchNorm1d(4).double().to(device) for _ in range(2))
    local.layer(ours)(x := leaf(3, 5, 4))
    theirs(x[0])
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore:fn changed shared buffers")
def test_changed_buffers_share_one_copy_for_each_dtype(accelerator, local, leaf):
    model = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(5))).double().to(accelerator.device)
    x = leaf(3, 5, 4)
    with accelerator.counting() as counts:
        local.layer(model)(x)
    assert traffic(counts) == (2, 3)


def test_skipped_sample_has_a_zero_gradient(fleet, device):
    x = torch.tensor([1.0, 0.0, 2.0], device=device, requires_grad=True)
    criterion = fleet.loss(lambda x: x * (1 / x.item()) ** 2, reduction="none", on_error="skip")
    with pytest.warns(UserWarning, match="skipped 1 of 3"):
        criterion(x).square().nansum().backward()
    assert x.grad.tolist() == [2, 0, 0.25]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_small_gradients(fleet, device, dtype):
    ours, x = nn.Linear(4, 4).to(device), torch.randn(5, 4, device=device)
    theirs, scale = copy.deepcopy(ours), 2.0**16
    with torch.autocast(device.type, dtype):
        hidden = fleet.layer(torch.tanh)(ours(x))
        loss = fleet.loss(lambda x: 1e-8 * energy(x))(hidden)
        reference = theirs(x).float().tanh().to(dtype)
    expected = 1e-8 * loop(energy, reference.float()).mean()
    assert (hidden.dtype, loss.dtype) == (dtype, torch.float32)
    (scale * (loss + expected)).backward()
    assert ours.weight.grad.any()
    assert_close(ours.weight.grad, theirs.weight.grad, rtol=0.05, atol=2e-5)


def test_overflow_reaches_the_scaler(fleet, device):
    weight = nn.Parameter(torch.ones(3, 2, device=device))
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler(device.type, 2.0**20)
    scaler.scale(fleet.loss(torch.sum)(weight.half())).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**19
    assert weight.eq(1).all()


def test_default_device_does_not_reach_fn(fleet, device, leaf):
    x = leaf(3, 4)
    with device:
        found = fleet.loss(lambda x: energy(x + torch.ones(4)))(fleet.layer(wave)(x))
        assert_same(found, loop(energy, loop(wave, x) + 1).mean(), x)


def test_device_without_float64_gets_results_in_float32(accelerator, fleet, leaf):
    x, gain = leaf(3, 4, dtype=torch.float32), leaf(device="cpu")
    doubled = fleet.layer(lambda x: x @ (2 * np.eye(4)), numpy=True, grad=lambda g, *_: 2 * g)
    expected = loop(energy, 2 * x * gain.float()).mean()
    with accelerator.without_float64():
        criterion = fleet.loss(lambda _, x: energy(gain * x.double()))
        assert_same(criterion(np.zeros(3), doubled(x)), expected, x)
        assert criterion(np.zeros(0), x[:0].detach()).isnan()
        criterion(np.zeros(3), doubled(x)).backward()
    assert_close((gain.grad,), torch.autograd.grad(expected, gain), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_call_during_graph_capture_is_refused(accelerator, local, leaf):
    x, criterion = leaf(3, 4), local.loss(energy)
    with accelerator.capturing(), pytest.raises(lossfleet.FleetError, match="cannot capture"):
        criterion(x)
    assert_same(criterion(x), loop(energy, x).mean(), x)


def test_workers_see_no_gpu(local, leaf):
    found = local.map(lambda x: (x.device.type, torch.cuda.device_count()), leaf(1, 2))
    assert found == [("cpu", 0)]


@pytest.mark.parametrize("move", [lambda x: torch.ones(2, device="cuda"), lambda x: x.cuda()])
def test_fn_that_asks_for_a_gpu_is_told_what_to_use(local, move):
    with pytest.raises(lossfleet.SampleError, match=r"(?s)Workers see no GPU.*x\.device"):
        local.map(move, torch.ones(1, 2))


def test_fn_that_mixes_devices_in_the_trainer_is_told_the_same(inline, device, leaf):
    with pytest.raises(lossfleet.SampleError, match=r"x\.device"):
        inline.map(lambda x: x + torch.ones(2, device=device), leaf(1, 2))
