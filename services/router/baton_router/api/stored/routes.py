"""The routes under /v1/responses."""

import contextlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from starlette.datastructures import QueryParams

from baton_router.api.accounts import Accounts
from baton_router.api.blocks import Event, send_events
from baton_router.api.body import convert
from baton_router.api.catalog import Catalog
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, Room, encode
from baton_router.api.prepare import prepare_chat
from baton_router.api.responses import ResponseEvents
from baton_router.api.responses_request import ResponsesRequest
from baton_router.api.run import PreparedRequest, running
from baton_router.api.served import Served
from baton_router.api.stored import history
from baton_router.api.stored.background import Background
from baton_router.api.stored.event_log import ENDS
from baton_router.api.stored.following import follow, stream
from baton_router.api.stored.records import Records, key_of
from baton_router.stores.store import Store, StoreUnavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

_TURNED_OFF = "this server stores no responses (--no-store-responses)."


class Retrieval(Struct, kw_only=True):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] | None = None


class Responses:
    def __init__(
        self, catalog: Catalog, store: Store | None, room: Room, accounts: Accounts
    ) -> None:
        self._catalog = catalog
        self._lanes = catalog.models[0].body_lanes  # for records, whichever model's they are
        self._stored: tuple[Records, Background] | None = None
        if store:
            records = Records(store, self._lanes)
            self._stored = records, Background(catalog, records, room, accounts)

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        async with self._stored[1].watching() if self._stored else contextlib.nullcontext():
            yield

    async def create(self, exchange: Exchange) -> None:
        served = await self._catalog.choose(exchange)
        body, prepared = await self._prepare(served, exchange)
        body.store = body.store and self._stored is not None
        response_id = f"resp_{secrets.token_hex(16)}"
        key = key_of(exchange, response_id)
        sampling = prepared.generations[0].sampling
        events = ResponseEvents(body, sampling, response_id, int(time.time()))
        if body.background:
            records, background = self._require_store("background")
            queued = events.whole()
            await background.start(key, exchange, served, prepared, events)
            if body.stream:
                await stream(follow(key, records, background.logs), -1, records, exchange)
            else:
                await exchange.reply(queued)
            return
        request = exchange.body if body.store else None
        async with running(prepared, served, exchange) as run:
            batches = events.of(run)
            if request:
                batches = self._saving(batches, key, request, events)
            await send_events(batches, events, exchange, body.stream)

    async def retrieve(self, exchange: Exchange) -> None:
        query, response = _query(exchange, Retrieval), await self._load(exchange, "response")
        if query.stream:
            records, background = await self._require_background(response, "stream", "streamed")
            after = -1 if query.starting_after is None else query.starting_after
            await stream(follow(_key(exchange), records, background.logs), after, records, exchange)
        elif query.starting_after is not None:
            raise ApiError("starting_after", "it needs `stream=true`.")
        else:
            await exchange.reply_encoded([response])

    async def cancel(self, exchange: Exchange) -> None:
        response = await self._load(exchange, "response")
        records, background = await self._require_background(response, None, "cancelled")
        await background.cancel(_key(exchange))
        if (await records.store.read(_key(exchange), 0))[0] == "running":
            async for _ in follow(_key(exchange), records, {}):  # another cancel is ending it
                pass
        await exchange.reply_encoded([await self._load(exchange, "response")])

    async def delete(self, exchange: Exchange) -> None:
        await self._load(exchange, "response")
        await self._require_store(None)[0].store.delete(_key(exchange))
        await exchange.reply({"id": _id(exchange), "object": "response", "deleted": True})

    async def list_input_items(self, exchange: Exchange) -> None:
        page, request = _query(exchange, history.Page), await self._load(exchange, "request")
        work = partial(history.list_items, request, _id(exchange), page)
        await exchange.reply_encoded([await self._lanes.of(len(request)).run(work)])

    async def _prepare(
        self, served: Served, exchange: Exchange
    ) -> tuple[ResponsesRequest, PreparedRequest]:
        """A request that refers to stored responses starts over once they have been fetched."""
        read = partial(served.read, exchange, ResponsesRequest)

        def read_if_complete() -> ResponsesRequest:
            body = read()
            if body.background and not body.store:
                raise ApiError("store", "a background response must be stored.")
            history.require_complete(body)
            return body

        try:
            return await prepare_chat(read_if_complete, served, exchange)
        except history.Incomplete as incomplete:
            lacks = incomplete.with_traceback(None)  # which holds the decoded body
        records, _ = self._require_store("previous_response_id" if lacks.previous else "input")
        exchange.body = await history.complete(lacks, exchange, records, served.options)
        return await prepare_chat(read, served, exchange)

    async def _saving(
        self,
        batches: AsyncGenerator[list[Event], None],
        key: str,
        request: bytes,
        events: ResponseEvents,
    ) -> AsyncGenerator[list[Event], None]:
        """The response is stored before its client sees it end, and can ask for the next step."""
        records, _ = self._require_store(None)
        async with aclosing(batches):
            async for batch in batches:
                if batch and batch[-1]["type"] in ENDS:
                    verdict = None
                    with contextlib.suppress(StoreUnavailable):
                        verdict = await records.save(key, request, encode(events.whole()))
                    if verdict == "full":
                        log.warning("--max-stored-bytes has no room for %s", events.whole()["id"])
                    if verdict != "written":
                        events.not_stored()
                        batch[-1]["response"] = events.whole()
                yield batch

    async def _load(self, exchange: Exchange, name: str) -> bytes:
        records, _ = self._require_store("response_id", 404)
        if (value := await records.load(exchange, _id(exchange), name)) is None:
            problem = f"`{_id(exchange)[:100]}` is not found. {history.NOT_STORED}"
            raise ApiError("response_id", problem, 404)
        return value

    async def _require_background(
        self, response: bytes, param: str | None, verb: str
    ) -> tuple[Records, Background]:
        stored = self._require_store(None)
        if not (await stored[0].head(response)).background:
            raise ApiError(param, f"Only a response with `background: true` can be {verb}.")
        return stored

    def _require_store(self, param: str | None, status: int = 400) -> tuple[Records, Background]:
        if self._stored is None:
            raise ApiError(param, _TURNED_OFF, status)
        return self._stored


def _id(exchange: Exchange) -> str:
    return str(exchange.scope["path_params"]["response_id"])


def _key(exchange: Exchange) -> str:
    return key_of(exchange, _id(exchange))


def _query(exchange: Exchange, kind: type[T]) -> T:
    return convert(dict(QueryParams(exchange.scope["query_string"])), kind)
