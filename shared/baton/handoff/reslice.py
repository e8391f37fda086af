"""Copies between the pools and the bundles that go from one arrangement to another.

It works on a stream of its own and waits for it, so it holds up no step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from baton.cache.layout import Arrangement, Placed
from baton.engine.pools import Pools
from baton.handoff.bundles import Bundle, Piece, bundles

BATCH_BYTES = 32 << 20


def gather(pool: Tensor, ids: list[int], bundle: Bundle, out: Tensor) -> None:
    """Fill the start of `out` with one bundle for each of the pool's pages or slots."""
    with _aside(pool.device):
        index = torch.tensor(ids, device=pool.device)
        wire = out[: len(ids) * bundle.size].view(len(ids), -1)
        for piece, packed in _cut(wire, bundle):
            packed.copy_(_columns(pool, piece, piece.source, piece.source_at)[index])


def scatter(pools: Pools, pages: list[int], slot: int, senders: Arrangement) -> None:
    """Put in order, in place, what a worker with that arrangement has written."""
    index = pools.rank.index
    incoming = partial(bundles, pools.layout, senders, pools.arrangement[index], index)
    with _aside(pools.pages.device):
        for pool, ids in ((pools.pages, pages), (pools.slots, [slot] if slot else [])):
            step = max(BATCH_BYTES // max(pool.shape[1], 1), 1)
            for first in range(0, len(ids), step):
                rows = torch.tensor(ids[first : first + step], device=pool.device)
                wire = pool[rows]
                for bundle in incoming(pool is pools.slots):
                    for piece, packed in _cut(wire[:, bundle.offset :], bundle):
                        _columns(pool, piece, piece.target, piece.target_at)[rows] = packed


def _columns(pool: Tensor, piece: Piece, placed: Placed, at: int) -> Tensor:
    raw = pool[:, placed.offset : placed.offset + placed.nbytes]
    return raw.unflatten(1, (placed.rows, -1))[:, :, at : at + piece.width]


def _cut(wire: Tensor, bundle: Bundle) -> Iterator[tuple[Piece, Tensor]]:
    offset = 0
    for piece in bundle.pieces:
        yield piece, wire[:, offset : offset + piece.size].unflatten(1, (-1, piece.width))
        offset += piece.size


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    stream = _stream(device) if device.type == "cuda" else None
    with torch.inference_mode(), torch.cuda.stream(stream):
        yield
    if stream:
        stream.synchronize()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
