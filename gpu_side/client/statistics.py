"""What a fleet counts, and the timeline that it can record."""

import json
import math
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

from .summary import Period, summarize

_BY_NODE = (
    "chunks",
    "samples",
    "bytes_sent",
    "bytes_received",
    "retries",
    "restarts",
    "compute_seconds",
    "transfer_seconds",
)
_BY_CALLERS = ("calls", "samples", "skipped", "wait_seconds")
LOCAL = "local"
_TRAINER = "trainer"


class Slice(NamedTuple):
    """Something that took time. The times are the trainer's `time.perf_counter`."""

    process: str
    thread: str
    name: str
    began: float
    ended: float
    details: dict[str, Any]


class Statistics:
    """A node's counts have one writer, the dispatcher; callers count their own under a lock."""

    def __init__(self) -> None:
        self.timelines: list[list[Slice]] = []
        self._nodes: dict[str, dict[str, float]] = {}
        self._callers: dict[str, float] = dict.fromkeys(_BY_CALLERS, 0)
        self.ready = math.inf  # when start-up ended, with the first reply
        self._period, self._before = Period(), self.stats()
        self._lock = threading.Lock()

    def node(self, name: str | None) -> dict[str, float]:
        name = name or LOCAL
        if name not in self._nodes:
            self._nodes[name] = dict.fromkeys(("workers", *_BY_NODE), 0)
        return self._nodes[name]

    def count(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._callers[name] += amount

    def note(self, entry: Slice) -> None:
        for timeline in self.timelines:
            timeline.append(entry)

    def note_ready(self, now: float) -> None:
        self.ready, self._before = now, self.stats() | dict.fromkeys(_BY_CALLERS, 0)

    def note_vectorized(self) -> None:
        self._period.vectorized = True

    def note_trainer(self, name: str, began: float, ended: float, waits: bool = False) -> None:
        if ended > self.ready:
            period, since = self._period, max(began, self.ready)
            period.began, period.ended = min(period.began, since), ended
            if waits:
                period.waiting += ended - since
            else:
                period.packing += ended - since
        if self.timelines:
            self.note(Slice(_TRAINER, threading.current_thread().name, name, began, ended, {}))

    def stats(self) -> dict[str, Any]:
        nodes = {name: dict(counts) for name, counts in self._nodes.copy().items()}
        totals = {name: sum(counts[name] for counts in nodes.values()) for name in _BY_NODE}
        return {**totals, **self._callers, "nodes": nodes}

    def summary(self) -> str:
        period, before, now = self._period, self._before, self.stats()
        self._period, self._before = Period(), now
        gained = {name: now[name] - before[name] for name in (*_BY_NODE, *_BY_CALLERS)}
        sizes = [counts["workers"] for counts in now["nodes"].values() if counts["workers"]]
        return summarize(period, gained, sum(sizes), len(sizes))


def _apart(timeline: list[Slice]) -> list[Slice]:
    """A worker's chunk is timed by its reply, and replies that arrive together seem to overlap.

    Perfetto drops such slices, so the earlier one moves back.
    """
    moved, next_began = [], dict[tuple[str, str], float]()
    for entry in sorted(timeline, key=lambda entry: entry.ended, reverse=True):
        track = entry.process, entry.thread
        if entry.process != _TRAINER and entry.ended > next_began.get(track, math.inf):
            ended = next_began[track]
            entry = entry._replace(began=ended - (entry.ended - entry.began), ended=ended)
        next_began[track] = entry.began
        moved.append(entry)
    return moved


def write_trace(path: str | os.PathLike[str], timeline: list[Slice]) -> None:
    """In Chrome's trace format, which Perfetto reads."""
    events: list[dict[str, Any]] = []
    numbers: dict[tuple[str, ...], int] = {}
    timeline = _apart(timeline)
    zero = min((entry.began for entry in timeline), default=0.0)
    for entry in sorted(timeline, key=lambda entry: entry.began):
        process, thread = (entry.process,), (entry.process, entry.thread)
        for kind, track in (("process_name", process), ("thread_name", thread)):
            if track not in numbers:
                numbers[track] = len(numbers) + 1
                where = {"pid": numbers[process], "tid": numbers[track]}
                events.append({"ph": "M", "name": kind, "args": {"name": track[-1]}, **where})
        # Whole microseconds, or rounding would bring an overlap back.
        began, ended = (round(1e6 * (time - zero)) for time in (entry.began, entry.ended))
        events.append(
            {
                "ph": "X",
                "name": entry.name,
                "pid": numbers[process],
                "tid": numbers[thread],
                "ts": began,
                "dur": ended - began,
                "args": entry.details,
            }
        )
    Path(path).expanduser().write_text(json.dumps({"traceEvents": events}))
