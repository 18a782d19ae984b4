"""Whole trainers, interrupted, killed, forked or cramped. Each script runs as its own process."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import scripts
from mishaps import running, until

pytestmark = pytest.mark.slow

PRELUDE = """
import os, sys, time, warnings, torch, lossfleet
from mishaps import *
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
torch.set_num_threads(1)
def say(*words):
    print(*words, flush=True)
def check(fleet):
    assert_same_training(train(fleet.layer(signal_of)), train(in_a_loop(signal_of)))
"""


@pytest.fixture
def scratch():
    """Short enough for sockets, unlike pytest's folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def trainer(scratch):
    """Starts a script, with no main guard."""
    with contextlib.ExitStack() as stack:

        def start(source, **environment):
            source = PRELUDE + textwrap.dedent(source)
            return stack.enter_context(scripts.started(source, TMPDIR=str(scratch), **environment))

        yield start


def line_of(process):
    line = process.stdout.readline()
    assert line, process.errors()
    return line.strip()


def output_of(process):
    output = process.stdout.read()
    assert process.wait() == 0, process.errors()
    return output


@pytest.mark.parametrize("closed", ["stdin", "stdout", "stderr", "stdin stdout stderr"])
def test_prints_to_a_closed_stream_leave_the_batch_alone(trainer, closed):
    process = trainer(f"""
        # As Python is when a shell has closed them.
        for name in {closed.split()}:
            os.close(getattr(sys, name).fileno())
            setattr(sys, name, None)
            setattr(sys, "__%s__" % name, None)
        def noisy(x):
            for descriptor in (1, 2):
                os.write(descriptor, b"." * 1000)
            return x.square().sum()
        x = torch.randn(8, 20_000, requires_grad=True)
        lossfleet.Fleet(2).loss(noisy, reduction="sum")(x).backward()
        assert torch.equal(x.grad, 2 * x)
    """)
    assert process.wait() == 0, process.errors()


def test_ctrl_c_at_random_moments_leaves_the_fleet_right_and_quiet(trainer):
    process = trainer("""
        import signal
        # Python drops an interrupt that lands in any library's finalizer, and a user presses again.
        sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 0.01)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        fleet = lossfleet.Fleet(2)
        calls = [
            lambda: fleet.map(lambda _: hold_the_gil(), range(9)),
            lambda: train(fleet.loss(cost_of)),
            lambda: train(fleet.layer(signal_of)),
            lambda: train(fleet.loss(cost_of, reduction="none")),
            lambda: train(fleet.layer(signal_of), backward=hold_the_gil),
        ]
        for call in calls * 6:
            try:
                say("calling")
                while True:
                    call()
            except KeyboardInterrupt:
                check(fleet)
        say("right")
    """)
    generator = random.Random(0)
    while (line := line_of(process)) == "calling":
        time.sleep(generator.uniform(0, 0.08))
        os.killpg(process.pid, signal.SIGINT)
    assert (line, output_of(process), process.errors()) == ("right", "", "")


def shared_bytes(pid):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return sum(link.stat().st_blocks * 512 for link in links if "memfd:" in os.readlink(link))


