"""Simulates the fleets of docs/scaling.md, and prints a table row for each.

python benchmarks/scaling.py PROFILE MOONCAKE_TRACE CASE [FLEET...]

CASE is one of CASES. With no fleet, it prints what one unlimited cache would reuse.
A FLEET is PREFILL+DECODE:POLICY:FIRST_RATE[:BATCHED_TOKENS], such as 6+2:pages-only:25.
"""

import sys
from time import process_time

from msgspec.structs import replace

from baton.cache.radix import RadixNode
from baton.protocol.tokens import count
from baton_loadtest.dialogue import Author, TokenDialogue
from baton_loadtest.options import WorkerModelOptions, WorkloadOptions
from baton_loadtest.report import Run, Sweep
from baton_loadtest.scenario import with_scenario
from baton_loadtest.simulator.engine import TOKEN
from baton_loadtest.simulator.plan import Outcome, simulate
from baton_loadtest.simulator.profile import read_profile
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.sweep import sweep_rates
from baton_loadtest.workload import Workload

SLO = "ttft_p90<1s,gap_p99<30ms"
STRIDE = 1.1  # small, because each fleet comes with a first rate that is near its limit


def cases(trace: str) -> dict[str, WorkloadOptions]:
    agents = WorkloadOptions(scenario="agent", prefixes=60, duration=60, num_prompts=10**6, slo=SLO)
    return {
        "mooncake": WorkloadOptions(trace=trace, slo=SLO),
        "mooncake-twice": WorkloadOptions(trace=trace, copies=2, slo=SLO),
        "agent": with_scenario(agents),
    }


def reusable_share(workload: Workload) -> float:
    """What one unlimited cache that resumes at any token would give, if requests never overlap."""
    root, shared, total = RadixNode(), 0, 0
    for conversation in workload:
        dialogue = TokenDialogue(Author("ideal"), conversation, workload.keeps_replies)
        for turn in conversation.turns:
            tokens = dialogue.ask(turn).tobytes()
            shared += min(root.walk(tokens)[1], count(tokens) - 1)
            total += count(tokens)
            reply = [TOKEN] * turn.output_tokens
            root.insert(tokens + TOKEN.to_bytes(4, "little") * (len(reply) - 1))
            dialogue.hear(turn, reply)
    return shared / total


def measure(profile: str, options: WorkloadOptions, fleet: str) -> str:
    sizes, policy, rate, *budget = fleet.split(":")
    prefill, decode = map(int, sizes.split("+"))
    workload = Workload(replace(options, request_rate=float(rate)))
    workers = WorkerModelOptions(profile=profile, routing_policy=policy)
    workers = replace(workers, max_num_batched_tokens=int(budget[0]) if budget else None)
    setup, held = Setup(read_profile(profile), workers, workload), list[Outcome]()

    def attempt(workload: Workload) -> Run:
        outcome = simulate(setup, workload, prefill, decode, give_up=True)
        found = ", ".join(f"{each.metric} {each.measured:.3g}" for each in outcome.run.slo)
        print(f"  {fleet} at {workload.rate:.4g}/s: {found}", file=sys.stderr, flush=True)
        held.extend([outcome] if outcome.run.held else [])
        return outcome.run

    sweep = Sweep(fleet, None, [])
    sweep_rates(workload, sweep, attempt, STRIDE)
    if not sweep.best_rate:
        return f"| {sizes} | {policy} | no rate held |"
    best, summary = held[-1], held[-1].run.summary
    return (
        f"| {best.run.name} | {policy} | {sweep.best_rate:.4g} | {summary.sent_rate:.4g} "
        f"| {sweep.best_rate / best.workers:.2f} | {best.prefilled_tokens / 1e6:.1f} M "
        f"| {summary.cached_share:.1%} | {setup.budgets['decode']} |"
    )


def main(profile: str, trace: str, case: str, *fleets: str) -> None:
    options = cases(trace)[case]
    if not fleets:
        print(f"One unlimited cache reuses {reusable_share(Workload(options)):.1%}")
    for fleet in fleets:
        print(measure(profile, options, fleet), f"{process_time():.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
