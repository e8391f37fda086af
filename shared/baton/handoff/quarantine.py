"""Memory of abandoned handoffs, kept from use while a sender's write could still land in it."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from baton.cache.memory import Holding, Memory
from baton.handoff.fence import cannot_copy_directly
from baton.handoff.movers import Movers
from baton.protocol.peers import Process, Target

log = logging.getLogger(__name__)

PEER_SHARE = 0.25  # of a pool: past it, that peer's offers wait
TOTAL_SHARE = 0.5  # past it for PATIENCE_S, only a restart gets the memory back
PATIENCE_S = 30.0
CHECK_S = 0.25

Key = tuple[str, int]  # the sender's id, and its number for the handoff


@dataclass(slots=True)
class Case:
    exposed: Holding
    process: Process
    agent: str
    sender_stopped: bool = False  # it will write no more, but bytes may be on their way


class Quarantine:
    """It also owns the choice of the inbound agent, since replacing that is the fence."""

    def __init__(
        self, memory: Memory, mover: Movers, post: Callable[[Callable[[], None]], None]
    ) -> None:
        self.target = mover.open_inbound().result()
        self._memory = memory
        self._mover = mover
        self._post = post
        self._process = mover.process
        self._cases: dict[Key, Case] = {}
        self._replacement: Future[Target] | None = None
        self._retired: list[Target] = []  # no longer handed out, but perhaps still in use
        self._standing = {self.target.agent}
        self._checked_at = 0.0
        self._tolerable_at = time.monotonic()

    def add(self, key: Key, holding: Holding, shared: int, process: Process, agent: str) -> None:
        self._cases[key] = Case(self._memory.quarantine(holding, shared), process, agent)

    def lift(self, key: Key) -> None:
        if case := self._cases.pop(key, None):
            self._memory.lift_quarantine(case.exposed)

    def fence(self, key: Key) -> None:
        """Lift it once the agent is gone that a failed write's bytes may yet reach."""
        if case := self._cases.get(key):
            case.sender_stopped = True

    def blocks(self, sender: str) -> bool:
        return self._share(c for key, c in self._cases.items() if key[0] == sender) > PEER_SHARE

    @property
    def hopeless(self) -> bool:
        return self._checked_at - self._tolerable_at > PATIENCE_S

    def check(self, connected: Iterable[str], in_use: Iterable[str]) -> None:
        """Fence what can be fenced, given the senders connected and the agents written to."""
        now = time.monotonic()
        if now - self._checked_at < CHECK_S:
            return
        self._checked_at = now
        if self._share(self._cases.values()) <= TOTAL_SHARE:
            self._tolerable_at = now
        if self._replacement and self._replacement.done():
            self._retired.append(self.target)
            self.target, self._replacement = self._replacement.result(), None
            self._standing.add(self.target.agent)
        busy, senders = set(in_use), set(connected)
        for target in [each for each in self._retired if each.agent not in busy]:
            self._retired.remove(target)
            closed = partial(self._standing.remove, target.agent)
            self._mover.close_inbound(target, partial(self._post, closed))
        for key, case in list(self._cases.items()):
            if not case.sender_stopped and (
                key[0] in senders or not cannot_copy_directly(case.process, self._process)
            ):
                continue
            if case.agent not in self._standing:
                self.lift(key)
            elif case.agent == self.target.agent and not self._replacement:
                log.info("Replacing the inbound NIXL agent, to fence off worker %s", key[0])
                self._replacement = self._mover.open_inbound()

    def _share(self, cases: Iterable[Case]) -> float:
        held = [case.exposed for case in cases]
        pages = sum(len(holding.pages) for holding in held) / self._memory.pages.total
        slots = sum(len(holding.slots) for holding in held) / max(self._memory.slots.total, 1)
        return max(pages, slots)
