"""Writes the Grafana dashboards, here and into the chart: `make dashboards`.

Every router reports the whole fleet, so `baton_fleet_*` series are combined with max. The others
count one router's requests, and are summed.
"""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import LegendDisplayMode, LegendPlacement
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataSourceRef,
    VariableRefresh,
)

HERE = Path(__file__).parent
FOLDERS = HERE, HERE.parent / "deploy/helm/baton/dashboards"
SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | timeseries.Panel


def series(name: str, where: str = "") -> str:
    return f'baton_{name}{{fleet="$fleet"{where and ", " + where}}}'


def rate(name: str, where: str = "", by: str = "", combine: str = "sum") -> str:
    return f"{combine}{by and f' by ({by}) '}(rate({series(name, where)}[$__rate_interval]))"


def fleet(name: str, by: str, where: str = "") -> str:
    return f"max by ({by}) ({series(f'fleet_{name}', where)})"


def quantile(name: str, q: float) -> str:
    return f"histogram_quantile({q}, {rate(f'{name}_seconds_bucket', by='le')})"


def quantiles(name: str) -> dict[str, str]:
    return {f"p{percent}": quantile(name, percent / 100) for percent in (50, 90, 99)}


def mean(name: str) -> str:
    return f"{rate(f'{name}_seconds_sum')} / {rate(f'{name}_seconds_count')}"


def share_in_use(memory: str) -> str:
    by_state = fleet(memory, "role, state")
    used = fleet(memory, "role", 'state="used"')
    return f"{used} / sum by (role) ({by_state})"


def fill(panel: Panel, title: str, unit: str, queries: dict[str, str], about: str) -> Panel:
    panel.title(title).unit(unit).description(about).datasource(SOURCE).min(0)
    for letter, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().expr(query).legend_format(legend).ref_id(letter))
    return panel


def number(title: str, unit: str, query: str, about: str = "") -> Panel:
    panel = stat.Panel().span(4).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    # Grafana's default thresholds would paint any value over 80 red.
    panel.color_scheme(dashboard.FieldColor().mode("fixed").fixed_color("blue"))
    return fill(panel, title, unit, {title: query}, about)


def graph(title: str, unit: str, queries: dict[str, str], about: str = "") -> Panel:
    legend = common.VizLegendOptions().show_legend(True)
    legend.display_mode(LegendDisplayMode.LIST).placement(LegendPlacement.BOTTOM)
    panel = timeseries.Panel().span(8).height(8).fill_opacity(8).legend(legend)
    return fill(panel, title, unit, queries, about)


def slo() -> list[Panel]:
    lost = rate("requests_total", 'outcome=~"failed|unavailable|shed"')
    ready = fleet("workers", "role", 'state="ready"')
    return [
        number("TTFT p99", "s", quantile("ttft", 0.99)),
        number("TPOT p99", "s", quantile("tpot", 0.99)),
        number("Requests", "reqps", rate("requests_total")),
        number("Failed or shed", "percentunit", f"{lost} / {rate('requests_total')}"),
        number("Tokens a second", "short", rate("generated_tokens_total")),
        number("Ready workers", "short", f"sum({ready})"),
        graph("TTFT", "s", quantiles("ttft"), "From a tokenized request to its first token."),
        graph("TPOT", "s", quantiles("tpot"), "Each reply's mean time per token after the first."),
        graph("Gaps between tokens", "s", quantiles("token_gap"), "Stalls that TPOT averages out."),
        graph(
            "Where the wait goes",
            "s",
            {part: mean(part) for part in ("queue", "prefill", "handoff")},
            "Means. Queue and prefill add up to TTFT. The handoff delays the second token.",
        ),
        graph(
            "Requests by outcome", "reqps", {"{{outcome}}": rate("requests_total", by="outcome")}
        ),
        graph(
            "Tokens a second",
            "short",
            {"prompt": rate("prompt_tokens_total"), "generated": rate("generated_tokens_total")},
        ),
    ]


