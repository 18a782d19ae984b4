"""Results without gradients, handles, and calls that overlap."""

import collections
import os
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from plain import assert_same, leaf
from torch.testing import assert_close

import lossfleet
from lossfleet import FleetError, SampleError

Match = collections.namedtuple("Match", "rows cost")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def when_opened(value, gate):
    eventually(gate.exists)
    return value


def test_plain_data_comes_back_in_sample_order(fleet):
    def fn(i, x):
        sparse = (x * i).to_sparse()
        return {
            (i, "k"): Match(np.arange(i), x.bfloat16() * i),
            "rest": [np.float32(i), sparse, 1j],
        }

    x = leaf(40, 3)
    found = fleet.map(fn, range(40), x)
    assert_close(found, [fn(i, x[i].detach()) for i in range(40)])
    assert type(found[3][3, "k"]) is Match and type(found[3]["rest"][0]) is np.float32


def test_every_keyword_of_map_goes_to_fn(local):
    shared = {"fn": 1, "timeout": None, "numpy": "n", "self": b"s"}
    assert local.map(lambda _, **given: given, [0], **shared) == [shared]


def test_results_do_not_alias_a_buffer_that_fn_reuses(fleet):
    scratch = fleet.per_worker(lambda: np.zeros(20_000))

    def fn(i, scratch):
        scratch[:] = i
        return scratch

    rounds = [fleet.map(fn, range(start, start + 9), scratch=scratch) for start in (0, 9, 18)]
    assert [array.mean() for found in rounds for array in found] == list(range(27))


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda _: [Path()], "PosixPath"),
        (lambda _: {1}, "set"),
        (lambda _: np.array([None]), "object"),
    ],
)
def test_a_result_that_is_not_plain_data_names_its_type(fleet, fn, name):
    with pytest.raises(SampleError, match=f"{name}, which is not plain data"):
        fleet.map(fn, [0])


def test_a_task_may_use_autograd_inside(fleet):
    def slope(x):
        (weight * x).sum().backward()
        return weight.grad

    weight, x = leaf(3), leaf(8, 3)
    assert_close(torch.stack(fleet.map(slope, x)), x)
    assert weight.grad is None


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_a_shared_constant_is_sent_once_and_never_read_again(request, kind):
    fleet, table = request.getfixturevalue(kind), np.arange(500_000.0)
    before, handle = fleet.stats()["bytes_sent"], fleet.share({"table": table})
    table[:] = 0
    for fn in (lambda i, data: data["table"][i], lambda i, data: data["table"][i].item()):
        assert fleet.map(fn, range(20), data=handle) == list(range(20))
    assert table.nbytes < fleet.stats()["bytes_sent"] - before < 1.1 * table.nbytes


def test_handles_refuse_trainable_tensors(local):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="requires grad"):
        local.share({"model": model})
    with pytest.raises(ValueError, match="requires grad"):
        local.per_worker(lambda: model)


class Licence:
    def __init__(self, folder):
        self.file = folder / os.urandom(8).hex()
        self.file.touch()

    def close(self):
        self.file.unlink()


def holder(_, licence):
    return os.getpid(), licence.file.name


def test_per_worker_builds_once_and_closes_when_dropped(fleet, tmp_path):
    handle = fleet.per_worker(lambda: Licence(tmp_path))
    seen = {each for _ in range(4) for each in fleet.map(holder, range(8), licence=handle)}
    assert len(seen) == len({pid for pid, _ in seen}) == len(os.listdir(tmp_path))
    del handle
    assert eventually(lambda: not os.listdir(tmp_path))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_closing_the_fleet_closes_per_worker_objects(tmp_path, workers):
    with lossfleet.Fleet(workers) as fleet:
        handle = fleet.per_worker(lambda: Licence(tmp_path))
        fleet.map(holder, range(8), licence=handle)
        assert os.listdir(tmp_path)
    assert not os.listdir(tmp_path)
    fleet.close()
    with pytest.raises(FleetError, match="closed"):
        fleet.map(abs, [1])


def test_handles_work_inside_closures_and_other_handles(fleet):
    numbers = fleet.share([1, 2, 3])
    total = fleet.per_worker(lambda: sum(numbers))
    assert fleet.map(lambda i: numbers[i] + total, range(3)) == [7, 8, 9]


def test_a_failing_factory_gives_its_traceback(fleet):
    with pytest.raises(SampleError, match=r"(?s)ZeroDivisionError.*<lambda>"):
        fleet.map(lambda _, solver: 0, range(4), solver=fleet.per_worker(lambda: 1 / 0))


def test_a_foreign_or_closed_handle_says_so(local, inline):
    with pytest.raises(ValueError, match=r"keyword 'k'.*another fleet"):
        local.map(lambda _, k: k, [0], k=inline.share(1))
    handle = local.share(1)
    handle.close()
    with pytest.raises(ValueError, match="has been closed"):
        local.map(lambda _, k: k, [0], k=handle)


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_calls_finish_in_any_order_without_being_asked(request, kind, tmp_path):
    fleet = request.getfixturevalue(kind)
    slow = fleet.task(when_opened).submit(["slow"], gate=tmp_path / "gate")
    quick = fleet.task(abs).submit(range(-30, 0))
    assert eventually(quick.done) and not slow.done()
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    (tmp_path / "gate").touch()
    assert slow.result() == ["slow"] and slow.result() is slow.result()
    assert not slow.cancel()


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_a_cancelled_call_raises_and_frees_its_workers(request, kind, tmp_path):
    fleet = request.getfixturevalue(kind)
    pending = fleet.task(when_opened).submit(range(50), gate=tmp_path / "gate")
    assert pending.cancel() and pending.done() and pending.cancel()
    with pytest.raises(CancelledError):
        pending.result()
    assert fleet.task(abs).submit([-1, -2]).result(20) == [1, 2]


@pytest.mark.parametrize("width", [3, 30_000])
@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_changing_an_input_after_submit_changes_nothing(fleet, kind, width):
    raw, weight, notes = leaf(6, width), leaf(width), [[1.0] for _ in range(6)]
    x, scale = raw * 2, weight * 1
    call = getattr(fleet, kind)(lambda x, note, scale: (x * scale).sin().sum() * sum(note))
    pending = call.submit(x, notes, scale=scale)
    x.mul_(5), scale.zero_(), notes[-1].append(7.0)
    with torch.no_grad():
        ours = pending.result()
    assert_same(ours.mean(), (raw * 2 * weight).sin().sum(1).mean(), [raw, weight])


def test_the_grad_mode_is_fixed_at_submit(fleet):
    with torch.no_grad():
        pending = fleet.loss(torch.sum).submit(leaf(2, 3))
    assert not pending.result().requires_grad


def test_threads_share_one_fleet(fleet):
    layer = fleet.layer(lambda x, gain: (gain * x).sin())

    def train(step):
        x, gain = leaf(5 + step, 3), leaf()
        assert_same(layer(x, gain=gain), (gain * x).sin(), [x, gain])
        return step

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(24))) == list(range(24))
