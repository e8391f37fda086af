"""The metrics that come from requests' records. Only served models and known tenants are labels."""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from baton_router.metrics import BUCKETS
from baton_router.records.record import RequestRecord
from baton_router.tenants.account import LimitName
from baton_router.tenants.directory import Directory

LONG_BUCKETS = [*BUCKETS, 100, 150, 200, 300, 500, 750, 1000, 2000, 4000]
TOKEN_BUCKETS = [step * 10**power for power in range(7) for step in (1, 2, 5)][:-2]


class Usage:
    """A collector."""

    def __init__(self, directory: Directory, models: Sequence[str]) -> None:
        self._directory = directory
        self._models = models
        self._registry = own = CollectorRegistry()

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", description, labels, registry=own)

        def by_model(name: str, description: str, buckets: Sequence[float]) -> Histogram:
            made = Histogram(f"baton_{name}", description, ["model"], buckets=buckets, registry=own)
            for model in models:
                made.labels(model)
            return made

        whose = "tenant", "model"
        self._requests = counter("http_requests", "All that ended.", "route", "status", *whose)
        self._limited = counter("tenant_limited", "Refused by a limit.", "tenant", "limit")
        self._tokens = {
            kind: counter(f"tenant_{kind}", "Of requests that ended.", *whose)
            for kind in ("prompt_tokens", "cached_tokens", "generated_tokens")
        }
        self._ttft = Histogram(
            "baton_tenant_ttft_seconds",
            "From a request's arrival to its first token.",
            whose,
            buckets=BUCKETS,
            registry=own,
        )
        self._preparing = by_model("preparing_seconds", "From arrival to tokenized.", BUCKETS)
        self._decode = by_model("decode_seconds", "A completed reply's decoding.", LONG_BUCKETS)
        self._e2e = by_model("e2e_seconds", "From arrival to a completed reply.", LONG_BUCKETS)
        self._prompt = by_model("request_prompt_tokens", "Of a completed request.", TOKEN_BUCKETS)
        self._generated = by_model("request_generated_tokens", "Likewise.", TOKEN_BUCKETS)

    def count(self, record: RequestRecord) -> None:
        tenant, model = record.tenant, record.model
        self._requests.labels(record.route, record.status, tenant, model).inc()
        if record.limit:
            self._limited.labels(tenant, record.limit).inc()
        if not record.admitted_at:
            return
        seconds = record.seconds(record.ended_at)
        self._preparing.labels(model).observe(seconds["preparing"])
        for kind, counter in self._tokens.items():
            counter.labels(tenant, model).inc(getattr(record, kind))
        if record.first_token_at:
            self._ttft.labels(tenant, model).observe(record.first_token_at - record.arrived_at)
        if record.status == 200:
            self._e2e.labels(model).observe(record.ended_at - record.arrived_at)
            self._decode.labels(model).observe(seconds.get("decode", 0.0))
            self._prompt.labels(model).observe(record.prompt_tokens)
            self._generated.labels(model).observe(record.generated_tokens)

    def collect(self) -> Iterator[Metric]:
        running = GaugeMetricFamily(
            "baton_tenant_running_requests", "That count as concurrent.", labels=["tenant"]
        )
        for name, account in self._directory.accounts.items():
            running.add_metric([name], account.running)
            # A series that first appears above 0 shows no increase, and that use would be lost.
            for limit in get_args(LimitName) if account.is_limited else ():
                self._limited.labels(name, limit)
            for counter in self._tokens.values():
                for model in self._models:
                    counter.labels(name, model)
        yield running
        if self._directory.path is not None:
            is_current = self._directory.is_current
            yield GaugeMetricFamily("baton_keys_file_ok", "Whether it can be used.", is_current)
        yield from self._registry.collect()
