"""A sender's control connection to one peer. It lives on the network thread."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from baton.protocol.connection import Connection, dial
from baton.protocol.messages import HEARTBEAT_S, Hello, Peer, Ping
from baton.protocol.peers import PEER_SILENCE_S, FromReceiver


class PeerConnection:
    """Once lost it stays lost. Its methods may be called from any thread."""

    def __init__(
        self,
        peer: Peer,
        hello: Hello,
        loop: asyncio.AbstractEventLoop,
        received: Callable[["PeerConnection", FromReceiver], None],
        lost: Callable[["PeerConnection", str, bool], None],
    ) -> None:
        """`lost` is told the reason, and whether the peer is gone for good."""
        self.peer = peer
        self._loop = loop
        self._received = received
        self._lost = lost
        self._connection: Connection | None = None
        self._unsent: list[Struct] = []
        self._task = asyncio.run_coroutine_threadsafe(self._run(hello), loop)

    @property
    def was_up(self) -> bool:
        return self._connection is not None

    def send(self, message: Struct) -> None:
        self._loop.call_soon_threadsafe(self._send, message)

    def _send(self, message: Struct) -> None:
        if self._connection:
            self._connection.send(message)
        else:
            self._unsent.append(message)

    async def _run(self, hello: Hello) -> None:
        try:
            connection, worker = await asyncio.wait_for(
                dial(self.peer.address, hello), PEER_SILENCE_S
            )
        except (ConnectionError, TimeoutError) as error:
            refused = isinstance(error.__cause__, ConnectionRefusedError)
            self._lost(self, str(error) or "the peer did not answer", refused)
            return
        if worker.id != self.peer.id:
            connection.abort()
            self._lost(self, "another worker has taken the peer's address", True)
            return
        self._connection = connection
        for message in self._unsent:
            connection.send(message)
        self._unsent.clear()
        pings = asyncio.create_task(keep_pinging(connection))
        try:
            while True:
                answer = await asyncio.wait_for(connection.receive(FromReceiver), PEER_SILENCE_S)
                if not isinstance(answer, Ping):
                    self._received(self, answer)
        except (ConnectionError, TimeoutError) as error:
            self._lost(self, str(error) or "the peer fell silent", False)
        finally:
            pings.cancel()
            connection.abort()


async def keep_pinging(connection: Connection) -> None:
    while True:
        await asyncio.sleep(2 * HEARTBEAT_S)
        connection.send(Ping())
