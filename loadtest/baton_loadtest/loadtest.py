"""`baton loadtest`: one run or a sweep against a server, with its progress on standard error."""

import asyncio
import contextlib
import resource
from pathlib import Path
from time import monotonic

import uvloop
from rich.console import Console
from rich.live import Live

from baton.errors import SetupError
from baton_loadtest import figures
from baton_loadtest.client import connect
from baton_loadtest.generator import Generator, parse_extra_body
from baton_loadtest.options import RunOptions, ServerOptions, WorkloadOptions
from baton_loadtest.output import Output
from baton_loadtest.report import Report, Run, Sweep, read_report, summarize
from baton_loadtest.samples import Samples
from baton_loadtest.scenario import with_scenario
from baton_loadtest.slo import Slo
from baton_loadtest.sweep import best_run, check_sweepable, sweep_rates
from baton_loadtest.workload import Workload

INTERRUPTED = 130
REDRAW_S = 0.5
LOG_S = 10.0  # between lines of progress, where there is no terminal
RECENT_REQUESTS = 200


def loadtest(server: ServerOptions, flags: WorkloadOptions, wanted: RunOptions) -> int:
    """The exit status: 0, or 1 if the SLO was missed or every request failed."""
    if "://" not in server.url and server.url.lower().endswith(".json"):
        if flags != WorkloadOptions() or wanted.sweep:
            raise SetupError("A saved report is only shown: give --compare, --html or no flag.")
        Output(wanted, [server.url]).publish(read_report(server.url))
        return 0
    options = with_scenario(flags)
    Slo.parse(options.slo)
    parse_extra_body(server.extra_body)
    if wanted.sweep:
        check_sweepable(options)
    workload = Workload(options)
    output = Output(wanted, [options.scenario, options.trace, options.prompts])
    name = wanted.name or name_of(options)
    _allow_many_sockets()

    session, report, status = _Session(server, name), Report(runs=[]), 0
    if wanted.sweep:
        report.sweeps.append(Sweep(name, None, []))
    try:
        if wanted.sweep:
            sweep_rates(workload, report.sweeps[0], session.probe)
        else:
            report.runs.append(session.run(workload))
    except KeyboardInterrupt:
        status = INTERRUPTED
        if not wanted.sweep and (run := session.so_far(workload)):
            run.notes.append("Interrupted: these figures leave out the requests still running.")
            report.runs.append(run)
    report.runs += [best_run(sweep) for sweep in report.sweeps if sweep.runs]
    if report.runs:
        output.publish(report)
    return status or int(not report.runs[0].held)


def name_of(options: WorkloadOptions) -> str:
    return Path(options.scenario or options.trace or options.prompts or "run").stem


class _Session:
    def __init__(self, server: ServerOptions, name: str) -> None:
        self._server = server
        self._name = name
        self._target = ""
        self._generator: Generator | None = None
        self._console = Console(stderr=True, markup=False, highlight=False)

    def run(self, workload: Workload) -> Run:
        uvloop.run(self._send(workload))
        if run := self.so_far(workload):
            return run
        raise SetupError("No request was due within --duration.")

    def probe(self, workload: Workload) -> Run:
        run = self.run(workload)
        line = f"{figures.number(workload.rate or 0)} requests/s: {figures.outcome(run)}"
        self._console.print(line, soft_wrap=True)
        return run

    def so_far(self, workload: Workload) -> Run | None:
        records = self._generator.records if self._generator else []
        return summarize(records, workload, self._name, self._target) if records else None

    async def _send(self, workload: Workload) -> None:
        server = self._server
        async with connect(server.url, server.model, server.api_key, server.timeout) as client:
            self._target = f"{client.model} at {client.base}"
            self._generator = generator = Generator(client, workload, server)
            watching = asyncio.create_task(self._watch(generator, workload.limit))
            try:
                await generator.run()
            finally:
                watching.cancel()

    async def _watch(self, generator: Generator, total: int) -> None:
        start, terminal = monotonic(), self._console.is_terminal
        with Live(console=self._console, auto_refresh=False, transient=True) as live:
            while True:
                await asyncio.sleep(REDRAW_S if terminal else LOG_S)
                line = f"{monotonic() - start:4.0f} s  {_progress(generator, total)}"
                if terminal:
                    live.update(line, refresh=True)
                else:
                    self._console.print(line, soft_wrap=True)


def _progress(generator: Generator, total: int) -> str:
    records = generator.records
    failed = sum(bool(record.error) for record in records)
    line = f"{len(records)}{f'/{total}' if total else ''} done, {failed} failed"
    line += f", {generator.in_flight} in flight"
    for metric in ("ttft", "tpot"):
        if samples := Samples(records[-RECENT_REQUESTS:], metric):
            line += f", {metric.upper()} {figures.duration(samples.at([50])[0])}"
    return line


def _allow_many_sockets() -> None:
    """The usual soft limit of 1024 files would cap the streams, and pass for the server's fault."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = max(soft, 1 << 16) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
