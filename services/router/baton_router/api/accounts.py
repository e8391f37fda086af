"""What a router keeps about its callers, for all its models: their keys, limits and records."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from baton.errors import SetupError
from baton_router.api.catalog import Catalog
from baton_router.api.errors import ApiError
from baton_router.api.exchange import Exchange, Handler
from baton_router.api.tickets import Ticket
from baton_router.records.recorder import Recorder
from baton_router.records.usage import Usage
from baton_router.tenants.directory import Directory
from baton_router.tenants.peers import Peers


class Accounts:
    def __init__(self, catalog: Catalog, redis: str | None = None) -> None:
        options = catalog.options
        if "" in options.api_key or options.admin_key == "":
            raise SetupError(
                "A key is empty: give --api-key and --admin-key a value, or leave them out."
            )
        self._catalog = catalog
        self.directory = Directory(options.api_key, options.keys_file)
        self.peers = Peers(self.directory, redis)
        self.usage = Usage(self.directory, [served.name for served in catalog.models])
        self.recorder = Recorder(self.usage, options.otlp_traces_endpoint)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """For the life of the server."""
        tasks = [asyncio.create_task(each) for each in (self.directory.watch(), self.peers.run())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.to_thread(self.recorder.close)

    def limited(self, handler: Handler) -> Handler:
        """For a route that generates."""

        async def within_limits(exchange: Exchange) -> None:
            try:
                exchange.ticket = await Ticket.take(exchange.account, self.peers, exchange.record)
            except ApiError:
                with suppress(ApiError):
                    await self._catalog.choose(exchange)  # which puts the model in the record
                raise
            try:
                await handler(exchange)
            finally:
                if exchange.ticket:  # or a background response has it now
                    exchange.ticket.close(exchange.record)

        return within_limits
