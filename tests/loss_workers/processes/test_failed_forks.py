"""A node that cannot fork all its workers goes on with those that it has."""

import os

from cluster import report
from mishaps import kill_workers, supervisor_of, until
from nodes import serving

import lossfleet

# A limit on processes does not bind root, so the template gets this stand-in for one.
LIMITED_FORK = """
import errno, os, pathlib, psutil
def fork(real=os.fork):
    limit = int(pathlib.Path(__file__).with_name("limit").read_text())
    if len(psutil.Process().children()) >= limit:
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    return real()
os.fork = fork
"""


def test_a_node_serves_with_fewer_workers_and_gives_up_only_with_none(key_file, tmp_path, capfd):
    def allow(processes):
        (tmp_path / "new").write_text(str(processes))
        os.replace(tmp_path / "new", tmp_path / "limit")

    (tmp_path / "limited_fork.py").write_text(LIMITED_FORK)
    allow(1)
    options = "--workers", 3, "--preload", "limited_fork", "--key-file", key_file
    with (
        serving(*options, cwd=tmp_path) as node,
        lossfleet.connect(node.address, key_file=key_file) as fleet,
    ):
        assert "with 1 worker" in node.line
        assert (fleet.map(abs, [-1, -2, -3]), fleet.workers) == ([1, 2, 3], 1)
        allow(3)
        until(lambda: fleet.workers == report(node.address, key_file)["workers"] == 3)
        template = supervisor_of(fleet)
        allow(0)
        kill_workers(template)
        assert node.process.wait(60) == 1
    assert "none can be forked: Resource temporarily unavailable" in capfd.readouterr().err
