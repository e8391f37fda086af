"""What a router exports about one model's LoRA adapters. A series ends when its adapter does."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from baton.protocol.adapters import Adapter
from baton_router.adapters import Adapters
from baton_router.requests import Requests

STATES = "loaded", "loading", "failed"


class AdapterMetrics:
    """A collector."""

    def __init__(self, adapters: Adapters, requests: Requests) -> None:
        self._adapters = adapters
        self._requests = requests
        self._asked = Counter[str]()

    def count_request(self, adapter: Adapter) -> None:
        self._asked[adapter.name] += 1

    def collect(self) -> Iterator[Metric]:
        by_state = ["adapter", "state"]
        workers = GaugeMetricFamily("baton_fleet_lora_workers", "By adapter.", labels=by_state)
        live = GaugeMetricFamily("baton_lora_requests_info", "This router's.", labels=by_state)
        asked = CounterMetricFamily("baton_lora_requests", "That came.", labels=["adapter"])
        held = Counter(
            (name, state if state in STATES else "failed")
            for worker in self._adapters.reports
            for name, state in (self._adapters.on(worker) or {}).items()
        )
        sequences = Counter(
            (adapter.name, "running" if sequence.decoding else "waiting")
            for sequence, _ in self._requests.live.values()
            if (adapter := sequence.generation.adapter)
        )
        for name in sorted({*self._adapters.named, *(name for name, _ in sequences)}):
            asked.add_metric([name], self._asked[name])
            for state in STATES:
                workers.add_metric([name, state], held[name, state])
            for state in "running", "waiting":
                live.add_metric([name, state], sequences[name, state])
        yield from (workers, live, asked)
