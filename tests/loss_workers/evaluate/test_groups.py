"""Samples that are known to be cheap run in large groups. Every promise holds there too."""

import time
import warnings
from concurrent.futures import CancelledError

import pytest
import torch
from mishaps import kill_workers, once, segfault, sigkill, supervisor_of, until
from plain import assert_same, leaf, loop

import lossfleet

COUNT, VICTIM = 40, 23


def warmed(fleet, fn, *batch, **options):
    criterion = fleet.loss(fn, reduction="none", **options)
    for _ in range(3):
        criterion(*batch)
    return criterion


def harmless():
    return torch.rand(COUNT, 5, dtype=torch.float64).requires_grad_()


def marked():
    x = harmless()
    x.data[VICTIM] = -1
    return x


def striking(action):
    def fn(x):
        if x[0] < 0:
            action()
        return x.sin().sum()

    return fn


UNHARMED = striking(int)


@pytest.mark.parametrize("count", [1, 2, 3, COUNT])
@pytest.mark.parametrize("width", [5, 40_000])
def test_rows_that_no_value_depends_on_get_zeros_in_reused_memory(local, count, width):
    def fn(x, y, unused, choice):
        return x.square().sum() if choice else (x.detach() * y).sum()

    x, y, unused = (leaf(count, width) for _ in range(3))
    criterion = warmed(local, fn, x, y, unused, torch.ones(count, dtype=torch.bool))
    for choice in (torch.arange(count) % 3 == 0, torch.arange(count) > count // 2):
        batch = x, y, unused, choice
        assert_same(criterion(*batch), loop(fn, *batch), [x, y, unused])


def test_each_sample_runs_once_and_is_counted_once(local, tmp_path):
    path = str(tmp_path / "log")

    def fn(x):
        with open(path, "a") as log:
            print(int(x), file=log)
        return x * 2

    x = torch.arange(500.0, requires_grad=True)
    criterion = warmed(local, fn, x)
    (tmp_path / "log").unlink()
    before = local.stats()["samples"]
    assert_same(criterion(x), x * 2, [x])
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(500))
    assert local.stats()["samples"] - before == 500


def test_calls_in_flight_together_keep_their_own_results(local):
    criterion, xs = warmed(local, UNHARMED, harmless()), [harmless() for _ in range(8)]
    for x, pending in reversed([(x, criterion.submit(x)) for x in xs]):
        assert_same(pending.result(), loop(UNHARMED, x), [x])


def test_warning_arrives_once(local):
    criterion = warmed(local, striking(lambda: warnings.warn("steep", stacklevel=1)), harmless())
    with pytest.warns(UserWarning, match="steep") as caught:
        criterion(-harmless())
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("action", "error", "cause"),
    [
        (lambda: 1 / 0, lossfleet.SampleError, "ZeroDivisionError"),
        (segfault, lossfleet.WorkerCrashError, "3 times.*SIGSEGV"),
    ],
)
def test_lasting_fault_names_its_sample(local, action, error, cause):
    criterion, x = warmed(local, striking(action), harmless()), harmless()
    with pytest.raises(error, match=f"sample {VICTIM} .*{cause}"):
        criterion(marked())
    assert_same(criterion(x), loop(UNHARMED, x), [x])


def test_one_death_leaves_values_and_gradients_unchanged(local, tmp_path):
    criterion, x = warmed(local, striking(once(tmp_path / "died", sigkill)), harmless()), marked()
    assert_same(criterion(x), loop(UNHARMED, x), [x])
    assert (tmp_path / "died").exists()


def test_idle_deaths_leave_values_and_gradients_unchanged(local):
    criterion, x = warmed(local, UNHARMED, harmless()), harmless()
    kill_workers(supervisor_of(local))
    assert_same(criterion(x), loop(UNHARMED, x), [x])


@pytest.mark.slow
def test_without_retries_one_death_is_an_error(tmp_path):
    with lossfleet.Fleet(2, retries=0) as fleet:
        fn = striking(once(tmp_path / "died", sigkill))
        criterion = warmed(fleet, fn, torch.rand(COUNT, 5))
        with pytest.raises(lossfleet.WorkerCrashError, match=f"sample {VICTIM} .*once"):
            criterion(marked())


def test_cancelled_call_does_not_hold_up_the_next(local, tmp_path):
    path = str(tmp_path / "began")
    fn = striking(lambda: (open(path, "w").close(), time.sleep(3600)))
    criterion, x = warmed(local, fn, harmless()), harmless()
    pending = criterion.submit(-harmless())
    until((tmp_path / "began").exists)
    pending.cancel()
    with pytest.raises(CancelledError):
        pending.result()
    assert_same(criterion(x), loop(UNHARMED, x), [x])
