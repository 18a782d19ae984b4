"""The timing behind `make gpu` runs on a device, and the target says why it cannot run."""

import importlib
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import scripts
import torch
from accelerators import Simulated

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


@pytest.mark.integration
def test_make_gpu_uses_a_python_that_has_torch_and_installs_nothing(tmp_path):
    done = subprocess.run(
        ["make", "gpu", f"PYTHON={sys.executable}", f"VENV={tmp_path}/venv"],
        cwd=ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode and "This needs a GPU, and torch" in done.stderr
    assert not (tmp_path / "venv").exists()


# Hides every package but its arguments and what they require.
WITHOUT_OTHER_PACKAGES = """
import sys
from importlib import metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

needed, queue = set(), sys.argv[1:]
while queue:
    requirement = Requirement(queue.pop())
    name, marker = canonicalize_name(requirement.name), requirement.marker
    if name not in needed and (not marker or marker.evaluate({"extra": ""})):
        needed.add(name)
        queue += metadata.requires(name) or []
for module, owners in metadata.packages_distributions().items():
    if module != "lossfleet" and not needed.intersection(map(canonicalize_name, owners)):
        sys.modules.setdefault(module, None)

import pytest
sys.exit(pytest.main(["--accelerator=sim", "--collect-only", "-q", "-p", "no:cacheprovider"]))
"""


@pytest.mark.integration
@pytest.mark.skipif(Simulated.lacks() is not None, reason="needs the simulated device")
def test_the_tests_of_devices_import_only_pytest_and_what_lossfleet_needs():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    with scripts.started(
        WITHOUT_OTHER_PACKAGES, "pytest", *needs, cwd=ROOT, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    ) as collection:
        listed = collection.stdout.read()
        assert collection.wait() == 0, listed + collection.errors()
    assert "test_staging.py::" in listed


@pytest.fixture
def gpu_setup(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.gpu_setup")


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12020).",
            "driver is too old for it. Choose a build",
        ),
        (
            "CUDA error: no kernel image is available for execution on the device",
            "no code for this card.* Choose a build",
        ),
        ("Found no NVIDIA driver on your system.", "needs a GPU"),
    ],
)
def test_an_old_driver_or_card_is_told_from_no_gpu(gpu_setup, monkeypatch, error, said):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError(error)))
    cause = gpu_setup.why_cuda_fails()
    assert re.search(said, cause) and "CUDA 13.0" in cause and error in cause


def test_missing_packages_are_named_at_once(gpu_setup, monkeypatch, tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[project]\ndependencies = ["torch>=2.11,<3", "not-here>=1", "nor_here"]'
    )
    monkeypatch.setattr(gpu_setup, "PYPROJECT", tmp_path / "pyproject.toml")
    with pytest.raises(SystemExit, match=r"pip install not-here nor_here$"):
        gpu_setup.main()
