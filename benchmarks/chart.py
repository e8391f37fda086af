"""Draws docs/performance.svg from the first table of docs/performance.md. It needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
SERIES = {"Baton, FP8 + MTP": "#0b6e4f", "vLLM, FP8 + MTP": "#8a94a0"}
PANELS = {"closed": "Output tokens per second", "prefill": "Time to first token, ms"}


def main() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(2, 4, figsize=(10, 5), layout="constrained")
    for row_of_panels, (workload, unit) in zip(panels, PANELS.items(), strict=True):
        rows = [row for row in table if row[0].startswith(f"`{workload}`, ")]
        row_of_panels[0].set_ylabel(unit)
        for panel, row in zip(row_of_panels, rows, strict=False):
            figures = [row[table[0].index(name)].split()[0] for name in SERIES]
            heights = [float(text.replace(",", "")) for text in figures]
            bars = panel.bar(list(SERIES), heights, color=list(SERIES.values()))
            panel.bar_label(bars, figures)
            panel.set(xticks=[], yticks=[], xlabel=row[0].partition(", ")[2])
            panel.margins(y=0.15)
            panel.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(bars, SERIES, loc="outside upper center", ncols=len(SERIES), frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
