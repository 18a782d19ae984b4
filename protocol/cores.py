"""How many workers this process may start."""

import os


def default_workers(threads: int) -> int:
    """The cores within affinity and cgroup quota, shared among threads and a machine's ranks."""
    from loky import cpu_count

    ranks = max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    cores: int = cpu_count()
    return max(1, cores // threads // ranks)
