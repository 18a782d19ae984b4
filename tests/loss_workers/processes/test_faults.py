"""Workers die, hang and misbehave. A call gives what the plain loop gives, or names the sample."""

import asyncio
import gc
import logging
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import CancelledError
from typing import NamedTuple

import psutil
import pytest
import torch
from mishaps import (
    COUNT,
    VICTIM,
    abort,
    assert_same_training,
    cost_of,
    die_after_the_report,
    die_while_writing,
    hold_the_gil,
    in_a_loop,
    kill_workers,
    once,
    running,
    segfault,
    sigkill,
    signal_of,
    supervisor_of,
    train,
    until,
)

import lossfleet
from lossfleet import FleetError, SampleError, SampleTimeoutError, WorkerCrashError
from lossfleet.gpu_side.client.exchange import Exchange


@pytest.fixture(params=["local", "remote"])
def fleet(request):
    return request.getfixturevalue(request.param)


def raising(error):
    def action():
        raise error

    return action


class Fault(NamedTuple):
    """`error` and `cause` are what it gives if it strikes every time."""

    action: object
    error: type | None = None
    cause: str = ""
    timeout: float | None = None


FAULTS = {
    "SIGKILL": Fault(sigkill, WorkerCrashError, "3 times.*SIGKILL.*memory"),
    "SIGTERM": Fault(lambda: signal.raise_signal(signal.SIGTERM), WorkerCrashError, "SIGTERM"),
    "segfault": Fault(segfault, WorkerCrashError, "SIGSEGV"),
    "abort": Fault(abort, WorkerCrashError, "SIGABRT"),
    "os._exit(3)": Fault(lambda: os._exit(3), WorkerCrashError, "exit code 3"),
    "os._exit(0)": Fault(lambda: os._exit(0), WorkerCrashError, "exit code 0"),
    "sys.exit": Fault(lambda: sys.exit(4), SampleError, "SystemExit: 4"),
    "exception": Fault(raising(ValueError("infeasible")), SampleError, "ValueError: infeasible"),
    "BaseException": Fault(raising(asyncio.CancelledError()), SampleError, "CancelledError"),
    "held GIL": Fault(hold_the_gil, SampleTimeoutError, "timeout=0.5", 0.5),
    "death in a row": Fault(die_while_writing("r")),
    "death in a sum": Fault(die_while_writing("w")),
    "death after the report": Fault(die_after_the_report),
}
DEATHS = [name for name, fault in FAULTS.items() if fault.error in (WorkerCrashError, None)]
LASTING = [name for name, fault in FAULTS.items() if fault.error]
KINDS = {"loss": (cost_of, {"reduction": "none"}), "layer": (signal_of, {})}


def the_others():
    return [index for index in range(COUNT) if index != VICTIM]


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", DEATHS)
def test_one_death_leaves_values_and_gradients_unchanged(fleet, tmp_path, name, kind, when):
    fn, options = KINDS[kind]
    action = once(tmp_path / "struck", FAULTS[name].action)
    restarts = fleet.stats()["restarts"]
    found = train(getattr(fleet, kind)(fn, **options), **{when: action})
    assert_same_training(found, train(in_a_loop(fn)))
    until(lambda: fleet.stats()["restarts"] > restarts)
    assert (tmp_path / "struck").exists()


@pytest.mark.parametrize(("kind", "when"), [("loss", "forward"), ("layer", "backward")])
@pytest.mark.parametrize("name", LASTING)
def test_lasting_fault_names_its_sample_and_cause(fleet, name, kind, when):
    (fn, options), fault = KINDS[kind], FAULTS[name]
    build = getattr(fleet, kind)
    call = build(fn, timeout=fault.timeout, **options)
    with pytest.raises(SampleError, match=f"sample {VICTIM} .*{fault.cause}") as caught:
        train(call, **{when: fault.action})
    assert (type(caught.value), caught.value.index) == (fault.error, VICTIM)
    assert_same_training(train(build(fn, **options)), train(in_a_loop(fn)))


