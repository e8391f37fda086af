"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    @property
    def idle(self) -> bool:
        return not self._events

    def at(self, time: float, call: Callable[..., None], *arguments: Any) -> None:
        """Calls at one time are made in the order in which they were asked for."""
        heappush(self._events, (max(time, self.now), next(self._order), call, arguments))

    def run_until(self, time: float) -> None:
        """It stops early, and leaves `now` there, only if `time` is infinite."""
        events = self._events
        while events and events[0][0] <= time:
            self.now, _, call, arguments = heappop(events)
            call(*arguments)
        if time != float("inf"):
            self.now = max(time, self.now)
