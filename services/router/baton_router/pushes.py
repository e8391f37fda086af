"""Cached prefixes on their way from one worker to another, and the jobs that wait for them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from baton.protocol.messages import Push
from baton.protocol.tokens import shared_length
from baton_router.metrics import Metrics
from baton_router.sequence import RemoteWorker

# A push only saves work, so a job does not wait for one that takes far longer than its estimate.
MIN_PATIENCE_S = 2.0
PATIENCE = 10


@dataclass(slots=True)
class _Transfer:
    sender: RemoteWorker
    receiver: RemoteWorker
    command: Push
    deadline: asyncio.TimerHandle
    waiting: list[Callable[[], None]]


class Pushes:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._ids = count(1)
        self._transfers: dict[int, _Transfer] = {}

    def start(
        self,
        sender: RemoteWorker,
        receiver: RemoteWorker,
        tokens: bytes,
        salt: str,
        estimate_s: float,
    ) -> None:
        command = Push(next(self._ids), tokens, salt, receiver.view.peer)
        sender.send(command)
        deadline = asyncio.get_running_loop().call_later(
            MIN_PATIENCE_S + PATIENCE * estimate_s, self.finish, command.id, False
        )
        self._transfers[command.id] = _Transfer(sender, receiver, command, deadline, [])

    def after(
        self, receiver: RemoteWorker, tokens: bytes, salt: str, then: Callable[[], None]
    ) -> None:
        """Call `then` after the push, if any, that brings `receiver` the most of `tokens`."""
        best, best_length = None, 0
        for transfer in self._transfers.values():
            if transfer.receiver is receiver and transfer.command.salt == salt:
                length = shared_length(transfer.command.tokens, tokens)
                if length > best_length:
                    best, best_length = transfer, length
        if best:
            best.waiting.append(then)
        else:
            then()

    def finish(self, push: int, ok: bool) -> None:
        if transfer := self._transfers.pop(push, None):
            transfer.deadline.cancel()
            self._metrics.pushes.labels("ok" if ok else "failed").inc()
            for then in transfer.waiting:
                then()

    def abandon(self, worker: RemoteWorker) -> None:
        for push, transfer in list(self._transfers.items()):
            if worker in (transfer.sender, transfer.receiver):
                self.finish(push, False)
