"""Ids in the order of their retentions, so that finding the next to evict scans nothing."""

from bisect import bisect_left, insort
from collections.abc import Iterator


class Ranking:
    def __init__(self) -> None:
        self._order: list[tuple[float, int]] = []
        self._retentions: dict[int, float] = {}

    def __iter__(self) -> Iterator[int]:
        """From the lowest retention up; among equals, the lowest id first."""
        return (id for _, id in self._order)

    def put(self, id: int, retention: float) -> None:
        self.discard(id)
        self._retentions[id] = retention
        insort(self._order, (retention, id))

    def discard(self, id: int) -> None:
        if id in self._retentions:
            del self._order[bisect_left(self._order, (self._retentions.pop(id), id))]
