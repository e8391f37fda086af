"""Calls that any thread, or a signal handler, leaves for one thread."""

import queue
from collections.abc import Callable

Call = Callable[[], None]


class Inbox(queue.SimpleQueue[Call]):
    def take(self, timeout: float | None) -> Call | None:
        """The next call, or None if none comes in time."""
        # Python 3.11's `get` waits forever if it finds a stale wake-up from an earlier `put` when
        # its time has already passed. A `get` that does not wait uses that wake-up first.
        try:
            return self.get_nowait()
        except queue.Empty:
            pass
        try:
            return self.get(timeout=timeout)
        except queue.Empty:
            return None