def sockets_in(folder):
    return list(folder.glob("lossfleet-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("ending", "portable"),
    [("sys.exit()", "0"), ("sigkill()", "0"), ("sigkill()", "1")],
)
def test_nothing_outlives_a_trainer_whose_forked_child_does(trainer, scratch, ending, portable):
    process = trainer(
        f"""
        import pathlib, subprocess
        fleet, busy = lossfleet.Fleet(2), pathlib.Path({str(scratch / "busy")!r})
        loss = fleet.loss(torch.sum)(torch.ones(4, 1 << 18, requires_grad=True))
        def stick(_):
            subprocess.Popen(["sleep", "300"], start_new_session=True)
            busy.touch()
            hold_the_gil()
        pending = fleet.task(stick).submit([0])
        until(busy.exists)
        if not (child := os.fork()):
            time.sleep(120)
            os._exit(0)
        say(child)
        input()
        {ending}
        """,
        LOSSFLEET_PORTABLE=portable,
    )
    child = psutil.Process(int(line_of(process)))
    try:
        family = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
        family.remove(child.pid)
        assert len(family) == 5 and sockets_in(scratch)
        assert shared_bytes(child.pid) or portable == "1"
        print(file=process.stdin, flush=True)
        until(lambda: not any(map(running, family)), 15)
        process.wait()
        assert running(child.pid)
        assert (sockets_in(scratch), shared_bytes(child.pid), process.errors()) == ([], 0, "")
    finally:
        child.kill()


def test_nothing_outlives_a_trainer_killed_while_its_workers_import(trainer, scratch):
    (scratch / "torch.py").write_text("import time; print('importing', flush=True); time.sleep(99)")
    process = trainer(f"""
        Fleet = lossfleet.Fleet
        sys.path.insert(0, {str(scratch)!r})
        fleet = Fleet(2)
        input()
    """)
    assert line_of(process) == "importing"
    [supervisor] = psutil.Process(process.pid).children()
    process.kill()
    until(lambda: not running(supervisor.pid), 15)
    assert not sockets_in(scratch)


def test_forks_before_and_after_the_fleet_leave_it_working(trainer):
    process = trainer("""
        import gc, multiprocessing
        from torch.utils.data import DataLoader
        warnings.simplefilter("ignore")
        def loader(**options):
            return DataLoader(range(8), 2, num_workers=1, multiprocessing_context="fork", **options)
        early = loader(persistent_workers=True)
        list(early)
        fleet = lossfleet.Fleet(2)
        workers = set(until(lambda: len(found := supervisor_of(fleet).children()) == 2 and found))
        for each in (early, loader(), loader()):
            say([n for batch in each for n in fleet.map(lambda x: int(x) ** 2, batch)])
        try:
            list(loader(collate_fn=lambda batch: fleet.map(abs, batch)))
        except RuntimeError as error:
            say("cannot be used in a forked child" in str(error))
        del early, each  # the child's exit would end the loader's workers
        gc.collect()
        for left in multiprocessing.active_children():
            left.terminate()
            left.join()
        if not os.fork():
            fleet.close()
            del fleet
            gc.collect()
            sys.exit()
        say(os.wait()[1])
        check(fleet)
        say(set(supervisor_of(fleet).children()) == workers)
    """)
    squares = str([n**2 for n in range(8)])
    assert output_of(process).splitlines() == [*[squares] * 3, "True", "0", "True"]
    assert process.errors() == ""


def test_output_of_samples_is_visible(trainer):
    process = trainer("""
        import ctypes
        def chatter(n):
            sys.stdout.write("." * 1_000_000)
            print("to stderr", file=sys.stderr)
            ctypes.CDLL(None).printf(b"#")
        def crash(n):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        fleet = lossfleet.Fleet(2, retries=0)
        fleet.map(chatter, range(8))
        try:
            fleet.map(crash, [0])
        except lossfleet.WorkerCrashError as error:
            say("killed its worker once" in str(error))
    """)
    output = output_of(process)
    assert (output.count("."), output.count("#"), output[-5:]) == (8_000_000, 8, "True\n")
    assert process.errors().count("to stderr") == 8
    assert "in crash" in process.errors()


@pytest.mark.integration
def test_hundred_workers_and_a_large_batch_fit_a_cramped_container(scratch):
    namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    cramp = "mount -t tmpfs -o size=64m tmpfs /dev/shm && ulimit -n 1024"
    if subprocess.run(["env", *namespace, cramp], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    folder = scratch / ("t" * 200)
    folder.mkdir()
    source = """
        import shutil
        say(shutil.disk_usage("/dev/shm").total >> 20)
        say(resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        fleet = lossfleet.Fleet(100)
        pids = set()
        def all_answer():
            pids.update(fleet.map(lambda _: time.sleep(0.05) or os.getpid(), range(100)))
            return len(pids) == 100
        until(all_answer, 120)
        x = torch.rand(256, 1 << 18, requires_grad=True)
        fleet.loss(lambda row: row.square().sum(), reduction="sum")(x).backward()
        say(x.nbytes >> 20, torch.equal(x.grad, 2 * x))
        kill_workers(supervisor_of(fleet))
        say(torch.equal(fleet.layer(torch.neg)(x), -x))
    """
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    output = subprocess.check_output(
        [*namespace, f'{cramp} && exec "$@"', "sh", *command],
        cwd=Path(scripts.__file__).parent,
        env={**os.environ, "TMPDIR": str(folder)},
        text=True,
    )
    assert output.split() == ["64", "1024", "256", "True", "True"]
    assert not sockets_in(folder)
