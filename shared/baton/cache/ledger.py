"""Who holds each page, or each slot, of one pool."""

from collections.abc import Collection, Iterable

from baton.protocol.messages import PoolCount


class Ledger:
    """Ids run from 1, since 0 is the sink for padding rows.

    An id has *users* (sequences, steps and writes in flight) and *holds* (nodes of the prefix
    tree). With neither it is free. With holds alone it is cached, and eviction can free it.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.cached = 0
        self.quarantined = 0
        self.users = [0] * (total + 1)
        self._holds = [0] * (total + 1)
        self._free = list(range(total, 0, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return len(self._free) + self.cached

    def is_free(self, id: int) -> bool:
        return not self.users[id] and not self._holds[id]

    def count(self) -> PoolCount:
        return PoolCount(self.total, self.free, self.cached, self.quarantined)

    def take(self, count: int) -> list[int]:
        """Free ids, each with one user. Sorted, so that neighbours travel as one piece."""
        users, left = self.users, len(self._free) - count
        assert left >= 0, "too few are free"
        taken = sorted(self._free[left:])
        del self._free[left:]
        for id in taken:
            users[id] = 1
        return taken

    def use(self, ids: Iterable[int]) -> None:
        users = self.users
        for id in ids:
            if not users[id]:
                assert self._holds[id], f"{id} is free"
                self.cached -= 1
            users[id] += 1

    def release(self, ids: Iterable[int]) -> None:
        users = self.users
        for id in ids:
            assert users[id], f"{id} has no user"
            users[id] -= 1
            if users[id]:
                continue
            if self._holds[id]:
                self.cached += 1
            else:
                self._free.append(id)

    def hold(self, ids: Iterable[int]) -> None:
        users, holds = self.users, self._holds
        for id in ids:
            assert users[id] or holds[id], f"{id} is free"
            holds[id] += 1

    def drop(self, ids: Iterable[int]) -> None:
        holds = self._holds
        for id in ids:
            holds[id] -= 1
            if not holds[id] and not self.users[id]:
                self.cached -= 1
                self._free.append(id)

    def quarantine(self, ids: Collection[int]) -> None:
        """Mark ids that keep their one user because a peer may still write to them."""
        self.quarantined += len(ids)

    def lift_quarantine(self, ids: Collection[int]) -> None:
        self.quarantined -= len(ids)
        self.release(ids)
