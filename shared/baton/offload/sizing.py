"""How large the host tier may be. Pinned memory cannot be reclaimed, so too much of it kills."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from baton.errors import SetupError

GIB = 2**30
DEFAULT_SHARE = 0.5  # of the memory that is free, over all the workers that may share it
DEFAULT_POOLS = 4  # and at most this many times the device's pools
MOST_SHARE = 0.9
# A container's limit and the statistics beside it, under cgroup v2 and v1.
_CGROUPS = (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat"))
_UNRECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")


class Free(NamedTuple):
    machine: int
    container: int  # under its limit, and no more than the machine's


class Claim(NamedTuple):
    """A worker's part of the GPUs, which is its part of the host memory that goes with them."""

    machine: float
    container: float


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> Free:
    free = machine = int(psutil.virtual_memory().available)
    for limit, statistics in _CGROUPS:
        with suppress(OSError, ValueError):  # the other version's, or "max"
            counts = dict(map(str.split, (cgroup / statistics).read_text().splitlines()))
            used = sum(int(counts.get(name, 0)) for name in _UNRECLAIMABLE)
            free = min(free, int((cgroup / limit).read_text()) - used)
    return Free(machine, max(free, 0))


def may_take_unasked(free: Free) -> bool:
    """Not in a pod without a memory limit: Kubernetes evicts what uses far more than it asked."""
    return free.container < free.machine or "KUBERNETES_SERVICE_HOST" not in os.environ


def host_bytes(gib: float | None, free: Free, claim: Claim, pool_bytes: int) -> int:
    """With no size given, one that leaves room for the workers of the other GPUs."""
    if gib is None:
        own = min(free.machine * claim.machine, free.container * claim.container)
        return min(int(own * DEFAULT_SHARE), DEFAULT_POOLS * pool_bytes)
    if gib * GIB > (most := free.container * MOST_SHARE):
        raise SetupError(
            f"--kv-offloading-size is {gib:g} GiB for each worker, but this one can have "
            f"{most / GIB:.1f} GiB: lower it, or raise the memory limit."
        )
    return int(gib * GIB)
