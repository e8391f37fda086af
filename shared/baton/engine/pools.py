"""The device memory behind pages, slots and journals."""

import torch
from torch import Tensor

from baton.cache.layout import CacheLayout, Placed, span
from baton.parallel.rank import Rank


class Pools:
    """Row n of `pages` or `slots` is that page or slot across all layers, as one run of bytes."""

    def __init__(
        self,
        layout: CacheLayout,
        pages: int,
        slots: int,
        seats: int,
        device: torch.device,
        rank: Rank | None = None,
    ) -> None:
        self.layout = layout  # of the whole model; the pools hold this rank's share
        self.rank = rank or Rank()
        self.views: dict[str, Tensor] = {}
        self.arrangement = layout.arrangement(self.rank)
        self.own = own = layout.shard(self.rank)
        self.pages = self._allocate(own.in_page, pages, device)
        self.slots = self._allocate(own.in_slot, slots, device)
        self.journals = self._allocate(own.in_journal, seats, device)

    def _allocate(self, tensors: list[Placed], count: int, device: torch.device) -> Tensor:
        # Left as it is found: kernels read nothing unwritten, and a CPU commits only what is used.
        pool = torch.empty((count + 1, span(tensors)), dtype=torch.uint8, device=device)
        pool[0].zero_()
        for placed in tensors:
            raw = pool[:, placed.offset : placed.offset + placed.nbytes]
            typed = raw.view(getattr(torch, placed.tensor.dtype))
            self.views[placed.tensor.name] = typed.unflatten(1, placed.shape)
        return pool