@pytest.mark.parametrize(("when", "reduction"), [("forward", "mean"), ("backward", "sum")])
@pytest.mark.parametrize("name", ["segfault", "sys.exit", "exception", "held GIL"])
def test_skipped_sample_adds_nothing(fleet, name, when, reduction):
    fault, loop = FAULTS[name], in_a_loop(cost_of, the_others())
    call = fleet.loss(cost_of, reduction=reduction, on_error="skip", timeout=fault.timeout)
    with pytest.warns(UserWarning, match=rf"skipped 1 of {COUNT} samples \({VICTIM}\)"):
        found = train(call, **{when: fault.action})
    expected = train(lambda *batch, **shared: getattr(loop(*batch, **shared), reduction)())
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


def test_skipped_crash_leaves_nan_in_a_loss_and_the_error_in_a_task(fleet):
    with pytest.warns(UserWarning, match="skipped 1"):
        values, *gradients = train(
            fleet.loss(cost_of, reduction="none", on_error="skip"), forward=abort
        )
        results = fleet.task(lambda n: n or abort(), on_error="skip")([1, 0, 2])
    expected, *expected_gradients = train(in_a_loop(cost_of, the_others()))
    assert values[VICTIM].isnan()
    torch.testing.assert_close([values[the_others()], *gradients], [expected, *expected_gradients])
    assert results[::2] == [1, 2]
    assert (type(results[1]), results[1].index) == (WorkerCrashError, 1)


def test_call_raises_if_every_sample_crashes(fleet):
    with pytest.raises(WorkerCrashError, match=r"every sample failed.*SIGABRT"):
        fleet.task(lambda _: abort(), on_error="skip")(range(3))


def test_neighbours_in_a_large_chunk_are_not_blamed(fleet):
    task = fleet.task(lambda n: abort() if n < 0 else n, on_error="skip")
    for _ in range(3):
        task(range(400))
    batch = [-1 if n in (100, 101, 399) else n for n in range(400)]
    with pytest.warns(UserWarning, match="skipped 3"):
        results = task(batch)
    assert [-1 if isinstance(each, WorkerCrashError) else each for each in results] == batch


def test_deterministic_sums_survive_a_death_bit_for_bit(fleet, inline, tmp_path):
    torch.use_deterministic_algorithms(True)
    try:
        expected = train(inline.loss(cost_of))
        found = train(fleet.loss(cost_of), backward=once(tmp_path / "struck", sigkill))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_retries_and_restarts_are_logged_and_counted(fleet, tmp_path, caplog):
    before = fleet.stats()
    with caplog.at_level(logging.INFO, "lossfleet"):
        train(fleet.loss(cost_of), forward=once(tmp_path / "struck", segfault))
        until(lambda: "is restarted" in caplog.text)
    assert all(fleet.stats()[count] > before[count] for count in ("retries", "restarts"))
    assert any("retrying samples" in line and "SIGSEGV" in line for line in caplog.messages)


def test_handles_come_back_after_idle_workers_are_killed(fleet):
    handles = {"table": fleet.share({"a": 10}), "maker": fleet.per_worker(os.getpid)}
    task = fleet.task(lambda n, table, maker: (table["a"] + n, maker == os.getpid()))
    expected = [(10 + n, True) for n in range(6)]
    assert task(range(6), **handles) == expected
    kill_workers(supervisor_of(fleet))
    assert task(range(6), **handles) == expected


def test_random_layer_gradient_matches_its_output_after_every_worker_dies(fleet):
    supervisor, x = supervisor_of(fleet), torch.ones(COUNT, 50, requires_grad=True)
    noisy = fleet.layer(lambda row: row * torch.rand(50))(x)
    kill_workers(supervisor)
    noisy.sum().backward()
    assert torch.equal(x.grad, noisy)


def test_layer_that_cannot_be_repeated_raises_after_every_worker_dies(fleet):
    supervisor, x = supervisor_of(fleet), torch.ones(2, 3, requires_grad=True)
    output = fleet.layer(lambda row: row * (os.getpid() % 1000))(x)
    kill_workers(supervisor)
    with pytest.raises(SampleError, match="gave another output"):
        output.sum().backward()


