"""The ways in which shared memory could make a result wrong in silence."""

import signal
import time
import warnings

import numpy as np
import pytest
import torch
from mishaps import kill_workers, once, sigkill, supervisor_of, until
from plain import assert_same, leaf, loop
from torch.testing import assert_close

import lossfleet

WIDTH = 3000  # so that rows, weights and sums all lie in shared memory


@pytest.fixture(params=["local", "remote"])
def processes(request):
    return request.getfixturevalue(request.param)


def runs_of(path):
    return np.bincount(list(map(int, path.read_text().split()))).tolist()


def note(path, index):
    with open(path, "a") as file:
        print(int(index), file=file)


def test_samples_in_a_dead_workers_sum_run_again_and_use_no_retry(processes, tmp_path):
    log = tmp_path / "log"

    def fn(x, index, weight):
        note(log, index)
        time.sleep(0.002)
        # Each of these dies twice, which is all that its retries allow.
        if index in (20, 21, 30) and runs_of(log)[index] < 3:
            sigkill()
        return (x * weight).sin().sum()

    x, weight = leaf(32, WIDTH), leaf(WIDTH)
    found = processes.loss(fn, reduction="sum")(x, range(32), weight=weight)
    assert_same(found, (x * weight).sin().sum(), [x, weight])
    assert max(runs_of(log)[:20]) > 1


def test_without_shared_gradients_finished_groups_survive_their_worker(processes, tmp_path):
    log, die = tmp_path / "log", once(tmp_path / "died", sigkill)

    def fn(x, index):
        note(log, index)
        time.sleep(0.6 if index < 2 else 0)
        return (die() if index == 3 else None) or x.sin().sum()

    x = leaf(4, WIDTH)
    assert_same(processes.loss(fn, reduction="sum")(x, range(4)), x.sin().sum(), [x])
    assert runs_of(log)[:2] == [1, 1]


def test_after_a_death_in_loading_one_worker_at_a_time_tries(processes, tmp_path):
    def factory():
        began = time.monotonic()
        time.sleep(0.1)
        with open(tmp_path / "log", "a") as file:
            print(began, time.monotonic(), file=file, flush=True)
        sigkill()

    with pytest.raises(lossfleet.WorkerCrashError, match=r"3 times.* while it loaded"):
        processes.map(lambda n, state: n, range(50), state=processes.per_worker(factory))
    *_, before, last = np.loadtxt(tmp_path / "log")
    assert before[1] < last[0]


@pytest.mark.filterwarnings("ignore:fn (wrote into|changed shared)")
def test_writes_into_constants_buffers_and_inputs_reach_no_other_sample(fleet):
    def fn(x, table, counts):
        found = [float(each.sum()) for each in (x, table, counts)]
        for each in (x, table, counts.numpy()):
            each += 1
        return found

    table, x = fleet.share(np.zeros(WIDTH)), torch.zeros(9, WIDTH)
    for _ in range(3):
        assert fleet.map(fn, x, table=table, counts=torch.zeros(WIDTH)) == [[0, 0, 0]] * 9
    assert not x.any()


def test_a_retry_gets_the_input_as_it_was_submitted(processes, tmp_path):
    die = once(tmp_path / "died", sigkill)
    fn = processes.task(lambda x: (x.add_(1), die(), float(x.sum()))[2])
    assert fn(torch.zeros(3, WIDTH)) == [WIDTH] * 3


def test_calls_in_flight_keep_their_own_weights_globals_and_settings(fleet, monkeypatch):
    def fn(x, model):
        time.sleep(0.003)
        return model(x).sum() * SCALE + torch.ones(()).element_size()

    model, x, calls = torch.nn.Linear(WIDTH, 2).double(), leaf(7, WIDTH), []
    layer = fleet.layer(fn)
    for step in range(4):
        monkeypatch.setitem(globals(), "SCALE", step + 1.0)
        model.weight.data += 1
        torch.set_default_dtype([torch.float32, torch.float64][step % 2])
        try:
            expected = loop(fn, x, model=model)
            gradients = torch.autograd.grad(expected.sum(), [x, model.weight])
            calls.append((layer.submit(x, model=model), expected, gradients))
        finally:
            torch.set_default_dtype(torch.float32)
    outputs = [pending.result() for pending, *_ in calls]
    for output, (_, expected, gradients) in zip(outputs, calls, strict=True):
        assert_close(output, expected)
        assert_close(torch.autograd.grad(output.sum(), [x, model.weight]), gradients)


