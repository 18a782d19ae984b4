"""Objects that live in processes of their own, to be called, paused and measured from outside."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

import lossfleet

DEADLINE = 300.0  # seconds for any one call

# Children fork from a template that has only imported. Any optimizer would load Dynamo.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])


class Team:
    """One process for each factory, holding the context manager that the factory builds.

    Whatever those processes start belongs to the team too.
    """

    def __init__(self, *factories: Callable[[], Any]) -> None:
        self._links: list[Connection] = []
        self._members: list[multiprocessing.process.BaseProcess] = []
        self._paused: list[psutil.Process] = []
        for factory in factories:
            near, far = CONTEXT.Pipe()
            member = CONTEXT.Process(target=_serve, args=(factory, far))
            member.start()
            far.close()
            self._links.append(near)
            self._members.append(member)

    def call(self, method: str, *args: object) -> list[Any]:
        """Call a method in every member at once, and return their answers in order."""
        self.send(method, *args)
        return self.receive()

    def send(self, method: str, *args: object) -> None:
        for link in self._links:
            link.send((method, args))

    def answered(self, timeout: float) -> bool:
        return bool(wait([*self._links, *(m.sentinel for m in self._members)], timeout))

    def receive(self) -> list[Any]:
        answers: dict[object, Any] = {}
        while len(answers) < len(self._links):
            ready = wait([*self._links, *(m.sentinel for m in self._members)], DEADLINE)
            links = [link for link in self._links if link in ready]
            if not links:
                raise RuntimeError("a benchmark process died" if ready else "no answer in time")
            for link in links:
                failure, answers[link] = link.recv()
                if failure:
                    raise RuntimeError(f"a benchmark process failed:\n{failure}")
        return [answers[link] for link in self._links]

    def processes(self) -> list[psutil.Process]:
        """Every process of the team, parents before their children."""
        found = []
        for member in self._members:
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(member.pid)
                found += [root, *root.children(recursive=True)]
        return found

    def pause(self) -> None:
        self._paused = self.processes()
        _signal(self._paused, signal.SIGSTOP)

    def resume(self) -> None:
        _signal(self._paused[::-1], signal.SIGCONT)
        self._paused = []

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Let a paused team run for the length of the block."""
        self.resume()
        try:
            yield
        finally:
            self.pause()

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *error: object) -> None:
        self.resume()
        processes = self.processes()
        for link in self._links:
            link.close()
        for member in self._members:
            member.join(15)
        _signal(processes, signal.SIGKILL)


def find_workers(
    fleet: "lossfleet.Fleet", count: int, errand: Callable[..., object] = dict, **shared: object
) -> list[psutil.Process]:
    """Ask the workers for their process ids until ``count`` living ones have answered.

    Each runs ``errand(**shared)`` first.
    """

    def answer(seconds: float, **shared: object) -> int:
        errand(**shared)
        time.sleep(seconds)
        return os.getpid()

    found: set[int] = set()
    for lap in range(1, 61):
        # Longer waits leave samples for the workers that are slow to start.
        found.update(fleet.map(answer, [0.005 * lap] * 2 * count, **shared))
        found = set(filter(psutil.pid_exists, found))
        if len(found) == count:
            return [psutil.Process(pid) for pid in sorted(found)]
    raise RuntimeError(f"{len(found)} workers answered in place of {count}")


def own_processes() -> list[psutil.Process]:
    """This process and all its descendants."""
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def memory_mb(processes: list[psutil.Process]) -> float:
    """Proportional set size, so that a page which several of them map counts once.

    Pages of libraries are left out: their share moves whenever any other program loads torch.
    """

    def kibibytes(process: psutil.Process) -> float:
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))

    return _total(processes, kibibytes) * 1024 / 1e6


def idle_percent(processes: list[psutil.Process], seconds: float) -> float:
    """The share of one core that the processes use over the next ``seconds``."""
    before = cpu_seconds(processes)
    time.sleep(seconds)
    return 100 * (cpu_seconds(processes) - before) / seconds


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return _total(processes, lambda process: sum(process.cpu_times()[:2]))


def _total(processes: list[psutil.Process], read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            total += read(process)
    return total


def _signal(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _serve(factory: Callable[[], Any], link: Connection) -> None:
    # The first collection copies every page inherited from the template. Keep that out of
    # the times and memory figures that follow.
    gc.collect()
    with link, contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            with factory() as held:
                while True:
                    method, args = link.recv()
                    link.send((None, getattr(held, method)(*args)))
        except Exception:
            link.send((traceback.format_exc(), None))
