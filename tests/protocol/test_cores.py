"""The default count of workers under real launchers, on a machine that seems to have 24 cores."""

import os
import subprocess
import sys

import pytest
from cluster import isolated, own_names

pytestmark = pytest.mark.integration

PRELUDE = """
import os, loky, torch
from lossfleet.protocol.machine.cores import default_workers

loky.cpu_count = lambda: 24

def report():
    torch.distributed.barrier()
    os.write(1, f"workers={default_workers(1)} ".encode())
    torch.distributed.barrier()
"""

SPAWN = """
def train(rank):
    store = f"file://{os.getcwd()}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=3)
    report()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=3, start_method=%r)
"""

LIGHTNING = """
from lightning.fabric import Fabric

Fabric(accelerator="cpu", devices=3, strategy="ddp").launch()
report()
"""

# What torchrun's --numa-binding does, which itself needs GPUs. A real core stands for 12.
BOUND = """
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"]) // 2]])
loky.cpu_count = lambda: min(12 * len(os.sched_getaffinity(0)), int(os.environ["QUOTA"]))
torch.distributed.init_process_group("gloo")
for os.environ["QUOTA"] in "100", "16":
    report()
assert len(os.sched_getaffinity(0)) == 1
"""


def counts(folder, script, *launcher):
    (folder / "train.py").write_text(PRELUDE + script)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *launcher, "train.py"]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | loopback, text=True)
    return [int(word[8:]) for word in output.split() if word.startswith("workers=")]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_ranks_of_mp_spawn_divide_the_cores(method, tmp_path):
    assert counts(tmp_path, SPAWN % method) == [8, 8, 8]


# These launchers listen on every interface.
@isolated
def test_the_ranks_of_lightnings_launcher_divide_the_cores(tmp_path):
    own_names(tmp_path)
    assert counts(tmp_path, LIGHTNING) == [8, 8, 8]


@isolated
def test_bound_ranks_divide_the_cores_and_the_quota_once(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs 2 cores")
    own_names(tmp_path)
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-port=29500"
    assert counts(tmp_path, BOUND, *torchrun) == [6] * 4 + [4] * 4
