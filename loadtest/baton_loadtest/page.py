"""The HTML report: one file, which loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape

import msgspec

from baton_loadtest import figures
from baton_loadtest.charts import COLOURS, PERCENTILE_AXIS, Line, chart
from baton_loadtest.report import Report, Run, Sweep
from baton_loadtest.samples import LATENCIES

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #777; --bad: #d3382f; --good: #1a8a4a }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; font-size: 1.2em } h3 { font-size: 1em; margin-bottom: .2em }
p { margin: .3em 0; overflow-wrap: anywhere } .dim { color: var(--dim) }
.held { color: var(--good); font-weight: 600 } .missed { color: var(--bad); font-weight: 600 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .9em; border-bottom: 1px solid var(--line); text-align: right }
td { white-space: nowrap } tbody th { font-weight: 400 }
tr > :first-child { text-align: left; padding-left: 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr));
  gap: 1em 2em; margin-top: .8em }
figure { margin: 0 } figcaption { font-weight: 600 } text { font-size: 12px; fill: var(--dim) }
.grid { stroke: var(--line) } .limit { stroke: var(--bad); stroke-dasharray: 5 4 }
polyline { fill: none; stroke: currentColor; stroke-width: 2 } circle { fill: currentColor }
.key { margin-right: 1.2em } th .key { margin: 0 }
.run0 { color: #2878c8 } .run1 { color: #e07b00 } .run2 { color: #119c7c }
.run3 { color: #b357a8 } .run4 { color: #8a7a1e } .run5 { color: #6d7f95 }
"""


def render(report: Report) -> str:
    runs = report.runs
    kind = "simulation" if all(run.simulated for run in runs) else "load test"
    keys = [_key(index, run.name) for index, run in enumerate(runs)]
    legend = f"<p>{''.join(keys)}</p>" if len(runs) > 1 else ""
    body = [f"<h1>Baton {kind}</h1>", _table(["", *keys], figures.side_by_side(runs).items())]
    if report.sweeps:
        body += ["<h2>Sweep</h2>", _sweeps(report.sweeps, runs)]
    body += ["<h2>Latency</h2>", legend, _charts(_latency(runs, metric) for metric in LATENCIES)]
    body += ["<h2>Over the run</h2>", legend]
    titles = {1: "Output tokens/s", 2: "Requests in flight"}
    body.append(_charts(_timeline(runs, column, title) for column, title in titles.items()))
    body += ["<h2>Details</h2>", *map(_details, keys, runs)]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>Baton {kind}</title><style>{_STYLE}</style>'
        f"<body>{''.join(body)}</body></html>\n"
    )


def _key(index: int, name: str) -> str:
    return f'<span class="key"><span class="run{index % COLOURS}">●</span> {escape(name)}</span>'


def _table(head: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """`head` is HTML already."""
    lines = [
        f"<tr><th>{escape(name)}</th>{''.join(map(_cell, cells))}</tr>" for name, cells in rows
    ]
    heads = "".join(f"<th>{each}</th>" for each in head)
    return (
        f'<div class="scroll"><table><thead><tr>{heads}</tr></thead>'
        f"<tbody>{''.join(lines)}</tbody></table></div>"
    )


def _cell(text: str) -> str:
    style = f' class="{text}"' if text in ("held", "missed") else ""
    return f"<td{style}>{escape(text)}</td>"


def _charts(charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def _limits(runs: Iterable[Run], metric: str) -> list[tuple[str, float]]:
    return sorted({(v.objective, v.limit) for run in runs for v in run.slo if v.metric == metric})


def _latency(runs: Sequence[Run], metric: str) -> str:
    lines = [Line(n, run.name, run.percentiles.get(metric, ())) for n, run in enumerate(runs)]
    limits = _limits(runs, metric)
    return chart(LATENCIES[metric], lines, "percentile", figures.duration, PERCENTILE_AXIS, limits)


def _timeline(runs: Sequence[Run], column: int, title: str) -> str:
    lines = [
        Line(index, run.name, [(point[0], point[column]) for point in run.timeline])
        for index, run in enumerate(runs)
    ]
    return chart(title, lines, "seconds")


def _sweeps(sweeps: Sequence[Sweep], runs: Sequence[Run]) -> str:
    texts, curves = [], dict[str, list[Line]]()
    for sweep in sweeps:
        index = next((n for n, run in enumerate(runs) if run in sweep.runs), 0)
        texts.append(f"<p>{_key(index, sweep.name)}{escape(figures.conclusion(sweep))}</p>")
        points: dict[str, list[tuple[float, float]]] = {"": []}
        for run in sweep.runs:
            rate = run.summary.offered_rate or 0.0
            points[""].append((rate, run.summary.goodput))
            for each in run.slo:
                if each.metric in LATENCIES and each.measured is not None:
                    points.setdefault(each.objective, []).append((rate, each.measured))
        for name, found in points.items():
            curves.setdefault(name, []).append(Line(index, sweep.name, sorted(found)))
    limits = {v.objective: v.limit for sweep in sweeps for run in sweep.runs for v in run.slo}
    x_title = "offered requests/s"
    charts = [chart("Goodput, requests/s", curves.pop(""), x_title)]
    for name, lines in curves.items():
        title = name.partition("<")[0]
        charts.append(chart(title, lines, x_title, figures.duration, limits=[(name, limits[name])]))
    return "".join(texts) + _charts(charts)


def _details(key: str, run: Run) -> str:
    settings = msgspec.to_builtins(run.workload).items()
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings)
    parts = [f'<h3>{key}</h3><p class="dim">{escape(f"{run.target}, {run.ended_at}")}</p>']
    parts.append(f"<p><code>{escape(flags)}</code></p>")
    for verdict in run.slo:
        word = "held" if verdict.held else "missed"
        text = escape(f"{verdict.objective}: {figures.measured(verdict)}")
        parts.append(f'<p><span class="{word}">{word}</span> {text}</p>')
    parts += [f"<p>{escape(remark)}</p>" for remark in figures.remarks(run)]
    return "".join(parts) + _table(["", *figures.STATISTICS], figures.latencies(run).items())
