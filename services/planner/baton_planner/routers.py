"""Makes readings from the routers' /metrics, which needs no key."""

import logging
import math
import socket
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families

from baton.protocol.connection import join_address
from baton.protocol.messages import Role
from baton_planner.reading import ROLES, Histogram, PoolReading, Reading

log = logging.getLogger(__name__)

TIMEOUT_S = 5.0
_WORKERS = ("fleet_workers", "decode", "ready")  # a series that every model has

# A model's series on one router, by name and by their labels' values in the order of their names.
Scrape = dict[tuple[str, ...], float]
# All of a router's, by their `model` label. Those without one are under "".
Scrapes = dict[str, Scrape]


class Routers:
    """Each router sees all the workers, but only its own requests."""

    def __init__(self, names: tuple[str, ...], models: Sequence[str] = ("",)) -> None:
        self._names = names
        self._models = models
        self._missed: set[str] = set()
        self._client = httpx.Client(timeout=TIMEOUT_S, trust_env=False)
        self._before: dict[str, Scrapes] = {}

    def read(self, now: float) -> list[Reading | None]:
        """For each model. None unless some router had it both now and the time before."""
        addresses = self._resolve()
        with ThreadPoolExecutor() as threads:
            answers = zip(addresses, threads.map(self._scrape, addresses), strict=True)
            scrapes = {address: scrape for address, scrape in answers if scrape}
        before, self._before = self._before, scrapes
        pairs = [(before[each], scrapes[each]) for each in scrapes if each in before]
        readings = []
        for model in self._models:
            own = [(self._select(old, model), self._select(new, model)) for old, new in pairs]
            readings.append(combine(now, [(old, new) for old, new in own if old and new]))
            if pairs and not any(new for _, new in own) and model not in self._missed:
                self._missed.add(model)
                problem = f"have no model {model}" if model else "have several models"
                log.warning("The routers %s, so its pools are not sized: check --models", problem)
        return readings

    def _select(self, scrapes: Scrapes, model: str) -> Scrape:
        """A router with one model does not label it. That is the first, which the rest joined."""
        unlabelled, own = scrapes.get("", {}), scrapes.get(model, {})
        if _WORKERS in own or (_WORKERS in unlabelled and model == self._models[0]):
            return unlabelled | own
        return {}

    def _resolve(self) -> list[str]:
        addresses = set()
        for name in self._names:
            host, _, port = name.rpartition(":")
            try:
                found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            except OSError as error:
                log.warning("Cannot find the routers at %s: %s", name, error)
            else:
                addresses |= {join_address(str(each[4][0]), int(port)) for each in found}
        return sorted(addresses)

    def _scrape(self, address: str) -> Scrapes | None:
        try:
            return parse(self._client.get(f"http://{address}/metrics").raise_for_status().text)
        except (httpx.HTTPError, ValueError) as error:
            log.info("No metrics from the router at %s: %s", address, error)
            return None


def parse(text: str) -> Scrapes:
    scrapes: Scrapes = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            scrape = scrapes.setdefault(sample.labels.pop("model", ""), {})
            labels = (value for _, value in sorted(sample.labels.items()))
            scrape[sample.name.removeprefix("baton_"), *labels] = sample.value
    return scrapes


def combine(now: float, pairs: list[tuple[Scrape, Scrape]]) -> Reading | None:
    """From each router's last two scrapes. One that restarted between them is left out."""
    started = ("process_start_time_seconds",)
    pairs = [
        (before, after) for before, after in pairs if before.get(started) == after.get(started)
    ]
    if not pairs:
        return None
    fullest = max(
        pairs, key=lambda pair: sum(pair[0].get(("fleet_workers", r, "ready"), 0) for r in ROLES)
    )
    return Reading(
        time=now,
        pools={role: _pool(*fullest, role) for role in ROLES},
        ttft=sum((_histogram(*pair, "ttft") for pair in pairs), Counter()),
        tpot=sum((_histogram(*pair, "tpot") for pair in pairs), Counter()),
        gaps=sum((_histogram(*pair, "token_gap") for pair in pairs), Counter()),
    )


def _pool(before: Scrape, after: Scrape, role: Role) -> PoolReading:
    def value(name: str, *labels: str) -> float:
        return after.get((f"fleet_{name}", role, *labels), 0.0)

    running = value("sequences", "running")
    shares = [running / (value("seats") or math.inf)]
    for memory in "pages", "slots":
        taken = value(memory, "used") + value(memory, "quarantined")
        shares.append(taken / (taken + value(memory, "free") + value(memory, "cached") or 1))
    prefilled = before.get(("fleet_prefilled_tokens_total", role), 0.0)
    return PoolReading(
        ready=int(value("workers", "ready")),
        running=running,
        waiting=value("sequences", "waiting"),
        fullness=max(shares),
        queued_tokens=value("queued_tokens"),
        prefilled_tokens=max(value("prefilled_tokens_total") - prefilled, 0),
        tokens_per_s=value("prefill_tokens_per_second"),
    )


def _histogram(before: Scrape, after: Scrape, name: str) -> Histogram:
    keys = [key for key in after if key[0] == f"{name}_seconds_bucket"]
    histogram: Histogram = Counter()
    lower, below = 0.0, 0
    for key in sorted(keys, key=lambda key: float(key[1])):
        upper, count = float(key[1]), round(after[key] - before.get(key, 0))
        histogram[lower, upper if upper < math.inf else 2 * lower] = count - below
        lower, below = upper, count
    return +histogram
