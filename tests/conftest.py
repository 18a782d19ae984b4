"""Fleets that the whole run shares, since each costs an import of torch."""

import compileall
import gc
import importlib.util
import os
import signal
from pathlib import Path

import loky
import pytest
import torch
from nodes import serving

import lossfleet
from lossfleet.protocol.network import keys

# `make gpu` runs without it.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell starts background jobs with it ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Under PYTHONDONTWRITEBYTECODE, each of the run's many processes would compile the source again.
for side in ("gpu_side", "loss_workers", "protocol"):
    compileall.compile_dir(Path(__file__).parents[1] / side, quiet=2)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests only wait. Each has its own fleets to start."""
    return min(loky.cpu_count() + 1, 8)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """In a parallel run, long files start first, so that none is left to run alone at the end."""

    def length(item):
        limit = item.get_closest_marker("timeout")
        return limit.args[0] if limit else 0, bool(item.get_closest_marker("slow"))

    yield
    if hasattr(config, "workerinput"):
        longest = {item.path: length(item) for item in sorted(items, key=length)}
        items.sort(key=lambda item: (longest[item.path], item.path), reverse=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million lasting objects, which each garbage collection would go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_configuration(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        for name in list(os.environ):
            if name in ("LOSSFLEET_ADDRESS", "LOSSFLEET_KEY_FILE") or name.startswith("SLURM_"):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "key"
    keys.create(path)
    return path


@pytest.fixture(scope="session")
def node(key_file, tmp_path_factory):
    """A node of two workers that cannot import the tests."""
    with serving(
        "--workers", 2, "--key-file", key_file, cwd=tmp_path_factory.mktemp("node")
    ) as node:
        yield node


@pytest.fixture(scope="session")
def local():
    with lossfleet.Fleet(2) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def remote(node, key_file):
    with lossfleet.connect(node.address, key_file=key_file) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def inline():
    with lossfleet.Fleet(0) as fleet:
        yield fleet


@pytest.fixture(scope="session", params=["local", "remote", "inline"])
def fleet(request):
    """Every kind of fleet in turn."""
    return request.getfixturevalue(request.param)