@pytest.mark.parametrize("ending", ["held GIL", "segfault"])
def test_processes_that_a_sample_started_end_with_its_worker(fleet, tmp_path, ending):
    fault, record = FAULTS[ending], tmp_path / "pids"

    def start_and_fail(_):
        quiet = {"stdout": subprocess.DEVNULL}
        child = subprocess.Popen(["sleep", "300"], **quiet)
        apart = subprocess.Popen(["sleep", "300"], start_new_session=True, **quiet)
        with record.open("a") as file:
            print(os.getpid(), child.pid, apart.pid, file=file, flush=True)
            subprocess.run(
                "sleep 300 >/dev/null & echo $!", shell=True, start_new_session=True, stdout=file
            )
        fault.action()

    with pytest.raises(fault.error):
        fleet.task(start_and_fail, timeout=fault.timeout and 1.5)([0])
    pids = list(map(int, record.read_text().split()))
    assert len(pids) >= 4
    until(lambda: not any(map(running, pids)), 10)


def test_time_in_the_queue_or_loading_does_not_count_toward_the_timeout(fleet):
    slow_start = fleet.per_worker(lambda: time.sleep(0.7))
    task = fleet.task(lambda n, state: time.sleep(0.05) or n, timeout=0.5)
    assert task(range(24), state=slow_start) == list(range(24))


class SlowToLoad:
    def __reduce__(self):
        return time.sleep, (0.7,)


def test_unpickling_a_sample_does_not_count_toward_the_timeout(fleet):
    assert fleet.task(repr, timeout=0.5)([SlowToLoad()]) == ["None"]


@pytest.mark.slow
def test_backward_that_must_repeat_its_forward_keeps_its_whole_timeout(local):
    def slow_both_ways(x):
        time.sleep(1.1)
        y = x * 2
        y.register_hook(lambda _: time.sleep(1.1))
        return y

    x = torch.ones(2, requires_grad=True)
    y = local.layer(slow_both_ways, timeout=2)(x)
    kill_workers(supervisor_of(local))
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_death_on_loading_gives_one_error_and_few_restarts(fleet):
    before = fleet.stats()["restarts"]
    task = fleet.task(lambda n, state: n, on_error="skip")
    with pytest.raises(WorkerCrashError, match=r"while it loaded.*SIGSEGV"):
        task(range(500), state=fleet.per_worker(segfault))
    assert fleet.map(abs, [-1, -2]) == [1, 2]
    assert fleet.stats()["restarts"] - before < 20


def test_next_call_does_not_wait_behind_cancelled_samples(fleet, tmp_path):
    def stick(n):
        (tmp_path / str(n)).touch()
        hold_the_gil()

    pending = fleet.task(stick).submit(range(50))
    until(lambda: len(os.listdir(tmp_path)) >= 2)
    assert pending.cancel()
    assert fleet.task(abs).submit([-1, -2]).result(30) == [1, 2]
    with pytest.raises(CancelledError):
        pending.result()


def test_cancelling_replaces_a_worker_that_never_took_its_chunk(local):
    supervisor = supervisor_of(local)
    workers = until(lambda: len(found := supervisor.children()) == 2 and found)
    sent = local.stats()["bytes_sent"]
    for worker in workers:
        worker.suspend()
    pending = local.task(abs).submit(range(50))
    until(lambda: local.stats()["bytes_sent"] > sent)
    pending.cancel()
    try:
        until(lambda: not all(running(worker.pid) for worker in workers))
    finally:
        kill_workers(supervisor)
    assert local.map(abs, [-1, -2]) == [1, 2]


@pytest.mark.slow
def test_worker_that_stays_stopped_while_idle_is_replaced(local):
    supervisor = supervisor_of(local)
    workers = until(lambda: len(found := supervisor.children()) == 2 and found)
    for worker in workers:
        worker.suspend()
    try:
        assert local.task(abs).submit([-1, -2]).result(30) == [1, 2]
        until(lambda: not any(running(worker.pid) for worker in workers))
    finally:
        kill_workers(supervisor)


@pytest.mark.slow
def test_sample_that_stops_its_worker_is_named_and_a_resumed_worker_is_spared():
    with lossfleet.Fleet(2, retries=0) as fleet:
        supervisor = supervisor_of(fleet)
        workers = until(lambda: len(found := supervisor.children()) == 2 and found)
        for worker in workers:
            worker.suspend()
        time.sleep(0.3)
        for worker in workers:
            worker.resume()
        task = fleet.task(lambda n: n == 1 and signal.raise_signal(signal.SIGSTOP))
        with pytest.raises(WorkerCrashError, match=r"sample 1 .*SIGSTOP"):
            task.submit(range(3)).result(30)
        assert sum(running(worker.pid) for worker in workers) == 1
        assert fleet.map(abs, [-1, -2]) == [1, 2]


