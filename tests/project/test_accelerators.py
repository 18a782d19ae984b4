"""The simulated device behaves as a GPU does, in the ways that the tests of devices rely on."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def pinned(size, dtype=torch.float32):
    return torch.zeros(size, dtype=dtype, pin_memory=True)


def recorded():
    return torch.accelerator.current_stream().record_event()


def test_a_model_trains_as_on_the_cpu_with_backward_on_another_thread(accelerator):
    here = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
    there = copy.deepcopy(copy.deepcopy(here).to(accelerator.device))
    x, threads = torch.randn(5, 3), []
    there[0].weight.register_hook(lambda _: threads.append(threading.get_ident()))
    for model, inputs in (here, x), (there, x.to(accelerator.device)):
        checkpoint(model, inputs, use_reentrant=False).cumsum(1)[1:].square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert torch.accelerator.current_accelerator().type == there[0].weight.device.type
    assert threads and threading.get_ident() not in threads
    torch.save(there.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert_close(saved, here.state_dict())


def test_autocast_and_the_gradient_scaler_work(accelerator):
    model, kind = nn.Linear(2, 2).to(accelerator.device), accelerator.device.type
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(kind, 2.0**20)
    with torch.autocast(kind, torch.float16):
        output = model(torch.ones(3, 2, device=accelerator.device)).relu() + model.bias.half()
    scaler.scale(output.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (output.dtype, scaler.get_scale()) == (torch.float16, 2.0**19)


def test_a_loss_on_a_busy_device_matches_the_loop(accelerator, local):
    x = torch.randn(4, 3, device=accelerator.device, requires_grad=True)
    accelerator.keep_busy()
    local.loss(lambda row: row.sin().sum(), reduction="sum")(x + 1).backward()
    assert_close(x.grad, (x + 1).cos())


def test_an_operator_refuses_tensors_of_two_devices(accelerator):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=accelerator.device) + torch.ones(2)


def test_a_copy_arrives_only_with_an_event_recorded_after_it(accelerator):
    x, host = torch.ones(3, device=accelerator.device), pinned(3)
    accelerator.keep_busy()
    early = recorded()
    accelerator.keep_busy(3)
    host.copy_(x, non_blocking=True)
    late = recorded()
    x.zero_()
    assert host.is_pinned() and not late.query()
    early.synchronize()
    assert host.tolist() == [0, 0, 0]
    late.synchronize()
    assert late.query() and host.tolist() == [1, 1, 1]


def test_a_stream_that_waits_sees_what_another_wrote(accelerator):
    x, side = torch.ones(3, device=accelerator.device), torch.Stream()
    accelerator.keep_busy()
    x += 1
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        assert (x * 2).tolist() == [4, 4, 4]


def test_a_stream_that_does_not_wait_reads_garbage(accelerator):
    x = torch.ones(3, device=accelerator.device)
    with accelerator.counting() as counts:
        accelerator.keep_busy()
        x += 1
        with torch.Stream():
            assert x.cpu().isnan().all()
    assert counts.races == 1


def test_changing_pinned_memory_that_is_being_sent_is_a_race(accelerator):
    host = pinned(3)
    with accelerator.counting() as counts:
        accelerator.keep_busy()
        host.to(accelerator.device, non_blocking=True)
        host += 1
        torch.accelerator.synchronize()
    assert counts.races == 1


def test_copies_and_waits_are_counted_but_operators_are_not(accelerator):
    with accelerator.counting() as counts:
        x = pinned(3).to(accelerator.device, non_blocking=True)
        y = torch.cat([x, x.sin()]).to("cpu", non_blocking=True)
    assert vars(counts) == {"copies_down": 1, "copies_up": 1, "waits": 0, "races": 0, "strays": 0}
    with accelerator.counting() as counts:
        y.to(accelerator.device).sum().item()
        recorded().synchronize()
    assert vars(counts) == {"copies_down": 1, "copies_up": 1, "waits": 3, "races": 0, "strays": 0}


def test_a_non_blocking_copy_loses_a_conjugate(accelerator):
    if accelerator.device.type == "cuda":
        pytest.skip("a fault of torch, which a later version may mend")
    z = torch.tensor([1 + 2j]).to(accelerator.device).conj()
    lazy, resolved = (pinned(1, z.dtype).copy_(each, True) for each in (z, z.resolve_conj()))
    assert (lazy.item(), resolved.item(), z.item()) == (1 + 2j, 1 - 2j, 1 - 2j)


def test_float64_can_be_taken_away(accelerator):
    x = torch.ones(2, dtype=torch.float64)
    with accelerator.without_float64(), pytest.raises(TypeError, match="float64"):
        x.to(accelerator.device)
    assert x.to(accelerator.device).sum().item() == 2


@pytest.mark.skipif(not hasattr(torch.Stream, "is_capturing"), reason="needs a newer torch")
def test_a_stream_says_when_it_is_capturing(accelerator):
    with accelerator.capturing():
        assert torch.accelerator.current_stream().is_capturing()
        torch.ones(1, device=accelerator.device)
    assert not torch.accelerator.current_stream().is_capturing()


def test_a_gradient_returns_to_the_second_device(accelerator):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    x = torch.ones(3, device=f"{accelerator.device.type}:1", requires_grad=True)
    accelerator.keep_busy()
    (3 * x.to(accelerator.device)).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == (x.device, [3, 3, 3])
