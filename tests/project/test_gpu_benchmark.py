"""The timing behind `make gpu` runs on a device, and fails without a GPU."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_fleet_is_timed_beside_both_loops(accelerator, local, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    result = importlib.import_module("benchmarks.gpu").measure(local, accelerator.device, 4, 3, 2)
    assert [timing.steps for timing in result.timings.values()] == [2, 2, 2]
    assert all(figure.value > 0 for figure in result.figures)


@pytest.mark.integration
@pytest.mark.parametrize("command", ["pytest --accelerator=cuda", "benchmarks.gpu"])
def test_without_a_gpu_each_step_says_so_and_fails(command):
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", *command.split()], cwd=ROOT, env=hidden, capture_output=True
    )
    assert done.returncode and b"needs a GPU" in done.stderr