def test_chunk_that_cannot_be_sent_fails_its_call_alone(fleet, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Exchange, "message", lambda *_: raising(MemoryError("no room"))())
        with pytest.raises(FleetError, match=r"could not be sent.*no room"):
            fleet.map(abs, range(9))
    assert fleet.map(abs, [-1, -2]) == [1, 2]


def test_workers_are_replaced_after_a_cleaner_removed_their_socket(local):
    supervisor = supervisor_of(local)
    (path,) = {each.laddr for each in supervisor.parent().net_connections("unix") if each.laddr}
    shutil.rmtree(os.path.dirname(path))
    kill_workers(supervisor)
    assert local.task(abs).submit([-1, -2]).result(30) == [1, 2]
    supervisor.parent().kill()
    assert local.task(abs).submit([-1, -2]).result(30) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["forward", "between"])
def test_call_survives_the_death_of_the_process_that_forks_workers(fleet, tmp_path, when):
    supervisor = supervisor_of(fleet)
    pid, workers = supervisor.pid, supervisor.children()
    action = once(tmp_path / "struck", lambda: os.kill(pid, signal.SIGKILL))
    found = train(fleet.layer(signal_of), **{when: action})
    assert_same_training(found, train(in_a_loop(signal_of)))
    until(lambda: not any(running(worker.pid) for worker in workers))
    assert supervisor_of(fleet).pid != pid


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libtorch is missing')", "libtorch is missing"),
        ("import os; os._exit(7)", "exit code 7"),
    ],
)
@pytest.mark.slow
def test_workers_that_cannot_start_give_one_error(tmp_path, monkeypatch, source, cause):
    starts = tmp_path / "starts"
    (tmp_path / "torch.py").write_text(f"open({str(starts)!r}, 'ab', 0).write(b'.')\n{source}")
    monkeypatch.syspath_prepend(tmp_path)
    before = set(psutil.Process().children())
    with lossfleet.Fleet(2) as fleet:
        with pytest.raises(FleetError, match=f"workers cannot start.*{cause}"):
            fleet.map(abs, [-1])
        time.sleep(0.5)
        assert len(starts.read_text()) <= 6
        assert set(psutil.Process().children()) <= before


@pytest.mark.slow
def test_fleet_recovers_once_workers_can_be_launched_again(local, monkeypatch):
    node = supervisor_of(local).parent()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/no/such/python")
        node.kill()
        until(lambda: not psutil.pid_exists(node.pid))
        with pytest.raises(FleetError, match=r"workers cannot start.*/no/such/python"):
            local.map(abs, [-1])
    assert local.map(abs, [-1]) == [1]


def with_an_alarm(n):
    signal.signal(signal.SIGALRM, lambda *_: raising(TimeoutError())())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(60)
    except TimeoutError:
        return n
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def with_a_pool(n):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(abs, [-n])


def with_a_command(n):
    return int(subprocess.check_output(["echo", str(n)]))


def with_a_fork(n):
    if not (child := os.fork()):
        sys.exit(n)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("fn", [with_an_alarm, with_a_pool, with_a_command, with_a_fork])
def test_fn_may_use_signals_and_processes(fleet, fn):
    assert fleet.task(fn, timeout=30)(range(4)) == list(range(4))


def test_no_python_finalizer_can_swallow_an_interrupt_in_a_call(local):
    layer, weights = local.layer(lambda x, w: x @ w), torch.randn(20_000, 3, requires_grad=True)
    x, finalizers = torch.randn(4, 20_000, requires_grad=True), []

    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and (code.co_name == "__del__" or code.co_filename == weakref.__file__):
            finalizers.append(code.co_qualname)

    layer(x, w=weights * 1).sum().backward()
    gc.collect()
    sys.setprofile(watch)
    try:
        for scale in range(2, 6):
            layer(x, w=weights * scale).sum().backward()
    finally:
        sys.setprofile(None)
    assert not [name for name in finalizers if re.search("__del__|remove|__call__", name)]
