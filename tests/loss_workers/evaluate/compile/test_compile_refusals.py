"""What can have no tape runs as it is, and one warning says why."""

import functools
import multiprocessing
import os
import re
import time
import warnings
from multiprocessing import shared_memory

import numpy as np
import pytest
import scripts
import torch
from plain import assert_same, loop
from tapes import BATCH, against_loop, batch, note_run, recurrence, replayed_in, runs, warm

import lossfleet
from lossfleet.loss_workers.evaluate.compile import recording
from lossfleet.loss_workers.tape import Replayer


def only_warning(fleet, step, steps=8):
    """The text of the one warning in that many steps, of which none may replay a sample."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert sum(replayed_in(fleet, step) for _ in range(steps)) == 0
    [text] = [str(each.message) for each in caught if "compiled" in str(each.message)]
    return text


def reads_memory(x, target):
    return recurrence(x, target) * float(x.detach().numpy().std())


def test_the_warning_names_the_line_and_trying_stops(fleet):
    criterion = fleet.loss(reads_memory, compile=True)
    fleet.summary()
    text = only_warning(fleet, lambda: against_loop(criterion, reads_memory, *batch()))
    line = reads_memory.__code__.co_firstlineno + 1
    assert re.search(rf"reads_memory cannot be compiled.*\.numpy\(\).*py, line {line}\)", text)
    assert all(not each.plans[0].request.compile for each in criterion.history.requests.values())
    summary = fleet.summary()
    assert re.search(r"0 samples replayed.*can have no tape.*\.numpy\(\)", summary)
    assert "compile=True" not in summary
    assert "'lossfleet." not in summary, "the advice on preloading names a private module"


def test_a_number_taken_from_each_sample_ends_the_recordings(inline):
    def fn(x, target):
        return recurrence(x, target.item())

    criterion = inline.loss(fn, compile=True)
    text = only_warning(inline, lambda: against_loop(criterion, fn, *batch()), steps=10)
    assert f"line {fn.__code__.co_firstlineno + 1}), with too many different outcomes" in text


def test_a_keyword_that_changes_at_every_step_is_named(inline):
    criterion, gains = inline.loss(recurrence, compile=True), iter(np.linspace(0, 1, 70).tolist())
    text = only_warning(inline, lambda: criterion(*batch(2), gain=next(gains)), steps=70)
    assert "keyword 'gain' changes at every call" in text


class Counting:
    calls = 0

    def __call__(self, x, target):
        self.calls += 1
        return recurrence(x, target)


def test_python_state_that_changes_is_named(inline):
    criterion = inline.loss(Counting(), compile=True)
    assert "Python state in each sample (calls)" in only_warning(
        inline, lambda: criterion(*batch())
    )


def test_a_buffer_that_changes_is_written_back(inline):
    def fn(x, target, norm):
        return recurrence(norm(x[:, None])[:, 0], target)

    norm, criterion = torch.nn.BatchNorm1d(1).double(), inline.loss(fn, compile=True)
    assert "writes into a shared" in only_warning(inline, lambda: criterion(*batch(), norm=norm))
    assert norm.num_batches_tracked == 8


@pytest.fixture
def state(request, inline):
    if request.param == "per_worker object":
        yield inline.per_worker(dict)
    elif request.param == "generator of its own":
        yield {"deep": [np.random.default_rng(0)]}
    elif request.param == "proxy":
        with multiprocessing.get_context("fork").Manager() as manager:
            yield manager.Value("d", 1.0)
    else:
        block = shared_memory.SharedMemory(create=True, size=8)
        yield block
        block.close()
        block.unlink()


@pytest.mark.parametrize(
    "state", ["per_worker object", "generator of its own", "proxy", "shared memory"], indirect=True
)
def test_state_that_does_not_travel_is_out_of_bounds(inline, state, request):
    criterion = inline.loss(lambda x, target, state: recurrence(x, target), compile=True)
    text = only_warning(inline, lambda: criterion(*batch(), state=state), steps=3)
    assert re.search(f"can reach .*{request.node.callspec.id}", text)


def test_a_tape_that_disagrees_is_dropped(inline, monkeypatch):
    def fn(x, target):
        # A package's globals do not travel, so no key has this one.
        return recurrence(x, target) * os.unseen_scale

    monkeypatch.setattr(os, "unseen_scale", 1.0, raising=False)
    criterion, samples = inline.loss(fn, compile=True), batch(500)

    @torch.no_grad()
    def evaluate(*samples):
        return criterion(*samples)

    warm(inline, lambda: criterion(*batch()))
    warm(inline, lambda: evaluate(*batch()))
    os.unseen_scale = 2.0
    with pytest.warns(UserWarning, match="a replay differed from a plain run in its value"):
        assert any(replayed_in(inline, lambda: criterion(*samples)) == 0 for _ in range(20))
    against_loop(criterion, fn, *batch())
    # The tape without gradients has not been compared, but is as wrong.
    torch.testing.assert_close(evaluate(*samples), loop(fn, *samples).mean().detach())
    # A loss that is built anew at every step must not take it up again.
    criterion = inline.loss(fn, compile=True)
    with pytest.warns(UserWarning, match="a replay differed"):
        torch.testing.assert_close(evaluate(*samples), loop(fn, *samples).mean().detach())


def test_a_number_that_is_cached_on_a_tensor_follows_it_after_a_frozen_phase(inline):
    def fn(x, target, gain):
        if not hasattr(gain, "largest"):
            gain.largest = float(gain.max())
        return recurrence(x, target, gain.largest) + gain.sum()

    def step(gain):
        x, target = batch(steps=60)
        plain = loop(recurrence, x, target, gain=float(gain.max())).mean() + gain.sum()
        assert_same(criterion(x, target, gain=gain), plain, [x])

    criterion = inline.loss(fn, compile=True)
    warm(inline, lambda: step(torch.tensor([0.5, 0.1])))
    # Other weights, with the same largest one, earn the tape its trust.
    warm(inline, lambda: step(torch.tensor([0.5, 0.2])))
    step(torch.tensor([0.9, 0.2]))


@functools.cache
def largest(gain):
    return float(gain.max())


def remembers_its_gain(x, target, gain):
    return recurrence(x, target, largest(gain))


def test_a_number_that_is_cached_from_each_steps_weights_is_never_stale(fleet):
    criterion = fleet.loss(remembers_its_gain, compile=True)
    with pytest.warns(UserWarning, match="a replay differed") as caught:
        for _ in range(12):
            x, target = batch()
            gain = torch.rand(3)
            plain = loop(recurrence, x, target, gain=float(gain.max())).mean()
            assert_same(criterion(x, target, gain=gain), plain, [x])
            if caught:
                break


@pytest.mark.parametrize(("calls_a_step", "reseeds"), [(1, True), (4, False)])
def test_a_cached_number_is_not_stale_after_reseeding_or_accumulating(calls_a_step, reseeds):
    # The samples are long, so that no routine comparison is due in these few calls.
    batches, gains = [batch(steps=60) for _ in range(8)], torch.rand(8, 3)
    with lossfleet.Fleet(0) as fleet, pytest.warns(UserWarning, match="a replay differed"):
        criterion = fleet.loss(remembers_its_gain, compile=True)
        for call, (x, target) in enumerate(batches):
            gain = gains[call // calls_a_step]
            if reseeds:
                torch.manual_seed(0)
            plain = loop(recurrence, x, target, gain=float(gain.max())).mean()
            assert_same(criterion(x, target, gain=gain), plain, [x])


def delayed(function, seconds):
    return lambda *arguments: time.sleep(seconds) or function(*arguments)


@pytest.mark.parametrize("stall_while_recording", [0, 0.3])
def test_a_slower_tape_is_dropped(monkeypatch, stall_while_recording):
    monkeypatch.setattr(Replayer, "run", delayed(Replayer.run, 0.1))
    monkeypatch.setattr(
        recording, "run_plainly", delayed(recording.run_plainly, stall_while_recording)
    )
    with lossfleet.Fleet(0) as fleet:
        criterion = fleet.loss(recurrence, compile=True)
        for _ in range(3):
            against_loop(criterion, recurrence, *batch())
        assert replayed_in(fleet, lambda: against_loop(criterion, recurrence, *batch())) == 0
        assert "ran faster without a tape" in fleet.summary()


def test_a_tape_that_fits_only_its_own_sample_is_never_trusted(inline):
    def fn(x, target):
        # What is read with torch's modes set aside becomes a constant of the tape.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            constant = float(target)
        return recurrence(x, constant)

    criterion = inline.loss(fn, compile=True)
    assert only_warning(inline, lambda: against_loop(criterion, fn, *batch()), steps=4)


def test_a_forward_keeps_its_graph_if_the_backward_can_have_no_tape(inline, caplog):
    def fn(x):
        note_run()
        y = x.cumsum(0).tanh()
        if y.requires_grad:
            y.register_hook(lambda gradient: torch.from_numpy(gradient.numpy()))
        return y

    layer, (x, _) = inline.layer(fn, compile=True), batch()
    with pytest.warns(UserWarning, match="the backward of .* cannot be compiled"):
        for _ in range(4):
            assert_same(layer(x), loop(fn, x), [x])
    output = layer(x)
    assert runs(caplog, lambda: output.sum().backward()) == 0
    with torch.no_grad():
        warm(inline, lambda: layer(x))


def test_deterministic_algorithms_give_the_plain_bits(inline):
    criterion, (x, target) = inline.loss(recurrence, reduction="none", compile=True), batch()
    warm(inline, lambda: criterion(x, target))

    def step():
        assert torch.equal(criterion(x, target), loop(recurrence, x, target))

    torch.use_deterministic_algorithms(True)
    try:
        assert "use_deterministic_algorithms" in only_warning(inline, step, steps=2)
    finally:
        torch.use_deterministic_algorithms(False)
    warm(inline, lambda: criterion(x, target))


@pytest.mark.filterwarnings("error:.*cannot be compiled")
def test_a_rare_branch_without_a_tape_does_not_stop_the_others(inline):
    def fn(x, target):
        return reads_memory(x, target) if target > 1 else recurrence(x, target)

    criterion, (x, target) = inline.loss(fn, compile=True), batch()
    # This is the 33rd sample to run, so it is the first to be recorded.
    target[32 - BATCH] = 2
    warm(inline, lambda: assert_same(criterion(x, target), loop(fn, x, target).mean(), [x]), 22)


@pytest.mark.slow
def test_without_numba_the_first_call_names_the_extra(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('No module named numba')")
    output = scripts.output(f"""
        import sys, torch, lossfleet
        sys.path.insert(0, {str(tmp_path)!r})
        with lossfleet.Fleet(1) as fleet:
            x = torch.ones(2, 3, requires_grad=True)
            try:
                fleet.loss(torch.sum, compile=True)(x)
            except lossfleet.FleetError as error:
                print("raised:", error)
            print(lossfleet.check(fleet.loss(torch.sum), x))
    """)
    assert re.search(r"raised: .*pip install 'lossfleet\[compile\]'", output, re.DOTALL)
    assert re.search(r"With compile=True, the samples cannot run: .*lossfleet\[compile\]", output)
