"""A router's link to the `baton serve` that started it, and the messages on that link.

The router knows the workers' roles and loads, so it decides what to change. The launcher knows the
devices, and starts the processes. Both come from one installation, so the link has no version.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator
from itertools import count

from msgspec import Struct

from baton.protocol.connection import Connection
from baton.protocol.messages import Role


class Start(Struct, tag=True):
    """Start a worker in each of these roles, or none if they do not all fit."""

    id: int
    model: str
    roles: list[Role]


class Switched(Struct, tag=True):
    """So that the worker is restarted in the role that it has now."""

    address: str
    role: Role


class Roster(Struct, tag=True):
    """Sent on every change, and every second. A worker that is being restarted is on it."""

    models: dict[str, str]  # by the address of each worker


class Launched(Struct, tag=True):
    """Answers Start, once the workers are ready or have failed."""

    id: int
    error: str | None


class Launcher:
    def __init__(self, link: socket.socket) -> None:
        self.roster: dict[str, str] = {}
        self._link = link
        self._connection: Connection | None = None
        self._ids = count(1)
        self._answers: dict[int, asyncio.Future[str | None]] = {}

    async def listings(self) -> AsyncGenerator[set[str] | None, None]:
        """The workers' addresses, for Membership. Nothing else is heard unless this is read."""
        self._connection = Connection(*await asyncio.open_connection(sock=self._link))
        with contextlib.suppress(ConnectionError):  # this process ends with the launcher
            while True:
                match await self._connection.receive(Roster | Launched):
                    case Roster(models):
                        self.roster = models
                        yield set(models)
                    case Launched(id, error) if not (answer := self._answers.pop(id)).done():
                        answer.set_result(error)

    async def start(self, model: str, roles: list[Role]) -> str | None:
        """Returns why it failed, if it did."""
        assert self._connection
        command = Start(next(self._ids), model, roles)
        answer = self._answers[command.id] = asyncio.get_running_loop().create_future()
        self._connection.send(command)
        return await answer

    def switched(self, address: str, role: Role) -> None:
        assert self._connection
        self._connection.send(Switched(address, role))