def pools() -> list[Panel]:
    both = "{{role}} {{state}}"
    prefilled = rate("fleet_prefilled_tokens_total", by="role", combine="max")
    return [
        graph("Workers", "short", {both: fleet("workers", "role, state")}),
        graph("Sequences", "short", {both: fleet("sequences", "role, state")}),
        graph("Prompt tokens queued", "short", {"{{role}}": fleet("queued_tokens", "role")}),
        graph(
            "Memory in use",
            "percentunit",
            {f"{{{{role}}}} {memory}": share_in_use(memory) for memory in ("pages", "slots")},
            "By running sequences. The cache has the rest.",
        ),
        graph(
            "Workers busy with prefill",
            "short",
            {"{{role}}": f"{prefilled} / {fleet('prefill_tokens_per_second', 'role')}"},
            "Much of this on decode workers means that the prefill pool is short.",
        ),
        graph(
            "Sequences by worker",
            "short",
            {"{{pod}}": f"sum by (pod) ({series('engine_running')})"},
        ),
        graph("Handoff time", "s", quantiles("handoff"), "From the first token to the commit."),
        graph(
            "Handoff traffic",
            "Bps",
            {
                "to {{role}}": rate("fleet_received_bytes_total", by="role", combine="max"),
                "slowest {{role}} link": fleet("link_bytes_per_second", "role"),
            },
        ),
        graph(
            "Handoffs and migrations",
            "ops",
            {
                "handoff {{outcome}}": rate("handoffs_total", by="outcome"),
                "migration {{outcome}}": rate("migrations_total", by="outcome"),
            },
        ),
        graph(
            "Resumes",
            "ops",
            {"{{cause}}": rate("resumes_total", by="cause")},
            "Streams that were started anew from their tokens.",
        ),
        graph(
            "Preemptions",
            "ops",
            {"{{role}}": rate("fleet_preemptions_total", by="role", combine="max")},
        ),
        graph(
            "Fleet health",
            "short",
            {
                "Redis answers": f"min({series('redis_up')})",
                "model revisions": f"max({series('fleet_fingerprints')})",
                "stalled engines": f"sum({series('engine_stalled')})",
            },
        ),
    ]


def cache() -> list[Panel]:
    prompt = rate("prompt_tokens_total")
    return [
        graph(
            "Share of prompt tokens",
            "percentunit",
            {
                "cached": f"{rate('cached_tokens_total')} / {prompt}",
                "pages but no checkpoint": f"{rate('missed_checkpoint_tokens_total')} / {prompt}",
            },
            "The second were computed again for want of a checkpoint: more slots would keep more.",
        ),
        graph(
            "Prompt tokens a second",
            "short",
            {
                "received": prompt,
                "computed by {{role}}": rate(
                    "fleet_prefilled_tokens_total", by="role", combine="max"
                ),
            },
        ),
        graph("Checkpoints", "short", {"checkpoints": f"max({series('fleet_checkpoints')})"}),
        graph("Pages", "short", {"{{role}} {{state}}": fleet("pages", "role, state")}),
        graph("Slots", "short", {"{{role}} {{state}}": fleet("slots", "role, state")}),
        graph(
            "Placements",
            "ops",
            {"{{kind}}": rate("placements_total", by="kind")},
            "A local one is prefilled by its decode worker.",
        ),
        graph(
            "Prefixes pushed",
            "ops",
            {"{{outcome}}": rate("pushes_total", by="outcome")},
            "Sent from the worker that has them to the one that needs them.",
        ),
        graph(
            "Sequences by router",
            "short",
            {
                "{{pod}}": f"sum by (pod) ({series('sequences')})",
                "{{pod}} queued": f"sum by (pod) ({series('queued_sequences')})",
            },
        ),
        graph(
            "Router CPU",
            "percentunit",
            {"{{pod}}": rate("process_cpu_seconds_total", by="pod")},
            "A router uses one core at most. Add routers well before that.",
        ),
    ]


def build(name: str, title: str, panels: list[Panel]) -> str:
    fleets = dashboard.QueryVariable("fleet").label("Fleet").datasource(SOURCE)
    fleets.query("label_values(baton_sequences, fleet)")
    fleets.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    others = dashboard.DashboardLink("Baton").type(DashboardLinkType.DASHBOARDS).tags(["baton"])
    board = (
        dashboard.Dashboard(f"Baton: {title}")
        .uid(f"baton-{name}")
        .tags(["baton"])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(fleets)
    )
    for panel_id, panel in enumerate(panels, 1):
        board.with_panel(panel.id(panel_id))
    return json.dumps(board.build(), cls=JSONEncoder, sort_keys=True, indent=1) + "\n"


def files() -> dict[Path, str]:
    """A chart can ship only files of its own, so each is written twice."""
    texts = {
        "slo": build("slo", "SLO overview", slo()),
        "pools": build("pools", "pools and handoff", pools()),
        "cache": build("cache", "cache and routing", cache()),
    }
    return {each / f"baton-{name}.json": texts[name] for each in FOLDERS for name in texts}


if __name__ == "__main__":
    for path, text in files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
