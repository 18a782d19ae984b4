"""Replayed samples give the plain loop's results, with every other option of a call."""

import dataclasses
import io
import time

import pytest
import torch
from plain import assert_same, leaf, loop
from tapes import BATCH, against_loop, batch, note_run, recurrence, replayed_in, runs, warm
from torch import nn
from torch.testing import assert_close

import lossfleet

pytestmark = pytest.mark.filterwarnings("error:.*cannot be compiled")


def rollout(x, target, model):
    for _ in range(3):
        x = x + model(x)
    return (x.sum() - target) ** 2


def test_a_shared_model_trains_as_in_the_loop(fleet):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).double()
    model.unused = nn.Parameter(torch.ones(1))
    criterion = fleet.loss(rollout, compile=True)

    def step():
        against_loop(criterion, rollout, *batch(), inputs=[*model.parameters()], model=model)
        for parameter in model.parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))

    warm(fleet, step)
    assert replayed_in(fleet, step) >= BATCH - 1


def test_a_layer_replays_in_both_directions(fleet, caplog):
    def smooth(x, decay):
        note_run()
        states = [x[0]]
        for step in x[1:]:
            states.append(torch.tanh(decay * states[-1] + step))
        return {"all": torch.stack(states), "sign": x[0] > 0, "last": states[-1], "steps": len(x)}

    layer = fleet.layer(smooth, compile=True)

    def step():
        x, decay = leaf(BATCH, 4), leaf()
        plain = [smooth(each, decay) for each in x]
        plain = {
            key: torch.stack([torch.as_tensor(each[key]) for each in plain]) for key in plain[0]
        }
        return runs(caplog, lambda: assert_same(layer(x, decay=decay), plain, [x, decay]))

    assert step() == BATCH
    assert any(step() == 0 for _ in range(30))


def test_second_derivatives_run_as_they_are(inline):
    layer = inline.layer(lambda x: x.cumsum(0).sin() * x, compile=True)
    warm(inline, lambda: layer(leaf(BATCH, 2)).sum().backward())
    assert torch.autograd.gradgradcheck(layer, [leaf(2, 2)])


def test_no_reduction_weighs_each_sample_of_a_shared_gradient(inline, caplog):
    def fn(x, target, gain):
        note_run()
        return recurrence(x, target, gain)

    criterion = inline.loss(fn, reduction="none", compile=True)
    for _ in range(4):
        (x, target), gain = batch(), leaf()
        plain = loop(fn, x, target, gain=gain)
        caplog.clear()
        assert_same(criterion(x, target, gain=gain), plain, [x, gain])
    assert caplog.messages.count("ran") <= 2


def test_each_length_of_a_ragged_batch_gets_a_tape(fleet):
    criterion = fleet.loss(recurrence, compile=True)

    def step():
        sequences = [leaf(2 + index % 3) for index in range(BATCH)]
        against_loop(criterion, recurrence, sequences, batch()[1])

    warm(fleet, step)


@dataclasses.dataclass
class Episode:
    states: torch.Tensor
    weights: object
    power: int


def test_the_python_values_and_arrays_of_a_sample_are_never_another_samples(inline):
    def fn(x, episode, offsets):
        scaled = episode.states * torch.from_numpy(episode.weights) + x + float(offsets[0])
        return (scaled**episode.power).sum()

    criterion = inline.loss(fn, compile=True)

    def step(power=2, weight=1.0, offset=0.0):
        weights = torch.full((4,), weight).numpy()
        episodes = [Episode(torch.rand(4), weights, power) for _ in range(BATCH)]
        against_loop(criterion, fn, batch()[0], episodes, torch.full((BATCH, 1), offset).numpy())

    warm(inline, step)
    for change in {"power": 3}, {"weight": 2.0}, {"offset": 1.0}:
        assert replayed_in(inline, lambda: step(**change)) == 0  # noqa: B023
    assert replayed_in(inline, step) >= BATCH - 1


def test_each_sample_may_have_a_module_of_its_own(inline):
    def fn(x, model):
        return model(x).tanh().sum()

    models = [nn.Linear(4, 2).double() for _ in range(BATCH)]
    weights, criterion = [model.weight for model in models], inline.loss(fn, compile=True)
    warm(inline, lambda: against_loop(criterion, fn, batch()[0], models, inputs=weights))


