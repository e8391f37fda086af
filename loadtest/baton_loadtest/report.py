"""A run's figures, as they are printed, saved and compared. Times are in seconds."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from msgspec import Struct

from baton_loadtest.files import read_json
from baton_loadtest.options import WorkloadOptions
from baton_loadtest.record import Record
from baton_loadtest.samples import LATENCIES, Samples
from baton_loadtest.slo import Slo, Verdict, cached_share
from baton_loadtest.workload import Workload
from baton_router.records.record import PHASES

VERSION = 1
PERCENTILES = (0, 10, 20, 30, 40, 50, 60, 70, 75, 80, 85, 90, 93, 95, 97, 98, 99, 99.5, 99.9)
TIMELINE_POINTS = 60
NOTABLE_LAG_S = 0.02
NOTABLE_SHORTFALL = 0.8


class Latency(Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(Struct, kw_only=True):
    requests: int
    failed: int
    errors: dict[str, int]
    seconds: float  # from the first request's planned time to the last one's end
    offered_rate: float | None  # None in a closed loop
    sent_rate: float | None  # between the first and the last tenth of the requests
    requests_per_s: float  # of those that succeeded, as are the figures below
    goodput: float  # requests a second that each met every latency limit
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_s: float
    cached_share: float | None
    ttft: Latency | None
    tpot: Latency | None
    gap: Latency | None
    e2e: Latency | None
    lag: Latency | None  # how late the generator sent its requests
    # From Baton only, and absent from older reports.
    phases: dict[str, Latency] = {}
    handed_off_share: float | None = None


class Run(Struct, kw_only=True):
    name: str
    target: str  # a URL and a model, or a simulated fleet
    simulated: bool = False
    ended_at: str
    workload: WorkloadOptions
    summary: Summary
    slo: list[Verdict]
    notes: list[str]
    percentiles: dict[str, list[tuple[float, float]]]  # by latency: (percentile, seconds)
    timeline: list[tuple[float, float, float]]  # (seconds, output tokens/s, requests in flight)

    @property
    def held(self) -> bool:
        """Without an SLO: whether any request succeeded."""
        return all(each.held for each in self.slo) and self.summary.failed < self.summary.requests


class Sweep(Struct):
    """Runs of one workload at several rates."""

    name: str
    best_rate: float | None  # the highest that held the SLO
    runs: list[Run]


class Report(Struct, kw_only=True):
    version: int = VERSION
    runs: list[Run]  # of a sweep, the one at its best rate
    sweeps: list[Sweep] = []


def read_report(name: str) -> Report:
    return read_json(Path(name), Report, VERSION)


def summarize(
    records: Sequence[Record], workload: Workload, name: str, target: str, simulated: bool = False
) -> Run:
    slo = Slo.parse(workload.options.slo)
    done = [record for record in records if not record.error]
    start = min(record.planned for record in records)
    seconds = max(max(record.ended for record in records) - start, 1e-9)
    samples = {metric: Samples(records, metric) for metric in (*LATENCIES, "lag")}
    output_tokens = sum(record.output_tokens for record in done)
    phases = {name: _latency(Samples(records, name)) for name in PHASES}
    handoffs = [record.handed_off for record in done if record.handed_off is not None]
    summary = Summary(
        requests=len(records),
        failed=len(records) - len(done),
        errors=dict(Counter(record.error for record in records if record.error).most_common()),
        seconds=seconds,
        offered_rate=workload.rate,
        sent_rate=_sent_rate(records),
        requests_per_s=len(done) / seconds,
        goodput=slo.count_good(records) / seconds,
        prompt_tokens=sum(record.prompt_tokens for record in done),
        output_tokens=output_tokens,
        output_tokens_per_s=output_tokens / seconds,
        cached_share=cached_share(records),
        phases={name: latency for name, latency in phases.items() if latency},
        handed_off_share=sum(handoffs) / len(handoffs) if handoffs else None,
        **{metric: _latency(each) for metric, each in samples.items()},
    )
    return Run(
        name=name,
        target=target,
        simulated=simulated,
        ended_at=datetime.now(UTC).isoformat(timespec="seconds"),
        workload=workload.options,
        summary=summary,
        slo=slo.judge(records),
        notes=_notes(summary, done, workload),
        percentiles={
            metric: list(zip(PERCENTILES, samples[metric].at(PERCENTILES), strict=True))
            for metric in LATENCIES
            if samples[metric]
        },
        timeline=_timeline(records, start, seconds),
    )


def _latency(samples: Samples) -> Latency | None:
    return Latency(samples.mean, *samples.at([50, 90, 99, 100])) if samples else None


def _sent_rate(records: Sequence[Record]) -> float | None:
    times, edge = sorted(record.planned for record in records), len(records) // 10
    span = times[-1 - edge] - times[edge]
    return (len(times) - 1 - 2 * edge) / span if span else None


def _notes(summary: Summary, done: Sequence[Record], workload: Workload) -> list[str]:
    notes = []
    offered, sent = summary.offered_rate, summary.sent_rate
    if workload.options.turns and offered and sent and sent < NOTABLE_SHORTFALL * offered:
        notes.append(
            f"Requests were sent at {sent:.3g} a second, not {offered:.3g}. Later turns wait for "
            "replies, so a run reaches its rate only if it is several conversations long."
        )
    if summary.lag and summary.lag.p99 > NOTABLE_LAG_S:
        notes.append(
            f"The generator fell behind its schedule, by {summary.lag.p99 * 1e3:.0f} ms at p99. "
            "Latencies count from the planned times, so they include that."
        )
    if uncounted := sum(record.counted_chunks for record in done):
        notes.append(f"{uncounted} replies had no usage, so each chunk was counted as one token.")
    return notes


def _timeline(
    records: Sequence[Record], start: float, seconds: float
) -> list[tuple[float, float, float]]:
    """Means over equal spans. A reply's tokens are spread evenly from its first to its last."""
    rows = [(r.planned, r.ended, r.first or r.ended, r.last, r.output_tokens) for r in records]
    planned, ended, first, last, tokens = np.array(rows).T
    points = min(TIMELINE_POINTS, max(len(records) // 2, 2))
    edges, width = np.linspace(start, start + seconds, points + 1, retstep=True)
    streaming = np.maximum(last - first, 1e-9)
    made = np.diff([tokens @ np.clip((edge - first) / streaming, 0, 1) for edge in edges])
    waited = np.diff([(np.clip(edge, planned, ended) - planned).sum() for edge in edges])
    columns = np.array([edges[1:] - start - width / 2, made / width, waited / width])
    return [(at, rate, in_flight) for at, rate, in_flight in columns.T.round(4).tolist()]
