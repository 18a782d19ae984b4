"""Processes that are stopped, and code that hangs outside any sample. Every wait has an end."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import scripts
from mishaps import running, supervisor_of, until

import lossfleet
from lossfleet import SampleError, SampleTimeoutError
from lossfleet.gpu_side.client.reports import progress
from lossfleet.loss_workers.node.dealer import Dealer
from lossfleet.loss_workers.node.queues import QueuedChunk, TrainerQueue
from lossfleet.protocol.cost import Cost
from lossfleet.protocol.messages import GONE


@contextlib.contextmanager
def stopped(*processes):
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in reversed(processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@pytest.mark.slow
def test_a_stopped_supervisor_or_local_node_is_replaced(local, remote, caplog):
    """All three at once, since each takes five seconds."""
    template, node = supervisor_of(remote), supervisor_of(local).parent()
    before = set(psutil.Process().children())
    with lossfleet.Fleet(1) as new:
        (unanswered,) = set(psutil.Process().children()) - before
        with stopped(unanswered, node, template):
            hung = remote.task(time.sleep, timeout=0.5).submit([1000])
            calls = [fleet.task(abs).submit([-1, -2]) for fleet in (local, new)]
            with pytest.raises(SampleTimeoutError):
                hung.result(60)
            assert [call.result(60) for call in calls] == [[1, 2], [1, 2]]
            assert not any(running(each.pid) for each in (unanswered, node, template))
    assert (
        caplog.text.count("restarting the workers: the node's process was lost: it was stop") == 2
    )


def test_a_sample_that_always_takes_the_supervisor_with_it_fails_in_the_end():
    dealer, chunk = Dealer(1), QueuedChunk(TrainerQueue(), 1, 0, 1, Cost(), retries=2)
    dealer.add(chunk, [], 0.0)
    for worker in range(100):
        dealer.worker_free(worker)
        if dealer.next_group(0.0):
            dealer.worker_lost(worker, 0, GONE, "SIGKILL", 0.0)
    assert (chunk.over, chunk.failures) == (True, [(0, GONE, "SIGKILL")])


@pytest.mark.slow
def test_a_stopped_worker_is_replaced_while_cancellations_keep_arriving(local, tmp_path):
    def stop_once(marker):
        if not marker.exists():
            marker.touch()
            signal.raise_signal(signal.SIGSTOP)
        return "again"

    stuck, other = local.task(stop_once).submit([tmp_path / "stopped"]), local.task(time.sleep)

    def cancel_one():
        pending = other.submit([0.02])
        time.sleep(0.01)
        pending.cancel()
        return stuck.done()

    until(cancel_one, 30)
    assert stuck.result() == ["again"]


@pytest.mark.slow
@pytest.mark.parametrize("levels", [3, 2, 1], ids=["the node", "all but the node", "the worker"])
def test_time_spent_suspended_is_not_a_samples(local, tmp_path, levels):
    def sample(folder):
        (folder / "pid").mkdir()
        (folder / "pid" / str(os.getpid())).touch()
        until((folder / "go").exists)
        time.sleep(0.2)

    retries = local.stats()["retries"]
    pending = local.task(sample, timeout=1.5).submit([tmp_path])
    (file,) = until(lambda: list(tmp_path.glob("pid/*")))
    worker = psutil.Process(int(file.name))
    with stopped(*reversed([worker, *worker.parents()][:levels])):
        (tmp_path / "go").touch()
        time.sleep(2)
    assert (pending.result(60), local.stats()["retries"]) == ([None], retries)


SUSPENDED_TRAINER = """
import time, lossfleet
def sample(_):
    print("begun", flush=True)
    for _ in range(50):
        time.sleep(0.01)
