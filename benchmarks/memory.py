"""How many copies of a large constant, or of a model, a local fleet holds."""

from collections.abc import Iterator

import numpy as np

from .contender import Contender, Lossfleet
from .processes import find_workers, memory_mb, own_processes
from .race import check_agreement, launch
from .results import Figure, Options, Result
from .workloads import WholeModel

NAMES = ("share-array", "share-memmap", "worker-memory")
NO_COPY = 0.05  # of the array's size


class Holder(Lossfleet):
    """Measurements that the trainer takes of itself and its fleet."""

    def share_array(self, options: Options) -> Result:
        copies = self._copies(np.ones(options.size(32_000_000, 100_000)))
        figure = Figure("copies beside the user's own", copies, "x", at_most=1.5)
        description = "a shared array of 256 MB, after each of 8 workers has read all of it"
        return Result("share-array", description, [figure])

    def share_memmap(self, options: Options) -> Result:
        path = f"{self.seat.folder}/table.npy"
        np.save(path, np.ones(options.size(32_000_000, 100_000)))
        copies = self._copies(np.load(path, mmap_mode="r"))
        figure = Figure("copies beside the file's pages", copies, "x", at_most=NO_COPY)
        return Result("share-memmap", "the same as a read-only memmap", [figure])

    def _copies(self, table: np.ndarray) -> float:
        expected = table.sum()  # also maps a file's pages, before the first reading
        before = memory_mb(own_processes())
        handle = self.fleet.share(table)

        def read(table: np.ndarray) -> None:
            if table.sum() != expected:
                raise RuntimeError("the shared array differs on a worker")

        find_workers(self.fleet, self.seat.workers, read, table=handle)
        return (memory_mb(own_processes()) - before) * 1e6 / table.nbytes

    def worker_memory(self, options: Options) -> Result:
        def private() -> np.ndarray:
            return np.array([worker.memory_full_info().uss for worker in self.workers])

        def train(width: int) -> dict[int, np.ndarray]:
            self.load(WholeModel(samples=2 * self.seat.workers, length=1, width=width))
            return {3: self.run(range(4), {})[3].fingerprint}

        train(8)  # what a worker needs for any model is not this one's doing
        before = private()
        found = train(options.size(2000, 50))
        rise = (private() - before).max() / self.workload.model_bytes

        loop = Contender(self.seat)
        loop.load(self.workload)
        expected = {3: loop.run(range(3, 4), {})[0].fingerprint}
        check_agreement({"loop": expected, "lossfleet": found})
        figure = Figure("largest private memory, over the model's size", rise, "x", at_most=2.2)
        description = "8 workers after 4 steps of a trainable model of 16 MB"
        return Result("worker-memory", description, [figure])


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    # A fresh fleet for each, which has no spare buffer to hide a copy in.
    for group in [names] if options.quick else [[name] for name in names]:
        with launch({"holder": Holder}, options.size(8, 2)) as teams, teams["holder"].turn():
            for name in group:
                yield teams["holder"].call(name.replace("-", "_"), options)[0]
