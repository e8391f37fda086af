"""One process of `baton serve`: the launcher's handle on it, and what runs inside.

Its settings arrive on a socket, because they hold secrets and anyone can read a command line.
Its standard input is a pipe that nobody writes to, and that closes when the launcher dies.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence

import msgspec
import psutil

from baton.errors import SetupError
from baton.lifeline import die_with_parent
from baton_launcher.logs import start_logging
from baton_launcher.options import LogOptions
from baton_launcher.roles import RouterService, WorkerService


class Assignment(msgspec.Struct, frozen=True):
    name: str
    service: RouterService | WorkerService
    logs: LogOptions


class Child:
    """It leads a session of its own: Ctrl-C reaches only the launcher, which stops it in order."""

    def __init__(self, process: asyncio.subprocess.Process, channel: socket.socket, lifeline: int):
        self._process = process
        self.error: str | None = None  # of the SetupError that ended it
        self.exited = asyncio.create_task(self._reap(channel, lifeline))

    @classmethod
    async def start(
        cls, assignment: Assignment, sockets: Sequence[socket.socket], environment: dict[str, str]
    ) -> "Child":
        """Takes over the `sockets` that its service runs on, so that they close with the child."""
        channel, far_channel = socket.socketpair()
        far_lifeline, lifeline = os.pipe()
        with contextlib.ExitStack() as passed, open(far_lifeline, "rb") as stdin:
            descriptors = [passed.enter_context(each).fileno() for each in (far_channel, *sockets)]
            # -P, since the user's working folder may hold files named like modules.
            command = [sys.executable, "-P", "-m", __name__, assignment.name]
            process = await asyncio.create_subprocess_exec(
                *command,
                *map(str, descriptors),
                stdin=stdin,
                pass_fds=descriptors,
                env=os.environ | environment,
                start_new_session=True,
            )
        with contextlib.suppress(ConnectionError):
            channel.sendall(msgspec.msgpack.encode(assignment))
            channel.shutdown(socket.SHUT_WR)
        return cls(process, channel, lifeline)

    async def _reap(self, channel: socket.socket, lifeline: int) -> int:
        status = await self._process.wait()
        self._kill_group()
        os.close(lifeline)
        with channel, contextlib.suppress(OSError):
            self.error = channel.recv(1 << 16, socket.MSG_DONTWAIT).decode() or None
        return status

    @property
    def memory(self) -> int:
        """The bytes that it and its ranks hold, apart from the libraries that all share."""
        try:
            process = psutil.Process(self._process.pid)
            return sum(each.memory_full_info().uss for each in (process, *process.children()))
        except psutil.Error:
            return 0

    def terminate(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGTERM)

    def kill(self) -> None:
        if self._process.returncode is None:
            self._kill_group()

    def _kill_group(self) -> None:
        """The group holds the compilers that a worker starts."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _main() -> None:
    die_with_parent(-os.getpgrp())
    channel, *sockets = (socket.socket(fileno=int(number)) for number in sys.argv[2:])
    for each in channel, *sockets:
        each.set_inheritable(False)
    assignment = msgspec.msgpack.decode(channel.makefile("rb").read(), type=Assignment)
    start_logging(assignment.name, assignment.logs)
    try:
        assignment.service.run(*sockets)
    except SetupError as error:
        channel.sendall(str(error).encode())
        sys.exit(1)


if __name__ == "__main__":
    _main()
