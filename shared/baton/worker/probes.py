"""A worker's /health, /ready and /metrics."""

import socket
from collections.abc import Iterator

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from baton.protocol.messages import Load
from baton.worker.worker import Worker

_COUNTERS = {
    "prefilled_tokens": "Prompt tokens computed.",
    "received_bytes": "Bytes of pages and slots taken in by handoffs.",
    "preemptions": "Sequences that gave up their memory to an older one.",
    "drafted_tokens": "Drafts that steps have checked.",
    "accepted_tokens": "Drafts that were right.",
}
_GAUGES = {
    "running": "Sequences that hold memory.",
    "waiting": "Sequences and offers that wait for memory.",
    "queued_tokens": "Prompt tokens still to compute.",
    "link_bytes_per_s": "Measured bandwidth of this worker's handoffs.",
    "draining": "1 while the worker drains.",
    "stalled": "1 while a step is over --stall-timeout.",
}
_BY_TIER: dict[str, tuple[type[GaugeMetricFamily | CounterMetricFamily], str]] = {
    "total_bytes": (GaugeMetricFamily, "The size of a tier of the prefix cache."),
    "used_bytes": (GaugeMetricFamily, "What it holds."),
    "bytes_per_s": (GaugeMetricFamily, "Measured rate of loading from it."),
    "loaded_tokens": (CounterMetricFamily, "Prompt tokens loaded from it, and so not computed."),
    "errors": (CounterMetricFamily, "Reads and writes that failed."),
}


class Probes(Collector):
    """It answers from the start, so that a worker that is loading counts as alive."""

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self.delay = "loading"  # why there is no worker yet
        self._registry = CollectorRegistry()
        self._registry.register(self)

    async def serve(self, listener: socket.socket) -> None:
        routes = {"/health": self._health, "/ready": self._ready, "/metrics": self._metrics}
        app = Starlette(routes=[Route(path, answer) for path, answer in routes.items()])
        config = uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off")
        await uvicorn.Server(config).serve([listener])

    def collect(self) -> Iterator[Metric]:
        if (load := self._load()) is None:
            return
        for field, text in _COUNTERS.items():
            yield CounterMetricFamily(f"baton_engine_{field}", text, getattr(load, field))
        for field, text in _GAUGES.items():
            yield GaugeMetricFamily(f"baton_engine_{field}", text, getattr(load, field))
        for name, pool in (("pages", load.pages), ("slots", load.slots)):
            gauge = GaugeMetricFamily(f"baton_engine_{name}", "By state.", labels=["state"])
            for state in pool.__struct_fields__:
                gauge.add_metric([state], getattr(pool, state))
            yield gauge
        for field, (family, text) in _BY_TIER.items():
            metric = family(f"baton_engine_tier_{field}", text, labels=["tier"])
            for tier, tier_load in load.tiers.items():
                metric.add_metric([tier], getattr(tier_load, field))
            yield metric

    def _load(self) -> Load | None:
        return self.worker.with_health(self.worker.load) if self.worker else None

    async def _health(self, request: Request) -> Response:
        load = self._load()
        return PlainTextResponse(*(("stalled", 503) if load and load.stalled else ("ok", 200)))

    async def _ready(self, request: Request) -> Response:
        load = self._load()
        if load is None:
            return PlainTextResponse(self.delay, 503)
        if load.draining or load.stalled:
            return PlainTextResponse("draining" if load.draining else "stalled", 503)
        return PlainTextResponse("ok")

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
