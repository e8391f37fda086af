"""A store in the fleet's Redis, which all routers share. store.lua does the work."""

import asyncio
import json
import logging
from importlib.resources import files
from typing import Any, cast

from redis.exceptions import RedisError

from baton.fleet.redis import connect, raise_if_cancelled
from baton_router.stores.store import (
    ENTRY_BYTES,
    FORMAT,
    LEASE_S,
    PAGE_ENTRIES,
    RECORD_BYTES,
    State,
    StoreUnavailable,
    Verdict,
    Write,
)

log = logging.getLogger(__name__)

CONNECTIONS = 16


class RedisStore:
    def __init__(self, url: str, capacity: int, lifetime_s: float) -> None:
        self.capacity = capacity
        self._redis = connect(url, text=False)
        self._script = self._redis.register_script((files(__package__) / "store.lua").read_text())
        self._settings = json.dumps(
            {
                "format": FORMAT,
                "capacity": capacity,
                "lifetime_ms": round(lifetime_s * 1000),
                "lease_ms": round(LEASE_S * 1000),
                "record_bytes": RECORD_BYTES,
                "entry_bytes": ENTRY_BYTES,
            }
        )
        self._idle = asyncio.Semaphore(CONNECTIONS)
        self._down = False

    async def write(self, write: Write) -> Verdict:
        values = [*write.fields.values(), *write.entries]
        given = {"names": list(write.fields), "after": write.after, "last": write.last}
        verdict = await self._call("write", write.key, write.holder, *values, **given)
        return cast(Verdict, verdict.decode())

    async def get(self, key: str, *names: str, renew: bool = False) -> dict[str, bytes]:
        values = await self._call("get", key, names=names, renew=renew)
        return {name: value for name, value in zip(names, values, strict=True) if value is not None}

    async def read(self, key: str, start: int) -> tuple[State, list[bytes]]:
        state, entries = await self._call("read", key, first=start, last=start + PAGE_ENTRIES - 1)
        return state.decode(), entries

    async def delete(self, key: str) -> None:
        await self._call("delete", key)

    async def seize(self, key: str, holder: str) -> bool:
        return bool(await self._call("seize", key, holder))

    async def adopt(self, holder: str) -> dict[str, int]:
        return {key.decode(): losses for key, losses in await self._call("adopt", "", holder)}

    async def release(self, key: str, holder: str) -> None:
        await self._call("release", key, holder)

    async def sweep(self) -> None:
        await self._call("sweep")
        if self._down:
            log.info("responses are stored again")
        self._down = False

    async def close(self) -> None:
        await self._redis.aclose()

    async def _call(
        self, operation: str, key: str = "", holder: str = "", /, *values: bytes, **given: Any
    ) -> Any:
        async with self._idle:
            # Only the sweep waits for a Redis that is silent, and no client's request does.
            if self._down and operation != "sweep":
                raise StoreUnavailable
            head = [operation, key, holder, self._settings, json.dumps(given)]
            try:
                return await self._script(args=[*head, *values])
            except (RedisError, OSError) as error:
                if not self._down:
                    log.warning("responses cannot be stored for now: %s", error)
                self._down = True
                raise StoreUnavailable from None
            finally:
                raise_if_cancelled()
