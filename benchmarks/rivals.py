"""The libraries that people would pick instead, each spreading chunks over persistent workers."""

import functools
import logging
import math
import multiprocessing
import os
import queue
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
import torch

from .contender import Choices, Contender
from .injection import Answer, Chunk, evaluate, resolve
from .isolation import is_isolated
from .processes import DEADLINE
from .workloads import Batch, Loss, Workload


class Rival(Contender):
    """A pool inside the hand-written autograd Function."""

    # Ways to use the library, which the trial settles before the number of chunks.
    styles: ClassVar[Choices] = {}

    def load(self, workload: Workload) -> Choices:
        super().load(workload)
        counts = {1} | {
            min(math.ceil(self.seat.workers * 2**k), workload.samples) for k in range(-2, 5)
        }
        return {**self.styles, "chunks": sorted(counts)}

    def step(self, batch: Batch, *, chunks: int, **style: Any) -> None:
        self.workload.injected(batch, functools.partial(self.spread, **style), chunks)

    def spread(self, chunks: list[Chunk], **style: Any) -> list[Answer]:
        raise NotImplementedError


class Threads(Rival):
    def start(self) -> None:
        self.pool = self.enter_context(ThreadPoolExecutor(self.seat.workers))

    def load(self, workload: Loss) -> Choices:
        # Whoever picks threads compiles a numba function with nogil=True.
        getattr(resolve(workload.function), "targetoptions", {})["nogil"] = True
        return super().load(workload)

    def spread(self, chunks: list[Chunk]) -> list[Answer]:
        return list(self.pool.map(evaluate, chunks))


class Pool(Rival):
    def start(self) -> None:
        self.pool = self.enter_context(multiprocessing.get_context("fork").Pool(self.seat.workers))

    def spread(self, chunks: list[Chunk]) -> list[Answer]:
        return self.pool.map(evaluate, chunks, chunksize=1)


class Joblib(Rival):
    def start(self) -> None:
        import joblib

        # Memory maps pay for arrays that are sent again. These are new on every step, and a
        # persistent Parallel would keep each one's file until it closed.
        parallel = joblib.Parallel(
            self.seat.workers, batch_size=1, pre_dispatch="all", max_nbytes=None
        )
        self.parallel, self.delayed = self.enter_context(parallel), joblib.delayed(evaluate)

    def spread(self, chunks: list[Chunk]) -> list[Answer]:
        return self.parallel([self.delayed(chunk) for chunk in chunks])


def _require_isolation(library: str) -> None:
    if not is_isolated():
        raise RuntimeError(f"{library} runs only in a network namespace with nothing but loopback")


class Addressed(Rival):
    """Workers that are called by name: in turn and all at once, or each as it comes free."""

    styles: ClassVar[Choices] = {"as_free": [False, True]}

    def spread(self, chunks: list[Chunk], as_free: bool, **style: Any) -> list[Answer]:
        workers, send = self.seat.workers, functools.partial(self.send, **style)
        calls = [send(i % workers, c) for i, c in enumerate(chunks[: workers if as_free else None])]
        busy = {call: worker for worker, call in enumerate(calls)}
        for chunk in chunks[len(calls) :]:
            worker = busy.pop(self.first_done(list(busy)))
            calls.append(send(worker, chunk))
            busy[calls[-1]] = worker
        return self.gather(calls)

    def send(self, worker: int, chunk: Chunk, **style: Any) -> Any:
        raise NotImplementedError

    def first_done(self, calls: list[Any]) -> Any:
        raise NotImplementedError

    def gather(self, calls: list[Any]) -> list[Answer]:
        raise NotImplementedError


class _Evaluator:
    def evaluate(self, chunk: Chunk) -> Answer:
        return evaluate(chunk)


