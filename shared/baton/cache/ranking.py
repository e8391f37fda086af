"""Ids in the order of their claims, so that finding the next to evict scans nothing."""

from bisect import bisect_left, insort
from collections.abc import Iterator


class Ranking:
    def __init__(self) -> None:
        self._order: list[tuple[float, int]] = []
        self._claims: dict[int, float] = {}

    def __iter__(self) -> Iterator[int]:
        """From the lowest claim up; among equals, the lowest id first."""
        return (id for _, id in self._order)

    def put(self, id: int, claim: float) -> None:
        self.discard(id)
        self._claims[id] = claim
        insort(self._order, (claim, id))

    def discard(self, id: int) -> None:
        if id in self._claims:
            del self._order[bisect_left(self._order, (self._claims.pop(id), id))]
