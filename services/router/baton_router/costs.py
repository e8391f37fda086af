"""What it costs to run a request on given workers.

A placement's cost is the seconds that it adds to all requests together: to its own first token,
to the streams that it stalls, and to later requests, which wait behind whatever it computes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from baton.cache.tiers import MIN_GAIN_TOKENS
from baton.protocol.messages import Tier
from baton.protocol.tokens import count
from baton_router.fleet import Fingerprint, Group, WorkerView
from baton_router.index import Match
from baton_router.options import Policy
from baton_router.speeds import Speeds

TRANSFER_S = 0.002  # the offer and the acknowledgement, whatever the size
LOAD_S = 0.001  # likewise of a load from one tier into the next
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
    features: frozenset[str] = frozenset()  # that its workers must know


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

    @property
    def senders(self) -> list[WorkerView]:
        senders = [] if self.prefill is self.decode else [self.prefill]
        return [*senders, self.push_from] if self.push_from else senders


class Estimate:
    """The costs of one demand on one group."""

    def __init__(
        self,
        demand: Demand,
        group: Group,
        cached: Match,
        stored: dict[Tier, Match],
        promised: Match,
        policy: Policy,
        speeds: Speeds,
    ) -> None:
        self.length = count(demand.tokens)
        needs = demand.features
        self.decoders = [w for w in group.decode.values() if w.available and needs <= w.features]
        self.prefillers = [
            worker
            for worker in (group.prefill.values() if demand.may_hand_off else ())
            if worker.available and worker.info.can_hand_off and needs <= worker.features
        ]
        self._demand = demand
        self._pages = cached.pages
        self._promised = promised.pages
        known = max(each.known for each in (cached, promised, *stored.values()))
        self._known = known if policy == "checkpoints" else 0

        info = self.decoders[0].info
        self._slot_bytes = info.slot_bytes
        self._token_bytes = info.page_bytes / info.page_tokens
        by_pages = policy == "pages-only" or not info.slot_bytes
        self._resumable = cached.pages if by_pages else cached.checkpoints

        self._speeds, self._token_s, self._step_s = speeds, speeds.token_s, speeds.step_s
        self._on_trial = speeds.prefill_trials.due
        reply_s = min(demand.max_tokens, REPLY_TOKENS) * self._step_s
        self._stream_s = demand.n * reply_s / STREAMS_PER_STEP

        # Pushed or computed, pages that another worker holds already displace other prefixes.
        # Unpriced, a fast link spreads them until the fleet's caches hold no more than one does.
        fullness = 1 - sum([worker.free_share for worker in self.decoders]) / len(self.decoders)
        self._copy_s = COPY_TOKENS * self._token_s * fullness
        # A disk's are left out, since workers share it.
        host = stored["host"]
        self._deepest = max(cached.known, host.known)
        self._kept = cached.pages | {
            name: depth for name, depth in host.pages.items() if depth > cached.pages.get(name, 0)
        }

        # By worker: the depth that it would load from a tier, and how long that takes.
        self._loads: dict[str, tuple[int, float]] = {}
        self._saving_s = self._token_s * (1 + LATER_REQUESTS)  # for each token not computed
        for tier, match in stored.items():
            for name, depth in (match.pages if by_pages else match.checkpoints).items():
                if worker := group.decode.get(name) or group.prefill.get(name):
                    self._weigh_load(worker, tier, depth, host.pages.get(name, 0))

        self._donor: WorkerView | None = None
        self._donor_depth, self._donor_load_s, best = 0, 0.0, 0.0
        holders = chain(((n, (at, 0.0)) for n, at in self._resumable.items()), self._loads.items())
        for name, (depth, load_s) in holders if policy == "checkpoints" else ():
            if (saving_s := depth * self._saving_s - load_s) > best:
                worker = group.decode.get(name) or group.prefill.get(name)
                if worker and worker.available and worker.info.can_hand_off:
                    self._donor, best = worker, saving_s
                    self._donor_depth, self._donor_load_s = depth, load_s
        self._push = self._link(self._donor, 1) if self._donor else None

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
        # The sender's link counts already, or one slow link could keep the others unused.
        lacking = self.length - max([self._pages.get(worker.id, 0) for worker in decoders])
        size = self._demand.n * (self._slot_bytes + lacking * self._token_bytes)
        costs = [
            self._prefill_s(worker, 0)[0]
            + size * self._speeds.byte_s(worker)
            + CUT_OFF_S * (len(worker.cut_off) >= len(decoders))
            for worker in prefillers
        ]
        _, sender = _cheapest(costs, prefillers)
        transfer_s, pages, kept = self._link(sender, self._demand.n), self._pages, self._kept
        costs = [
            self._decode_s(worker)
            + transfer_s(worker, self.length - pages.get(worker.id, 0))
            + self._copy_s * (self._deepest - kept.get(worker.id, 0))
            for worker in decoders
        ]
        cost, receiver = _cheapest(costs, decoders)
        cost += self._prefill_s(sender, 0)[0] + receiver.queued_tokens * self._token_s
        return self._placement(cost, sender, receiver, 0)

    def _prefill_s(self, worker: WorkerView, stalled: float) -> tuple[float, int, float]:
        """The cost, the depth that it starts from, and the time of a push if one pays."""
        fixed_s, token_s = worker.load.prefill_fixed_s, worker.token_s or self._token_s
        # Even on trial the queue has the measured price, so a slow worker gets no pile of jobs.
        wait_s = worker.queued_tokens * token_s - TIE_S * worker.free_share
        if worker.prefill_trust in self._on_trial:
            fixed_s, token_s = self._speeds.best_prefill
        # The fixed cost stalls no stream, since the streams decode in the same step.
        price = token_s * (1 + stalled) + self._token_s * LATER_REQUESTS
        held, depth, push_s = self._pages.get(worker.id, 0), self._resumable.get(worker.id, 0), 0.0
        depth, load_s = self._loads.get(worker.id) or (depth, 0.0)
        if self._promised and (promised := self._promised.get(worker.id, 0)) >= depth:
            depth, load_s = promised, 0.0
        if self._push and self._donor_depth >= depth and worker is not self._donor:
            transfer_s = self._donor_load_s + self._push(worker, self._donor_depth - held)
            pays = transfer_s < load_s + (self._donor_depth - depth) * price
            if pays and worker.info.prefix_caching and worker.info.can_hand_off:
                depth, push_s, load_s = self._donor_depth, transfer_s, 0.0
        cost = wait_s + load_s + push_s + fixed_s + (self.length - depth) * price
        return cost + self._copy_s * (self._deepest - self._kept.get(worker.id, 0)), depth, push_s

    def _weigh_load(self, worker: WorkerView, tier: Tier, depth: int, in_host: int) -> None:
        """Note it, if it beats the worker's nearer tiers. A disk's goes through host memory."""
        nearer, nearer_s = self._loads.get(worker.id) or (self._resumable.get(worker.id, 0), 0.0)
        if depth - nearer < MIN_GAIN_TOKENS:
            return

        def copy_s(tier: Tier, held: int) -> float:
            size = self._slot_bytes + max(depth - held, 0) * self._token_bytes
            return LOAD_S + size * self._speeds.tier_byte_s(worker, tier)

        load_s = copy_s("host", self._pages.get(worker.id, 0))
        if tier == "disk":
            load_s += copy_s("disk", in_host)
        if load_s - nearer_s < (depth - nearer) * self._saving_s:
            self._loads[worker.id] = depth, load_s

    def _decode_s(self, worker: WorkerView) -> float:
        cost = worker.sequences * self._stream_s - TIE_S * worker.free_share
        if worker.spare_sequences < self._demand.n or worker.spare_tokens < self.length:
            cost += REPLY_TOKENS * self._step_s  # until a running reply ends
        return cost

    def _link(self, sender: WorkerView, n: int) -> Callable[[WorkerView, int], float]:
        """The time to send `n` sequences to a receiver that lacks so many tokens of each."""
        byte_s, cut_off = n * self._speeds.byte_s(sender), sender.cut_off
        slot_s, token_s = TRANSFER_S + self._slot_bytes * byte_s, self._token_bytes * byte_s

        def transfer_s(receiver: WorkerView, lacking: int) -> float:
            if receiver.id in cut_off:
                return CUT_OFF_S
            return slot_s + lacking * token_s if lacking > 0 else slot_s

        return transfer_s

    def _placement(
        self, cost: float, prefill: WorkerView, decode: WorkerView, stalled: float
    ) -> Placement:
        _, depth, push_s = self._prefill_s(prefill, stalled)
        own, _ = self._loads.get(prefill.id) or (self._resumable.get(prefill.id, 0), 0.0)
        follows = not push_s and depth > own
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
