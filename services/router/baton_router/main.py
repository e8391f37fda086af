"""The router's process: the HTTP server and the fleet side, on one event loop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from types import FrameType

import uvicorn
import uvloop
from fastapi import FastAPI
from msgspec.structs import replace

from baton.loading.identity import identify
from baton.loading.source import resolve
from baton.protocol.listener import listen
from baton_router import admin
from baton_router.api.accounts import Accounts
from baton_router.api.app import create_app
from baton_router.api.catalog import Catalog
from baton_router.api.served import Served
from baton_router.dispatch import Dispatcher
from baton_router.launcher import Launcher
from baton_router.membership import Membership
from baton_router.models import Models
from baton_router.options import ModelSettings
from baton_router.stores.choice import open_store

log = logging.getLogger(__name__)

# Longer than a proxy keeps an idle connection, so that it never reuses one that is closing.
KEEP_ALIVE_S = 120
# After the drain's deadline, the time that streams get to send their error.
FAREWELL_S = 2
# The loop waits this long for a thread that prepares a request, and not the usual 5 ms each time.
SWITCH_INTERVAL_S = 5e-4
# At the usual 700, collections take most of the time of decoding a large body or many logprobs.
OBJECTS_PER_COLLECTION = 50_000


def run(
    settings: Sequence[ModelSettings],
    listener: socket.socket | None = None,
    link: socket.socket | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, then drain.

    `listener` replaces the host and the port. `link` leads to `baton serve`, which has the workers.
    """
    models = gather(settings, Launcher(link) if link else None)
    membership = Membership(models)
    _raise_descriptor_limit()
    with listener or listen(models.options.host, models.options.port) as bound:
        uvloop.run(_serve(assemble(settings, models), models, membership, bound))


def gather(settings: Sequence[ModelSettings], launcher: Launcher | None = None) -> Models:
    dispatchers = [Dispatcher(each.router, each.model.model, each.names) for each in settings]
    return Models(dispatchers, launcher)


def assemble(settings: Sequence[ModelSettings], models: Models) -> FastAPI:
    """Reads each model's config and tokenizer, which may have to download."""
    served = []
    for each, dispatcher in zip(settings, models.dispatchers, strict=True):
        source = resolve(each.model, weights=False)
        dispatcher.fleet.identity = identify(source)
        served.append(Served(source, replace(each.api, served_model_name=each.names), dispatcher))
    catalog = Catalog(served)
    accounts = Accounts(catalog, models.options.redis)
    models.registry.register(accounts.usage)
    app = create_app(catalog, open_store(models.options), accounts)
    app.include_router(admin.routes(models))
    return app


async def _serve(
    app: FastAPI, models: Models, membership: Membership, listener: socket.socket
) -> None:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        # The admin guard trusts loopback, so no header may say who the client is.
        proxy_headers=False,
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=int(models.options.drain_timeout) + 1 + FAREWELL_S,
    )
    # A full collection would walk every imported module while all the streams wait.
    gc.freeze()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    async with asyncio.TaskGroup() as tasks:
        links = tasks.create_task(membership.run())
        log.info("listening on %s port %d", *listener.getsockname()[:2])
        await _Server(config, models).serve([listener])
        links.cancel()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, models: Models) -> None:
        super().__init__(config)
        self._models = models

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again at the end, as if the drain had failed.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._models.drain()
        await super().shutdown(sockets)


def _raise_descriptor_limit() -> None:
    """Each stream is a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
