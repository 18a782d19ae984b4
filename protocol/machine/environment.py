"""The environment variables that a node sets for its workers. They do not follow the trainer."""

import os

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
_DEFAULTS = {
    # glibc otherwise returns each large tensor to the kernel, and each sample pays for fresh pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # Tiny cached blocks between large tensors keep the holes of freed ones from being used again.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=1",
    # So a set of strings has one order on every node.
    "PYTHONHASHSEED": "0",
}
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# Marks whatever a worker starts.
WORKER_PID = "LOSSFLEET_WORKER_PID"

NODES_OWN = frozenset({*_THREAD_VARIABLES, *_DEFAULTS, *_NO_GPU, WORKER_PID})


def for_workers(threads: int) -> dict[str, str]:
    return {**_DEFAULTS, **os.environ, **dict.fromkeys(_THREAD_VARIABLES, str(threads)), **_NO_GPU}
