"""Which LoRA adapter has which of the device's places. A seated sequence keeps its adapter's.

While a sequence waits for a place, one adapter takes no new sequences, so that its place clears
however busy all of them are. The others, and the base model, go on.
"""

from collections import Counter


class AdapterPlaces:
    """Adapters go by their digests, and places count from 1. The base model has "" and 0."""

    def __init__(self, places: int) -> None:
        self._most = places
        self._places: dict[str, int] = {}  # the longest unused first
        self._users = Counter[str]()
        self._yielding: str | None = None
        self._is_awaited = False  # a place, since the round began

    def begin_round(self) -> None:
        """Of admission. Whoever still waits for a place asks again in each."""
        if not self._is_awaited:
            self._yielding = None
        self._is_awaited = False

    def allows(self, digest: str) -> bool:
        """Whether a sequence of this adapter may be seated now."""
        if not digest or digest in self._places:
            return digest != self._yielding
        if len(self._users) < self._most:
            return True
        self._is_awaited = True
        self._yielding = self._yielding or min(self._users, key=self._users.__getitem__)
        return False

    def take(self, digest: str) -> int:
        """For a sequence that it `allows`."""
        if not digest:
            return 0
        if digest not in self._places:
            place = len(self._places) + 1
            if place > self._most:
                idle = next(each for each in self._places if each not in self._users)
                place = self._places.pop(idle)
            self._places[digest], self._yielding = place, None
        self._users[digest] += 1
        return self._places[digest]

    def give_back(self, digest: str) -> None:
        if digest:
            self._users -= Counter([digest])
            self._places[digest] = self._places.pop(digest)
