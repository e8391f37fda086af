"""Opens a record for every HTTP request, whatever becomes of it, and ends it."""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from functools import cached_property
from http import HTTPMethod

from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_router.api.exchange import RECORD
from baton_router.api.guard import OPEN_PATHS
from baton_router.records.record import CLIENT_LEFT, RequestRecord
from baton_router.records.recorder import Recorder

_REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")


class Recording:
    def __init__(
        self, app: ASGIApp, recorder: Recorder, routes: Callable[[], Iterable[str]]
    ) -> None:
        """`routes` gives the patterns of all paths, once the application is complete."""
        self._app = app
        self._recorder = recorder
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = scope[RECORD] = self._open(scope)
        status = 0

        def sending(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                named = b"x-request-id", record.id.encode()
                message["headers"] = [*message.get("headers", ()), named]
            elif not message.get("more_body"):
                record.status = record.status or status
            return send(message)

        try:
            await self._app(scope, receive, sending)
        except Exception:
            record.status = 500
            raise
        finally:
            record.status = record.status or CLIENT_LEFT
            watches = record.method == "GET" and record.route.startswith("/admin")
            is_poll = record.route in OPEN_PATHS or (watches and record.status == 200)
            self._recorder.end(record, is_poll)

    def _open(self, scope: Scope) -> RequestRecord:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        record = RequestRecord(
            method=scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER",
            route=next((route for route, fits in self._patterns if fits(path)), "other"),
        )
        for name, value in scope["headers"]:
            if name == b"x-request-id" and not record.id and _REQUEST_ID.fullmatch(value):
                record.id = value.decode()
            elif name in (b"traceparent", b"tracestate"):
                record.trace_headers[name.decode()] = value.decode("latin-1")
        if parent := _TRACEPARENT.match(record.trace_headers.get("traceparent", "")):
            record.trace_id = parent[1]
        record.id = record.id or secrets.token_hex(16)
        return record

    @cached_property
    def _patterns(self) -> list[tuple[str, Callable[[str], object]]]:
        compiled = map(compile_path, self._routes())
        return [(route, pattern.match) for pattern, route, _ in compiled]
