"""Where a sequence runs, by estimated time. It reads a Fleet: no sockets and no clock.

A placement's cost is the seconds that it adds to all requests together: to its own first token,
to the streams that it stalls, and to later requests, which wait behind whatever it computes.
"""

from dataclasses import dataclass
from itertools import count as counter
from operator import attrgetter

from baton.protocol.tokens import count, cut
from baton_router.fleet import Fingerprint, Fleet, Group, WorkerView
from baton_router.index import Match
from baton_router.options import Policy

# Until some worker has measured its own. Only the ratios matter; these are a GPU's.
DEFAULT_TOKEN_S = 1 / 50_000
DEFAULT_STEP_S = 0.005
DEFAULT_LINK_BYTES_PER_S = 10e9

TRANSFER_S = 0.002  # the offer and the acknowledgement, whatever the size
LATER_REQUESTS = 2  # how many are taken to wait behind each computed token
COPY_TOKENS = 2  # a second copy of a token in a full cache costs as much as computing this many
ARRIVING_STREAMS = 0.25  # a long prefill stalls even an idle worker's next stream
REPLY_TOKENS = 256  # the length that a reply is taken to have, unless max_tokens is less
STREAMS_PER_STEP = 64  # this many more streams make a decode step twice as long
CUT_OFF_S = 60.0  # the price of a handoff over a link that has just failed
TIE_S = 1e-6  # among equals, the emptiest cache wins
MIN_BRANCH_TOKENS = 16  # a checkpoint that saves fewer is not worth its slot


@dataclass(frozen=True, slots=True)
class Demand:
    """`n` sequences with the same tokens, to be placed together."""

    tokens: bytes
    max_tokens: int  # still to generate
    n: int = 1
    salt: str = ""
    use_cache: bool = True
    may_hand_off: bool = True
    fingerprint: Fingerprint | None = None  # of the weights that the reply began on


@dataclass(frozen=True, slots=True)
class Placement:
    cost: float
    prefill: WorkerView  # the same as `decode` unless there is a handoff
    decode: WorkerView
    depth: int  # where the prefill is expected to start
    page_depth: int  # where it could start, if pages were enough
    push_from: WorkerView | None = None  # first sends its cached prefix to `prefill`
    push_s: float = 0.0
    follows: bool = False  # `depth` counts on a prompt that is placed there and not yet computed
    branch: int | None = None  # where the prompt leaves the fleet's tree: worth a checkpoint


class Placer:
    def __init__(
        self, fleet: Fleet, policy: Policy = "checkpoints", local_prefill_tokens: int | None = None
    ) -> None:
        self._fleet = fleet
        self._policy = policy
        self._local_prefill_tokens = local_prefill_tokens
        self._turns = counter()

    def place(self, demand: Demand) -> Placement | None:
        """The cheapest placement, or None if no decode worker can take the demand now."""
        cached = promised = Match()
        if demand.use_cache:
            # The last token is always computed, for its logits.
            prefix = cut(demand.tokens, 0, count(demand.tokens) - 1)
            cached = self._fleet.cached.match(demand.salt, prefix)
            if self._policy == "checkpoints":
                promised = self._fleet.promised.match(demand.salt, prefix)
        estimates = [
            _Estimate(demand, group, cached, promised, self._policy)
            for fingerprint, group in self._fleet.groups.items()
            if demand.fingerprint in (None, fingerprint)
            and any(worker.available for worker in group.decode.values())
        ]
        if not estimates:
            return None
        if self._policy == "round-robin":
            return self._take_turns(estimates)
        return min(map(self._choose, estimates), key=attrgetter("cost"))

    def _choose(self, estimate: "_Estimate") -> Placement:
        local = estimate.local(estimate.decoders)
        if self._keeps(estimate, local):
            return local
        handoff = estimate.handoff(estimate.prefillers, estimate.decoders)
        if handoff and (self._local_prefill_tokens is not None or handoff.cost < local.cost):
            return handoff
        return local

    def _take_turns(self, estimates: list["_Estimate"]) -> Placement:
        turn = next(self._turns)
        decoders = [(estimate, worker) for estimate in estimates for worker in estimate.decoders]
        estimate, decoder = decoders[turn % len(decoders)]
        local = estimate.local([decoder])
        if not estimate.prefillers or self._keeps(estimate, local):
            return local
        prefiller = estimate.prefillers[turn % len(estimate.prefillers)]
        return estimate.handoff([prefiller], [decoder]) or local

    def _keeps(self, estimate: "_Estimate", local: Placement) -> bool:
        return estimate.length - local.depth <= (self._local_prefill_tokens or 0)


def choose_successor(fleet: Fleet, worker: WorkerView, tokens: int) -> WorkerView | None:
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
            and peer.spare_sequences > 0
            and peer.spare_tokens >= tokens
        ),
        key=lambda peer: (peer.id in worker.cut_off, peer.sequences),
        default=None,
    )


