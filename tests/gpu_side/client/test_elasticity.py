"""Nodes that join, drain, die, freeze and come back in mid-call."""

import contextlib
import ctypes
import signal
import time

import psutil
import pytest
import torch
from cluster import hold, named, report, where
from mishaps import running, until
from nodes import serving

import lossfleet
from lossfleet.gpu_side.client.links.link import Link
from lossfleet.protocol.messages import Cancel

pytestmark = pytest.mark.slow


@pytest.fixture
def start(key_file):
    """Starts a node of one worker."""
    with contextlib.ExitStack() as stack:

        def start(name, *options, **more):
            options = "--workers", 1, "--key-file", key_file, *options
            return stack.enter_context(serving(*options, env=named(name), **more))

        yield start


def held_loss(x, folder):
    hold(folder)
    return x.sin().sum()


def assert_plain_gradient(pending, x):
    loss, expected = pending.result(90), torch.stack([row.sin().sum() for row in x]).mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (loss, expected)))


def test_a_node_joins_and_drains_in_mid_call_and_no_work_is_lost(start, node, key_file, tmp_path):
    folder, x = tmp_path / "nodes", torch.randn(24, 3, requires_grad=True)
    with lossfleet.connect(node.address, f"dir:{folder}", key_file=key_file) as fleet:
        pending = fleet.loss(held_loss).submit(x, folder=tmp_path)
        late = start("late", "--announce", folder)
        until((tmp_path / "late").exists)
        assert fleet.workers == 3
        late.process.terminate()
        until(lambda: fleet.workers == 2)
        assert (report(late.address, key_file)["draining"], list(folder.iterdir())) == (True, [])
        (tmp_path / "go").touch()
        assert_plain_gradient(pending, x)
        assert late.process.wait(60) == 0
        assert fleet.stats()["nodes"][late.address]["samples"] > 0
        assert fleet.stats()["retries"] == 0


def test_the_last_node_may_drain_for_longer_than_wait(start, key_file, tmp_path):
    last = start("last")
    with lossfleet.connect(last.address, key_file=key_file, wait=2) as fleet:
        pending = fleet.task(hold).submit([tmp_path])
        until((tmp_path / "last").exists)
        last.process.terminate()
        until(lambda: not fleet.workers)
        with pytest.raises(TimeoutError):
            pending.result(3)
        (tmp_path / "go").touch()
        assert (pending.result(60), last.process.wait(60)) == (["last"], 0)
        with pytest.raises(lossfleet.ConnectError, match=f"within 2 seconds. {last.address}"):
            fleet.map(where, [0])
        start("again", listen=last.address)
        until(lambda: fleet.workers)
        assert fleet.map(where, [0]) == ["again"]


def test_a_killed_nodes_samples_and_graphs_go_elsewhere(start, node, key_file, tmp_path):
    doomed, x = start("doomed"), torch.randn(24, 3, requires_grad=True)
    family = psutil.Process(doomed.process.pid).children(recursive=True)
    with lossfleet.connect(node.address, doomed.address, key_file=key_file, retries=0) as fleet:
        until(lambda: fleet.workers == 3)
        output = fleet.layer(torch.sin)(x)
        assert fleet.stats()["nodes"][doomed.address]["samples"] > 0
        pending = fleet.loss(held_loss).submit(x, folder=tmp_path)
        until((tmp_path / "doomed").exists)
        doomed.process.kill()
        until(lambda: fleet.workers == 2)
        (tmp_path / "go").touch()
        assert_plain_gradient(pending, x)
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], x.cos())
        assert fleet.stats()["nodes"][doomed.address]["retries"] > 0
    until(lambda: not any(running(process.pid) for process in family))


def test_a_call_waits_for_its_only_node_to_come_back(start, key_file, tmp_path):
    first, x = start("first"), torch.randn(6, 3, requires_grad=True)
    with lossfleet.connect(first.address, key_file=key_file, wait=90) as fleet:
        folder = fleet.share(tmp_path)
        pending = fleet.loss(held_loss).submit(x, folder=folder)
        until((tmp_path / "first").exists)
        # The first signal drains, and the second does not wait for the sample.
        first.process.terminate()
        until(lambda: not fleet.workers)
        first.process.terminate()
        assert first.process.wait(60) == 0
        (tmp_path / "go").touch()
        start("second", listen=first.address)
        assert_plain_gradient(pending, x)


def test_a_frozen_node_is_dropped_but_a_long_sample_is_no_fault(
    start, node, remote, key_file, tmp_path
):
    frozen, x = start("frozen"), torch.randn(24, 3, requires_grad=True)
    retries = remote.stats()["retries"]
    # Longer than a node may be silent, and with the GIL held.
    long = remote.task(lambda seconds: ctypes.PyDLL(None).sleep(seconds)).submit([12])
    with lossfleet.connect(node.address, frozen.address, key_file=key_file) as fleet:
        until(lambda: fleet.workers == 3)
        pending = fleet.loss(held_loss).submit(x, folder=tmp_path)
        until((tmp_path / "frozen").exists)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            (tmp_path / "go").touch()
            until(lambda: fleet.workers == 2, seconds=20)
            assert_plain_gradient(pending, x)
            assert "frozen" in report(frozen.address, key_file)["error"]
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        until(lambda: fleet.workers == 3)
        until(lambda: "frozen" in fleet.map(where, range(12)))
        until(lambda: report(frozen.address, key_file)["trainers"] == 1)
    assert (long.result(60), remote.stats()["retries"]) == ([0], retries)


def test_a_slow_node_gets_less_work(start, node, key_file):
    def sample(_):
        time.sleep(0.25 if where() == "slow" else 0.01)
        return where()

    with lossfleet.connect(node.address, start("slow").address, key_file=key_file) as fleet:
        until(lambda: fleet.workers == 3)
        fleet.map(sample, range(60))
        places = fleet.map(sample, range(120))
    # By workers alone, it would get 40.
    assert 0 < places.count("slow") < 20


def test_a_node_outlives_a_drop_that_overtakes_a_cancellation(
    start, key_file, tmp_path, monkeypatch
):
    node, late, send = start("a"), [], Link.send
    monkeypatch.setattr(
        Link, "send", lambda *both: late.append(both) if type(both[1]) is Cancel else send(*both)
    )
    x = torch.ones(1, 3, requires_grad=True)
    with lossfleet.connect(node.address, key_file=key_file) as fleet:
        pending = fleet.layer(held_loss).submit(x, folder=tmp_path)
        until((tmp_path / "a").exists)
        pending.cancel()
        del pending
        until(lambda: not report(node.address, key_file)["busy"], seconds=20)
        assert late
        assert fleet.map(where, [0]) == ["a"]