def test_aux_has_each_samples_own_tensors(inline):
    def fn(x, target):
        return recurrence(x, target), {"peak": x.max(), "at": x.argmax(), "steps": len(x)}

    criterion = inline.loss(fn, has_aux=True, compile=True)

    def step():
        x, target = batch()
        value, aux = criterion(x, target)
        assert_same(value, loop(recurrence, x, target).mean(), [x])
        assert_close(aux["peak"], x.amax(1))
        assert aux["at"].tolist() == x.argmax(1).tolist()
        assert aux["steps"].tolist() == [4] * BATCH

    warm(inline, step)


def test_a_replay_draws_what_the_sample_would(inline):
    def noisy(x, target):
        return recurrence(nn.functional.dropout(x, 0.5) + torch.randn(4), target)

    compiled = inline.loss(noisy, reduction="none", compile=True)
    plain, (x, target) = inline.loss(noisy, reduction="none"), batch()
    warm(inline, lambda: compiled(x, target))
    results = []
    for criterion in compiled, plain:
        torch.manual_seed(1)
        results.append(criterion(x, target))
    assert_same(*results, [x])


def test_constants_from_share_are_inputs(inline):
    def fn(x, target, table):
        return recurrence(x + table["shift"][x.argmax()], target)

    table = {"shift": torch.rand(4, dtype=torch.float64)}
    handle, criterion = inline.share(table), inline.loss(fn, compile=True)

    def step():
        x, target = batch()
        assert_same(
            criterion(x, target, table=handle), loop(fn, x, target, table=table).mean(), [x]
        )

    warm(inline, step)
    table = {"shift": torch.rand(4, dtype=torch.float64)}
    handle = inline.share(table)
    step()


def test_failures_name_their_samples_and_are_skipped(local):
    def fn(x, label):
        return (x[label].log() * x).sum()

    def inputs():
        return (leaf(BATCH, 3).detach().abs() + 1).requires_grad_(), torch.randint(3, (BATCH,))

    raising = local.loss(fn, check_finite=True, compile=True)
    warm(local, lambda: raising(*inputs()))
    x, labels = inputs()
    labels[3], x.data[7] = 5, -1.0
    with pytest.raises(lossfleet.SampleError, match="out of bounds") as caught:
        raising(x, labels)
    assert caught.value.index == 3
    skipping = local.loss(fn, check_finite=True, on_error="skip", compile=True)
    with pytest.warns(UserWarning, match=r"skipped 2 of 24 samples \(3, 7\)"):
        value = skipping(x, labels)
    kept = [index for index in range(BATCH) if index not in (3, 7)]
    assert_same(value, loop(fn, x[kept], labels[kept]).mean(), [x])


def test_a_recording_may_outlast_the_timeout_and_a_sample_may_not(local):
    def fn(x, target):
        # Only a recording runs under a dispatch mode.
        if torch._C._len_torch_dispatch_stack():
            time.sleep(1.5)
        while target > 1:
            time.sleep(0.1)
        return recurrence(x, target)

    criterion, (x, target) = local.loss(fn, timeout=1, compile=True), batch()
    warm(local, lambda: criterion(x, target))
    target[5] = 2
    with pytest.raises(lossfleet.SampleTimeoutError) as caught:
        criterion(x, target)
    assert caught.value.index == 5


def test_a_saved_loss_keeps_the_option(inline):
    file = io.BytesIO()
    torch.save(inline.loss(recurrence, compile=True), file)
    file.seek(0)
    criterion = torch.load(file, weights_only=False)
    inline.attach(criterion)
    warm(inline, lambda: against_loop(criterion, recurrence, *batch()))


@pytest.mark.parametrize("builder", ["loss", "layer"])
def test_options_that_cannot_be_compiled_are_refused(inline, builder):
    build = getattr(inline, builder)
    with pytest.raises(ValueError, match="cannot be used together"):
        build(recurrence, compile=True, vectorize=True)
    with pytest.raises(ValueError, match='compile=True needs grad="autograd"'):
        build(recurrence, compile=True, grad=lossfleet.SPSA())


@pytest.mark.filterwarnings("error:.*differs from")
def test_an_audit_finds_no_fault_with_replays(inline):
    criterion, gain = inline.loss(recurrence, compile=True, audit=True), leaf()
    for _ in range(8):
        replayed = replayed_in(inline, lambda: criterion(*batch(steps=6), gain=gain).backward())
    assert replayed >= BATCH - 1


def test_half_precision_and_no_grad_have_tapes_of_their_own(inline):
    def fn(x):
        return x.cumsum(0).tanh() * (2 if torch.is_grad_enabled() else 1)

    layer, x = inline.layer(fn, compile=True), torch.randn(BATCH, 3).bfloat16()

    def step():
        assert_close(layer(x), loop(fn, x.float()).bfloat16())

    warm(inline, step)
    with torch.no_grad():
        warm(inline, step)
