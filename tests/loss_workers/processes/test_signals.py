"""The signals that a job's scheduler sends to every process."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from mishaps import supervisor_of, until
from nodes import serving

import lossfleet


def family_of(node):
    return [node, *node.children(recursive=True)]


@pytest.mark.slow
def test_sigterm_to_all_of_a_nodes_processes_drains_it_and_uses_no_retry(key_file, tmp_path):
    def sample(native):
        # A solver in C, too, keeps Python's handler waiting.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * native)
        (tmp_path / str(native)).touch()
        until((tmp_path / "go").exists)
        time.sleep(6 * native)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return native

    with (
        serving("--workers", 2, "--key-file", key_file) as node,
        lossfleet.connect(node.address, key_file=key_file, retries=0) as fleet,
    ):
        pending = fleet.task(sample).submit([0, 1])
        until(lambda: len(os.listdir(tmp_path)) == 2)
        for process in reversed(family_of(psutil.Process(node.process.pid))):
            process.terminate()
        until(lambda: not fleet.workers)
        (tmp_path / "go").touch()
        assert (pending.result(60), node.process.wait(60)) == ([0, 1], 0)
        assert fleet.stats()["retries"] == fleet.stats()["restarts"] == 0


@pytest.mark.parametrize(
    ("kind", "number"),
    [("local", signal.SIGUSR1), ("remote", signal.SIGUSR1), ("local", signal.SIGTERM)],
)
def test_a_warning_to_every_process_kills_nothing(request, kind, number, tmp_path):
    """A trainer may handle SIGTERM, and go on to finish its step."""

    def sample(n):
        (tmp_path / str(n)).touch()
        until((tmp_path / "go").exists)
        return os.getpid()

    fleet = request.getfixturevalue(kind)
    node = supervisor_of(fleet).parent()
    pending, retries = fleet.task(sample).submit([0, 1]), fleet.stats()["retries"]
    until(lambda: len(os.listdir(tmp_path)) == 2)
    for process in (family := family_of(node)):
        process.send_signal(number)
    (tmp_path / "go").touch()
    assert set(pending.result(60)) <= {process.pid for process in family}
    assert (supervisor_of(fleet).parent(), fleet.stats()["retries"]) == (node, retries)
    if number == signal.SIGTERM:
        # It excuses no later one that a worker alone gets.
        with pytest.raises(lossfleet.WorkerCrashError, match=r"3 times.*SIGTERM"):
            fleet.map(signal.raise_signal, [int(number)])


def ending_of_a_command(number):
    with subprocess.Popen(["sleep", "20"]) as child:
        child.send_signal(number)
        return child.wait()


def ending_of_a_fork(number):
    if not (child := os.fork()):
        signal.raise_signal(number)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("fn", [ending_of_a_command, ending_of_a_fork])
def test_what_fn_starts_keeps_the_default_action(local, fn):
    numbers = [int(signal.SIGTERM), int(signal.SIGUSR1), int(signal.SIGINT)]
    assert local.map(fn, numbers) == [-number for number in numbers]