class _Estimate:
    """The costs of one demand on one group."""

    def __init__(
        self, demand: Demand, group: Group, cached: Match, promised: Match, policy: Policy
    ) -> None:
        self.length = count(demand.tokens)
        self.decoders = [worker for worker in group.decode.values() if worker.available]
        self.prefillers = [
            worker
            for worker in (group.prefill.values() if demand.may_hand_off else ())
            if worker.available and worker.info.can_hand_off
        ]
        self._demand = demand
        self._pages = cached.pages
        self._promised = promised.pages
        self._known = max(cached.known, promised.known) if policy == "checkpoints" else 0

        info = self.decoders[0].info
        self._slot_bytes = info.slot_bytes
        self._token_bytes = info.page_bytes / info.page_tokens
        by_pages = policy == "pages-only" or not info.slot_bytes
        self._resumable = cached.pages if by_pages else cached.checkpoints

        loads = [worker.load for worker in self.decoders + self.prefillers]
        token_times = [1 / rate for load in loads if (rate := load.prefill_tokens_per_s)]
        step_times = [step for load in loads if (step := load.decode_step_s)]
        self._token_s = sum(token_times) / len(token_times) if token_times else DEFAULT_TOKEN_S
        # One worker's step time reflects its last batch, and an idle one keeps a stale figure.
        self._step_s = sum(step_times) / len(step_times) if step_times else DEFAULT_STEP_S
        reply_s = min(demand.max_tokens, REPLY_TOKENS) * self._step_s
        self._stream_s = demand.n * reply_s / STREAMS_PER_STEP

        # Pushed or computed, pages that another worker holds already displace other prefixes.
        # Unpriced, a fast link spreads them until the fleet's caches hold no more than one does.
        fullness = 1 - sum([worker.free_share for worker in self.decoders]) / len(self.decoders)
        self._copy_s = COPY_TOKENS * self._token_s * fullness
        self._deepest = cached.known

        self._donor: WorkerView | None = None
        self._donor_depth = 0
        for name, depth in self._resumable.items() if policy == "checkpoints" else ():
            if depth > self._donor_depth:
                worker = group.decode.get(name) or group.prefill.get(name)
                if worker and worker.available and worker.info.can_hand_off:
                    self._donor, self._donor_depth = worker, depth

    def local(self, decoders: list[WorkerView]) -> Placement:
        costs = [
            self._prefill_s(worker, worker.sequences + ARRIVING_STREAMS)[0] + self._decode_s(worker)
            for worker in decoders
        ]
        cost, worker = _cheapest(costs, decoders)
        return self._placement(cost, worker, worker, worker.sequences + ARRIVING_STREAMS)

    def handoff(self, prefillers: list[WorkerView], decoders: list[WorkerView]) -> Placement | None:
        decoders = [worker for worker in decoders if worker.info.can_hand_off]
        if not prefillers or not decoders:
            return None
        costs = [
            self._prefill_s(worker, 0)[0] + CUT_OFF_S * (len(worker.cut_off) >= len(decoders))
            for worker in prefillers
        ]
        _, sender = _cheapest(costs, prefillers)
        costs = [
            self._decode_s(worker)
            + self._transfer_s(sender, worker, self.length, self._demand.n)
            + self._copy_s * (self._deepest - self._pages.get(worker.id, 0))
            for worker in decoders
        ]
        cost, receiver = _cheapest(costs, decoders)
        cost += self._prefill_s(sender, 0)[0] + receiver.queued_tokens * self._token_s
        return self._placement(cost, sender, receiver, 0)

    def _prefill_s(self, worker: WorkerView, stalled: float) -> tuple[float, int, float]:
        """The cost, the depth that it starts from, and the time of a push if one pays."""
        rate = worker.load.prefill_tokens_per_s
        token_s = 1 / rate if rate else self._token_s
        price = token_s * (1 + stalled) + self._token_s * LATER_REQUESTS
        depth, push_s = self._resumable.get(worker.id, 0), 0.0
        if self._promised:
            depth = max(depth, self._promised.get(worker.id, 0))
        if self._donor and self._donor_depth > depth:
            transfer_s = self._transfer_s(self._donor, worker, self._donor_depth, 1)
            pays = transfer_s < (self._donor_depth - depth) * price
            if pays and worker.info.prefix_caching and worker.info.can_hand_off:
                depth, push_s = self._donor_depth, transfer_s
        wait_s = worker.queued_tokens * token_s - TIE_S * worker.free_share
        cost = wait_s + push_s + (self.length - depth) * price
        return cost + self._copy_s * (self._deepest - self._pages.get(worker.id, 0)), depth, push_s

    def _decode_s(self, worker: WorkerView) -> float:
        cost = worker.sequences * self._stream_s - TIE_S * worker.free_share
        if worker.spare_sequences < self._demand.n or worker.spare_tokens < self.length:
            cost += REPLY_TOKENS * self._step_s  # until a running reply ends
        return cost

    def _transfer_s(self, sender: WorkerView, receiver: WorkerView, depth: int, n: int) -> float:
        if receiver.id in sender.cut_off:
            return CUT_OFF_S
        lacking = depth - self._pages.get(receiver.id, 0)
        size = n * (self._slot_bytes + (lacking * self._token_bytes if lacking > 0 else 0))
        return TRANSFER_S + size / (sender.load.link_bytes_per_s or DEFAULT_LINK_BYTES_PER_S)

    def _placement(
        self, cost: float, prefill: WorkerView, decode: WorkerView, stalled: float
    ) -> Placement:
        _, depth, push_s = self._prefill_s(prefill, stalled)
        follows = not push_s and depth > self._resumable.get(prefill.id, 0)
        branches = depth + MIN_BRANCH_TOKENS <= self._known < self.length - 1
        return Placement(
            cost,
            prefill,
            decode,
            depth,
            page_depth=self._pages.get(prefill.id, 0),
            push_from=self._donor if push_s else None,
            push_s=push_s,
            follows=follows,
            branch=self._known if branches and self._slot_bytes else None,
        )


def _cheapest(costs: list[float], workers: list[WorkerView]) -> tuple[float, WorkerView]:
    cost = min(costs)
    return cost, workers[costs.index(cost)]
