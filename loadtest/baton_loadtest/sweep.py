"""Finds the highest rate that holds an SLO, on a server or in the simulator."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from baton.errors import SetupError
from baton_loadtest.options import WorkloadOptions
from baton_loadtest.report import Run, Sweep
from baton_loadtest.workload import Workload

TOLERANCE = 1.05
MAX_RISES = 10
MAX_FALLS = 3  # each takes twice as long as the one before
FIRST_RATE = 1.0


def check_sweepable(options: WorkloadOptions) -> None:
    if not options.slo:
        raise SetupError("--sweep needs an --slo to hold.")
    if options.concurrency:
        raise SetupError("--sweep varies the rate: give a first --request-rate, not --concurrency.")


def sweep_rates(
    workload: Workload, sweep: Sweep, attempt: Callable[[Workload], Run], stride: float = 2.0
) -> None:
    """Multiply or divide the rate by `stride` until the outcome changes, then bisect.

    It fills in `sweep` as it goes, so an interrupted one keeps what it has found.
    """
    rate, missed = workload.rate or FIRST_RATE, None
    while True:
        run = attempt(Workload(replace(workload.options, request_rate=rate)))
        sweep.runs.append(run)
        if run.held:
            sweep.best_rate = rate
        else:
            missed = rate
        if sweep.best_rate and missed:
            if missed <= sweep.best_rate * TOLERANCE:
                return
            rate = math.sqrt(sweep.best_rate * missed)
        elif len(sweep.runs) > (MAX_FALLS if missed else MAX_RISES) / math.log2(stride):
            return
        elif not missed and workload.options.turns and (run.summary.sent_rate or 0) < rate / 2:
            return  # all its conversations run at once already, so a higher rate changes little
        else:
            rate = rate / stride if missed else rate * stride


def best_run(sweep: Sweep) -> Run:
    """The one at the highest rate that held, or else at the lowest that was tried."""
    return next((run for run in reversed(sweep.runs) if run.held), sweep.runs[-1])
