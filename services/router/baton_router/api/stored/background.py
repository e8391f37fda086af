"""Runs background responses apart from any connection, and takes up those of lost routers."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from functools import partial
from time import monotonic
from typing import Any

from starlette.types import Message

from baton_router.api.accounts import Accounts
from baton_router.api.catalog import Catalog
from baton_router.api.errors import ApiError, explain, overloaded
from baton_router.api.exchange import ACCOUNT, RECORD, Exchange, Room, encode
from baton_router.api.prepare import prepare_chat
from baton_router.api.responses import ResponseEvents, failure
from baton_router.api.responses_request import ResponsesRequest
from baton_router.api.run import ChoiceOutput, PreparedRequest, pay, running
from baton_router.api.served import Served
from baton_router.api.stored.event_log import EventLog, Start
from baton_router.api.stored.records import Records, pack, unpack, unpacked_size
from baton_router.api.tickets import Ticket
from baton_router.generation import Delta, ShuttingDown
from baton_router.records.record import CLIENT_LEFT, RequestRecord
from baton_router.stores.store import LEASE_S, StoreUnavailable
from baton_router.tenants.account import Account
from baton_router.tenants.keys_file import DEFAULT

log = logging.getLogger(__name__)

ROUTE = "background"  # in the record of a run, which is apart from that of the request for it
WATCH_S = 0.5
MOST_LOSSES = 3  # of routers, past which a response may be what crashes them


class Background:
    def __init__(self, catalog: Catalog, records: Records, room: Room, accounts: Accounts) -> None:
        self.logs: dict[str, EventLog] = {}  # of the responses that run here
        self._catalog = catalog
        self._records = records
        self._room = room
        self._accounts = accounts
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False

    async def start(
        self,
        key: str,
        exchange: Exchange,
        served: Served,
        prepared: PreparedRequest,
        events: ResponseEvents,
    ) -> None:
        """Returns once the response is in the store."""
        pay(prepared, exchange)
        fields = await self._records.new_fields(exchange.body, encode(events.whole()))
        fields["tenant"] = pack(exchange.account.tenant.name.encode())
        if self._records.is_too_large(fields):
            problem = "the request is too large to store (--max-stored-bytes)."
            raise ApiError("background", problem, 413)
        event_log = EventLog(self._records, key, secrets.token_hex(8), fields)
        event_log.add(events.queued())
        if await event_log.write() != "written":
            raise overloaded("The server is overloaded: running responses fill --max-stored-bytes.")
        own = _detached(exchange.id, exchange.account)
        own.ticket, exchange.ticket = exchange.ticket, None
        for name in "model", "requested_model", "priority", "trace_headers", "trace_id":
            setattr(own.record, name, getattr(exchange.record, name))
        work = partial(self._generate, event_log, own, served, prepared, events)
        self._spawn(self._hold(event_log, own, work))

    async def cancel(self, key: str) -> None:
        """From any router: the one that runs it stops when its next write is refused."""

        async def end() -> None:
            if not await self._records.store.seize(key, holder := secrets.token_hex(8)):
                return
            if event_log := await EventLog.load(self._records, key, holder):
                event_log.abort("cancelled")
                await event_log.write()

        await asyncio.shield(self._spawn(end()))  # or a client that left would leave it half done

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """For the life of the server. At its end, what still runs is offered to other routers."""
        watcher = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watcher.cancel()
            self._is_stopping = True
            for event_log in self.logs.values():
                event_log.leave()
            await asyncio.wait([watcher, *self._tasks])
            await self._records.store.close()

    async def _watch(self) -> None:
        store, adopts_from = self._records.store, 0.0
        while True:
            try:
                await store.sweep()
                if self._catalog.ready and monotonic() >= adopts_from:
                    holder = secrets.token_hex(8)
                    for key, losses in (await store.adopt(holder)).items():
                        self._spawn(self._adopt(key, holder, losses))
            except StoreUnavailable:
                # All leases lapse in an outage, and their holders need time to renew them.
                adopts_from = monotonic() + LEASE_S
            await asyncio.sleep(WATCH_S)

    async def _adopt(self, key: str, holder: str, losses: int) -> None:
        with contextlib.suppress(StoreUnavailable):  # its lease lapses again
            if event_log := await EventLog.load(self._records, key, holder):
                tenant = event_log.fields.get("tenant")
                name = unpack(tenant).decode() if tenant else DEFAULT
                exchange = _detached(key, self._accounts.directory.named(name))
                exchange.ticket = Ticket(exchange.account, self._accounts.peers, paid=0)
                work = partial(self._resume, event_log, exchange, losses)
                await self._hold(event_log, exchange, work)

    async def _hold(
        self, event_log: EventLog, exchange: Exchange, work: Callable[[], Awaitable[None]]
    ) -> None:
        record = exchange.record

        async def produce() -> None:
            try:
                await work()
                record.status = 200
            except Exception as cause:
                error = explain(cause, event_log.key)
                record.status, record.error = error.status, error.summary()
                if isinstance(cause, ShuttingDown):
                    event_log.leave(error)
                else:
                    event_log.abort("failed", failure(error))

        if self._is_stopping:
            event_log.leave()
        held = unpacked_size(event_log.fields["request"])
        self.logs[event_log.key] = event_log
        self._room.held += held
        producer = asyncio.create_task(produce())
        producer.add_done_callback(lambda _: self._end(exchange))
        try:
            await event_log.keep()
        finally:
            producer.cancel()
            self._room.held -= held
            if self.logs.get(event_log.key) is event_log:  # or this router has adopted it anew
                del self.logs[event_log.key]

    def _end(self, exchange: Exchange) -> None:
        assert exchange.ticket
        exchange.ticket.close(record := exchange.record)
        record.status = record.status or CLIENT_LEFT
        self._accounts.recorder.end(record)

    async def _resume(self, event_log: EventLog, exchange: Exchange, losses: int) -> None:
        if losses > MOST_LOSSES:
            raise ApiError(None, f"{losses} routers were lost while they ran this response.", 500)
        response = await self._records.head(
            await self._records.unpack(event_log.fields["response"])
        )
        log.info("taking up response %s at event %d", response.id, event_log.shown[-1].end)
        exchange.id = exchange.record.id = response.id
        exchange.body = await self._records.unpack(event_log.fields["request"])
        served = await self._catalog.choose(exchange)
        while not served.backend.ready:  # it was another model that made the router ready
            await asyncio.sleep(WATCH_S)
        body, prepared = await self._prepare(served, exchange)
        sampling = prepared.generations[0].sampling
        events = ResponseEvents(body, sampling, response.id, response.created_at)
        event_log.add(events.queued())
        await self._generate(event_log, exchange, served, prepared, events)

    async def _prepare(
        self, served: Served, exchange: Exchange
    ) -> tuple[ResponsesRequest, PreparedRequest]:
        """It was admitted once, so it waits where a new request would be refused."""
        read = partial(served.read, exchange, ResponsesRequest)
        while True:
            try:
                return await prepare_chat(read, served, exchange)
            except Exception as cause:
                if (error := explain(cause, exchange.id)).status != 429:
                    raise error from None
            await asyncio.sleep(WATCH_S)

    async def _generate(
        self,
        event_log: EventLog,
        exchange: Exchange,
        served: Served,
        prepared: PreparedRequest,
        events: ResponseEvents,
    ) -> None:
        generation, progress = await event_log.resumed(prepared.generations[0])
        resumed = dataclasses.replace(generation, progress=progress)
        prepared = dataclasses.replace(prepared, generations=[resumed])
        newest = None

        async def noting(
            outputs: AsyncIterator[ChoiceOutput],
        ) -> AsyncGenerator[ChoiceOutput, None]:
            nonlocal newest
            async for output in outputs:
                newest = Delta(0, output.tokens, output.logprobs, None)
                yield output

        async with running(prepared, served, exchange) as run:
            if not progress.deltas:
                event_log.begin(Start(generation, run.reply.fingerprint, run.cached_tokens))
            run.outputs = noting(run.outputs)
            async with aclosing(run.outputs), aclosing(events.of(run)) as batches:
                async for batch in batches:
                    event_log.add(batch, newest)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _detached(request_id: str, account: Account) -> Exchange:
    """For the steps that a request with no client shares with one that has."""

    async def no_client(*_: Message) -> Any:
        raise AssertionError("a background response has no client")

    record = RequestRecord(request_id, "POST", ROUTE, tenant=account.tenant.name)
    return Exchange({"headers": [], RECORD: record, ACCOUNT: account}, no_client, no_client)
