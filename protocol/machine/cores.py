"""How many workers this process may start, beside the other trainers of its launcher."""

import contextlib
import multiprocessing
import os
import re

import psutil

from .threads import JobThread


def default_workers(threads: int) -> int:
    """The cores within affinity, cgroup quota and Slurm's grant, shared among threads and ranks."""
    from loky import cpu_count

    found = _trainers()
    ranks = max(len(found), int(os.environ.get("LOCAL_WORLD_SIZE") or 1))

    def count_together() -> int:
        _use_cores_of(found)
        return int(cpu_count())

    # Ranks that are bound to cores of their own divide what they have together. Affinity belongs
    # to a thread, so a new one can count that, within the quota, and leave this one as it is.
    together = JobThread("lossfleet-cores").submit(count_together).result()
    share: int = min(cpu_count(), together // ranks)
    return max(1, min(share, _slurm_share(ranks) or share) // threads)


def _slurm_share(ranks: int) -> int | None:
    """This trainer's part of the cores that Slurm granted here. Not every cluster binds to them."""
    # Outside srun there is one task, the batch script, which may use all that the job has here.
    tasks = len(os.environ.get("SLURM_GTIDS", "0").split(","))
    if "SLURM_STEP_TASKS_PER_NODE" in os.environ and os.environ.get("SLURM_CPUS_PER_TASK"):
        cores = tasks * int(os.environ["SLURM_CPUS_PER_TASK"])
    elif os.environ.get("SLURM_CPUS_ON_NODE"):
        cores = int(os.environ["SLURM_CPUS_ON_NODE"])
    else:
        return None
    # Either each task is a rank, or one task is a launcher that has started them all.
    return max(1, cores // max(tasks, ranks))


def _use_cores_of(processes: list[psutil.Process]) -> None:
    if hasattr(os, "sched_setaffinity"):
        for process in processes:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(process.pid))


def _trainers() -> list[psutil.Process]:
    """This process and the other ranks on its machine. Only torchrun says how many they are."""
    me = psutil.Process()
    spawned = multiprocessing.parent_process() is not None
    if not (spawned or "LOCAL_RANK" in os.environ):
        return [me]
    parent = me.parent()
    siblings = parent.children() if parent else [me]
    if spawned:
        # The command lines of mp.spawn's ranks differ only in the numbers of their pipes.
        command = _command(me)
        return [process for process in siblings if _command(process) == command]
    # Under Lightning's launcher, rank 0 is the parent of the others.
    ranks = {_rank(process): process for process in siblings + me.children()}
    ranks = {"0": parent or me, **ranks, os.environ["LOCAL_RANK"]: me}
    return [process for rank, process in ranks.items() if rank]


def _command(process: psutil.Process) -> str:
    try:
        return re.sub(r"\d+", "", " ".join(process.cmdline()))
    except psutil.Error:
        return ""


def _rank(process: psutil.Process) -> str:
    """The local rank that it started with, if it belongs to this job."""
    try:
        variables = process.environ()
    except psutil.Error:
        return ""
    same_job = variables.get("MASTER_PORT") == os.environ.get("MASTER_PORT")
    return variables.get("LOCAL_RANK", "") if same_job else ""
