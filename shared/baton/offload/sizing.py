"""How large the host tier may be. Pinned memory cannot be reclaimed, so too much of it kills."""

from contextlib import suppress
from pathlib import Path

import psutil

from baton.errors import SetupError

GIB = 2**30
DEFAULT_SHARE = 0.25  # of the memory that is free, over all the workers that may share it
DEFAULT_POOLS = 4  # and at most this many times the device's pools
MOST_SHARE = 0.9
# A container's limit and the statistics beside it, under cgroup v2 and v1.
_CGROUPS = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))
_UNRECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Of the machine, or under the container's limit if that is less."""
    free = int(psutil.virtual_memory().available)
    for limit, statistics in _CGROUPS:
        with suppress(OSError, ValueError):  # the other version's, or "max"
            counts = dict(map(str.split, (cgroup / statistics).read_text().splitlines()))
            used = sum(int(counts.get(name, 0)) for name in _UNRECLAIMABLE)
            free = min(free, int((cgroup / limit).read_text()) - used)
    return max(free, 0)


def host_bytes(gib: float | None, free: int, pool_bytes: int, workers: int) -> int:
    """With no size given, one that leaves room for `workers` like this one."""
    if gib is None:
        return min(int(free * DEFAULT_SHARE / workers), DEFAULT_POOLS * pool_bytes)
    if gib * GIB > free * MOST_SHARE:
        raise SetupError(
            f"--kv-offloading-size is {gib:g} GiB for each worker, but this one can have "
            f"{free * MOST_SHARE / GIB:.1f} GiB: lower it, or raise the memory limit."
        )
    return int(gib * GIB)
