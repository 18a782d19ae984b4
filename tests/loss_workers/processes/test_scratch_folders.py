"""A worker's temporary folders go when it dies, and nothing else does."""

import os
import tempfile
import time
from pathlib import Path

import pytest
from mishaps import sigkill

from lossfleet import SampleTimeoutError, WorkerCrashError


@pytest.mark.parametrize(
    ("ending", "error"), [(sigkill, WorkerCrashError), (lambda: time.sleep(60), SampleTimeoutError)]
)
def test_only_the_folders_that_were_open_are_removed(local, tmp_path, ending, error):
    def solve(_):
        for _ in range(150):
            # Closed by `with`, or by being dropped. Either frees its place in the list.
            with tempfile.TemporaryDirectory(dir=tmp_path, prefix="reused") as closed:
                tempfile.TemporaryDirectory(dir=tmp_path)
        os.mkdir(closed)
        tempfile.mkdtemp(dir=tmp_path, prefix="kept")
        os.chdir(tmp_path)
        with tempfile.TemporaryDirectory(dir=".", prefix="open é ") as outer:
            inner = tempfile.TemporaryDirectory(dir=tmp_path, prefix="open")
            Path(outer, "mesh").touch()
            Path(inner.name, "link").symlink_to(closed)
            ending()

    with pytest.warns(UserWarning, match="skipped"):
        failed, _ = local.task(lambda n: n or solve(n), timeout=2, on_error="skip")([0, 1])
    assert isinstance(failed, error)
    assert {name[:4] for name in os.listdir(tmp_path)} == {"kept", "reus"}
