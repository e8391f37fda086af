"""Sends pages and a slot to host memory and back, on any device."""

import queue
import random

import torch

from baton.cache.host import blocks_per_slot
from baton.cache.layout import CacheLayout, CacheTensor
from baton.cache.tiers import Copy
from baton.engine.pools import Pools
from baton.offload.copier import RankCopier


def assert_copies_round_trip(device, heads, pages):
    """Half of the places are neighbours and half are scattered. The slot ends inside a block."""
    layout = CacheLayout(
        (CacheTensor("keys", "bfloat16", 2, (heads, 64)),),
        (CacheTensor("state", "float32", 5, (heads, 33, 64)),),
    )
    draw, ended = random.Random(0), queue.SimpleQueue()

    def places(count, total):
        return [
            *range(1, count // 2),
            *draw.sample(range(count // 2, total), count - count // 2 + 1),
        ]

    with torch.inference_mode():
        pools = Pools(layout, 2 * pages, 3, 1, torch.device(device))
        for pool in pools.pages, pools.slots:
            pool.random_(256)
        saved = pools.pages.cpu().clone(), pools.slots.cpu().clone()
        sources, targets = places(pages, 2 * pages), places(pages, 2 * pages)
        blocks = places(pages + blocks_per_slot(layout), 3 * pages)
        copier = RankCopier(pools, 3 * pages, layout.page_bytes)
        copier.copy(
            Copy(list(zip(sources, blocks, strict=False)), 1, blocks[pages:]), False, ended.put
        )
        ended.get(timeout=30)
        for pool in pools.pages, pools.slots:
            pool.zero_()
        wanted = pools.pages.cpu().clone(), pools.slots.cpu().clone()  # which waits for the zeros
        wanted[0][targets], wanted[1][2] = saved[0][sources], saved[1][1]
        copier.copy(
            Copy(list(zip(targets, blocks, strict=False)), 2, blocks[pages:]), True, ended.put
        )
        ended.get(timeout=30)
        assert torch.equal(pools.pages.cpu(), wanted[0])
        assert torch.equal(pools.slots.cpu(), wanted[1])
        copier.close()
