"""Compares the simulator with a real run of the yardstick's `closed` and `prefill` workloads.

python benchmarks/simulator_accuracy.py PROFILE YARDSTICK.json
"""

import json
import sys
from pathlib import Path

from baton_loadtest.figures import number
from baton_loadtest.options import WorkerModelOptions, WorkloadOptions
from baton_loadtest.report import Summary
from baton_loadtest.simulator.plan import simulate
from baton_loadtest.simulator.profile import read_profile
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.workload import Workload


def predict(profile: str, clients: int, each: int, prompt: int, reply: int) -> Summary:
    options = WorkloadOptions(
        concurrency=clients,
        num_prompts=clients * each,
        input_tokens=str(prompt),
        output_tokens=str(reply),
    )
    workload = Workload(options)
    setup = Setup(read_profile(profile), WorkerModelOptions(profile=profile), workload)
    return simulate(setup, workload, prefill=0, decode=1).run.summary


def row(workload: str, figure: str, measured: float, predicted: float) -> None:
    error = predicted / measured - 1
    print(f"| {workload} | {figure} | {number(measured)} | {number(predicted)} | {error:+.1%} |")


def main(profile: str, yardstick: str) -> None:
    results = json.loads(Path(yardstick).read_text())
    print("| Workload | Figure | Measured | Simulated | Error |\n|---|---|---|---|---|")
    for label, figures in results["closed"].items():
        summary = predict(profile, int(label.partition("=")[2]), 3, 1024, 512)
        assert summary.ttft and summary.tpot
        name = f"`closed`, {label}"
        row(name, "output tokens/s", figures["output_tokens_per_s"], summary.output_tokens_per_s)
        row(name, "median TPOT, ms", figures["tpot_p50_ms"], summary.tpot.p50 * 1e3)
        row(name, "median TTFT, ms", figures["ttft_p50_ms"], summary.ttft.p50 * 1e3)
    for label, figures in results["prefill"].items():
        summary = predict(profile, 1, 6, int(label.partition("=")[2]), 2)
        assert summary.ttft
        row(
            f"`prefill`, {label}", "median TTFT, ms", figures["ttft_p50_ms"], summary.ttft.p50 * 1e3
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
