"""The benchmarks run, and their harness notices what it claims to."""

import contextlib
import functools
import importlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import lossfleet

ROOT = Path(__file__).resolve().parents[2]
Load = Callable[[str], ModuleType]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.fixture
def load(monkeypatch: pytest.MonkeyPatch) -> Load:
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def command(module: str, *args: object, **environment: str) -> subprocess.CompletedProcess[str]:
    words = [sys.executable, "-m", module, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=ROOT, env=os.environ | environment, text=True, **pipes) as run:
        try:
            output, errors = run.communicate()
        finally:
            # After SIGKILL, which `subprocess.run` sends, it could not end its paused contenders.
            run.terminate()
    return subprocess.CompletedProcess(words, run.returncode, output, errors)


@pytest.mark.integration
@pytest.mark.timeout(900)
def test_quick_run_covers_every_workload_and_draws_the_chart(load: Load, tmp_path: Path) -> None:
    def run_quickly(suites: tuple[str, ...]) -> None:
        results = tmp_path / f"{suites[0]}.json"
        run = command("benchmarks", *suites, "--quick", "--json", results)
        assert run.returncode == 0, run.stderr
        assert str(ROOT) not in results.read_text()
        found = json.loads(results.read_text())["suites"]
        for suite in suites:
            assert {result["name"] for result in found[suite]} >= set(load(suite).NAMES)
            assert f"## {suite}" in run.stdout

    # A run's contenders take turns, so one run alone would leave a core idle.
    suites = load("__main__").SUITES
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_quickly, [suites[first::3] for first in range(3)]))

    results, chart = tmp_path / "peers.json", tmp_path / "chart.png"
    timings = json.loads(results.read_text())["suites"]["peers"][0]["timings"]
    assert {"loop", "pool", "rpc", "lossfleet", "ceiling"} <= timings.keys()
    drawn = command("benchmarks.chart", results, chart)
    assert drawn.returncode == 0, drawn.stderr
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.integration
def test_ray_and_dask_are_left_out_without_a_namespace(tmp_path: Path) -> None:
    results = tmp_path / "results.json"
    flags = ["--quick", "--contenders", "loop,ray,dask", "--json", results]
    run = command("benchmarks", "tiny", *flags, PATH=str(tmp_path))  # no `unshare` there
    assert run.returncode == 0, run.stderr
    assert "Leaving out ray" in run.stderr
    assert "Leaving out dask" in run.stderr
    assert list(json.loads(results.read_text())["suites"]["peers"][0]["timings"]) == ["loop"]


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [2.0, 1.0], [0.0, 0.0], [1.0, np.nan]])
def test_differing_gradients_stop_the_race(load: Load, wrong: list[float]) -> None:
    check, right = load("race").check_agreement, {7: np.array([1.0, 2.0])}
    check({"loop": right, "pool": {7: np.array([1.0, 2.0 + 1e-6])}})
    with pytest.raises(RuntimeError, match="pool and loop differ on step 7"):
        check({"loop": right, "pool": {7: np.array(wrong)}})


def test_hand_written_function_gives_the_gradient_of_the_mean(load: Load) -> None:
    workload = load("workloads").Loss(samples=7)
    batch = workload.inputs(3)
    workload.injected(batch, load("injection").evaluate_here, 3)
    torch.testing.assert_close(batch.pred.grad, 2 * (batch.pred - batch.target) / 7)


def test_hand_written_function_gives_each_ragged_sample_its_gradient(load: Load) -> None:
    workload = load("workloads").Ragged(samples=7)
    batch = workload.inputs(3)
    workload.injected(batch, load("injection").evaluate_here, 3)
    assert len({len(row) for row in batch.pred}) == 7
    for row, target in zip(batch.pred, batch.target, strict=True):
        torch.testing.assert_close(row.grad, 2 * (row - target) / 7)


def test_a_peer_finishes_the_race_with_its_faster_setting(load: Load) -> None:
    def run(method: str, numbers: range, setting: dict) -> list:
        asked.append(setting["chunks"])
        return [[(1 / setting["chunks"], 0.1, np.ones(1)) for _ in numbers]]

    race, asked = load("race"), []
    team = SimpleNamespace(turn=contextlib.nullcontext, call=run)
    entrant = race.Entrant(team, {"chunks": 1}, runner_up={"chunks": 2})
    timing = race.interleave({"pool": entrant}, 4)["pool"]
    assert asked == [1, 2, 1, 2, 2, 2]
    assert (timing.median_ms, timing.steps, timing.setting) == (500, 4, {"chunks": 2})


def test_workers_are_found_by_asking_them(load: Load, local: lossfleet.Fleet) -> None:
    found = {worker.pid for worker in load("processes").find_workers(local, 2)}
    assert len(found) == 2
    assert found >= set(local.map(lambda _: os.getpid(), range(8)))


def test_returned_gradient_matches_finite_differences(load: Load) -> None:
    workload = load("workloads").BlackBox(samples=1, shape=(5,), steps=50)
    batch = workload.inputs(1)
    workload.plain(batch)
    _, returned = load("losses").integration(
        batch.pred[0].detach().numpy(), batch.target[0].numpy()
    )
    np.testing.assert_allclose(returned, workload.fingerprint(batch), rtol=1e-6)


def test_ceiling_shares_of_a_skewed_batch_cost_the_same(load: Load) -> None:
    workload = load("workloads").Integration(median_steps=1000, sigma=1)
    shares = [workload.share(workload.inputs(5), rank, 2) for rank in range(2)]
    assert sorted(shares[0].rows + shares[1].rows) == list(range(32))
    assert sum(workload.costs(shares[0])) == pytest.approx(sum(workload.costs(shares[1])), rel=0.01)


def test_break_even_is_the_last_crossing_or_unknown(load: Load) -> None:
    crossing = load("breakeven").crossing
    assert crossing([(1, 1.1), (10, 0.5), (1000, 2.0)]) == pytest.approx(100)
    assert crossing([(10, 0.5), (100, 0.9)]) is None
    assert crossing([(10, 1.2), (100, 1.5)]) is None


def test_table_marks_missed_and_unmeasured_targets(load: Load) -> None:
    results = load("results")
    figure = functools.partial(results.Figure, unit="x", at_least=1.2)
    figures = [figure("met", 1.3), figure("missed", 1.1), figure("absent", None)]
    table = load("report").markdown("suite", [results.Result("tiny", "", figures)])
    verdicts = [line.split("|")[-2].strip() for line in table.splitlines()[-3:]]
    assert verdicts == ["yes", "**no**", ""]


def test_relay_delays_each_direction_by_half_the_round_trip(load: Load) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server, load("relay").Relay(0.2) as relay:
        server.settimeout(10)
        port = relay.forward(server.getsockname()[1])
        with socket.create_connection(("127.0.0.1", port), 10) as near, server.accept()[0] as far:
            far.settimeout(10)
            for source, sink in ((near, far), (far, near)):
                began = time.monotonic()
                source.sendall(b"x")
                assert sink.recv(1) == b"x"
                assert time.monotonic() - began >= 0.1
