"""Begins a burst of requests a few at a time, with a turn for the running streams in between."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

# A token takes several turns of the loop to reach its client, and each is as long as all its work.
REQUESTS_PER_TURN = 16


class Pacing:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turns = asyncio.Semaphore(REQUESTS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._turns.acquire()
        asyncio.get_running_loop().call_soon(self._turns.release)
        await self._app(scope, receive, send)
