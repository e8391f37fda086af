"""Which bytes go from which rank to which, between two workers of unequal degrees.

Heads are the innermost axes of a page, so writing them to their places would take thousands of
tiny pieces. Instead each sending rank gathers what it has of one receiving rank's page or slot
into one run, its bundle. The bundles land side by side in that very page or slot, which they fill
exactly, and the receiver puts their bytes in order before it uses them.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from baton.cache.layout import CacheLayout, Placed, span
from baton.parallel.rank import Rank


@dataclass(frozen=True)
class Piece:
    """`width` bytes of each of one tensor's rows."""

    source: Placed
    source_at: int
    target: Placed
    target_at: int
    width: int

    @property
    def size(self) -> int:
        return self.source.rows * self.width


@dataclass(frozen=True)
class Bundle:
    pieces: tuple[Piece, ...]
    offset: int  # where in the receiver's page or slot it lands
    stride: int  # the size of that page or slot

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


@lru_cache(maxsize=256)
def bundles(layout: CacheLayout, senders: int, receiver: Rank, slot: bool) -> list[Bundle]:
    """One for each sending rank, perhaps empty, of a slot or else of a page."""
    wholes, sources, targets = (
        each.in_slot if slot else each.in_page
        for each in (layout, layout.shard(senders), layout.shard(receiver.degree))
    )
    ranks = Rank(0, senders).all()
    pieces: dict[Rank, list[Piece]] = {rank: [] for rank in ranks}
    for whole, source, target in zip(wholes, sources, targets, strict=True):
        source_at = target_at = 0
        for heads, width in whole.head_bytes:
            wanted = receiver.holds(heads)
            holders = [_holder(head, heads, ranks, receiver) for head in wanted]
            for sender, run in groupby(zip(holders, wanted, strict=True), lambda pair: pair[0]):
                taken = [head for _, head in run]
                start = source_at + sender.holds(heads).index(taken[0]) * width
                place = target_at + wanted.index(taken[0]) * width
                pieces[sender].append(Piece(source, start, target, place, len(taken) * width))
            source_at += len(ranks[0].holds(heads)) * width
            target_at += len(wanted) * width

    found: list[Bundle] = []
    for own in pieces.values():
        found.append(Bundle(tuple(own), sum(each.size for each in found), span(targets)))
    return found


def _holder(head: int, heads: int, senders: list[Rank], receiver: Rank) -> Rank:
    """Of the ranks with a copy of the head, each serves its share of the receivers."""
    holders = [rank for rank in senders if head in rank.holds(heads)]
    return holders[receiver.index % len(holders)]
