"""What a fleet counts."""

import math
import threading
from typing import Any

from .summary import Period, advise_preload, summarize
from .timeline import TRAINER, Slice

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
_BY_CALLERS = ("calls", "samples", "skipped", "replayed", "wait_seconds")
LOCAL = "local"


class Statistics:
    """A node's counts have one writer, the dispatcher; callers count their own under a lock."""

    def __init__(self) -> None:
        self.timelines: list[list[Slice]] = []
        self._nodes: dict[str, dict[str, float]] = {}
        self._callers: dict[str, float] = dict.fromkeys(_BY_CALLERS, 0)
        self.ready = math.inf  # when start-up ended, with the first reply
        self._period, self._before = Period(), self.stats()
        self._slow_imports: list[str] = []  # on workers, since the fleet started
        self._lock = threading.Lock()

    def node(self, name: str | None) -> dict[str, float]:
        name = name or LOCAL
        if name not in self._nodes:
            self._nodes[name] = dict.fromkeys(("workers", *_BY_NODE), 0)
        return self._nodes[name]

    def count_call(self, samples: int) -> None:
        with self._lock:
            self._callers["calls"] += 1
            self._callers["samples"] += samples

    def count(self, name: str, amount: float) -> None:
        with self._lock:
            self._callers[name] += amount

    def note(self, entry: Slice) -> None:
        for timeline in self.timelines:
            timeline.append(entry)

    def note_ready(self, now: float) -> None:
        self.ready, self._before = now, self.stats() | dict.fromkeys(_BY_CALLERS, 0)

    def note_slow_imports(self, modules: list[str]) -> None:
        # Workers import parts of lossfleet on first use, and those are not the user's to name.
        others = [name for name in modules if name.partition(".")[0] != "lossfleet"]
        self._slow_imports = list(dict.fromkeys([*self._slow_imports, *others]))

    def note_plain_autograd(self) -> None:
        """A call has ended that could have had `compile` or `vectorize`, and had neither."""
        self._period.has_plain_autograd = True

    def note_spread(self, units: int) -> None:
        """A call has ended that had so many more units than samples."""
        self._period.spread += units

    def note_replays(self, replayed: int, not_replayed: dict[str, int], cause: str) -> None:
        """A call has ended under `compile`. `cause` is that of the samples that were refused."""
        with self._lock:
            self._callers["replayed"] += replayed
            if not_replayed:
                self._period.not_replayed.update(not_replayed)
                self._period.refusal = cause or self._period.refusal

    def note_trainer(self, name: str, began: float, ended: float, waits: bool = False) -> None:
        if ended > self.ready:
            period, since = self._period, began if began > self.ready else self.ready
            period.ended = ended
            if since < period.began:
                period.began = since
            if waits:
                period.waiting += ended - since
            else:
                period.packing += ended - since
        if self.timelines:
            self.note(Slice(TRAINER, threading.current_thread().name, name, began, ended, {}))

    def stats(self) -> dict[str, Any]:
        nodes = {name: dict(counts) for name, counts in self._nodes.copy().items()}
        totals = {name: sum(counts[name] for counts in nodes.values()) for name in _BY_NODE}
        return {**totals, **self._callers, "nodes": nodes}

    def summary(self) -> str:
        period, before, now = self._period, self._before, self.stats()
        self._period, self._before = Period(), now
        gained = {name: now[name] - before[name] for name in (*_BY_NODE, *_BY_CALLERS)}
        sizes = [counts["workers"] for counts in now["nodes"].values() if counts["workers"]]
        text = summarize(period, gained, sum(sizes), len(sizes))
        if sizes and self._slow_imports:
            text += advise_preload(self._slow_imports, is_local=LOCAL in now["nodes"])
        return text
