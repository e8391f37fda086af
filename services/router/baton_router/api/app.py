"""The HTTP application: its routes, their guard, and their OpenAPI document."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from baton_router.api import status
from baton_router.api.accounts import Accounts
from baton_router.api.body import Body
from baton_router.api.catalog import Catalog
from baton_router.api.chat import chat
from baton_router.api.chat_request import ChatRequest
from baton_router.api.completions import CompletionRequest, complete
from baton_router.api.errors import ApiError
from baton_router.api.exchange import RECORD, Endpoint, Exchange, Handler, Room, encode
from baton_router.api.guard import Guard
from baton_router.api.messages import count_tokens, create_message
from baton_router.api.messages_request import CountTokensRequest, MessagesRequest
from baton_router.api.missing import why_missing
from baton_router.api.pacing import Pacing
from baton_router.api.recording import Recording
from baton_router.api.responses_request import ResponsesRequest
from baton_router.api.served import Served
from baton_router.api.stored.routes import Responses
from baton_router.api.tokens import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from baton_router.stores.store import Store


class _Route(NamedTuple):
    path: str
    handler: Callable[[Any, Exchange], Awaitable[None]]
    body: type[Body] | None
    summary: str
    bodiless_method: str = "GET"

    @property
    def method(self) -> str:
        return "POST" if self.body else self.bodiless_method


def _of_model(
    handler: Callable[[Served, Exchange], Awaitable[None]],
) -> Callable[[Catalog, Exchange], Awaitable[None]]:
    """For a route whose body names a model."""

    async def of_model(catalog: Catalog, exchange: Exchange) -> None:
        await handler(await catalog.choose(exchange), exchange)

    return of_model


_ROUTES = [
    _Route("/v1/completions", _of_model(complete), CompletionRequest, "Continue a text"),
    _Route("/v1/chat/completions", _of_model(chat), ChatRequest, "Reply to a chat"),
    _Route(
        "/v1/messages",
        _of_model(create_message),
        MessagesRequest,
        "Reply to a chat, as Anthropic does",
    ),
    _Route(
        "/v1/messages/count_tokens",
        _of_model(count_tokens),
        CountTokensRequest,
        "Count a chat's tokens",
    ),
    _Route(
        "/tokenize", _of_model(tokenize), TokenizeRequest, "Turn a text or a chat into token ids"
    ),
    _Route("/detokenize", _of_model(detokenize), DetokenizeRequest, "Turn token ids into text"),
    _Route("/v1/models", status.list_models, None, "List the models"),
    _Route("/v1/models/{model:path}", status.get_model, None, "Describe a model"),
    _Route("/health", status.health, None, "Whether the router is alive"),
    _Route("/ready", status.ready, None, "Whether a request could be served"),
]
_RESPONSE = "/v1/responses/{response_id}"
_RESPONSE_ROUTES = [
    _Route("/v1/responses", Responses.create, ResponsesRequest, "Reply as OpenAI's Responses do"),
    _Route(_RESPONSE, Responses.retrieve, None, "Get a stored response, or stream it"),
    _Route(_RESPONSE, Responses.delete, None, "Delete a stored response", "DELETE"),
    _Route(f"{_RESPONSE}/cancel", Responses.cancel, None, "Stop a background response", "POST"),
    _Route(f"{_RESPONSE}/input_items", Responses.list_input_items, None, "List a response's input"),
]

_GENERATING = CompletionRequest, ChatRequest, MessagesRequest, ResponsesRequest


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """FastAPI describes only routes that use pydantic, so the others are added."""
        document = super().openapi()
        routes = _ROUTES + _RESPONSE_ROUTES
        bodies = [route.body for route in routes if route.body]
        references, schemas = msgspec.json.schema_components(
            bodies, ref_template="#/components/schemas/{name}"
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        for route in routes:
            responses = {"200": {"description": "Done"}, "default": {"description": "An error"}}
            operation: dict[str, Any] = {"summary": route.summary, "responses": responses}
            if route.body:
                content = {"application/json": {"schema": references[bodies.index(route.body)]}}
                operation["requestBody"] = {"required": True, "content": content}
            if parameter := re.search(r"{(\w+)", route.path):
                name = {"name": parameter[1], "in": "path", "required": True}
                operation["parameters"] = [name | {"schema": {"type": "string"}}]
            path = route.path.replace(":path", "")
            document["paths"].setdefault(path, {})[route.method.lower()] = operation
        return document

    def paths(self) -> list[str]:
        """With those of routers that were included later."""
        own = [route.path for route in self.routes if isinstance(route, Route)]
        return [*own, *super().openapi()["paths"]]


def create_app(
    catalog: Catalog, store: Store | None = None, accounts: Accounts | None = None
) -> FastAPI:
    options, accounts = catalog.options, accounts or Accounts(catalog)
    room = Room(options.max_held_bytes)
    responses = Responses(catalog, store, room, accounts)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with accounts.running(), responses.lifespan(app):
            yield

    # The pages that display the document would load scripts from elsewhere.
    app = _App(title="Baton", docs_url=None, redoc_url=None, lifespan=lifespan)
    for context, routes in (catalog, _ROUTES), (responses, _RESPONSE_ROUTES):
        for route in routes:
            handler: Handler = partial(route.handler, context)
            if route.body in _GENERATING:
                handler = accounts.limited(handler)
            endpoint = Endpoint(handler, options, room)
            app.routes.append(Route(route.path, endpoint, methods=[route.method]))
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    app.add_middleware(Guard, options=options, directory=accounts.directory)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(Pacing)
    app.add_middleware(Recording, recorder=accounts.recorder, routes=app.paths)
    return app


async def _refuse(request: Request, cause: Exception) -> Response:
    """Gives the framework's own refusals, such as that of an unknown path, the API's shape."""
    headers = None
    if isinstance(cause, HTTPException):
        problem, headers = cause.detail, cause.headers
        if problem == HTTPStatus.NOT_FOUND.phrase:
            problem = why_missing(request.scope["path"], [route.path for route in _ROUTES])
        error = ApiError(None, problem, cause.status_code)
    else:
        assert isinstance(cause, RequestValidationError)
        first = cause.errors()[0]
        error = ApiError(str(first["loc"][-1]), first["msg"])
    request.scope[RECORD].error = error.summary()
    body = encode(error.shaped_for(request.scope["path"]))
    return Response(body, error.status, headers, "application/json")
