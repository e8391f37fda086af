"""A worker's drain: what it leaves to a peer, and when it may exit or take its next role.

Routers move the running sequences, since only they know who has room.
"""

import time
from operator import attrgetter

from baton.handoff.sender import Sender
from baton.protocol.messages import Peer, Role
from baton.scheduler.scheduler import Scheduler

PUSHED_PREFIXES = 32
SUCCESSOR_WAIT_S = 0.3  # for a router to name a successor
PUSHING_S = 1.0  # the longest that an otherwise empty worker goes on pushing prefixes
# And the longest that it stays for a handoff that has begun. Its peer would keep the room for that
# in quarantine, for good if the two are containers on one machine.
FINISHING_S = 10.0


class Draining:
    def __init__(
        self, scheduler: Scheduler, sender: Sender | None, timeout: float, next_role: Role | None
    ) -> None:
        self.next_role = next_role  # with one, the worker stays, and so does its cache
        self._scheduler = scheduler
        self._sender = sender
        self._timeout = timeout
        self._began = self._busy_at = time.monotonic()
        self._successor: Peer | None = None
        self._unpushed: list[tuple[bytes, str]] = []  # tokens and salt, the most valuable last

    def name_successor(self, peer: Peer) -> None:
        if self._successor is None and self._sender:
            checkpoints = self._scheduler.memory.tree.checkpoints.values()
            ranked = sorted(checkpoints, key=attrgetter("retention"))[-PUSHED_PREFIXES:]
            self._successor = peer
            self._unpushed = [(checkpoint.tokens(), checkpoint.salt) for checkpoint in ranked]

    def advance(self) -> None:
        """Push one prefix at a time, and none while a sequence is on its way out."""
        if self.next_role:
            return
        while self._unpushed and self._successor and self._sender and not self._sender.departures:
            self._sender.push(*self._unpushed.pop(), self._successor, lambda ok: None)

    def is_over(self, has_routers: bool) -> bool:
        now = time.monotonic()
        if now - self._began >= self._timeout:
            return True
        if self._scheduler.sequences:
            self._busy_at = now
            return False
        if now - self._busy_at > PUSHING_S:
            self._unpushed.clear()
        tiers = self._scheduler.tiers
        if tiers and tiers.has_unwritten and not self.next_role:
            return False
        if self._sender and self._sender.is_awaited:
            return now - self._busy_at > (PUSHING_S if self.next_role else FINISHING_S)
        if self.next_role:
            return True
        if self._unpushed:
            return False
        if self._successor is None and has_routers and self._scheduler.memory.tree.checkpoints:
            return now - self._began > SUCCESSOR_WAIT_S
        return True
