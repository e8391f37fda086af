"""Reads a background response's events as they come, wherever it runs."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from time import monotonic

from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, named_event
from baton_router.api.stored.event_log import WRITE_S, Entry, EventLog, read_entry
from baton_router.api.stored.records import Records, unpacked_size
from baton_router.stores.store import PAGE_ENTRIES, State, StoreUnavailable

OUTAGE_S = 30.0  # for Redis to come back, and for the response's router to write it there anew


async def follow(
    key: str, records: Records, logs: Mapping[str, EventLog]
) -> AsyncGenerator[Entry, None]:
    """Its entries until it has ended. They start over whenever they come from another place."""
    position, answered_at = 0, monotonic()
    while True:
        if (local := logs.get(key)) and not local.closed:
            async for entry in _follow_local(local):
                yield entry
            if local.ended:
                return
            position, answered_at = 0, monotonic()
        state: State = "missing"
        entries: list[bytes] = []
        with contextlib.suppress(StoreUnavailable):
            state, entries = await records.store.read(key, position)
        if state == "deleted":
            raise ApiError(None, "The response was deleted.", 404)
        if state != "missing":
            position, answered_at = position + len(entries), monotonic()
        elif monotonic() - answered_at > OUTAGE_S:
            raise ApiError(None, "The response is gone from Redis, or Redis does not answer.", 503)
        for stored in entries:
            yield read_entry(stored)
        if len(entries) < PAGE_ENTRIES:
            if state == "finished":
                return
            await asyncio.sleep(WRITE_S)


async def _follow_local(log: EventLog) -> AsyncGenerator[Entry, None]:
    position = 0
    while position < len(log.shown) or not (log.ended or log.closed):
        if position < len(log.shown):
            yield log.shown[position]
            position += 1
        else:
            await log.news()
    if log.farewell and not log.ended:
        raise log.farewell


async def stream(
    entries: AsyncGenerator[Entry, None], after: int, records: Records, exchange: Exchange
) -> None:
    """Send the events whose sequence numbers are above `after`, each once."""

    def failure_event(error: ApiError) -> bytes:
        # It is this connection's and not the response's, so it moves no client's cursor.
        told = error.openai()
        return named_event(told["error"] | told | {"type": "error", "sequence_number": after})

    await exchange.open_stream(failure_event)
    async with aclosing(entries):
        async for entry in entries:
            if entry.end - 1 > after:
                size = unpacked_size(entry.events)
                await exchange.write(await records.work(size, partial(entry.events_after, after)))
                after = entry.end - 1
            await asyncio.sleep(0)  # catching up never has to wait, and other streams need turns
    await exchange.write(b"", last=True)
