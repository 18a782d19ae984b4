"""Waits for a request, with a progress bar on a terminal once the wait grows long."""

import math
import os
import sys
import time

from .request import Request

QUIET_SECONDS = 10.0


def wait(request: Request, timeout: float | None) -> bool:
    """Whether the request ended in time."""
    now = time.monotonic()
    deadline = math.inf if timeout is None else now + timeout
    if request.wait(min(deadline, request.began + QUIET_SECONDS) - now):
        return True
    wanted = os.environ.get("LOSSFLEET_PROGRESS", "").strip().lower() not in (
        "0",
        "false",
        "off",
    )
    if time.monotonic() >= deadline or not (wanted and sys.stderr and sys.stderr.isatty()):
        return request.wait(deadline - time.monotonic())

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    # Two threads that each redirected the streams could restore them in the wrong order.
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(f"lossfleet: {request.call.name}", total=request.units)
        while not request.done and (left := deadline - time.monotonic()) > 0:
            bar.update(task, completed=request.finished_units)
            request.wait(min(left, 0.2))
    return request.done
