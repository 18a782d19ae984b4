"""Trainers that share a node: their own code, their own results, and nothing left behind."""

import gc
import importlib
import platform
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import scripts
import torch
from cluster import report
from mishaps import until

import lossfleet

LOSSES = """
from weights import SCALE

def loss(x):
    import weights
    return (SCALE * x**{power}).sum() + weights.SCALE
"""

OTHER_TRAINER = """
import sys, torch, lossfleet

sys.dont_write_bytecode = True
import losses

criterion = lossfleet.connect(sys.argv[1], key_file=sys.argv[2]).loss(losses.loss)
for line in sys.stdin:
    print(criterion(torch.full((8, 1), 2.0)).item(), flush=True)
"""

VANISHING_TRAINER = """
import os, pathlib, sys, time, lossfleet

class Licence:
    def close(self):
        pathlib.Path(folder, "closed").touch()

def stuck(_, licence):
    pathlib.Path(folder, "running").touch()
    time.sleep(600)

address, key_file, folder = sys.argv[1:]
fleet = lossfleet.connect(address, key_file=key_file)
licence = fleet.per_worker(Licence)
built = set()
while len(built) < 2:
    built.update(fleet.map(lambda _, licence: os.getpid(), range(8), licence=licence))
fleet.map(stuck, [0], licence=licence)
"""


def write_project(folder, power, scale):
    folder.mkdir(exist_ok=True)
    (folder / "losses.py").write_text(LOSSES.format(power=power))
    (folder / "weights.py").write_text(f"SCALE = {scale}\n")


@pytest.fixture
def losses(tmp_path, monkeypatch):
    """A module of the user's that the node cannot import. At x = 2 its loss is 5."""
    write_project(tmp_path, power=2, scale=1)
    monkeypatch.syspath_prepend(tmp_path)
    # An edit within the same second would be taken for the cached file.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("losses")
    del sys.modules["losses"], sys.modules["weights"]


def value(fleet, module):
    return fleet.loss(module.loss)(torch.full((8, 1), 2.0)).item()


def test_own_modules_travel_and_a_reload_takes_effect(losses, remote, tmp_path):
    with pytest.raises(lossfleet.SampleError, match="No module named 'losses'"):
        remote.map("losses:loss", torch.ones(1, 1))
    assert value(remote, losses) == 5
    write_project(tmp_path, power=3, scale=10)
    assert value(remote, losses) == 5
    importlib.reload(sys.modules["weights"])
    assert value(remote, importlib.reload(losses)) == 90


def test_a_numba_function_takes_its_own_modules_along(losses, remote):
    weights = sys.modules["weights"]
    weights.twice = numba.njit(lambda n: 2 * n)
    compiled = numba.njit(lambda n: weights.twice(n) + weights.SCALE)
    assert remote.map(compiled, range(4)) == [1, 3, 5, 7]


@pytest.mark.slow
def test_two_trainers_each_run_their_own_losses_file(losses, remote, node, key_file, tmp_path):
    folder = tmp_path / "other"
    # The second round is the same trainer, restarted after an edit.
    for power, scale, expected in [(3, 10, 90), (4, 3, 51)]:
        write_project(folder, power, scale)
        with scripts.started(OTHER_TRAINER, node.address, key_file, cwd=folder) as other:
            for _ in range(10):
                other.stdin.write("\n")
                assert (value(remote, losses), float(other.stdout.readline())) == (5, expected)


def test_trainers_whose_chunks_have_the_same_numbers_get_their_own_results(node, key_file):
    def train(rank):
        with lossfleet.connect(node.address, key_file=key_file) as fleet:
            task = fleet.task(lambda n, rank: time.sleep(0.001) or (rank, n))
            return [task(range(20), rank=rank) for _ in range(5)]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(train, range(3)))
    assert results == [[[(rank, n) for n in range(20)]] * 5 for rank in range(3)]


@pytest.mark.slow
def test_a_trainer_that_vanishes_leaves_nothing_behind(node, remote, key_file, tmp_path):
    def load():
        return [report(node.address, key_file)[name] for name in ("trainers", "busy", "queued")]

    def licences(_):
        return sum(type(each).__name__ == "Licence" for each in gc.get_objects())

    until(lambda: load() == [1, 0, 0])
    with scripts.started(VANISHING_TRAINER, node.address, key_file, tmp_path) as trainer:
        until((tmp_path / "running").exists)
        assert load() == [2, 1, 0]
        trainer.kill()
    until(lambda: load() == [1, 0, 0] and report(node.address, key_file)["workers"] == 2)
    until((tmp_path / "closed").exists)
    assert remote.map(licences, range(4)) == [0] * 4


def test_code_weights_and_constants_cross_the_network_once_a_node(remote, node, key_file):
    def received():
        return report(node.address, key_file)["bytes_received"]

    megabyte, before = 1 << 20, received()
    captured, weights, table = (torch.randn(megabyte // 4) for _ in range(3))
    task = remote.task(lambda n, weights, table: float(captured[n] + weights[n] + table[n]))
    handle = remote.share(table)
    for _ in range(3):
        assert task(range(16), weights=weights, table=handle) == (
            (captured + weights + table)[:16].tolist()
        )
    assert 3 * megabyte < received() - before < 3.5 * megabyte


def test_a_batch_large_enough_for_several_connections_arrives_whole(remote):
    x, weights = torch.randn(12, 1 << 19, requires_grad=True), torch.randn(1 << 19)
    remote.loss(lambda row, w: row @ w, reduction="sum")(x, w=weights).backward()
    assert torch.equal(x.grad, weights.expand_as(x))


@pytest.mark.parametrize("imported", ["outside fn", "inside fn"])
def test_missing_package_names_the_node_and_both_sides_versions(
    remote, node, monkeypatch, imported
):
    solver = types.ModuleType("installed_here_alone")
    solver.__file__ = "/site-packages/installed_here_alone.py"
    monkeypatch.setitem(sys.modules, solver.__name__, solver)

    def inside(_):
        import installed_here_alone

        return installed_here_alone.__name__

    with pytest.raises(lossfleet.SampleError, match=f"{node.address}.*{solver.__name__}") as caught:
        remote.map(inside if imported == "inside fn" else lambda _: solver.__name__, [0])
    for side in ("worker", "trainer"):
        versions = f"Python {platform.python_version()} and torch {torch.__version__}"
        assert f"{side} has {versions}" in str(caught.value)
    assert remote.map(abs, [-1]) == [1]