SCALE = 1.0


def test_a_failure_does_not_wait_for_a_sample_that_still_runs(processes, tmp_path):
    def fn(index):
        if index:
            until((tmp_path / "began").exists)
            raise ValueError("infeasible")
        (tmp_path / "began").touch()
        time.sleep(3600)

    with pytest.raises(lossfleet.SampleError, match=r"sample 1 .*infeasible"):
        processes.task(fn).submit(range(2)).result(60)


@pytest.mark.parametrize("ending", ["cancelled", "its node is lost"])
def test_a_worker_that_outlasts_its_call_writes_into_no_other(local, tmp_path, ending):
    """Its sample goes on once later calls have got their results."""
    held, go = tmp_path / "held", tmp_path / "go"
    hold = once(held, lambda: (signal.signal(signal.SIGHUP, signal.SIG_IGN), until(go.exists)))

    def fn(x, weight):
        hold()
        return (x * weight).square().sum()

    criterion, node = local.loss(fn), supervisor_of(local).parent()
    x, other, weight = leaf(1, WIDTH), leaf(1, WIDTH), leaf(WIDTH)
    pending = criterion.submit(other, weight=weight)
    until(held.exists)
    if ending == "cancelled":
        pending.cancel()
    else:
        node.kill()
        pending.result()
    del pending
    losses = [criterion(x, weight=weight) for _ in range(8)]
    go.touch()
    time.sleep(0.2)
    kill_workers(supervisor_of(local))
    for loss in losses:
        assert_same(loss, (x * weight).square().sum(), [x, weight])


def test_results_of_any_size_follow_those_of_any_other(fleet):
    layer = fleet.layer(lambda x, times: x.repeat(int(times)), stack=False)
    task = fleet.task(lambda x, times: x.repeat(int(times)))
    x = leaf(5, 50)
    for times in (
        [1] * 5,
        [1] * 5,
        [1, 900, 1, 0, 3],
        [900] * 5,
        [900] * 5,
        [2] * 5,
        [0, 1] + [2] * 3,
    ):
        expected = [row.repeat(count) for row, count in zip(x, times, strict=True)]
        assert_same(layer(x, times), expected, [x])
        assert_close(task(x, times), expected)


def test_what_no_sample_wrote_is_zero_and_not_the_last_calls(fleet):
    def fn(x, mode, weight):
        return [lambda: (x * weight).sum(), weight.sum, x.sum, lambda: 1 / 0][mode]()

    criterion = fleet.loss(fn, reduction="sum", on_error="skip")
    x, weight = leaf(4, WIDTH), leaf(WIDTH)
    for modes in ([0] * 4, [0] * 4, [1, 0, 3, 1], [2, 3, 2, 2], [1] * 4):
        with warnings.catch_warnings(action="ignore"):
            found = criterion(x, modes, weight=weight)
        expected = sum(
            fn(row, mode, weight) for row, mode in zip(x, modes, strict=True) if mode < 3
        )
        assert_same(found, expected, [x, weight])


@pytest.mark.parametrize("count", [1, 17, 300])
def test_deterministic_sums_do_not_depend_on_timing(local, remote, inline, count):
    def fn(x, weight):
        time.sleep(np.random.default_rng().exponential(0.0003))
        return (x * weight).sin().sum()

    x, weight = torch.randn(count, 50), leaf(50, dtype=torch.float32)
    torch._C._set_deterministic_algorithms(True)
    try:
        losses = [each.loss(fn)(x, weight=weight) for each in 2 * [local, remote, inline]]
    finally:
        torch._C._set_deterministic_algorithms(False)
    first, *others = (torch.autograd.grad(loss, weight)[0] for loss in losses)
    assert all(torch.equal(first, other) for other in others)
