"""The routes that describe the server: its models, and whether it is alive and ready."""

from typing import Any

from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange
from baton_router.api.served import Served


async def list_models(served: Served, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": [_card(served, n) for n in served.names]})


async def get_model(served: Served, exchange: Exchange) -> None:
    await exchange.reply(_card(served, served.named(exchange.scope["path_params"]["model"])))


async def health(served: Served, exchange: Exchange) -> None:
    await exchange.reply({"status": "alive"})


async def ready(served: Served, exchange: Exchange) -> None:
    if not served.backend.ready:
        raise ApiError(None, "No worker can take a request now.", 503)
    await exchange.reply({"status": "ready"})


def _card(served: Served, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "baton",
        "max_model_len": served.max_model_len,
    }
