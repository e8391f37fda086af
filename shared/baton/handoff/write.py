"""A write to a peer, and the legs that one rank has in it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from baton.engine.pools import Pools
from baton.handoff.bundles import Bundle, bundles
from baton.handoff.reslice import BATCH_BYTES
from baton.protocol.peers import Target

OnEnd = Callable[[str | None], None]


@dataclass(slots=True)
class Write:
    target: Target
    pages: list[tuple[int, int]]  # (own, peer's)
    slots: list[tuple[int, int]]
    ended: OnEnd  # called on another thread, with the error if any
    bundle: Bundle | None = None  # what is sent of each; then it has pages or slots, not both
    started: float = 0.0


def legs(write: Write, pools: Pools) -> list[Write]:
    """Each goes to one rank of the peer. Of a write in bundles, each fits one staging buffer."""
    own, targets = pools.rank.index, write.target.ranks
    theirs = tuple(target.heads for target in targets)
    if not write.target.heads:
        theirs = pools.layout.implied_arrangement(len(targets))
    if theirs == pools.arrangement:
        return [Write(targets[own], write.pages, write.slots, write.ended)]
    found = []
    for index, target in enumerate(targets):
        page, slot = (
            bundles(pools.layout, pools.arrangement, theirs[index], index, kind)[own]
            for kind in (False, True)
        )
        step = max(BATCH_BYTES // max(page.size, 1), 1)
        for first in range(0, len(write.pages), step) if page.size else ():
            found.append(Write(target, write.pages[first : first + step], [], write.ended, page))
        if slot.size:
            found += [Write(target, [], [pair], write.ended, slot) for pair in write.slots]
    ended = after_all(len(found), write.ended)
    for leg in found:
        leg.ended = ended
    return found


def after_all(count: int, ended: OnEnd) -> OnEnd:
    """Calls `ended`, with the first error, once the result has been called that many times."""
    outcomes: list[str | None] = []
    lock = threading.Lock()

    def one_ended(error: str | None) -> None:
        with lock:
            outcomes.append(error)
            last = len(outcomes) == count
        if last:
            ended(next(filter(None, outcomes), None))

    if not count:
        ended(None)
    return one_ended
