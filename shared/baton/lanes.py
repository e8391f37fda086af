"""Threads for work that grows with a request, so that no event loop has to do it."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class LaneFull(Exception):
    """Too much work of this kind and size is waiting already."""


class Lane:
    """A bounded queue in front of a few threads. Use it from one event loop."""

    def __init__(self, name: str, threads: int, capacity: int) -> None:
        self.pending = 0  # waiting or running
        self._name = name
        self._capacity = capacity
        self._threads = ThreadPoolExecutor(threads, name)
        # Work waits here and not in the executor, which would keep what is cancelled in memory.
        self._idle = asyncio.Semaphore(threads)

    async def run(self, work: Callable[[], T], may_refuse: bool = True) -> T:
        if may_refuse and self.pending >= self._capacity:
            raise LaneFull(f"The server is overloaded: {self.pending} {self._name} are waiting.")
        self.pending += 1
        try:
            await self._idle.acquire()
            result = asyncio.get_running_loop().run_in_executor(self._threads, work)
            result.add_done_callback(lambda _: self._idle.release())
            return await asyncio.shield(result)
        finally:
            self.pending -= 1


class Lanes:
    """A lane for each range of sizes, so that small work never waits for large work."""

    def __init__(self, name: str, threads: dict[int, int], capacity: int) -> None:
        """`threads` has each lane's number of threads, under the size above which it is used."""
        self._bounds = sorted(threads)[1:]
        self._lanes = [Lane(name, threads[size], capacity) for size in sorted(threads)]

    def of(self, size: int) -> Lane:
        return self._lanes[bisect_left(self._bounds, size)]
