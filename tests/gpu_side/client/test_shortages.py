"""Short of descriptors, memory, a folder or bandwidth. Only the calls that it touches fail."""

import contextlib
import ctypes
import os
import resource
import socket
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import zmq
from cluster import stand_in
from mishaps import kill_workers, supervisor_of, until
from nodes import serving

import lossfleet
from lossfleet import FleetError, SampleError
from lossfleet.gpu_side.client.scheduler import Scheduler
from lossfleet.protocol.network import addresses

MB = 1 << 20


@pytest.fixture(params=["local", "remote"])
def fleet(request):
    return request.getfixturevalue(request.param)


def square(x):
    return x.square().sum()


def assert_works(fleet):
    x = torch.randn(4, 10_000, requires_grad=True)
    fleet.loss(square, reduction="sum").submit(x).result(60).backward()
    assert torch.equal(x.grad, 2 * x)


@contextlib.contextmanager
def limited(process, kind, most):
    if not hasattr(process, "rlimit"):
        pytest.skip("needs prlimit")
    before = process.rlimit(kind)
    process.rlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(kind, before)


def room_for(size, process=None):
    process = process or psutil.Process()
    return limited(process, resource.RLIMIT_AS, process.memory_info().vms + size)


@contextlib.contextmanager
def free_descriptors(count):
    """Leaves this process that many."""
    process = psutil.Process()
    with limited(process, resource.RLIMIT_NOFILE, process.num_fds() + count + 50):
        held = []
        try:
            with contextlib.suppress(OSError):
                while True:
                    held.append(os.open(os.devnull, os.O_RDONLY))
            for _ in range(count):
                os.close(held.pop())
            yield
        finally:
            for descriptor in held:
                os.close(descriptor)


