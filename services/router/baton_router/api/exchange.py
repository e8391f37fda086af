"""One HTTP request and its response, on bare ASGI so that a token costs one write and no more.

A handler is cancelled when its client leaves or stalls, which is what frees the client's sequences.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from baton_router.api.errors import ApiError, explain, overloaded
from baton_router.api.options import ApiOptions
from baton_router.api.tickets import Ticket
from baton_router.records.record import RequestRecord
from baton_router.tenants.account import Account
from baton_router.tenants.directory import everyone

RECORD, ACCOUNT = "baton.record", "baton.account"  # in a request's scope
_WRITE_BYTES = 2**18
# What a request holds up to here is bounded by the number of requests, and is never refused.
_UNCOUNTED_BYTES = 2**20
encode = msgspec.json.Encoder().encode

Pieces = list[bytes | memoryview]  # of one text, which joining would copy


@dataclass
class Room:
    """The memory that all large requests share, from their first byte to their reply's last."""

    limit: int
    held: int = 0


def data_event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, room: Room | None = None
    ) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self.record: RequestRecord = scope[RECORD]
        self.account: Account = scope.get(ACCOUNT) or everyone()  # for a route that takes no key
        self.ticket: Ticket | None = None  # on a route that generates
        self.id = self.record.id
        self.headers: dict[str, str] = {}
        self.body = b""
        self._room = room or Room(0)
        self._size = 0
        self._held = 0  # the part of `_size` that `room` counts
        self._failure_event: Callable[[ApiError], bytes] | None = None
        self._waiting_since: float | None = None  # for the client to send or to read

    def hold(self, more: int) -> None:
        """Count bytes that stay in memory until the request ends, or refuse the request."""
        self._size += more
        if (growth := self._size - _UNCOUNTED_BYTES - self._held) > 0:
            self._check_room(growth)
            self._room.held += growth
            self._held += growth

    async def reply(self, value: Any, status: int = 200) -> None:
        await self.reply_encoded([encode(value)], status)

    async def reply_encoded(self, pieces: Pieces, status: int = 200) -> None:
        length = sum(map(len, pieces))
        self.headers |= {"content-type": "application/json", "content-length": str(length)}
        await self._start(status)
        await self.write_pieces(pieces, last=True)

    async def refuse(self, error: ApiError) -> None:
        self.record.status, self.record.error = error.status, error.summary()
        if self._failure_event:
            await self.write(self._failure_event(error), last=True)
        else:
            self.headers |= error.headers
            await self.reply(error.shaped_for(self.scope["path"]), error.status)

    async def open_stream(self, failure_event: Callable[[ApiError], bytes]) -> None:
        """From now on the status is 200, and a failure can only be told as an event."""
        self._failure_event = failure_event
        self.headers |= {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        await self._start(200)

    async def write(self, data: bytes, last: bool = False) -> None:
        self._waiting_since = now = monotonic()
        if last and self._failure_event and self._header(b"x-baton-timing"):
            data = b": server-timing %b\n\n%b" % (self.record.server_timing(now).encode(), data)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._waiting_since = None

    async def write_pieces(self, pieces: Pieces, last: bool = False) -> None:
        """A part at a time, with a turn for the other requests after each."""
        part = bytearray()
        for piece in pieces:
            for start in range(0, len(piece), _WRITE_BYTES):
                if len(part) >= _WRITE_BYTES:
                    await self.write(bytes(part))
                    await asyncio.sleep(0)
                    part.clear()
                part += piece[start : start + _WRITE_BYTES]
        await self.write(bytes(part), last)

    async def serve(self, handler: "Handler", options: ApiOptions) -> None:
        loop = asyncio.get_running_loop()
        listener = None
        timer: asyncio.TimerHandle

        def abandon() -> None:
            if not patience.expired():
                patience.reschedule(0)

        def check() -> None:
            nonlocal timer
            timer = loop.call_later(options.client_timeout / 4, check)
            if self._waiting_since and monotonic() - self._waiting_since > options.client_timeout:
                abandon()

        async def listen() -> None:
            await self._receive()  # after the body, only a disconnect can come
            abandon()

        timer = loop.call_later(options.client_timeout / 4, check)
        try:
            async with asyncio.timeout(None) as patience:
                try:
                    if await self._read(options.max_body_bytes):
                        listener = loop.create_task(listen())
                        await handler(self)
                except Exception as error:
                    await self.refuse(explain(error, self.id))
        except TimeoutError:
            if listener is None:
                self.headers["connection"] = "close"
                await self.refuse(ApiError(None, "The body stopped arriving.", 408))
        finally:
            self._room.held -= self._held
            timer.cancel()
            if listener:
                listener.cancel()

    async def _read(self, limit: int) -> bool:
        """False if the client left."""
        declared = int(self._header(b"content-length") or 0)
        chunks: list[bytes] = []
        size, more = 0, True
        while max(size, declared) <= limit:
            if not more:
                self.body = b"".join(chunks)
                return True
            # Only what has arrived is held, or a client could take all the room with a header.
            if declared > max(size, _UNCOUNTED_BYTES):
                self._check_room(declared - _UNCOUNTED_BYTES - self._held)
            self._waiting_since = monotonic()
            message = await self._receive()
            self._waiting_since = None
            if message["type"] == "http.disconnect":
                return False
            chunks.append(message.get("body", b""))
            self.hold(len(chunks[-1]))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
        raise ApiError(
            None, f"The body is over the limit of {limit} bytes (--max-body-bytes).", 413
        )

    def _check_room(self, more: int) -> None:
        room = self._room
        if room.held + more > room.limit and room.held > self._held:  # alone, it always fits
            problem = f"large requests hold {room.held} bytes (--max-held-bytes)"
            raise overloaded(f"The server is overloaded: {problem}.")

    async def _start(self, status: int) -> None:
        if self.record.admitted_at:
            self.headers["server-timing"] = self.record.server_timing(monotonic())
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _header(self, name: bytes) -> bytes:
        return next((value for key, value in self.scope["headers"] if key == name), b"")


Handler = Callable[[Exchange], Awaitable[None]]


class Endpoint:
    """Starlette hands a request straight to an endpoint that is not a function."""

    def __init__(self, handler: Handler, options: ApiOptions, room: Room) -> None:
        self._handler = handler
        self._room = room
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(scope, receive, send, self._room).serve(self._handler, self._options)
