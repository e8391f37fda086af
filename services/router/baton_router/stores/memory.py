"""A store in one router's memory, for a server without Redis. It ends with that router."""

from collections import OrderedDict
from dataclasses import dataclass, field
from time import monotonic

from baton_router.stores.store import (
    ENTRY_BYTES,
    PAGE_ENTRIES,
    RECORD_BYTES,
    State,
    Verdict,
    Write,
)


@dataclass
class _Record:
    holder: str
    fields: dict[str, bytes] = field(default_factory=dict)
    log: list[bytes] = field(default_factory=list)
    size: int = 0


class MemoryStore:
    def __init__(self, capacity: int, lifetime_s: float) -> None:
        self.capacity = capacity
        self._lifetime_s = lifetime_s
        self._records: dict[str, _Record] = {}
        self._finished: OrderedDict[str, float] = OrderedDict()  # when each expires, soonest first
        self._size = 0

    async def write(self, write: Write) -> Verdict:
        key, is_new = write.key, write.after is None
        record = self._records.get(key, _Record(write.holder) if is_new else None)
        if record is None or record.holder != write.holder:
            return "fenced"  # memory loses nothing, so a missing record was deleted
        entries = write.entries[len(record.log) - (write.after or 0) :]
        growth = sum(len(entry) + ENTRY_BYTES for entry in entries) + is_new * RECORD_BYTES
        for name, value in write.fields.items():
            growth += len(value) - len(record.fields.get(name, b""))
        if not self._make_room(growth) and (is_new or not write.last):
            return "full"
        self._records[key] = record
        record.fields |= write.fields
        record.log += entries
        record.size += growth
        self._size += growth
        if write.last:
            self._renew(key)
            self._make_room(0)
        return "written"

    async def get(self, key: str, *names: str, renew: bool = False) -> dict[str, bytes]:
        if (record := self._records.get(key)) is None:
            return {}
        if renew and key in self._finished:
            self._renew(key)
        return {name: record.fields[name] for name in names if name in record.fields}

    async def read(self, key: str, start: int) -> tuple[State, list[bytes]]:
        if (record := self._records.get(key)) is None:
            return "deleted", []
        entries = record.log[start : start + PAGE_ENTRIES]
        return "finished" if key in self._finished else "running", entries

    async def delete(self, key: str) -> None:
        self._drop(key)

    async def seize(self, key: str, holder: str) -> bool:
        if key not in self._records or key in self._finished:
            return False
        self._records[key].holder = holder
        return True

    async def adopt(self, holder: str) -> dict[str, int]:
        return {}  # no record outlives its holder

    async def release(self, key: str, holder: str) -> None:
        """There is no one to adopt it."""

    async def sweep(self) -> None:
        while self._finished and next(iter(self._finished.values())) <= monotonic():
            self._drop(next(iter(self._finished)))

    async def close(self) -> None:
        """Nothing is open."""

    def _renew(self, key: str) -> None:
        self._finished[key] = monotonic() + self._lifetime_s
        self._finished.move_to_end(key)

    def _make_room(self, growth: int) -> bool:
        while self._size + growth > self.capacity and self._finished:
            self._drop(next(iter(self._finished)))
        return self._size + growth <= self.capacity

    def _drop(self, key: str) -> None:
        self._finished.pop(key, None)
        if record := self._records.pop(key, None):
            self._size -= record.size
