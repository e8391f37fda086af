"""The router's process: the HTTP server and the fleet side, on one event loop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from types import FrameType

import uvicorn
import uvloop
from msgspec.structs import replace

from baton.loading.identity import identify
from baton.loading.source import ModelSource, resolve
from baton.options import ModelOptions
from baton.protocol.listener import listen
from baton_router import admin
from baton_router.api.app import create_app
from baton_router.api.options import ApiOptions
from baton_router.dispatch import Dispatcher
from baton_router.membership import Membership
from baton_router.options import RouterOptions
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
    model: ModelOptions,
    api: ApiOptions,
    router: RouterOptions,
    listener: socket.socket | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, then drain. `listener` replaces the host and the port."""
    api = replace(api, served_model_name=api.served_model_name or (model.model,))
    dispatcher = Dispatcher(router)
    membership = Membership(router, dispatcher)
    _raise_descriptor_limit()
    with listener or listen(router.host, router.port) as bound:
        source = resolve(model, weights=False)
        dispatcher.fleet.identity = identify(source)
        uvloop.run(_serve(source, api, dispatcher, membership, bound))


async def _serve(
    source: ModelSource,
    api: ApiOptions,
    dispatcher: Dispatcher,
    membership: Membership,
    listener: socket.socket,
) -> None:
    app = create_app(source, api, dispatcher, open_store(dispatcher.options))
    app.include_router(admin.routes(dispatcher))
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
        timeout_graceful_shutdown=int(dispatcher.options.drain_timeout) + 1 + FAREWELL_S,
    )
    # A full collection would walk every imported module while all the streams wait.
    gc.freeze()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    async with asyncio.TaskGroup() as tasks:
        links = tasks.create_task(membership.run())
        log.info("listening on %s port %d", *listener.getsockname()[:2])
        await _Server(config, dispatcher).serve([listener])
        links.cancel()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, dispatcher: Dispatcher) -> None:
        super().__init__(config)
        self._dispatcher = dispatcher

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again at the end, as if the drain had failed.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._dispatcher.drain()
        await super().shutdown(sockets)


def _raise_descriptor_limit() -> None:
    """Each stream is a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
