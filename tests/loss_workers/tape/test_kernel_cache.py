"""The native code is compiled once for a machine, whatever happens to a process that is at it."""

import os
import tempfile
import threading

import filelock
import numba
import pytest

from lossfleet.loss_workers.tape import Recorder
from lossfleet.loss_workers.tape.native import kernels
from lossfleet.loss_workers.tape.recording import recorder

load_afresh = kernels.load_kernels.__wrapped__


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Stands in for numba, which takes seconds. Lists the folders in which it had to compile."""
    folders = []

    def compile_slowly(numba, folder):
        if not (folder / "code").exists():
            folders.append(folder)
            threading.Event().wait(0.1)
            (folder / "code").touch()
        return kernels.Kernels(None, None, None, None)

    monkeypatch.setattr(kernels, "_compile", compile_slowly)
    monkeypatch.setattr(kernels.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return folders


def load_together():
    threads = [threading.Thread(target=load_afresh) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_of_many_that_start_together_one_compiles(compilations):
    load_together()
    assert len(compilations) == 1


def test_one_takes_over_from_a_holder_of_the_lock_that_is_stuck(compilations, monkeypatch):
    monkeypatch.setattr(kernels, "LONGEST_WAIT_SECONDS", 1.0)
    with kernels._cache_folder() as folder, filelock.FileLock(folder / "lock-0"):
        load_together()
    assert compilations == [folder]


def test_without_a_cache_folder_a_private_temporary_one_serves(compilations, tmp_path):
    (tmp_path / "cache").touch()
    load_afresh()
    load_afresh()
    (folder,) = compilations
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700

    # Code that others could have replaced is not loaded.
    os.chmod(folder, 0o777)
    load_afresh()
    assert len(compilations) == 2 and compilations[1] != folder


def test_numba_finds_its_code_again_outside_the_installed_package():
    kernels.load_kernels()
    statistics = load_afresh().interpret.stats
    assert statistics.cache_hits and not statistics.cache_misses
    with kernels._cache_folder() as folder:
        assert statistics.cache_path.startswith(str(folder))


def test_with_numba_switched_off_the_refusal_says_so(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    monkeypatch.setattr(recorder, "load_kernels", load_afresh)
    assert "NUMBA_DISABLE_JIT" in Recorder([]).tape([]).cause
