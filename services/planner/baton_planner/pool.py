"""Turns one pool's load and latency into a number of workers, without flapping."""

import math
from collections import deque

from baton_planner.options import PolicyOptions

HEADROOM = 0.85  # a pool shrinks only to a size that it would fill this far
LESSON_S = 3600.0  # workloads change, so what a missed target taught is forgotten again


class Pool:
    """Load is in the pool's own unit. Below `light_load` per worker, more workers cannot help."""

    def __init__(self, least: int, most: int, light_load: float, options: PolicyOptions) -> None:
        self.least = least
        self.most = most
        self.light_load = light_load
        self._options = options
        self._capacity = math.inf  # the load per worker at which the targets are thought to hold
        self._learned_at = -math.inf
        self._safe_sizes: deque[tuple[float, int]] = deque()
        self._watched_since: float | None = None
        self._changed_at = -math.inf

    def learn(self, now: float, load: float, workers: int, miss: float) -> None:
        """`workers` carried `load` with `miss` times the target latency.

        Without this memory, the pool would shrink back to that size as soon as the target held.
        """
        capacity = max(load / workers / min(miss, 2), self.light_load)
        self._capacity, self._learned_at = min(self._capacity, capacity), now

    def need(self, now: float, load: float) -> float:
        """Workers, by what missed targets have taught."""
        if now - self._learned_at > LESSON_S:
            self._capacity = math.inf
        return load / self._capacity

    def size(self, now: float, wanted: int, ready: int, need: float, hold: float) -> int:
        """Grows for `need`, and shrinks no further than both `need` and `hold` allow."""
        if self._watched_since is None:
            self._watched_since = now
        self._safe_sizes.append((now, math.ceil(max(need / HEADROOM, hold))))
        while self._safe_sizes[0][0] < now - self._options.scale_down_delay:
            self._safe_sizes.popleft()

        # By the ready workers, so that those still starting are not asked for a second time.
        size = max(wanted, min(math.ceil(need), max(2 * ready, ready + 2)))
        watched = now - self._watched_since >= self._options.scale_down_delay
        if size == wanted and watched and now - self._changed_at >= self._options.window:
            safe = max(size for _, size in self._safe_sizes)
            size = min(wanted, max(safe, wanted - max(1, wanted // 4)))
        size = self.bound(size)
        if size != wanted:
            self._changed_at = now
        return size

    def bound(self, size: int) -> int:
        return min(max(size, self.least), self.most)

    def interrupt(self) -> None:
        """Readings were missed, and the load may have been high meanwhile."""
        self._watched_since = None
