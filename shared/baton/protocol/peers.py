"""What the two workers of a handoff say. The sender dials, and numbers its handoffs.

Offer   ->
        <-  Accept or Decline (a Decline may also come later)
(NIXL writes)
Commit, or else Ended  ->
        <-  Closed
"""

from typing import Literal

from msgspec import Struct

from baton.protocol.messages import Job, Peer, Ping

PEER_SILENCE_S = 10.0

# A field of an offer's fingerprint, from a sender whose heads do not follow from its degree. An
# older receiver would misplace them. It lacks the field, and so declines.
UNEQUAL = "unequal_ranks"

# A prefilled sequence waits for room; a running one and a cached prefix have somewhere to stay.
Cargo = Literal["prefilled", "running", "prefix"]


class Process(Struct, frozen=True):
    """Enough to tell, from the same machine, whether a worker's process still exists."""

    machine: str
    pid_namespace: str
    pid: int
    started: float
    others: tuple["Process", ...] = ()  # of the ranks after the first


class Offer(Struct, tag=True, kw_only=True):
    id: int
    cargo: Cargo
    job: Job  # of a prefix, only `tokens` and `salt` count
    router: str
    room: int  # the most tokens whose state may be sent
    fingerprint: dict[str, str]
    sender: Peer
    process: Process
    degree: int = 1  # the sender's
    # Of each of its ranks, as in Target. If the receiver's differ, the writes are bundles.
    heads: tuple[tuple[tuple[int, int], ...], ...] = ()


class Target(Struct, frozen=True):
    """Where a receiver's pools are, for NIXL."""

    agent: str
    metadata: bytes
    gpu: int | None
    pages_address: int
    slots_address: int
    others: tuple["Target", ...] = ()  # of the ranks after the first
    # The first and the end of this rank's, in each part of the layout. An older worker says none.
    heads: tuple[tuple[int, int], ...] = ()

    @property
    def ranks(self) -> tuple["Target", ...]:
        return self, *self.others


class Accept(Struct, tag=True):
    id: int
    held: int  # leading pages that the receiver already has
    pages: list[int]  # where the others go
    slot: int
    target: Target


class Decline(Struct, tag=True):
    id: int
    reason: str


class Commit(Struct, tag=True):
    """Every write has landed. `tokens` follow those of the offer."""

    id: int
    tokens: list[int]


class Ended(Struct, tag=True):
    """The handoff is off, and no write of it is under way or to come."""

    id: int
    write_failed: bool = False  # an error ends a write, but recalls nothing from the network


class Closed(Struct, tag=True):
    """The receiver holds nothing more for the handoff, except what it adopted."""

    id: int
    adopted: bool


FromSender = Offer | Commit | Ended | Ping
FromReceiver = Accept | Decline | Closed | Ping
