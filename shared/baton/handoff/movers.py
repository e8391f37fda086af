"""What the two ends of a handoff ask of NIXL, however many ranks their worker has."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from baton.cache.layout import Arrangement
from baton.handoff.write import Write
from baton.protocol.peers import Process, Target


class Movers(Protocol):
    """The movers of all a worker's ranks, as if they were one."""

    arrangement: Arrangement
    unequal: bool  # it does not follow from the degree, so an older peer cannot work with it
    process: Process

    def write(self, write: Write) -> None: ...

    def forget(self, target: Target) -> None: ...

    def open_inbound(self) -> Future[Target]: ...

    def close_inbound(self, target: Target, closed: Callable[[], None]) -> None: ...

    def receive(self, pages: list[int], slot: int, senders: Arrangement) -> None:
        """Make what a worker with that arrangement has written ready for use."""
