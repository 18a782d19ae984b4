"""A trainer's work goes on after its main thread has ended."""

import subprocess
import sys

import pytest

from lossfleet.protocol.machine.threads import JobThread

LATE_TRAINER = """
import threading, torch, lossfleet

def train():
    threading.main_thread().join()
    with lossfleet.Fleet(0) as fleet:
        print(fleet.loss(torch.sum)(torch.ones(8, 1 << 19)).item())

threading.Thread(target=train).start()
"""


def test_a_large_batch_runs_after_the_main_thread_has_ended():
    done = subprocess.run([sys.executable, "-c", LATE_TRAINER], capture_output=True, text=True)
    assert done.stdout.split() == [str(float(1 << 19))], done.stderr


def test_jobs_run_in_order_and_a_failure_ends_only_its_own():
    thread, ran = JobThread("jobs"), []
    for _ in range(3):
        failed = thread.submit(lambda: 1 / 0)
        futures = [thread.submit(lambda number=number: ran.append(number)) for number in range(50)]
        futures[-1].result(10)
        with pytest.raises(ZeroDivisionError):
            failed.result(0)
    assert ran == list(range(50)) * 3
