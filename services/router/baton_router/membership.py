"""Keeps one link for each address that the options, Redis or `baton serve` list."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from baton.errors import SetupError
from baton.fleet import redis
from baton_router.dialer import Dialer
from baton_router.models import Models

Listings = AsyncGenerator[set[str] | None, None]


class Membership:
    def __init__(self, models: Models, listings: Listings | None = None) -> None:
        """`listings` takes the place of Redis."""
        options = models.options
        if models.launcher:
            listings = models.launcher.listings()
        elif options.redis:
            redis.connect(options.redis)
            listings = redis.watch(options.redis)
        elif not (options.workers or listings):
            raise SetupError("a router needs --redis or --workers to find its workers")
        for address in options.workers:
            host, _, port = address.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 65536):
                raise SetupError(f"--workers takes host:port, not {address!r}")
        self._models = models
        self._listings = listings

    async def run(self) -> None:
        """Runs until cancelled."""
        fixed = set(self._models.options.workers)
        async with asyncio.TaskGroup() as tasks:
            for address in fixed:
                tasks.create_task(Dialer(address, self._models).run())
            if self._listings:
                await self._follow(self._listings, fixed, tasks)

    async def _follow(self, listings: Listings, fixed: set[str], tasks: asyncio.TaskGroup) -> None:
        links: dict[Dialer, asyncio.Task[None]] = {}
        async with aclosing(listings):
            async for listed in listings:
                if not self._models.launcher:
                    self._models.redis_up = listed is not None
                if listed is None:
                    continue
                # A live connection outranks the list, which is empty after Redis restarts.
                for link in [link for link in links if link.address not in listed]:
                    if not link.connected:
                        links.pop(link).cancel()
                known = {worker.view.info.address for _, worker in self._models.workers()}
                for address in listed - fixed - known - {link.address for link in links}:
                    link = Dialer(address, self._models)
                    links[link] = tasks.create_task(link.run())
