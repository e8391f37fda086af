"""One handoff as its sender sees it: what is to go, and how far it has got."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from baton.cache.memory import Holding
from baton.protocol.messages import Peer
from baton.protocol.peers import Accept, Cargo
from baton.scheduler.sequence import Sequence


class Stage(Enum):
    PENDING = auto()  # its sequence has no memory yet, so nothing is offered
    OFFERED = auto()
    STREAMING = auto()  # pages go out as they become final
    COMMITTING = auto()  # the last write is under way, and Commit follows it
    ABANDONED = auto()  # only a write under way keeps it, and then the peer is told


@dataclass(eq=False, slots=True)
class Departure:
    id: int
    peer: Peer
    cargo: Cargo
    sequence: Sequence  # a prefix is a parked sequence that the scheduler does not know
    pushed: Callable[[bool], None] | None = None  # takes a prefix's outcome
    stage: Stage = Stage.PENDING
    holding: Holding | None = None  # the sequence's, when it was offered
    offered: int = 0  # tokens
    room: int = 0
    accept: Accept | None = None
    sent: int = 0  # pages, those that the peer held included
    pinned: Holding | None = None  # what the write under way reads
    write_failed: bool = False
    active_at: float = 0.0  # when it last wrote
