"""What fn shares with other processes: blocks of memory, a Manager's objects, and programs."""

import multiprocessing
import os
import subprocess
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest
import torch

from lossfleet import SampleError


def test_a_worker_starts_no_tracker_that_would_unlink_the_trainers_block(local):
    def read(at, name):
        attached = SharedMemory(name)
        value = attached.buf[at]
        attached.close()
        return value, [child.cmdline() for child in psutil.Process().children()]

    block = SharedMemory(create=True, size=2)
    try:
        block.buf[:2] = b"\x07\x09"
        assert local.map(read, range(2), name=block.name) == [(7, []), (9, [])]
    finally:
        block.close()
        block.unlink()


def test_local_workers_use_a_managers_dict_and_queue(local):
    def scaled(x, key, cache, seen):
        seen.put(key)
        return x * cache[key]

    with multiprocessing.get_context("spawn").Manager() as manager:
        cache, seen = manager.dict({0: 2.0, 1: 3.0}), manager.Queue()
        x = torch.ones(2, requires_grad=True)
        local.loss(scaled, reduction="sum")(x, range(2), cache=cache, seen=seen).backward()
        assert x.grad.tolist() == [2, 3]
        assert {seen.get(timeout=5), seen.get(timeout=5)} == {0, 1}


def test_a_remote_worker_never_gets_the_key_to_the_trainers_managers(remote):
    [key] = remote.map(lambda _: bytes(multiprocessing.current_process().authkey), [0])
    assert key != bytes(multiprocessing.current_process().authkey)


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("ending", ["exit 3", "exec sleep 30"])
def test_an_error_shows_the_end_of_a_programs_captured_output(local, ending, text):
    def solve(script):
        try:
            options = {"check": True, "capture_output": True, "text": text, "timeout": 1}
            subprocess.run(["sh"], input=script if text else os.fsencode(script), **options)
        except subprocess.SubprocessError as error:
            raise RuntimeError("no solution") from error

    with pytest.raises(SampleError) as caught:
        local.map(solve, [f"seq 100000; echo negative conductivity >&2; {ending}"])
    message = str(caught.value)
    assert message.endswith("99999\n100000\n\nThe program's stderr:\nnegative conductivity")
    assert len(message) < 6000
