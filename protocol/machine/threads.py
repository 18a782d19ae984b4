"""Runs jobs on another thread, for as long as the process lives.

A `ThreadPoolExecutor` refuses work, and cannot even be imported, once the main thread has ended,
though a training thread may go on for hours after that.
"""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class JobThread:
    """A thread that runs jobs in the order given, and exists only while it has some."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs = collections.deque[tuple[Callable[[], Any], Future[Any]]]()
        self._lock = threading.Lock()
        self._is_running = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name=self._name).start()
                self._is_running = True
            self._jobs.append((job, future))
        return future

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._is_running = False
                    return
                job, future = self._jobs.popleft()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