@pytest.fixture
def scratch(monkeypatch):
    """The temporary folder. It is short enough for sockets, unlike pytest's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        os.mkdir(folder := f"{parent}/tmp")
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


@pytest.mark.slow
def test_too_few_descriptors_to_start_give_an_error_and_leave_nothing(scratch):
    Fleet = lossfleet.Fleet
    for count in range(0, 28, 2):
        with free_descriptors(count), contextlib.suppress(OSError, zmq.ZMQError):
            Fleet(1).close()
        assert os.listdir(scratch) == []
    with contextlib.ExitStack() as stack:
        with free_descriptors(10), pytest.raises(FleetError, match="Too many open files"):
            fleet = stack.enter_context(Fleet(1))
            fleet.map(abs, [-1])
        assert_works(fleet)


@pytest.mark.slow
def test_a_temporary_folder_that_takes_no_file_fails_calls_only_while_it_lasts(scratch):
    os.rmdir(scratch)
    open(scratch, "w").close()
    with lossfleet.Fleet(1) as fleet:
        with pytest.raises(FleetError, match=f"workers cannot start.*{scratch}"):
            fleet.map(abs, [-1])
        os.unlink(scratch)
        os.mkdir(scratch)
        supervisor = supervisor_of(fleet)
        os.rename(scratch, f"{scratch}.cleaned")
        open(scratch, "w").close()
        kill_workers(supervisor)
        assert_works(fleet)


@pytest.mark.slow
def test_closing_with_no_free_descriptor_keeps_the_gradient(scratch):
    fleet, x = lossfleet.Fleet(1), torch.randn(8, 1 << 16, requires_grad=True)
    node, loss = supervisor_of(fleet).parent(), fleet.loss(square, reduction="sum")(x)
    with free_descriptors(0):
        fleet.close()
    assert (node.is_running(), os.listdir(scratch)) == (False, [])
    loss.backward()
    assert torch.equal(x.grad, 2 * x)


def test_a_node_that_appears_while_descriptors_are_short_joins_later(
    node, key_file, caplog, tmp_path
):
    with contextlib.ExitStack() as stack:
        folder = f"dir:{tmp_path}"
        fleet = stack.enter_context(lossfleet.connect(node.address, folder, key_file=key_file))
        late = addresses.parse(stack.enter_context(stand_in(key_file)))
        assert_works(fleet)
        with free_descriptors(8):
            addresses.announce(tmp_path, late)
            until(lambda: "raise `ulimit -n`" in caplog.text)
            # Large chunks would open more connections.
            assert fleet.map(len, torch.zeros(4, MB)) == [MB] * 4
        until(lambda: fleet.workers == 3)


def test_a_node_that_is_short_of_descriptors_replaces_its_worker_later(remote):
    supervisor = supervisor_of(remote)
    victim, _ = until(lambda: len(found := supervisor.children()) == 2 and found)
    remote.map(time.sleep, [0.1, 0.1])
    with limited(supervisor.parent(), resource.RLIMIT_NOFILE, 8):
        victim.kill()
        until(lambda: not victim.is_running())
        assert_works(remote)
    until(lambda: len(supervisor.children()) == 2)


@pytest.mark.parametrize("is_local", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_error_in_the_fleets_thread_ends_its_calls_and_not_the_fleet(
    node, key_file, monkeypatch, is_local
):
    with (
        lossfleet.Fleet(1)
        if is_local
        else lossfleet.connect(node.address, key_file=key_file) as fleet
    ):
        table = fleet.share([5, 6])
        task = fleet.task(lambda n, table: table[n])
        with monkeypatch.context() as patch:
            patch.setattr(Scheduler, "chunk_done", lambda *_: bytearray(1 << 60))
            with pytest.raises(FleetError, match="MemoryError"):
                task([0, 1], table=table)
        assert task([0, 1], table=table) == [5, 6]


def test_a_batch_too_large_for_the_trainers_address_space_fails_alone(local):
    assert_works(local)
    with room_for(500 * MB):
        with pytest.raises(MemoryError):
            local.map(len, torch.zeros(1).expand(4, 256 * MB))
        assert_works(local)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "remote"])
def test_a_node_with_no_room_for_a_call_fails_that_call_alone(kind, key_file, tmp_path):
    with contextlib.ExitStack() as stack:
        if kind == "local":
            fleet = stack.enter_context(lossfleet.Fleet(2))
        else:
            node = stack.enter_context(serving("--workers", 2, "--key-file", key_file))
            fleet = stack.enter_context(lossfleet.connect(node.address, key_file=key_file))
        assert_works(fleet)
        process = supervisor_of(fleet).parent()
        other = fleet.task(lambda gate: until(gate.exists)).submit([tmp_path / "go"])
        table, look_up = fleet.share(np.ones(70 * MB, "u1")), fleet.task(lambda n, t: int(t[n]))
        # A remote node's frames must fit, or its connection breaks.
        with room_for(110 * MB, process):
            for pending in [look_up.submit([n], t=table) for n in range(3)]:
                with pytest.raises(FleetError, match=r"node .* has no memory for this call"):
                    pending.result(60)
            with pytest.raises(FleetError, match="has no memory"):
                fleet.map(lambda size: np.ones(size, "u1"), [200 * MB])
            assert_works(fleet)
        (tmp_path / "go").touch()
        assert (other.result(60), look_up([0], t=table)) == ([True], [1])
        assert fleet.stats()["retries"] == fleet.stats()["restarts"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_worker_that_ran_out_of_memory_is_replaced(fleet, tmp_path):
    def leak(_):
        """Address space only: no page is touched."""
        (tmp_path / str(os.getpid())).touch()
        most = psutil.Process().memory_info().vms + 400 * MB
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        while malloc(64 * MB):
            pass
        torch.empty(64 * MB)

    with pytest.raises(SampleError, match="can't allocate memory"):
        fleet.map(leak, [0])
    assert fleet.map(lambda _: len(torch.empty(64 * MB)), range(8)) == [64 * MB] * 8
    until(lambda: not psutil.pid_exists(int(os.listdir(tmp_path)[0])))


@pytest.mark.slow
def test_seventy_megabytes_of_small_arrays_travel_both_ways(remote):
    def arrays(_=None):
        return [np.full(8000, at, "f4") for at in range(2200)]

    assert remote.map(lambda at, bank: bank[at][0], [7], bank=remote.share(arrays())) == [7]
    assert remote.map(lambda bank: bank[-1][0], [arrays()]) == [2199]
    np.testing.assert_equal(remote.map(arrays, [0]), [arrays()])


@contextlib.contextmanager
def slow_link(address, bytes_a_second):
    """An address that leads to another. Its connections share that rate in each direction."""
    ways = threading.Lock(), threading.Lock()

    def pump(source, sink, way):
        with contextlib.suppress(OSError):
            while data := source.recv(16_384):
                with way:
                    time.sleep(len(data) / bytes_a_second)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            for _ in range(16):
                near = stack.enter_context(listener.accept()[0])
                far = stack.enter_context(socket.create_connection(addresses.parse(address)))
                for arguments in (near, far, ways[0]), (far, near, ways[1]):
                    threading.Thread(target=pump, args=arguments, daemon=True).start()

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(30)
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.slow
def test_four_megabytes_cross_a_link_of_three_megabits_a_second(node, key_file):
    with (
        slow_link(node.address, 3e6 / 8) as address,
        lossfleet.connect(address, key_file=key_file) as fleet,
    ):
        down = fleet.task(torch.ones).submit([MB])
        up = fleet.task(torch.sum).submit(torch.ones(1, MB))
        assert (up.result(90), down.result(90)[0].sum()) == ([MB], MB)
        assert fleet.stats()["retries"] == 0


@pytest.mark.slow
def test_a_deleted_working_folder_does_no_harm(local, tmp_path, monkeypatch):
    (folder := tmp_path / "run").mkdir()
    monkeypatch.chdir(folder)
    assert_works(local)
    folder.rmdir()
    assert_works(local)
    kill_workers(supervisor_of(local))
    assert_works(local)
    with lossfleet.Fleet(1) as new:
        assert_works(new)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_never_reads_what_its_parent_has_written_over(local):
    x, layer = torch.ones(8, 1 << 16, requires_grad=True), local.layer(torch.neg)
    criterion, task = local.loss(square, reduction="sum"), local.task(torch.neg)
    loss, output, values = criterion(x), layer(x), task(x.detach())
    until((pending := criterion.submit(x)).done)
    wait, go = os.pipe()
    if not (child := os.fork()):
        code = 1
        try:
            torch.set_num_threads(1)  # as a DataLoader does: OpenMP's threads were not forked
            os.read(wait, 1)
            assert torch.equal(output, -x) and torch.equal(torch.stack(values), -x)
            for read in (loss.backward, output.sum().backward, pending.result):
                with pytest.raises(FleetError, match="forked child"):
                    read()
            code = 0
        finally:
            os._exit(code)
    del loss, output, values, pending
    for _ in range(6):
        other = torch.full_like(x, 7).requires_grad_()
        (criterion(other) + layer(other).sum() + task(other.detach())[0].sum()).backward()
    os.write(go, b".")
    os.close(wait), os.close(go)
    assert os.waitpid(child, 0)[1] == 0
