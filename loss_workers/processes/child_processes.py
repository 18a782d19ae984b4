"""Ends workers together with the processes that their samples have started.

Most of those are in the worker's process group. One that has left it is known by its ancestors,
and one that has also lost its parent by a variable in its environment.
"""

import contextlib
import os
import signal
from collections.abc import Collection

import psutil

from ...protocol.machine.environment import WORKER_PID


def begin_family() -> None:
    """Call it in a new worker."""
    os.setpgid(0, 0)
    os.environ[WORKER_PID] = str(os.getpid())


def end_families(workers: Collection[int], others: Collection[int]) -> None:
    """Kills what is left of `workers`, dead or alive. `others` are this process's other workers."""
    # Listed first: killing a process takes it out of its children's ancestry.
    strays = [
        process
        for process in psutil.Process().children(recursive=True)
        if process.pid in workers
        or (process.pid not in others and (not others or _descends(process, workers)))
    ]
    for worker in workers:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker, signal.SIGKILL)
    for process in strays:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _descends(process: psutil.Process, workers: Collection[int]) -> bool:
    marks = set(map(str, workers))
    ancestor: psutil.Process | None = process
    with contextlib.suppress(psutil.Error):
        while ancestor and ancestor.pid != os.getpid():
            if ancestor.pid in workers or ancestor.environ().get(WORKER_PID) in marks:
                return True
            ancestor = ancestor.parent()
    return False
