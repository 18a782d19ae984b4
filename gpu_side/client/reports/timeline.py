"""What `fleet.trace` records, and the file that it writes."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

TRAINER = "trainer"


class Slice(NamedTuple):
    """Something that took time. The times are the trainer's `time.perf_counter`."""

    process: str
    thread: str
    name: str
    began: float
    ended: float
    details: dict[str, Any]


def _apart(timeline: list[Slice]) -> list[Slice]:
    """A worker's chunk is timed by its reply, and replies that arrive together seem to overlap.

    Perfetto drops such slices, so the earlier one moves back.
    """
    moved, next_began = [], dict[tuple[str, str], float]()
    for entry in sorted(timeline, key=lambda entry: entry.ended, reverse=True):
        track = entry.process, entry.thread
        if entry.process != TRAINER and entry.ended > next_began.get(track, math.inf):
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
