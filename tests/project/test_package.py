"""The package as it is laid out, built and installed."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import psutil
import pytest
import scripts
import threadpoolctl
import torch

import lossfleet
from lossfleet.protocol.machine.cores import default_workers

ROOT = Path(__file__).parents[2]
FOLDERS = ("protocol", "loss_workers", "gpu_side")
PIP = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"

SCRIPT = """
    import torch, lossfleet, protocol

    print("once")
    model = torch.nn.Linear(2, 1)
    criterion = lossfleet.Fleet(2).loss(lambda p, t: protocol.error(p, t).sum())
    x = torch.randn(16, 2)
    for _ in range(60):
        model.zero_grad()
        loss = criterion(model(x), x[:, :1] - x[:, 1:])
        loss.backward()
        # By hand: an optimizer would spend seconds on importing Dynamo.
        for parameter in model.parameters():
            parameter.data -= 0.3 * parameter.grad
    print(loss.item() < 1e-2, lossfleet.__file__)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(lossfleet, name).__doc__ for name in lossfleet.__all__)


def test_ranks_and_threads_divide_the_cores(monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 16)
    assert default_workers(2) == 8
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (default_workers(2), default_workers(64)) == (2, 1)


def test_workers_see_no_gpu_and_keep_to_their_threads(local):
    def limits(_):
        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads(), list(pools)

    assert local.map(limits, range(4)) == [("", 1, [1])] * 4


def test_a_local_fleet_opens_no_port_and_keeps_its_socket_private(local):
    node = psutil.Process(local.map(lambda _: os.getppid(), [0])[0]).parent()
    assert not any(each.net_connections("inet") for each in [node, *node.children(recursive=True)])
    paths = [Path(each.laddr) for each in node.net_connections("unix") if each.laddr]
    assert {path.parent.stat().st_mode & 0o777 for path in paths if "lossfleet" in str(path)} == {
        0o700
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's sources, as a repository of their own, with some new subpackages."""
    copy = tmp_path_factory.mktemp("repository")
    for name in (*FOLDERS, "src"):
        junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    for folder in FOLDERS:
        (copy / folder / "new" / "deep").mkdir(parents=True)
        for name in ("new/__init__.py", "new/deep/__init__.py"):
            (copy / folder / name).touch()
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=t@example.org", "commit", "-m.", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the sdist, so it proves both."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.mark.integration
def test_the_wheel_holds_lossfleet_and_nothing_else(wheel, repository):
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    sources = {
        path.relative_to(repository)
        for folder in FOLDERS
        for path in (repository / folder).rglob("*.*")
    }
    expected = {*sources, "__init__.py", "__main__.py", "py.typed"}
    assert sorted(names) == sorted(f"lossfleet/{name}" for name in expected)


@pytest.mark.integration
@pytest.mark.parametrize("links", [True, False], ids=["links", "no links"])
def test_an_editable_install_follows_the_checkout(links, repository, tmp_path):
    # Beside a folder of the package's name, which must not be taken for it.
    clone, site = tmp_path / "lossfleet", tmp_path / "site-packages"
    run("git", "clone", "-c", f"core.symlinks={links}", repository, clone)
    run(*PIP, "--target", site, "--editable", clone)
    (clone / "protocol/new/deep/added.py").write_text("print('added')")
    script = (
        f"import site; site.addsitedir({str(site)!r}); "
        "import lossfleet.protocol.new.deep.added; print(lossfleet.__file__)"
    )
    done = run(sys.executable, "-S", "-c", script, cwd=tmp_path)
    assert done.stdout == f"added\n{clone}/src/lossfleet/__init__.py\n"


def test_windows_is_told_to_use_wsl():
    # The standard library must load first, or it would look for the modules of Windows.
    script = "import concurrent.futures.process, sys; sys.platform = 'win32'; import lossfleet"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: lossfleet needs WSL" in done.stderr


@pytest.mark.integration
@pytest.mark.parametrize("source", ["wheel", "git", "zip", "no links"])
def test_an_install_trains_from_an_unguarded_script_beside_a_protocol_py(
    source, wheel, repository, tmp_path
):
    site = tmp_path / "site-packages"
    sources = {
        "wheel": wheel,
        "git": f"git+file://{repository}",
        "zip": tmp_path / "main.zip",
        "no links": tmp_path / "clone",
    }
    run("git", "archive", "--prefix=main/", "--output", sources["zip"], "HEAD", cwd=repository)
    run("git", "clone", "-c", "core.symlinks=false", repository, sources["no links"])
    run(*PIP, "--no-compile", "--target", site, sources[source])
    assert {path.name for path in site.glob("lossfleet/*/new/deep/*")} == {"__init__.py"}
    (tmp_path / "protocol.py").write_text("def error(a, b): return (a - b) ** 2")
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    done = run(
        sys.executable, "train.py", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}
    )
    assert done.stdout == f"once\nTrue {site}/lossfleet/__init__.py\n"
    assert done.stderr == ""


@pytest.mark.slow
def test_a_python_without_memfd_create_runs_a_fleet():
    script = (
        "import os; vars(os).pop('memfd_create', None); import torch, lossfleet; "
        "print(lossfleet.Fleet(1).loss(torch.sum)(torch.ones(2, 100_000)).item())"
    )
    assert scripts.output(script) == "100000.0\n"


@pytest.mark.integration
@pytest.mark.timeout(600)
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_the_first_example_runs_under_conda_forges_python(wheel, tmp_path):
    prefix, site = tmp_path / "conda", tmp_path / "site-packages"
    python = f"python={sys.version_info.major}.{sys.version_info.minor}"
    run("micromamba", "create", "-yp", prefix, "--override-channels", "-c", "conda-forge", python)
    run(*PIP, "--target", site, wheel)
    # The interpreter is what differs, so it borrows torch and the other packages from here.
    path = os.pathsep.join([str(site), *(p for p in sys.path if p.endswith("site-packages"))])
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    comparison = (
        "assert fleet.stats()['replayed']\n"
        "optimizer.zero_grad(); loss = criterion(model(x), y); loss.backward()\n"
        "expected = sum(map(my_loss, model(x), y)) / len(x)\n"
        "gradient, = torch.autograd.grad(expected, model.weight)\n"
        "torch.testing.assert_close((loss, model.weight.grad), (expected, gradient))\n"
        "import sys; print(fleet.map(lambda _: __import__('sys').prefix, [0])[0], sys.prefix)"
    )
    (tmp_path / "first.py").write_text(example + comparison)
    environment = {**os.environ, "PYTHONPATH": path}
    done = run(prefix / "bin/python", "first.py", cwd=tmp_path, env=environment)
    assert done.stdout == f"{prefix} {prefix}\n"
