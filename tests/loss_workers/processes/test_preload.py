"""Modules that are imported before the workers are forked."""

import os
import subprocess
import sys

import numpy as np
import pytest
from mishaps import kill_workers, supervisor_of

import lossfleet

HEAVY = """
import os, numpy, time
began = time.thread_time()
while time.thread_time() < began + 0.15:
    pass
with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as file:
    print(os.getpid(), file=file)
numpy.seterr(under="raise")
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="each worker imports for itself")
def test_a_module_is_imported_once_and_the_summary_names_the_others(tmp_path, monkeypatch):
    def look(_):
        return "heavy_solver" in sys.modules, np.geterr()["under"]

    (tmp_path / "heavy_solver.py").write_text(HEAVY)
    (tmp_path / "models").mkdir()
    for name in ("__init__", "linear"):
        (tmp_path / "models" / f"{name}.py").write_text(HEAVY + "fit = abs")
    monkeypatch.syspath_prepend(tmp_path)
    with lossfleet.Fleet(2, preload="heavy_solver") as fleet:
        template = supervisor_of(fleet)
        kill_workers(template)
        # A setting that the import made stays, as it would had a worker imported the module.
        assert fleet.map(look, range(4)) == [(True, "raise")] * 4
        assert "Preload" not in fleet.summary()
        assert fleet.map("models.linear:fit", [-1]) == [1]
        assert "preload=['models.linear']" in fleet.summary()
    assert (tmp_path / "imports").read_text().split() == [str(template.pid)]
    assert "heavy_solver" not in sys.modules


def test_a_module_that_starts_a_thread_makes_the_first_call_raise(tmp_path, monkeypatch):
    source = "import threading, time\nthreading.Thread(target=time.sleep, args=[60]).start()"
    (tmp_path / "threaded_solver.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with (
        lossfleet.Fleet(1, preload=["json", "threaded_solver"]) as fleet,
        pytest.raises(lossfleet.FleetError, match=r"'threaded_solver'.*starts the thread"),
    ):
        fleet.map(abs, [1])


def test_a_node_that_cannot_import_a_module_exits_and_names_it(key_file):
    options = "--listen=127.0.0.1:0", "--workers=1", "--preload=json,no_such_solver"
    command = [sys.executable, "-m", "lossfleet", "serve", *options, f"--key-file={key_file}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 1
    assert "'no_such_solver' cannot be preloaded: ModuleNotFoundError" in result.stderr


@pytest.mark.parametrize(
    ("preload", "error"),
    [("scikit-learn", ValueError), (["os:path"], ValueError), ([os], TypeError), (True, TypeError)],
)
def test_what_is_no_modules_name_is_refused_at_once(preload, error):
    with pytest.raises(error, match="preload"):
        lossfleet.Fleet(1, preload=preload)
