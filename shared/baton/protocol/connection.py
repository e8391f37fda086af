"""Length-prefixed msgpack over TCP.

Plain TCP, because a closed connection is the quickest sign of a dead process, and because no
queue may outlive a peer and deliver its commands to whoever takes the port next.
"""

import asyncio
import struct
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from baton.protocol.messages import VERSION, Hello, Refusal, Welcome, WorkerInfo
from baton.protocol.sharing import Restorer, Shortener

MAX_FRAME_BYTES = 1 << 30
MAX_HELLO_BYTES = 1 << 16
MAX_UNSENT_BYTES = 2 << 30  # more than a router's requests hold by default

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decoder = cache(msgspec.msgpack.Decoder)


class RefusedError(ConnectionError):
    """The worker answered, and will not take commands from this process."""


class Connection:
    """Use it from its event loop only. Every way of losing the peer raises ConnectionError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._restorer = Restorer()
        self.shortener: Shortener | None = None  # only if the peer restores what it omits

    def send(self, message: msgspec.Struct) -> None:
        """Never waits and never raises: `receive` is where a lost peer shows."""
        if self._writer.is_closing():
            return
        body = _encode(self.shortener.shorten(message) if self.shortener else message)
        self._writer.write(_LENGTH.pack(len(body)) + body)
        if self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.abort()

    async def receive(self, kinds: Any, max_bytes: int = MAX_FRAME_BYTES) -> Any:
        """The next message, which must be of the type or union `kinds`."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            if length > max_bytes:
                raise ConnectionError(f"a message of {length} bytes is over the limit")
            message = _decoder(kinds).decode(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            raise ConnectionError("the peer closed the connection") from None
        except (OSError, msgspec.DecodeError) as error:
            raise ConnectionError(str(error)) from error
        return self._restorer.restore(message)

    async def close(self) -> None:
        """Close after what was sent has left."""
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()

    def abort(self) -> None:
        self._writer.transport.abort()


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def dial(address: str, hello: Hello) -> tuple[Connection, WorkerInfo]:
    """Connect to a worker. It answers once it is ready, so the caller chooses how long to wait."""
    host, _, port = address.rpartition(":")
    try:
        connection = Connection(*await asyncio.open_connection(host.strip("[]"), int(port)))
    except OSError as error:
        raise ConnectionError(f"cannot reach {address}: {error}") from error
    try:
        connection.send(hello)
        answer = await connection.receive(Welcome | Refusal)
        if isinstance(answer, Refusal):
            raise RefusedError(answer.reason)
    except BaseException:
        connection.abort()
        raise
    if answer.restores_jobs:
        connection.shortener = Shortener()
    return connection, answer.worker


def speaks(version: int) -> bool:
    """Each protocol version works with its neighbours, so that a fleet can roll either way."""
    return abs(version - VERSION) <= 1
