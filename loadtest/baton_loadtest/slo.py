"""Service level objectives: how they are written, and whether a run or a request meets them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import Struct

from baton.errors import SetupError
from baton_loadtest.record import Record
from baton_loadtest.samples import LATENCIES, Samples

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_LATENCY = re.compile(rf"([a-z2]+)_(p\d+\.?\d*|mean|median|max)<=?{_NUMBER}(us|ms|s)")
_SHARE = re.compile(rf"(errors)<=?{_NUMBER}%|(cached)>=?{_NUMBER}%")


class Verdict(Struct):
    objective: str
    metric: str
    limit: float
    measured: float | None  # None if nothing was measured, which is a miss
    held: bool


@dataclass(frozen=True)
class Objective:
    text: str
    metric: str  # one of LATENCIES, `errors` or `cached`
    limit: float  # seconds, or a share
    percentile: float | None = None  # None for a latency's mean

    def measure(self, records: Sequence[Record]) -> float | None:
        if self.metric == "errors":
            return sum(bool(record.error) for record in records) / len(records) if records else None
        if self.metric == "cached":
            return cached_share(records)
        samples = Samples(records, self.metric)
        if not samples:
            return None
        return samples.mean if self.percentile is None else samples.at([self.percentile])[0]

    def is_met_by(self, record: Record) -> bool:
        """A request has many gaps, to which the objective's own statistic applies."""
        if self.metric != "gap":
            return (getattr(record, self.metric) or 0.0) <= self.limit
        gaps, repeats = np.asarray(record.gaps), np.asarray(record.repeats)
        if self.percentile is None:
            return bool(gaps @ repeats <= self.limit * repeats.sum())
        return bool(repeats[gaps > self.limit].sum() <= repeats.sum() * self.tolerated + 1e-9)

    @property
    def tolerated(self) -> float:
        """The share of samples that may be over the limit."""
        return 1.0 if self.percentile is None else 1 - self.percentile / 100


@dataclass(frozen=True)
class Slo:
    objectives: tuple[Objective, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        parts = [part for part in re.split(r"[,;]", re.sub(r"\s", "", text.lower())) if part]
        objectives = [_objective(part) for part in parts or [""]]
        if not any(objective.metric == "errors" for objective in objectives):
            objectives.append(Objective("no errors", "errors", 0.0))
        return cls(tuple(objectives))

    @property
    def latencies(self) -> list[Objective]:
        return [objective for objective in self.objectives if objective.metric in LATENCIES]

    def judge(self, records: Sequence[Record]) -> list[Verdict]:
        verdicts = []
        for each in self.objectives:
            found = each.measure(records)
            sign = -1 if each.metric == "cached" else 1
            held = found is not None and sign * found <= sign * each.limit
            verdicts.append(Verdict(each.text, each.metric, each.limit, found, held))
        return verdicts

    def count_good(self, records: Sequence[Record]) -> int:
        """The requests that succeeded, each within every latency limit."""
        limits = self.latencies
        return sum(not r.error and all(each.is_met_by(r) for each in limits) for r in records)


def cached_share(records: Sequence[Record]) -> float | None:
    """None if the server never says. Some leave the count out where it is 0."""
    done = [record for record in records if not record.error]
    prompts = sum(record.prompt_tokens for record in done)
    if not prompts or all(record.cached_tokens is None for record in done):
        return None
    return sum(record.cached_tokens or 0 for record in done) / prompts


def _objective(text: str) -> Objective:
    if found := _SHARE.fullmatch(text):
        return Objective(text, found[1] or found[3], float(found[2] or found[4]) / 100)
    if found := _LATENCY.fullmatch(text):
        metric, statistic, number, unit = found.groups()
        metric = "gap" if metric == "itl" else metric
        statistic = {"median": "p50", "max": "p100"}.get(statistic, statistic)
        percentile = None if statistic == "mean" else float(statistic[1:])
        if metric in LATENCIES and (percentile is None or 0 < percentile <= 100):
            return Objective(text, metric, float(number) * _SECONDS[unit], percentile)
    raise SetupError(
        f"The SLO's part {text!r} is not understood. Write ttft, tpot, gap or e2e, then _p99 (any "
        "percentile), _mean or _max, then a limit in ms or s, as in ttft_p99<500ms. "
        "There are also errors<1% and cached>50%."
    )
