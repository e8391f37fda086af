"""Where a sequence runs: wherever `costs` says is cheapest. It has no sockets and no clock."""

from itertools import count as counter
from operator import attrgetter

from baton.protocol.messages import TIERS
from baton.protocol.tokens import count, cut
from baton_router.costs import Demand, Estimate, Placement
from baton_router.fleet import Fleet, WorkerView
from baton_router.index import Match
from baton_router.options import Policy
from baton_router.speeds import Speeds

__all__ = ["Demand", "Placement", "Placer", "choose_successor"]


class Placer:
    def __init__(
        self, fleet: Fleet, policy: Policy = "checkpoints", local_prefill_tokens: int | None = None
    ) -> None:
        self._fleet = fleet
        self._policy = policy
        self._local_prefill_tokens = local_prefill_tokens
        self._turns = counter()
        self._speeds = Speeds()

    def place(self, demand: Demand) -> Placement | None:
        """The cheapest placement, or None if no decode worker can take the demand now."""
        cached = promised = Match()
        stored = dict.fromkeys(TIERS, cached)
        length = count(demand.tokens)
        if demand.use_cache:
            # The last token is always computed, for its logits.
            prefix = cut(demand.tokens, 0, length - 1)
            cached = self._fleet.cached.match(demand.salt, prefix)
            stored = {t: each.match(demand.salt, prefix) for t, each in self._fleet.stored.items()}
            if self._policy == "checkpoints":
                promised = self._fleet.promised.match(demand.salt, prefix)
        known = max(each.known for each in (cached, *stored.values()))
        self._speeds.begin(self._fleet.workers.values(), length, length - known)
        estimates = [
            Estimate(demand, group, cached, stored, promised, self._policy, self._speeds)
            for group in self._fleet.groups.values()
            if any(
                w.available
                and demand.features <= w.features
                and demand.fingerprint in (None, w.weights)
                for w in group.decode.values()
            )
        ]
        if not estimates:
            return None
        if self._policy == "round-robin":
            return self._take_turns(estimates)
        placement = min(map(self._choose, estimates), key=attrgetter("cost"))
        self._speeds.end(placement.prefill, placement.senders)
        return placement

    def _choose(self, estimate: Estimate) -> Placement:
        local = estimate.local(estimate.decoders)
        if self._keeps(estimate, local):
            return local
        handoff = estimate.handoff(estimate.prefillers, estimate.decoders)
        if handoff and (self._local_prefill_tokens is not None or handoff.cost < local.cost):
            return handoff
        return local

    def _take_turns(self, estimates: list[Estimate]) -> Placement:
        turn = next(self._turns)
        decoders = [(estimate, worker) for estimate in estimates for worker in estimate.decoders]
        estimate, decoder = decoders[turn % len(decoders)]
        local = estimate.local([decoder])
        if not estimate.prefillers or self._keeps(estimate, local):
            return local
        prefiller = estimate.prefillers[turn % len(estimate.prefillers)]
        return estimate.handoff([prefiller], [decoder]) or local

    def _keeps(self, estimate: Estimate, local: Placement) -> bool:
        return estimate.length - local.depth <= (self._local_prefill_tokens or 0)


def choose_successor(
    fleet: Fleet, worker: WorkerView, tokens: int, features: frozenset[str] = frozenset()
) -> WorkerView | None:
    """The least busy peer with room for one of a draining worker's sequences, or for its cache."""
    if not worker.info.can_hand_off:
        return None
    group = fleet.groups[worker.fingerprint]
    peers = group.prefill if worker.info.role == "prefill" else group.decode
    return min(
        (
            peer
            for peer in peers.values()
            if peer.available
            and peer.info.can_hand_off
            and features <= peer.features
            and peer.spare_sequences > 0
            and peer.spare_tokens >= tokens
        ),
        key=lambda peer: (peer.id in worker.cut_off, peer.sequences),
        default=None,
    )