fleet = lossfleet.Fleet(1)
fleet.task(sample, timeout=3)([0])
print(fleet.stats()["retries"], fleet.stats()["restarts"])
"""


@pytest.mark.slow
def test_a_job_that_is_suspended_whole_loses_no_process():
    """For longer than any one of them may be stopped or silent."""
    with scripts.started(SUSPENDED_TRAINER) as trainer:
        assert trainer.stdout.readline() == "begun\n"
        root = psutil.Process(trainer.pid)
        with stopped(*reversed([root, *root.children(recursive=True)])):
            time.sleep(10)
        assert (trainer.stdout.read(), trainer.wait()) == ("0 0\n", 0)


# Ten minutes of its workers' time pass in two seconds.
HASTY_NODE = """
from lossfleet.loss_workers import cli
from lossfleet.loss_workers.processes.crew import Crew
watch = Crew.watch
Crew.watch = lambda self, seconds: watch(self, 300 * seconds)
cli.main()
"""


class HangsOnLoad:
    def __reduce__(self):
        return time.sleep, (1000,)


@pytest.mark.slow
def test_loading_that_hangs_ends_at_its_own_limit(key_file, tmp_path):
    (tmp_path / "stuck_solver.py").write_text("import time; time.sleep(1000)")
    options = "serve", "--listen=127.0.0.1:0", "--workers=4", f"--key-file={key_file}"
    command = [sys.executable, "-c", HASTY_NODE, *options]
    with contextlib.ExitStack() as stack:
        node = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path)
        stack.enter_context(node)
        stack.callback(node.kill)
        address = node.stdout.readline().split()[4]
        fleet = stack.enter_context(lossfleet.connect(address, key_file=key_file))
        task, hang = fleet.task(lambda *_, **__: 0, timeout=5), HangsOnLoad()
        calls = [
            (task.submit([hang]), 600),
            (task.submit([0], value=hang), 600),
            (task.submit([0], solver=fleet.per_worker(lambda: time.sleep(1000))), 600),
            (fleet.task("stuck_solver:solve", timeout=7).submit([0]), 700),
        ]
        for pending, limit in calls:
            with pytest.raises(SampleError, match=f"loading had not ended after {limit} seconds"):
                pending.result(60)
        assert fleet.map(abs, [-1]) == [1]


@pytest.mark.parametrize(
    ("kind", "method"), [("local", "close"), ("remote", "close"), ("local", "__del__")]
)
def test_a_slow_close_holds_up_no_call_and_still_runs_to_its_end(request, kind, method, tmp_path):
    class Solver:
        def __init__(self):
            (tmp_path / f"{os.getpid()}.built").touch()

    def end(self):
        (tmp_path / f"{os.getpid()}.closing").touch()
        until((tmp_path / "go").exists)
        (tmp_path / f"{os.getpid()}.closed").touch()

    setattr(Solver, method, end)

    def workers(state):
        return {int(file.stem) for file in tmp_path.glob(f"*.{state}")}

    fleet = request.getfixturevalue(kind)
    handle, task = fleet.per_worker(Solver), fleet.task(lambda _, solver: time.sleep(0.02))
    until(lambda: task(range(4), solver=handle) and len(workers("built")) == 2)
    handle.close()
    until(lambda: workers("closing") == workers("built"))
    assert fleet.task(abs).submit([-1, -2]).result(30) == [1, 2]
    (tmp_path / "go").touch()
    until(lambda: workers("closed") == workers("built"))


@pytest.mark.slow
def test_a_stalled_call_says_what_it_waits_for(remote, node, tmp_path, monkeypatch, caplog):
    def build():
        until((tmp_path / "built").exists)

    def solve(n, solver):
        return n != 2 or until((tmp_path / "solved").exists)

    monkeypatch.setattr(progress, "STALLED_SECONDS", 0)
    pending = remote.task(solve).submit(range(3), solver=remote.per_worker(build))
    for gate, awaited in [("built", "a worker to load it"), ("solved", "sample 2")]:
        until(lambda: f"seconds on node {node.address} for {awaited}" in caplog.text)  # noqa: B023
        (tmp_path / gate).touch()
    assert pending.result(60) == [True] * 3
    assert all(line.startswith("solve has waited") for line in caplog.messages)


@pytest.mark.slow
def test_a_call_says_that_workers_are_still_starting(tmp_path, monkeypatch, caplog):
    (tmp_path / "torch.py").write_text("import time; time.sleep(100)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(progress, "STALLED_SECONDS", 0)
    with lossfleet.Fleet(1) as fleet:
        pending = fleet.task(abs).submit([-1])
        until(lambda: "for the workers to start" in caplog.text)
        assert not pending.done()
