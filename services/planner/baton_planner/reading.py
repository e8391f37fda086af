"""What the policy knows of a fleet: plain values, from routers or from the simulator."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from baton.protocol.messages import Role

ROLES: tuple[Role, ...] = ("prefill", "decode")
OUTLIERS = 2  # so many slow requests are no reason to start a GPU, however few there were in all

# How many requests fell into each bucket, by its (lower, upper) bound in seconds.
Histogram = Counter[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class PoolReading:
    ready: int
    running: float = 0
    waiting: float = 0
    fullness: float = 0  # of pages, slots or seats, whichever is fullest; the cache counts as free
    queued_tokens: float = 0
    prefilled_tokens: float = 0  # since the reading before
    tokens_per_s: float = 0  # of one worker while it prefills; 0 until measured


@dataclass(frozen=True, kw_only=True)
class Reading:
    time: float
    pools: dict[Role, PoolReading]
    ttft: Histogram  # since the reading before, as are the next two
    tpot: Histogram
    gaps: Histogram


def percentile(histograms: Iterable[Histogram], percent: float) -> float:
    """0 if there are too few requests to tell."""
    total: Histogram = sum(histograms, Counter())
    rank = min(total.total() * percent / 100, total.total() - OUTLIERS)
    for (lower, upper), count in sorted(total.items()):
        if 0 < rank <= count:
            return lower + (upper - lower) * rank / count
        rank -= count
    return 0.0
