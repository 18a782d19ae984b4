"""A way to run a step, timed from inside its own trainer process.

The plain loop, the ceiling, DDP and lossfleet are here; the pools are in ``rivals``.
"""

import contextlib
import datetime
import time
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import lossfleet

from .injection import evaluate_here
from .processes import DEADLINE, find_workers
from .workloads import Batch, Loss, Step, WholeModel, Workload

Setting = dict[str, Any]
Choices = dict[str, list[Any]]


@dataclass(frozen=True)
class Seat:
    """One process's place in its team."""

    workers: int
    rank: int
    barrier: Barrier
    folder: str  # private to the team, and removed after it


class Record(NamedTuple):
    """One step."""

    seconds: float
    cpu_seconds: float  # of this process, all its threads
    fingerprint: np.ndarray


class Contender(contextlib.ExitStack):
    """The plain loop. Subclasses start their workers in ``start`` and change ``step``."""

    @staticmethod
    def ranks(workers: int) -> int:
        """How many processes the harness starts."""
        return 1

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self.seat = seat

    def start(self) -> None:
        pass

    def load(self, workload: Workload) -> Choices:
        """Take up a workload, and return what a trial should settle, in order."""
        self.workload: Any = workload
        return {}

    def inputs(self, number: int) -> Batch:
        return self.workload.inputs(number)

    def step(self, batch: Batch, **setting: Any) -> None:
        self.workload.plain(batch)

    def align(self) -> None:
        """Wait for the other ranks."""

    def fingerprint(self, batch: Batch) -> np.ndarray:
        return self.workload.fingerprint(batch)

    def run(self, numbers: range, setting: Setting) -> list[Record]:
        """Only ``step`` is on the clock."""
        records = []
        for number in numbers:
            batch = self.inputs(number)
            self.align()
            cpu_began, began = time.process_time(), time.perf_counter()
            self.step(batch, **setting)
            spent = time.perf_counter() - began, time.process_time() - cpu_began
            self.align()
            records.append(Record(*spent, self.fingerprint(batch)))
        return records


class Ceiling(Contender):
    """Bare processes that each hold an equally costly share already, and send nothing."""

    @staticmethod
    def ranks(workers: int) -> int:
        return workers

    def inputs(self, number: int) -> Batch:
        return self.workload.share(super().inputs(number), self.seat.rank, self.seat.workers)

    def load(self, workload: Workload) -> Choices:
        # A worker may differentiate a few samples at a time, which keeps its graph in the cache.
        # So the ceiling may too. None is the plain loop's single backward pass.
        chunked = isinstance(workload, Loss)
        return super().load(workload) | ({"chunks": [None, 4, 16]} if chunked else {})

    def step(self, batch: Batch, chunks: int | None = None) -> None:
        if not len(batch.pred):  # more processes than samples
            batch.pred.grad = torch.zeros_like(batch.pred)
        elif chunks:
            self.workload.injected(batch, evaluate_here, min(chunks, len(batch.pred)))
        else:
            super().step(batch)

    def align(self) -> None:
        self.seat.barrier.wait(DEADLINE)


class _ShareLoss(nn.Module):
    """DDP wants one forward pass for each backward pass, so the loop goes inside a module."""

    def __init__(self, workload: WholeModel) -> None:
        super().__init__()
        self.model, self.loss = workload.model, workload.loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(batch)


class DataParallel(Ceiling):
    """DDP over gloo. Each rank holds its share already, balanced as the ceiling's is."""

    def start(self) -> None:
        torch.distributed.init_process_group(
            "gloo",
            init_method=f"file://{self.seat.folder}/store",
            rank=self.seat.rank,
            world_size=self.seat.workers,
            timeout=datetime.timedelta(seconds=DEADLINE),
        )
        self.callback(torch.distributed.destroy_process_group)

    def load(self, workload: WholeModel) -> Choices:
        module = _ShareLoss(workload)
        self.wrapped = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        return super().load(workload)

    def step(self, batch: Batch, **setting: Any) -> None:
        self.workload.descend(self.wrapped(batch) * self.seat.workers)

    def fingerprint(self, batch: Batch) -> np.ndarray:
        # Every rank holds the whole gradient, and the harness adds the ranks up.
        return super().fingerprint(batch) / self.seat.workers


class Lossfleet(Contender):
    """A local fleet with default settings."""

    def start(self) -> None:
        self.fleet = self.enter_context(lossfleet.Fleet(self.seat.workers))
        self.workers = find_workers(self.fleet, self.seat.workers)

    def load(self, workload: Workload) -> Choices:
        self.call: Step = workload.through(self.fleet)
        return super().load(workload)

    def step(self, batch: Batch, **setting: Any) -> None:
        self.call(batch)
