"""Shows a report in the terminal, and writes the files that were asked for."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from baton.errors import SetupError
from baton_loadtest import figures, page
from baton_loadtest.files import check_writable, write_json
from baton_loadtest.options import RunOptions
from baton_loadtest.report import Report, Run, read_report


class Output:
    """Made before a run, so that a bad file name is found while nothing is lost by it."""

    def __init__(self, options: RunOptions, inputs: Iterable[str | None] = ()) -> None:
        self._options = options
        self._earlier = [read_report(name) for name in options.compare]
        taken = [Path(name).resolve() for name in (*inputs, *options.compare) if name]
        for name in filter(None, (options.json, options.html)):
            if Path(name).resolve() in taken:
                raise SetupError(f"A report would overwrite {name}: choose another name.")
            taken.append(Path(name).resolve())
        check_writable(options.json, options.html)
        # Names and error texts come from outside, and are not to be read as markup.
        self._console = Console(markup=False, highlight=False, emoji=False)

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def publish(self, report: Report) -> None:
        """The JSON file gets this report alone; the table and the page also the earlier ones."""
        reports = [report, *self._earlier]
        runs = [run for each in reports for run in each.runs]
        if self._options.json:
            write_json(Path(self._options.json), report)
        if self._options.html:
            whole = Report(runs=runs, sweeps=[sweep for each in reports for sweep in each.sweeps])
            Path(self._options.html).write_text(page.render(whole), encoding="utf-8")

        if len(runs) == 1:
            self._table([runs[0].name, ""], ((k, [v]) for k, v in figures.totals(runs[0]).items()))
            self._table(["", *figures.STATISTICS], figures.latencies(runs[0]).items())
        else:
            self._table(["", *(run.name for run in runs)], figures.side_by_side(runs).items())
        for run in report.runs:
            self._verdicts(run, f"{run.name}: " if len(runs) > 1 else "")
        for sweep in report.sweeps:
            self.say(figures.conclusion(sweep), "bold")

    def _table(self, head: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column, name in enumerate(head):
            table.add_column(name, justify="right" if column else "left", overflow="fold")
        for name, cells in rows:
            table.add_row(name, *cells)
        if table.row_count:
            self._console.print(table)
            self._console.print()

    def _verdicts(self, run: Run, label: str) -> None:
        for remark in figures.remarks(run):
            self.say(label + remark, "yellow")
        for each in run.slo:
            word, style = ("held", "green") if each.held else ("MISSED", "red")
            self.say(f"{label}{word} {each.objective}: {figures.measured(each)}", style)