class Ray(Addressed):
    """Actors. Large arrays go through Ray's shared-memory store."""

    def start(self) -> None:
        _require_isolation("Ray")
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ["HOME"] = self.seat.folder  # Ray writes a token there
        import ray

        ray.init(
            address="local",
            num_cpus=self.seat.workers,
            num_gpus=0,
            object_store_memory=2**30,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=self.seat.folder,
        )
        self.callback(ray.shutdown)
        actor = ray.remote(num_cpus=1)(_Evaluator)
        self.actors = [actor.remote() for _ in range(self.seat.workers)]
        ray.get([each.__ray_ready__.remote() for each in self.actors], timeout=DEADLINE)
        self.ray = ray

    def send(self, worker: int, chunk: Chunk) -> Any:
        return self.actors[worker].evaluate.remote(chunk)

    def first_done(self, calls: list[Any]) -> Any:
        return self.ray.wait(calls)[0][0]

    def gather(self, calls: list[Any]) -> list[Answer]:
        return self.ray.get(calls)


class Dask(Rival):
    """Futures, with the chunks inside the tasks or scattered to the workers first."""

    styles: ClassVar[Choices] = {"scatter": [False, True]}

    def start(self) -> None:
        _require_isolation("Dask")
        import dask
        import distributed

        quiet = {
            "distributed.admin.large-graph-warning-threshold": "1TB",
            "distributed.worker.profile.enabled": False,
            "temporary-directory": self.seat.folder,
        }
        self.enter_context(dask.config.set(quiet))
        cluster = distributed.LocalCluster(
            n_workers=self.seat.workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
        self.enter_context(cluster)
        self.client = self.enter_context(distributed.Client(cluster, direct_to_workers=True))

    def spread(self, chunks: list[Chunk], scatter: bool) -> list[Answer]:
        work = self.client.scatter(chunks, hash=False) if scatter else chunks
        return self.client.gather(self.client.map(evaluate, work, pure=False))


def _evaluate_tensors(chunk: Chunk) -> tuple[float, torch.Tensor]:
    value, gradients = evaluate(
        chunk._replace(pred=chunk.pred.numpy(), target=chunk.target.numpy())
    )
    return value, torch.from_numpy(gradients)


class Rpc(Addressed):
    """torch RPC. Arrays are pickled; tensors take TensorPipe's own channels."""

    styles: ClassVar[Choices] = {"tensors": [False, True], **Addressed.styles}
    transports: ClassVar[list[str] | None] = None

    def start(self) -> None:
        from torch.distributed import rpc

        self.rpc = rpc
        warnings.filterwarnings("ignore", "You are using a Backend")  # raised by init_rpc itself
        fork = multiprocessing.get_context("fork")
        for rank in range(1, self.seat.workers + 1):
            worker = fork.Process(target=self._serve, args=(rank,), daemon=True)
            worker.start()
            self.callback(worker.join, 5)
        self._join(0)
        self.callback(rpc.shutdown)

    def _join(self, rank: int) -> None:
        # One thread serves a worker's calls, in order, which is also the common thread limit.
        options = self.rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=1 if rank else 4,
            init_method=f"file://{self.seat.folder}/store",
            rpc_timeout=DEADLINE,
            _transports=self.transports,
        )
        size = self.seat.workers + 1
        self.rpc.init_rpc(f"rank{rank}", rank=rank, world_size=size, rpc_backend_options=options)

    def _serve(self, rank: int) -> None:
        self._join(rank)
        self.rpc.shutdown()  # serves until the trainer shuts down too

    def send(self, worker: int, chunk: Chunk, tensors: bool) -> Any:
        if tensors:
            pred, target = torch.from_numpy(chunk.pred), torch.from_numpy(chunk.target)
            chunk = chunk._replace(pred=pred, target=target)
        fn = _evaluate_tensors if tensors else evaluate
        return self.rpc.rpc_async(f"rank{worker + 1}", fn, (chunk,))

    def first_done(self, calls: list[Any]) -> Any:
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for call in calls:
            call.add_done_callback(lambda _, call=call: done.put(call))
        return done.get(timeout=DEADLINE)

    def gather(self, calls: list[Any]) -> list[Answer]:
        answers = [call.wait() for call in calls]
        return [(value, np.asarray(gradients)) for value, gradients in answers]


class RpcOverSockets(Rpc):
    """The default transport spins on shared memory. Where cores are few, sockets can be faster."""

    transports: ClassVar[list[str] | None] = ["uv"]
