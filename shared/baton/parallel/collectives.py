"""The process group of a worker's ranks, and the sums, broadcasts and gathers across it."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from baton.parallel.rank import Rank


def join_group(backend: str, rank: Rank, device: torch.device, store: int) -> None:
    """`store` is the descriptor of a file that all the ranks have open."""
    # Both would listen on a public interface, and neither checks who connects.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        backend,
        store=dist.FileStore(f"/proc/self/fd/{store}", rank.degree),
        rank=rank.index,
        world_size=rank.degree,
        device_id=device if backend == "nccl" else None,
    )


def leave_group() -> None:
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()  # NCCL's waits for the other ranks, and for every graph


def all_reduce(tensor: Tensor, rank: Rank) -> None:
    """Sum it over the ranks, in place."""
    if rank.degree > 1:
        dist.all_reduce(tensor)


def broadcast(tensor: Tensor, rank: Rank) -> None:
    """Give every rank the first one's values."""
    if rank.degree > 1:
        dist.broadcast(tensor, 0)


def gather(tensor: Tensor, rank: Rank) -> list[Tensor]:
    """On the first rank, every rank's. On the others, none."""
    every = [torch.empty_like(tensor) for _ in range(rank.degree * rank.leads)]
    dist.gather(tensor, every or None, 0)
    return every
