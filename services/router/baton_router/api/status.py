"""The routes that describe the server: its models, and whether it is alive and ready."""

from typing import Any

from starlette.datastructures import QueryParams

from baton_router.api.catalog import Catalog
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.served import Served


async def list_models(catalog: Catalog, exchange: Exchange) -> None:
    tenant = exchange.account.tenant
    cards = [_card(served, name) for served in catalog.models for name in served.names_for(tenant)]
    await exchange.reply({"object": "list", "data": cards})


async def get_model(catalog: Catalog, exchange: Exchange) -> None:
    name = exchange.scope["path_params"]["model"]
    await exchange.reply(_card(catalog.named(name, exchange), name))


async def health(catalog: Catalog, exchange: Exchange) -> None:
    await exchange.reply({"status": "alive"})


async def ready(catalog: Catalog, exchange: Exchange) -> None:
    name = QueryParams(exchange.scope["query_string"]).get("model")
    if not (catalog.named(name, exchange).backend.ready if name else catalog.ready):
        raise ApiError(None, "No worker can take a request now.", 503)
    await exchange.reply({"status": "ready"})


def _card(served: Served, name: str) -> dict[str, Any]:
    is_adapter = name not in served.own_names
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "baton",
        "max_model_len": served.max_model_len,
    } | ({"parent": served.name} if is_adapter else {})
