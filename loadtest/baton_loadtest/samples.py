"""The distribution of one latency over the requests that succeeded."""

from collections.abc import Sequence

import numpy as np

from baton_loadtest.record import Record
from baton_router.records.record import PHASES

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "gap": "Gap between tokens",
    "e2e": "End-to-end time",
}


def _value(record: Record, metric: str) -> float | None:
    """A phase that a request skipped took no time, so that the means add up."""
    if metric in PHASES:
        return record.phases.get(metric, 0.0) if record.phases else None
    value: float | None = getattr(record, metric)
    return value


class Samples:
    def __init__(self, records: Sequence[Record], metric: str) -> None:
        done = [record for record in records if metric == "lag" or not record.error]
        if metric == "gap":
            self.values = np.frombuffer(b"".join([record.gaps for record in done]), np.float32)
            self.weights = np.frombuffer(b"".join([record.repeats for record in done]), np.int32)
        else:
            values = [_value(record, metric) for record in done]
            self.values = np.array([value for value in values if value is not None])
            self.weights = np.ones(len(self.values), np.int32)

    def __bool__(self) -> bool:
        return bool(len(self.values))

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights.astype(float)))

    def at(self, percentiles: Sequence[float]) -> list[float]:
        """By nearest rank, so that each is a value that some request saw."""
        order = self.values.argsort()
        ranks = self.weights[order].cumsum()
        wanted = np.ceil(np.array(percentiles) / 100 * ranks[-1] - 1e-9)
        return self.values[order][ranks.searchsorted(wanted)].tolist()

    def count_over(self, limit: float) -> int:
        return int(self.weights[self.values > limit].sum())
