"""Waits for a request. A long wait gets a bar on a terminal, and a line on what is awaited."""

import logging
import math
import os
import sys
import time

from ....protocol.messages import FOR_A_SAMPLE, FOR_LOADING, FOR_STARTING, Awaited
from ..request import Request

log = logging.getLogger("lossfleet")

QUIET_SECONDS = 10.0
STALLED_SECONDS = 30.0

_AWAITED = {
    FOR_STARTING: "the workers to start",
    FOR_LOADING: "a worker to load it: an import, unpickling, or a per_worker factory",
    FOR_A_SAMPLE: "sample {}",
}


class Stalls:
    """Logs what a slow call waits for. The wait before a function's next line doubles each time."""

    def __init__(self) -> None:
        self._patience: dict[str, float] = {}

    def hear(self, awaited: Awaited, request: Request, node: str) -> None:
        name, seconds = request.call.name, awaited.seconds
        if seconds >= self._patience.get(name, STALLED_SECONDS):
            self._patience[name] = 2 * seconds
            what = _AWAITED.get(awaited.what, "a free worker").format(
                request.sample_of(awaited.unit)
            )
            log.warning("%s has waited %.0f seconds on node %s for %s", name, seconds, node, what)


def wait(request: Request, timeout: float | None) -> bool:
    """Whether the request ended in time."""
    now = time.monotonic()
    deadline = math.inf if timeout is None else now + timeout
    if request.ending.wait(min(deadline, request.began + QUIET_SECONDS) - now):
        return True
    wanted = os.environ.get("LOSSFLEET_PROGRESS", "").strip().lower() not in ("0", "false", "off")
    if time.monotonic() >= deadline or not (wanted and sys.stderr and sys.stderr.isatty()):
        return request.ending.wait(deadline - time.monotonic())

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
        task = bar.add_task(f"lossfleet: {request.call.name}", total=request.call.count)
        while not request.ending.done and (left := deadline - time.monotonic()) > 0:
            if request.is_prepared:
                bar.update(task, completed=request.sample_of(request.exchange.finished_units))
            request.ending.wait(min(left, 0.2))
    return request.ending.done
