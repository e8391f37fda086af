"""Which waiting sequences wait on, for a prefix from a tier. Others pass them meanwhile."""

from collections.abc import Callable

from baton.cache.tiers import MIN_GAIN_TOKENS, Tiers
from baton.cache.tree import Match
from baton.scheduler.sequence import Sequence

# Two are usual at most. But what has arrived may be evicted before its sequence can start.
MAX_FETCHES = 8


class Fetching:
    """One pass over the queue."""

    def __init__(self, tiers: Tiers, spare_pages: Callable[[], int]) -> None:
        self._tiers = tiers
        self._spare_pages = spare_pages
        self._under_way = 0

    def is_under_way(self, sequence: Sequence) -> bool:
        under_way = sequence.fetch is not None and not sequence.fetch.over
        self._under_way += under_way
        return under_way

    def look(self, sequence: Sequence, prefix: bytes, match: Match) -> None:
        """Add what the tiers know to what the device does."""
        resume, shared = self._tiers.look(sequence.job.salt, prefix)
        match.shared = max(match.shared, shared)
        if resume - match.resume >= MIN_GAIN_TOKENS and sequence.fetches < MAX_FETCHES:
            sequence.found = resume

    def defers(self, sequence: Sequence, match: Match, free_seats: int) -> bool:
        """Whether it waits for what `look` found, in place of starting from `match`."""
        if sequence.found <= match.resume:
            return False
        if self._under_way >= max(free_seats, 1):
            return True  # it would arrive to no seat, and evict others' prefixes for nothing
        salt, prefix, room = sequence.job.salt, sequence.packed(-1), len(sequence.tokens)
        sequence.fetch = self._tiers.fetch(salt, prefix, room, self._spare_pages())
        sequence.fetches += sequence.fetch is not None
        return self.is_under_way(sequence)
