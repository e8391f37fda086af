"""Writes the Grafana dashboards, here and into the chart: `make dashboards`."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import LegendDisplayMode, LegendPlacement, StackingMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataSourceRef,
    VariableOption,
    VariableRefresh,
)

from dashboards.queries import (
    FLEET,
    fleet,
    fleet_rate,
    mean,
    of_each_model,
    quantile,
    quantiles,
    rate,
    rates,
    series,
    share_in_use,
    total,
)

HERE = Path(__file__).parent
FOLDERS = HERE, HERE.parent / "deploy/helm/baton/dashboards"
SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
PHASES = "preparing", "queue", "prefill", "handoff", "decode"

Panel = stat.Panel | timeseries.Panel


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


def graph(title: str, unit: str, queries: dict[str, str], about: str = "") -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True)
    legend.display_mode(LegendDisplayMode.LIST).placement(LegendPlacement.BOTTOM)
    panel = timeseries.Panel().span(8).height(8).fill_opacity(8).legend(legend)
    fill(panel, title, unit, queries, about)
    return panel


def stacked(panel: timeseries.Panel) -> Panel:
    return panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(60)


def slo() -> list[Panel]:
    # Not each phase's own mean: a request that is not handed off spends no time on that.
    admitted = rate("preparing_seconds_count")
    split = {phase: f"{rate(f'{phase}_seconds_sum')} / {admitted}" for phase in PHASES}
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
            {phase: mean(phase) for phase in PHASES[:-1]},
            "Means. Queue and prefill add up to TTFT. The handoff delays the second token.",
        ),
        stacked(graph("A request's time", "s", split, "Seconds in each phase, for each request.")),
        graph("Whole requests", "s", quantiles("e2e"), "From arrival to the end of the reply."),
        graph(
            "Requests by outcome", "reqps", {"{{outcome}}": rate("requests_total", by="outcome")}
        ),
        graph(
            "Requests by status",
            "reqps",
            {"{{status}}": rate("http_requests_total", by="status")},
            "Refused ones too. 499 means that the client left.",
        ),
        graph(
            "Tokens a second",
            "short",
            {"prompt": rate("prompt_tokens_total"), "generated": rate("generated_tokens_total")},
        ),
    ]


def pools() -> list[Panel]:
    both = "{{role}} {{state}}"
    prefilled = of_each_model(rates("fleet_prefilled_tokens_total"), "role")
    speed = of_each_model(series("fleet_prefill_tokens_per_second"), "role")
    drafted, accepted = (
        rate(f"engine_{n}_tokens_total", by="pod") for n in ("drafted", "accepted")
    )
    links = of_each_model(series("fleet_link_bytes_per_second"), "role")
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
            {"{{role}}": total(f"{prefilled} / ({speed} > 0)", "role")},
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
                "to {{role}}": fleet_rate("received_bytes"),
                "slowest {{role}} link": f"min by (role) ({links} > 0)",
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
            {"{{role}}": fleet_rate("preemptions")},
        ),
        graph(
            "Drafts accepted",
            "percentunit",
            {"{{pod}}": f"{accepted} / ({drafted} > 0)"},
            "The share of speculative tokens that were right, on each worker that drafts.",
        ),
        graph(
            "Drafts a second",
            "short",
            {kind: total(fleet_rate(f"{kind}_tokens")) for kind in ("drafted", "accepted")},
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
                "computed by {{role}}": fleet_rate("prefilled_tokens"),
            },
        ),
        graph(
            "Tokens loaded from a tier",
            "short",
            {"{{tier}}": fleet_rate("tier_loaded_tokens", "tier")},
            "A second. What is read from disk passes through host memory, and counts in both.",
        ),
        graph(
            "Tiers in use",
            "percentunit",
            {"{{tier}} {{model}}": of_each_model(series("fleet_tier_used_ratio"), "tier")},
        ),
        graph(
            "Tiers' speed",
            "Bps",
            {"{{tier}} {{model}}": of_each_model(series("fleet_tier_bytes_per_second"), "tier")},
            "Of the slowest worker's loads.",
        ),
        graph(
            "Tiers' errors",
            "ops",
            {"{{tier}}": fleet_rate("tier_errors", "tier")},
            "Each costs a miss. The workers' logs have the reason.",
        ),
        graph("Checkpoints", "short", {"checkpoints": fleet("checkpoints")}),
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


def tenants() -> list[Panel]:
    def each(query: str) -> dict[str, str]:
        return {"{{tenant}}": query}

    def tokens(kind: str) -> str:
        return rate(f"tenant_{kind}_tokens_total", by="tenant")

    ended = "Counted when a request ends."
    return [
        graph("Requests", "reqps", each(rate("http_requests_total", 'tenant!=""', "tenant"))),
        graph(
            "TTFT p99 from arrival",
            "s",
            each(quantile("tenant_ttft", 0.99, "tenant, le")),
            "A light tenant's should stay low while a heavy one's rises.",
        ),
        graph(
            "Running requests",
            "short",
            each(total(series("tenant_running_requests"), "tenant")),
            "On all models.",
        ),
        stacked(graph("Prompt tokens a second", "short", each(tokens("prompt")), ended)),
        stacked(graph("Generated tokens a second", "short", each(tokens("generated")), ended)),
        graph("Cached share", "percentunit", each(f"{tokens('cached')} / {tokens('prompt')}")),
        graph(
            "Refused by a limit",
            "reqps",
            {"{{tenant}} {{limit}}": rate("tenant_limited_total", by="tenant, limit")},
            "On all models. These 429s count against no SLO.",
        ),
        graph(
            "Errors",
            "reqps",
            {
                "{{tenant}} {{status}}": rate(
                    "http_requests_total", 'status=~"[45].."', "tenant, status"
                )
            },
            "A 401 has no tenant.",
        ),
        graph(
            "Tokens a second by model",
            "short",
            {"{{tenant}} {{model}}": rate("tenant_generated_tokens_total", by="tenant, model")},
            "Generated tokens.",
        ),
        graph(
            "Requests by adapter",
            "reqps",
            {"{{adapter}}": rate("lora_requests_total", by="adapter")},
        ),
        graph(
            "Sequences by adapter",
            "short",
            {"{{adapter}} {{state}}": total(series("lora_requests_info"), "adapter, state")},
            "If one waits while others run, --max-loras may be too low.",
        ),
        graph(
            "Workers by adapter",
            "short",
            {"{{adapter}} {{state}}": fleet("lora_workers", "adapter, state")},
            "/admin/workers says why one failed.",
        ),
    ]


def build(name: str, title: str, panels: list[Panel]) -> str:
    fleets = dashboard.QueryVariable("fleet").label("Fleet").datasource(SOURCE)
    fleets.query("label_values(baton_sequences, fleet)")
    fleets.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    models = dashboard.QueryVariable("model").label("Model").datasource(SOURCE)
    models.query(f"label_values(baton_sequences{{{FLEET}}}, model)")
    models.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    models.multi(True).include_all(True).all_value(".*")
    models.current(VariableOption(text="All", value="$__all"))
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
        .with_variable(models)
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
        "tenants": build("tenants", "tenants", tenants()),
    }
    return {each / f"baton-{name}.json": texts[name] for each in FOLDERS for name in texts}


if __name__ == "__main__":
    for path, text in files().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
