"""The default count of workers under Slurm's variables, on a machine of 64 cores."""

import pytest

from lossfleet.protocol.machine.cores import default_workers

FOUR_TASKS = "SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_GTIDS=4,5,6,7"
ONE_TASK = "SLURM_STEP_TASKS_PER_NODE=1 SLURM_GTIDS=0"

# The variables, the cores that the process is bound to, and the workers that it should start.
CASES = {
    "srun -c 6": (f"{FOUR_TASKS} SLURM_CPUS_PER_TASK=6 SLURM_CPUS_ON_NODE=24", 64, 6),
    "srun -c 6, bound": (f"{FOUR_TASKS} SLURM_CPUS_PER_TASK=6 SLURM_CPUS_ON_NODE=24", 6, 6),
    "srun --exclusive": (f"{FOUR_TASKS} SLURM_CPUS_ON_NODE=64", 64, 16),
    "srun --overcommit": (f"{FOUR_TASKS} SLURM_CPUS_ON_NODE=1", 64, 1),
    "tasks that are ranks": (f"{FOUR_TASKS} SLURM_CPUS_PER_TASK=6 LOCAL_WORLD_SIZE=4", 64, 6),
    "srun torchrun": (f"{ONE_TASK} SLURM_CPUS_PER_TASK=32 LOCAL_WORLD_SIZE=4", 64, 8),
    "a batch script": ("SLURM_GTIDS=0 SLURM_CPUS_PER_TASK=6 SLURM_CPUS_ON_NODE=24", 64, 24),
    "salloc's shell on a login machine": ("SLURM_CPUS_PER_TASK=6", 64, 64),
}


@pytest.mark.parametrize(("variables", "cores", "workers"), CASES.values(), ids=CASES)
def test_a_trainer_keeps_to_the_cores_that_slurm_granted(monkeypatch, variables, cores, workers):
    monkeypatch.setattr("loky.cpu_count", lambda: cores)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert (default_workers(1), default_workers(2)) == (workers, max(1, workers // 2))
