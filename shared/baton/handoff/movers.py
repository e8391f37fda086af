"""What the two ends of a handoff ask of NIXL, however many ranks their worker has."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from baton.handoff.write import Write
from baton.protocol.peers import Process, Target


class Movers(Protocol):
    """The movers of all a worker's ranks, as if they were one."""

    degree: int
    process: Process

    def write(self, write: Write) -> None: ...

    def forget(self, target: Target) -> None: ...

    def open_inbound(self) -> Future[Target]: ...

    def close_inbound(self, target: Target, closed: Callable[[], None]) -> None: ...

    def receive(self, pages: list[int], slot: int, senders: int) -> None:
        """Make what a worker of that degree has written ready for use."""
