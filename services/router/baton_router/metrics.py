"""What a router exports. No label holds a worker's id or anything else without a bound."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from baton.protocol.messages import TIERS, Load, Role
from baton_router.fleet import Fleet, WorkerView
from baton_router.sequence import RoutedSequence

ROLES: tuple[Role, ...] = ("prefill", "decode")
# From 1 ms to 75 s, six to a decade.
BUCKETS = [
    round(step * 10.0**power, 4) for power in range(-3, 2) for step in (1, 1.5, 2, 3, 5, 7.5)
]


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self.registry = CollectorRegistry()
        self._fleet = fleet
        # Counted for each token, so in plain numbers: the library's metrics take a lock.
        self._tokens = 0
        self._gaps = [0] * (len(BUCKETS) + 1)
        self._gap_sum = 0.0

        self._ttft = self._seconds("ttft", "From a tokenized request to its first token.")
        self._queue = self._seconds(
            "queue", "From a tokenized request to the start of its prefill."
        )
        self._prefill = self._seconds("prefill", "From the start of a prefill to its first token.")
        self._handoff = self._seconds("handoff", "From the first token to the handoff's commit.")
        self._migration = self._seconds("migration", "From ordering a migration to its commit.")
        self.tpot = self._seconds("tpot", "A reply's mean time for each token after the first.")

        outcomes = ("completed", "cancelled", "shed", "invalid", "unavailable", "failed")
        causes = ("lost_worker", "lost_router", "handoff", "draining", "slow_client")
        ends = ("ok", "failed")
        self._requests = self._count("requests", "Requests that ended.", outcome=outcomes)
        self.placements = self._count("placements", "Plans made.", kind=("local", "handoff"))
        self.handoffs = self._count("handoffs", "From prefill to decode.", outcome=ends)
        self.migrations = self._count("migrations", "Off a draining worker.", outcome=ends)
        self.pushes = self._count("pushes", "Cached prefixes sent ahead of a job.", outcome=ends)
        self.resumes = self._count("resumes", "Sequences that were started anew.", cause=causes)
        self.lost_workers = self._count("lost_workers", "Workers that died or fell silent.")
        self.ignored_fields = self._count("ignored_fields", "Request fields that were ignored.")
        self._prompt = self._count("prompt_tokens", "Tokens of prompts.")
        self._cached = self._count("cached_tokens", "Prompt tokens that the cache had.")
        self._missed = self._count(
            "missed_checkpoint_tokens", "Prompt tokens with cached pages, but no checkpoint."
        )
        self._prefilled = self._count("fleet_prefilled_tokens", "Tokens prefilled.", role=ROLES)
        self._received = self._count("fleet_received_bytes", "Bytes handed off to.", role=ROLES)
        self._preempted = self._count("fleet_preemptions", "Sequences preempted.", role=ROLES)
        self._drafted = self._count("fleet_drafted_tokens", "Drafts checked.", role=ROLES)
        self._accepted = self._count("fleet_accepted_tokens", "Drafts accepted.", role=ROLES)
        self._loaded = self._count("fleet_tier_loaded_tokens", "Loaded from a tier.", tier=TIERS)
        self._tier_errors = self._count("fleet_tier_errors", "Failed reads and writes.", tier=TIERS)

        self.live = Gauge("baton_sequences", "This router's sequences.", registry=self.registry)
        self.queued = Gauge(
            "baton_queued_sequences", "Those that are not decoding yet.", registry=self.registry
        )
        self.registry.register(self)

    def count_request(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def count_prompt(self, sequence: RoutedSequence, cached_tokens: int) -> None:
        self._prompt.inc(sequence.prompt_len)
        self._cached.inc(cached_tokens)
        self._missed.inc(max(sequence.page_depth - cached_tokens, 0))

    def count_first_token(self, sequence: RoutedSequence, now: float) -> None:
        self._tokens += len(sequence.generated)
        if sequence.choice == 0:
            started_at = sequence.started_at or now
            self._ttft.observe(now - sequence.queued_at)
            self._queue.observe(started_at - sequence.queued_at)
            self._prefill.observe(now - started_at)

    def count_tokens(self, tokens: int, gap_s: float) -> None:
        self._tokens += tokens
        self._gaps[bisect_left(BUCKETS, gap_s)] += 1
        self._gap_sum += gap_s

    def count_move(self, sequence: RoutedSequence, now: float) -> None:
        (self.migrations if sequence.migrating else self.handoffs).labels("ok").inc()
        seconds = now - sequence.moving_since if sequence.decoding else 0.0
        (self._migration if sequence.migrating else self._handoff).observe(seconds)

    def count_load(self, role: Role, before: Load, after: Load) -> None:
        if after.prefilled_tokens > before.prefilled_tokens:
            self._prefilled.labels(role).inc(after.prefilled_tokens - before.prefilled_tokens)
        if after.received_bytes > before.received_bytes:
            self._received.labels(role).inc(after.received_bytes - before.received_bytes)
        if after.preemptions > before.preemptions:
            self._preempted.labels(role).inc(after.preemptions - before.preemptions)
        if after.drafted_tokens > before.drafted_tokens:
            self._drafted.labels(role).inc(after.drafted_tokens - before.drafted_tokens)
            self._accepted.labels(role).inc(after.accepted_tokens - before.accepted_tokens)
        for tier, now in after.tiers.items():
            if (earlier := before.tiers.get(tier, now)) != now:
                self._loaded.labels(tier).inc(max(now.loaded_tokens - earlier.loaded_tokens, 0))
                self._tier_errors.labels(tier).inc(max(now.errors - earlier.errors, 0))

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("baton_generated_tokens", "Tokens of replies.", self._tokens)
        bounds = [*map(str, BUCKETS), "+Inf"]
        yield HistogramMetricFamily(
            "baton_token_gap_seconds",
            "Between two tokens of a stream, as they reach the router.",
            buckets=list(zip(bounds, accumulate(self._gaps), strict=True)),
            sum_value=self._gap_sum,
        )
        yield GaugeMetricFamily(
            "baton_fleet_checkpoints", "Checkpoints in the index.", len(self._fleet.cached)
        )
        yield GaugeMetricFamily(
            "baton_fleet_fingerprints", "Groups that cannot be paired.", len(self._fleet.groups)
        )
        yield from self._collect_pools()
        yield from self._collect_tiers()

    def _collect_tiers(self) -> Iterator[Metric]:
        full = GaugeMetricFamily(
            "baton_fleet_tier_used_ratio", "How full a tier is, on average.", labels=["tier"]
        )
        rate = GaugeMetricFamily(
            "baton_fleet_tier_bytes_per_second", "The slowest worker's loads.", labels=["tier"]
        )
        views = self._fleet.workers.values()
        for tier in TIERS:
            loads = [view.load.tiers[tier] for view in views if tier in view.load.tiers]
            total = sum(load.total_bytes for load in loads)
            full.add_metric([tier], sum(load.used_bytes for load in loads) / (total or 1))
            rates = (load.bytes_per_s for load in loads if load.bytes_per_s)
            rate.add_metric([tier], min(rates, default=0))
        yield from (full, rate)

    def _collect_pools(self) -> Iterator[Metric]:
        by_state, by_role = ["role", "state"], ["role"]
        workers = GaugeMetricFamily("baton_fleet_workers", "Connected workers.", labels=by_state)
        sequences = GaugeMetricFamily("baton_fleet_sequences", "On workers.", labels=by_state)
        pages = GaugeMetricFamily("baton_fleet_pages", "Pages.", labels=by_state)
        slots = GaugeMetricFamily("baton_fleet_slots", "Slots.", labels=by_state)
        queued = GaugeMetricFamily("baton_fleet_queued_tokens", "To prefill.", labels=by_role)
        link = GaugeMetricFamily(
            "baton_fleet_link_bytes_per_second", "The slowest sender's bandwidth.", labels=by_role
        )
        rate = GaugeMetricFamily(
            "baton_fleet_prefill_tokens_per_second", "The mean of a worker's rate.", labels=by_role
        )
        seats = GaugeMetricFamily("baton_fleet_seats", "Most running sequences.", labels=by_role)
        for role in ROLES:
            views = [view for view in self._fleet.workers.values() if view.info.role == role]
            loads, states = [view.load for view in views], [state_of(view) for view in views]
            for state in ("ready", "draining", "stalled"):
                workers.add_metric([role, state], states.count(state))
            foreign = sum(view.info.role == role for view in self._fleet.foreign.values())
            workers.add_metric([role, "foreign"], foreign)
            sequences.add_metric([role, "running"], sum(load.running for load in loads))
            sequences.add_metric([role, "waiting"], sum(load.waiting for load in loads))
            queued.add_metric([role], sum(load.queued_tokens for load in loads))
            if rates := [load.link_bytes_per_s for load in loads if load.link_bytes_per_s]:
                link.add_metric([role], min(rates))
            if rates := [load.prefill_tokens_per_s for load in loads if load.prefill_tokens_per_s]:
                rate.add_metric([role], sum(rates) / len(rates))
            seats.add_metric([role], sum(view.info.max_num_seqs for view in views))
            for family, name in ((pages, "pages"), (slots, "slots")):
                pools = [getattr(load, name) for load in loads]
                used = sum(pool.total for pool in pools)
                for state in ("free", "cached", "quarantined"):
                    amount = sum(getattr(pool, state) for pool in pools)
                    family.add_metric([role, state], amount)
                    used -= amount
                family.add_metric([role, "used"], used)
        yield from (workers, sequences, pages, slots, queued, link, rate, seats)

    def _seconds(self, name: str, description: str) -> Histogram:
        return Histogram(
            f"baton_{name}_seconds", description, buckets=BUCKETS, registry=self.registry
        )

    def _count(self, name: str, description: str, **label: tuple[str, ...]) -> Counter:
        counter = Counter(f"baton_{name}", description, list(label), registry=self.registry)
        # A series that first appears at 1 shows no increase, so an alert would miss that event.
        for values in label.values():
            for value in values:
                counter.labels(value)
        return counter


def state_of(view: WorkerView) -> str:
    if view.foreign:
        return "foreign"
    return "stalled" if view.load.stalled else "draining" if view.draining else "ready"
