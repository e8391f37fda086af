"""A response as a record in the store: its key, its fields, and how they are packed.

format    FORMAT, in decimal. It alone is not packed
request   The request's JSON, with all that it referred to written into its `input`
response  The response's JSON
tenant    Of a background response: its tenant's name
start     While a background response runs: see `event_log`
"""

import hashlib
import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec import Raw, Struct, json

from baton.lanes import Lanes
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.guard import caller
from baton_router.stores.store import FORMAT, LARGEST_SHARE, Store, Verdict, Write

T = TypeVar("T")

_INLINE_BYTES = 2**14  # less work than a trip to a thread
_LENGTH_BYTES = 4


def key_of(exchange: Exchange, response_id: str) -> str:
    """For another caller the same id names another record, so it is simply not found."""
    return hashlib.sha256(caller(exchange.scope) + response_id.encode()).hexdigest()[:32]


def pack(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "little") + zlib.compress(data, 1)


def unpack(packed: bytes) -> bytes:
    return zlib.decompress(memoryview(packed)[_LENGTH_BYTES:])


def unpacked_size(packed: bytes) -> int:
    return int.from_bytes(packed[:_LENGTH_BYTES], "little")


class Head(Struct):
    """The part of a response's JSON that routes act on."""

    id: str
    created_at: int
    status: str
    background: bool
    output: list[Raw]


class Records:
    def __init__(self, store: Store, lanes: Lanes) -> None:
        self.store = store
        self._lanes = lanes

    async def work(self, size: int, work: Callable[[], T]) -> T:
        """Do work on this many bytes where it stalls no stream. Its request is admitted already."""
        if size <= _INLINE_BYTES:
            return work()
        return await self._lanes.of(size).run(work, may_refuse=False)

    async def pack(self, data: bytes) -> bytes:
        return await self.work(len(data), partial(pack, data))

    async def unpack(self, packed: bytes) -> bytes:
        return await self.work(unpacked_size(packed), partial(unpack, packed))

    async def head(self, response: bytes) -> Head:
        return await self.work(len(response), partial(json.decode, response, type=Head))

    async def new_fields(self, request: bytes, response: bytes) -> dict[str, bytes]:
        packed = {"request": await self.pack(request), "response": await self.pack(response)}
        return packed | {"format": b"%d" % FORMAT}

    def is_too_large(self, fields: dict[str, bytes]) -> bool:
        """So that one request cannot push out everyone's responses."""
        return sum(map(len, fields.values())) > self.store.capacity // LARGEST_SHARE

    async def save(self, key: str, request: bytes, response: bytes) -> Verdict:
        """A response that has ended."""
        fields = await self.new_fields(request, response)
        if self.is_too_large(fields):
            return "full"
        return await self.store.write(Write(key, "", fields, last=True))

    async def fields(self, key: str, *names: str, renew: bool = False) -> dict[str, bytes]:
        """As they are stored. Empty if there is no such record."""
        fields = await self.store.get(key, "format", *names, renew=renew)
        if fields and (format := int(fields["format"])) != FORMAT:
            problem = f"This response is stored in format {format}, and this router reads {FORMAT}."
            raise ApiError(None, f"{problem} Ask again once the upgrade is complete.", 409)
        return fields

    async def load(
        self, exchange: Exchange, response_id: str, name: str, renew: bool = False
    ) -> bytes | None:
        """One field of one of the caller's responses."""
        fields = await self.fields(key_of(exchange, response_id), name, renew=renew)
        if not fields:
            return None
        exchange.hold(unpacked_size(fields[name]))
        return await self.unpack(fields[name])
