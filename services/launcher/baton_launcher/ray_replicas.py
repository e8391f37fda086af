"""What runs in the replicas of a Ray Serve application. Ray only places and restarts them.

Routers reach workers over their own connections, and workers hand off through NIXL, as anywhere.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncGenerator

import ray
from fastapi import FastAPI
from msgspec.structs import replace
from ray.serve.handle import DeploymentHandle

from baton.errors import SetupError
from baton.fleet.redis import LEASE_S, PERIOD_S, TIMEOUT_S
from baton.protocol.connection import dial, join_address
from baton.protocol.listener import listen
from baton.protocol.messages import VERSION, Hello
from baton_launcher.child import Assignment, Child
from baton_launcher.logs import start_logging
from baton_launcher.options import LogOptions
from baton_launcher.roles import RouterService, WorkerService
from baton_router.main import assemble, gather
from baton_router.membership import Membership

log = logging.getLogger(__name__)

_UNANSWERED = (TimeoutError, ray.exceptions.RayError, ray.serve.exceptions.RayServeException)


class Roster:
    """Takes the place of Redis, and like it may be lost and come back empty."""

    def __init__(self) -> None:
        self._lapses: dict[str, float] = {}

    async def announce(self, address: str) -> None:
        self._lapses[address] = time.monotonic() + LEASE_S

    async def addresses(self) -> set[str]:
        now = time.monotonic()
        self._lapses = {address: at for address, at in self._lapses.items() if at > now}
        return set(self._lapses)


class WorkerReplica:
    """The worker is a child process that dies with it, because it needs a main thread."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, worker: WorkerService, threads: int, logs: LogOptions, roster: DeploymentHandle
    ) -> None:
        host = ray.util.get_node_ip_address()
        listener = listen(host, 0)
        address = join_address(host, listener.getsockname()[1])
        worker = replace(worker, worker=replace(worker.worker, host=host))
        # Ray's own default is one thread for each replica.
        environment = {"OMP_NUM_THREADS": str(threads)}
        self._child = await Child.start(
            Assignment(worker.role, worker, logs), [listener], environment
        )

        hello = Hello(VERSION, worker.worker.fleet_token, f"ray-{os.getpid()}", "router")
        try:
            connection, _ = await dial(address, hello)  # it answers once it has loaded
        except ConnectionError:
            await self._child.exited
            raise SetupError(self._child.error or "The worker exited while it loaded.") from None
        connection.abort()
        self._listing = asyncio.create_task(self._announce(roster, address))

    async def _announce(self, roster: DeploymentHandle, address: str) -> None:
        while not self._child.exited.done():
            with contextlib.suppress(*_UNANSWERED):
                await asyncio.wait_for(roster.announce.remote(address), TIMEOUT_S)
            await asyncio.sleep(PERIOD_S)

    async def check_health(self) -> None:
        if self._child.exited.done():
            raise RuntimeError(f"The worker exited with status {self._child.exited.result()}.")

    async def __del__(self) -> None:
        """Serve awaits it when it removes the replica."""
        if hasattr(self, "_child"):
            self._child.terminate()
            await self._child.exited


class RouterReplica:
    """The pools' handles only make them a part of the application: no request goes through one."""

    async def __init__(  # type: ignore[misc]
        self,
        router: RouterService,
        logs: LogOptions,
        roster: DeploymentHandle,
        *pools: DeploymentHandle,
    ) -> None:
        start_logging("router", logs)
        models = gather(router.models)
        self._app = assemble(router.models, models)
        self._links = asyncio.create_task(Membership(models, _watch(roster)).run())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        if self._links.done():
            self._links.result()


async def _watch(roster: DeploymentHandle) -> AsyncGenerator[set[str] | None, None]:
    while True:
        addresses = None
        with contextlib.suppress(*_UNANSWERED):
            addresses = await asyncio.wait_for(roster.addresses.remote(), TIMEOUT_S)
        yield addresses
        await asyncio.sleep(PERIOD_S)
