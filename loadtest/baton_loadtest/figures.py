"""A run's figures in words, for the terminal and the HTML report alike."""

from collections.abc import Sequence

from baton_loadtest.report import Run, Sweep
from baton_loadtest.samples import LATENCIES
from baton_loadtest.slo import Verdict

STATISTICS = ("mean", "p50", "p90", "p99", "max")
NAMES = LATENCIES | {"lag": "Generator's lag"}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{number(seconds)} s" if seconds >= 1 else f"{number(round(seconds * 1e3, 2))} ms"


def share(value: float | None) -> str:
    return "not reported" if value is None else f"{value:.1%}"


def measured(verdict: Verdict) -> str:
    if verdict.measured is None:
        return "not measured"
    return (duration if verdict.metric in LATENCIES else share)(verdict.measured)


def outcome(run: Run) -> str:
    missed = [f"{each.objective} ({measured(each)})" for each in run.slo if not each.held]
    return f"missed {', '.join(missed)}" if missed else "held"


def totals(run: Run) -> dict[str, str]:
    summary = run.summary
    rows = {
        "Requests": f"{summary.requests:,} in {duration(summary.seconds)}",
        "Failed": f"{summary.failed:,}",
        "Offered requests/s": number(rate) if (rate := summary.offered_rate) else "closed loop",
        "Completed requests/s": number(summary.requests_per_s),
        "Goodput, requests/s": number(summary.goodput),
        "Output tokens/s": number(summary.output_tokens_per_s),
        "Prompt tokens": f"{summary.prompt_tokens:,}",
        "Cached share": share(summary.cached_share),
    }
    if summary.handed_off_share is not None:
        rows["Handed off"] = share(summary.handed_off_share)
    return rows


def latencies(run: Run) -> dict[str, list[str]]:
    """For each latency that was measured, its STATISTICS."""
    found = {
        name: latency
        for metric, name in NAMES.items()
        if (latency := getattr(run.summary, metric)) and not (run.simulated and metric == "lag")
    }
    found |= {_phase(name): latency for name, latency in run.summary.phases.items()}
    return {
        name: [duration(getattr(latency, statistic)) for statistic in STATISTICS]
        for name, latency in found.items()
    }


def _phase(name: str) -> str:
    return f"In the server: {name}"


def side_by_side(runs: Sequence[Run]) -> dict[str, list[str]]:
    """For each figure, its value in each run."""
    all_totals = [totals(run) for run in runs]
    rows = {name: [each.get(name, "-") for each in all_totals] for name in max(all_totals, key=len)}
    for metric, name in LATENCIES.items():
        for statistic in ("p50", "p99"):
            found = [getattr(getattr(run.summary, metric), statistic, None) for run in runs]
            rows[f"{name}, {statistic}"] = [duration(value) for value in found]
    for name in max((run.summary.phases for run in runs), key=len):
        means = [getattr(run.summary.phases.get(name), "mean", None) for run in runs]
        rows[f"{_phase(name)}, mean"] = [duration(value) for value in means]
    if any(run.slo for run in runs):
        rows["SLO"] = [("held" if run.held else "missed") if run.slo else "-" for run in runs]
    return rows


def remarks(run: Run, most_errors: int = 5) -> list[str]:
    errors = [f"{count} failed: {error}" for error, count in run.summary.errors.items()]
    if len(errors) > most_errors:
        errors[most_errors:] = [f"and {len(errors) - most_errors} more kinds of failure"]
    return errors + run.notes


def conclusion(sweep: Sweep) -> str:
    if sweep.best_rate is None:
        lowest = min((run.summary.offered_rate or 0 for run in sweep.runs), default=0)
        return f"No rate held the SLO, down to {number(lowest)} requests/s."
    if all(run.held for run in sweep.runs):
        most = max(run.summary.requests_per_s for run in sweep.runs)
        return (
            f"The limit was not found: every run held the SLO, but none completed more than "
            f"{number(most)} requests/s. Raise --num-prompts or --duration."
        )
    return f"The highest rate that held the SLO is {number(sweep.best_rate)} requests/s."
