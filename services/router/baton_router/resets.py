"""Orders to empty a worker's prefix cache, and their answers."""

import asyncio
from itertools import count

from baton.protocol.messages import ResetCache
from baton_router.sequence import RemoteWorker

PATIENCE_S = 120.0  # a large folder takes a while to delete


class Resets:
    def __init__(self) -> None:
        self._ids = count(1)
        self._pending: dict[int, tuple[RemoteWorker, asyncio.Future[str | None]]] = {}

    async def reset(self, worker: RemoteWorker) -> str | None:
        """Why the worker may still have prefixes, or None once it has none."""
        if not worker.view.info.can_reset:
            return "it is too old to empty its cache: restart it"
        if worker.lost:
            return "it was lost"
        number, answer = next(self._ids), asyncio.get_running_loop().create_future()
        self._pending[number] = worker, answer
        worker.send(ResetCache(number))
        try:
            return await asyncio.wait_for(answer, PATIENCE_S)
        except TimeoutError:
            return f"it did not answer within {PATIENCE_S:g} s"
        finally:
            del self._pending[number]

    def finish(self, number: int, ok: bool) -> None:
        self._answer(number, None if ok else "it could not delete its files: see its log")

    def abandon(self, worker: RemoteWorker) -> None:
        for number, (asked, _) in self._pending.items():
            if asked is worker:
                self._answer(number, "it was lost")

    def _answer(self, number: int, problem: str | None) -> None:
        if (pending := self._pending.get(number)) and not pending[1].done():
            pending[1].set_result(problem)
