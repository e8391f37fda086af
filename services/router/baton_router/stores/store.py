"""What a store of responses does, in memory or in Redis.

A record is a few named fields and a log of entries. It is `running` until its last write, and has
one holder, who alone may write it. A finished record goes when its lifetime ends or its room is
needed, the longest unused first. A running one never gives way.
"""

from dataclasses import dataclass, field
from typing import Literal, Protocol

FORMAT = 1  # of a record's fields and entries
LEASE_S = 3.0  # a holder that has not written for this long counts as dead
PAGE_ENTRIES = 64
LARGEST_SHARE = 8  # one record may begin with one part in this many of the room
# What keeping a record and an entry costs, beside their own bytes.
RECORD_BYTES = 1024
ENTRY_BYTES = 16

State = Literal["running", "finished", "deleted", "missing"]
# `fenced`: it has another holder by now, or was deleted. `missing`: the store has lost it.
Verdict = Literal["written", "full", "fenced", "missing"]


class StoreUnavailable(Exception):
    """It may answer again later."""


@dataclass(frozen=True)
class Write:
    """It renews the holder's lease, even if the store is full. Repeating one changes nothing."""

    key: str
    holder: str
    fields: dict[str, bytes]
    entries: list[bytes] = field(default_factory=list)
    after: int | None = None  # how many entries the log has. None makes the record anew
    last: bool = False  # the last write to a running record is never refused for want of room

    @property
    def size(self) -> int:
        return sum(map(len, self.fields.values())) + sum(len(e) + ENTRY_BYTES for e in self.entries)


class Store(Protocol):
    capacity: int  # in bytes

    async def write(self, write: Write) -> Verdict: ...

    async def get(self, key: str, *names: str, renew: bool = False) -> dict[str, bytes]:
        """Those of the fields that it has. `renew` starts a finished record's lifetime anew."""

    async def read(self, key: str, start: int) -> tuple[State, list[bytes]]:
        """Up to PAGE_ENTRIES entries of its log."""

    async def delete(self, key: str) -> None: ...

    async def seize(self, key: str, holder: str) -> bool:
        """Take a running record from its holder. False if it is not running."""

    async def adopt(self, holder: str) -> dict[str, int]:
        """Take some records whose leases have lapsed. With each, how many holders it has lost."""

    async def release(self, key: str, holder: str) -> None:
        """Offer a running record for adoption at once. That does not count as a lost holder."""

    async def sweep(self) -> None:
        """Forget what has expired. Call it often: it is also how an outage is found to be over."""

    async def close(self) -> None: ...
