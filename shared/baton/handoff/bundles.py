"""Which bytes go from which rank to which, between two workers whose ranks hold different heads.

Heads are the innermost axes of a page, so writing them to their places would take thousands of
tiny pieces. Instead each sending rank gathers what it has of one receiving rank's page or slot
into one run, its bundle. The bundles land side by side in that very page or slot, which they fill
exactly, and the receiver puts their bytes in order before it uses them.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby

from baton.cache.layout import Arrangement, CacheLayout, HeadRun, Heads, Placed, span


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
def bundles(
    layout: CacheLayout, senders: Arrangement, receiver: Heads, index: int, slot: bool
) -> list[Bundle]:
    """One for each sending rank, perhaps empty, of a slot or else of a page of rank `index`."""
    targets, *sources = (
        each.in_slot if slot else each.in_page for each in map(layout.holding, (receiver, *senders))
    )
    pieces: list[list[Piece]] = [[] for _ in senders]
    for target, *placed in zip(targets, *sources, strict=True):
        for wanted, *held in zip(target.runs, *(each.runs for each in placed), strict=True):
            for sender, run in groupby(wanted.heads, partial(_holder, held, index)):
                first, *more = run
                source_at, width = held[sender].at(first), (1 + len(more)) * wanted.width
                piece = Piece(placed[sender], source_at, target, wanted.at(first), width)
                pieces[sender].append(piece)

    found: list[Bundle] = []
    for own in pieces:
        found.append(Bundle(tuple(own), sum(each.size for each in found), span(targets)))
    return found


def _holder(held: list[HeadRun], receiver: int, head: int) -> int:
    """Of the ranks with a copy of the head, each serves its share of the receivers."""
    holders = [sender for sender, run in enumerate(held) if head in run.heads]
    return holders[receiver % len(holders)]
