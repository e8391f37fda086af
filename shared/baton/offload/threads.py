"""A thread that does jobs in order."""

import queue
import threading
from collections.abc import Callable


class Serial:
    """Unlike an executor's, its thread does not keep the process alive while a disk hangs."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def close(self, timeout: float | None = None) -> None:
        """Waits for the jobs that it has."""
        self._jobs.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
