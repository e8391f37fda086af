"""`baton plan`: the fewest workers that hold an SLO, split or colocated."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from baton.errors import SetupError
from baton_loadtest import figures
from baton_loadtest.loadtest import name_of
from baton_loadtest.options import PlanOptions, RunOptions, WorkerModelOptions, WorkloadOptions
from baton_loadtest.output import Output
from baton_loadtest.record import Record
from baton_loadtest.report import Report, Run, Sweep, summarize
from baton_loadtest.samples import Samples
from baton_loadtest.scenario import with_scenario
from baton_loadtest.simulator.cluster import Cluster
from baton_loadtest.simulator.profile import read_profile
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.slo import Slo
from baton_loadtest.sweep import best_run, check_sweepable, sweep_rates
from baton_loadtest.workload import Workload

CHECKS = 16  # times in a run at which a search looks whether the SLO is lost already
# How busy to keep prefill workers, for each split that is tried; the likeliest first.
UTILIZATIONS = (0.6, 0.8, 0.4, 1.2)


@dataclass(frozen=True)
class Outcome:
    prefill: int
    decode: int
    run: Run
    prefill_load: float  # how many workers the steps with chunks kept busy
    prefilled_tokens: int

    @property
    def workers(self) -> int:
        return self.prefill + self.decode


def simulate(
    setup: Setup, workload: Workload, prefill: int, decode: int, give_up: bool = False
) -> Outcome:
    """With `give_up` it stops once the SLO is lost, and counts the requests ended by then."""
    gc.collect()  # the fleet before this one is all cycles
    cluster, slo = Cluster(setup, workload, prefill, decode), Slo.parse(workload.options.slo)
    records, notes = cluster.records, []
    gc.disable()  # a collection would walk every record, and the simulation makes few cycles
    try:
        if give_up and workload.rate and workload.limit:
            gaps = sum(turn.output_tokens - 1 for each in workload for turn in each.turns)
            while not cluster.clock.idle:
                cluster.run_until(cluster.clock.now + workload.limit / workload.rate / CHECKS)
                ended = [record for record in records if record.ended]
                if _is_lost(slo, ended, workload.limit, gaps):
                    records, notes = ended, ["The simulation stopped once the SLO was lost."]
                    break
        else:
            cluster.run_until()
    finally:
        gc.enable()
    name = f"{prefill} prefill + {decode} decode" if prefill else f"{decode} colocated"
    profile, policy = setup.profile, setup.options.routing_policy
    target = f"simulated: {profile.model} on {profile.device}, placement by {policy}"
    run = summarize(records, workload, name, target, simulated=True)
    run.notes += notes
    workers = cluster.workers.values()
    sending_s = max(record.planned for record in cluster.records) if workload.rate else 0
    load = sum(worker.engine.prefill_s for worker in workers) / (sending_s or run.summary.seconds)
    return Outcome(prefill, decode, run, load, sum(w.scheduler.prefilled_tokens for w in workers))


def _is_lost(slo: Slo, ended: list[Record], requests: int, gaps: int) -> bool:
    return any(
        Samples(ended, each.metric).count_over(each.limit)
        > each.tolerated * (gaps if each.metric == "gap" else requests) + 1e-6
        for each in slo.latencies
    )


def cheapest(
    setup: Setup, workload: Workload, most: int, tell: Callable[[Outcome], None]
) -> tuple[Outcome | None, Outcome | None]:
    """The smallest colocated fleet that holds the SLO, and the smallest split one."""
    loads = []

    @cache
    def attempt(prefill: int, decode: int) -> Outcome | None:
        outcome = simulate(setup, workload, prefill, decode, give_up=True)
        tell(outcome)
        loads.append((outcome.run.held, outcome.workers, outcome.prefill_load))
        return outcome if outcome.run.held else None

    def split(workers: int) -> Outcome | None:
        load = max(loads)[2]  # from the fleet that was least overloaded
        counts = [min(max(round(load / busy), 1), workers - 1) for busy in UTILIZATIONS]
        return next(filter(None, (attempt(count, workers - count) for count in counts)), None)

    colocated = _fewest(lambda workers: attempt(0, workers), 1, 1, most)
    first = max(colocated.workers if colocated else math.ceil(max(loads)[2]), 2)
    return colocated, _fewest(split, 2, min(first, most), most) if most > 1 else None


def _fewest(
    attempt: Callable[[int], Outcome | None], least: int, first: int, most: int
) -> Outcome | None:
    """It takes for granted that more workers never do worse."""
    too_few, size = least - 1, first
    while not (best := attempt(size)):
        if size == most:
            return None
        too_few, size = size, min(2 * size, most)
    while best.workers - too_few > 1:
        size = (best.workers + too_few) // 2
        if found := attempt(size):
            best = found
        else:
            too_few = size
    return best


def plan(
    workers: WorkerModelOptions, fleet: PlanOptions, flags: WorkloadOptions, wanted: RunOptions
) -> int:
    """The exit status: 0, or 1 if the SLO does not hold."""
    options = with_scenario(flags)
    Slo.parse(options.slo)
    if not fleet.decode and (wanted.sweep or fleet.prefill is not None):
        raise SetupError("--sweep and --prefill are for one fleet: give --decode too.")
    if not fleet.decode and not options.slo:
        raise SetupError("Give an --slo to size a fleet for, or --decode N to simulate one.")
    if wanted.sweep:
        check_sweepable(options)
    workload = Workload(options)
    setup = Setup(read_profile(workers.profile), workers, workload)
    output = Output(wanted, [workers.profile, options.scenario, options.trace, options.prompts])
    output.say(f"Simulated: {name_of(options)}, {setup.profile.model} on {setup.profile.device}.")
    if speculation := setup.profile.speculation:
        length = workers.acceptance_length
        output.say(
            f"Up to {speculation.row_drafts} drafts by {speculation.method}, at an acceptance "
            f"length of {length:g}."
            if length
            else "No drafts are made: give --acceptance-length to simulate them."
        )
    output.say(f"Decode workers have --max-num-batched-tokens {setup.budgets['decode']}.\n")

    if fleet.decode:
        report = _one_fleet(setup, workload, fleet.prefill or 0, fleet.decode, wanted, output)
        output.publish(report)
        return int(not report.runs[0].held)

    def tell(outcome: Outcome) -> None:
        output.say(f"{outcome.run.name}: {figures.outcome(outcome.run)}", "dim")

    colocated, split = cheapest(setup, workload, fleet.max_workers, tell)
    found = sorted(filter(None, (colocated, split)), key=lambda outcome: outcome.workers)
    output.say("")
    if found:
        output.publish(Report(runs=[outcome.run for outcome in found]))
    output.say(_advice(colocated, split, fleet.max_workers), "bold")
    return int(not found)


def _one_fleet(
    setup: Setup, workload: Workload, prefill: int, decode: int, wanted: RunOptions, output: Output
) -> Report:
    def attempt(workload: Workload) -> Run:
        run = simulate(setup, workload, prefill, decode, give_up=wanted.sweep).run
        run.name = wanted.name or run.name
        if wanted.sweep:
            rate = figures.number(workload.rate or 0)
            output.say(f"{rate} requests/s: {figures.outcome(run)}", "dim")
        return run

    if not wanted.sweep:
        return Report(runs=[attempt(workload)])
    sweep = Sweep("", None, [])
    sweep_rates(workload, sweep, attempt)
    sweep.name = sweep.runs[0].name
    return Report(runs=[best_run(sweep)], sweeps=[sweep])


def _advice(colocated: Outcome | None, split: Outcome | None, most: int) -> str:
    if colocated and (not split or colocated.workers <= split.workers):
        flags = f"--prefill 0 --decode {colocated.decode}"
        if split and split.workers == colocated.workers:
            return f"Colocated serving is as cheap as a split fleet: {flags}"
        rival = split.workers if split else f"more than {most}"
        return f"Colocated serving is cheaper: {flags}. A split fleet needs {rival} workers."
    if split:
        flags = f"--prefill {split.prefill} --decode {split.decode}"
        rival = colocated.workers if colocated else f"more than {most}"
        return f"A split fleet is cheaper: {flags}. Colocated serving needs {rival} workers."
    return f"No fleet of up to {most} workers holds the SLO."
