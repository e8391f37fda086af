"""Simulates the fleets of docs/scaling.md, at rates 10% apart until it has each one's limit.

python benchmarks/scaling.py PROFILE MOONCAKE_TRACE CASE [FLEET...]

CASE is one of CASES. With no fleet, it prints what one unlimited cache would reuse.
A FLEET is PREFILL+DECODE:POLICY:FIRST_RATE, such as 6+2:pages-only:25. It may go on with the
GiB of host memory for each worker, and then those of a shared disk: 0+8:checkpoints:25:128:4096.
"""

import sys

from msgspec.structs import replace

from baton.cache.radix import RadixNode
from baton.protocol.tokens import count
from baton_loadtest.dialogue import Author, TokenDialogue
from baton_loadtest.options import WorkerModelOptions, WorkloadOptions
from baton_loadtest.scenario import with_scenario
from baton_loadtest.simulator.engine import TOKEN
from baton_loadtest.simulator.plan import simulate
from baton_loadtest.simulator.profile import read_profile
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.workload import Workload

SLO = "ttft_p90<1s,gap_p99<30ms"
STRIDE = 1.1


def cases(trace: str) -> dict[str, WorkloadOptions]:
    agents = WorkloadOptions(scenario="agent", prefixes=60, duration=40, num_prompts=10**6, slo=SLO)
    return {
        "mooncake": WorkloadOptions(trace=trace, slo=SLO),
        "mooncake-4000": WorkloadOptions(trace=trace, num_prompts=4000, slo=SLO),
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


def measure(profile: str, options: WorkloadOptions, fleet: str) -> None:
    sizes, policy, first, *tiers = fleet.split(":")
    prefill, decode = map(int, sizes.split("+"))
    host, disk, *_ = *map(float, tiers), 0, 0
    workers = WorkerModelOptions(
        profile=profile, routing_policy=policy, kv_offloading_size=host, disk_cache_size=disk
    )
    rate, outcomes = float(first), set()
    while len(outcomes) < 2:
        workload = Workload(replace(options, request_rate=rate))
        setup = Setup(read_profile(profile), workers, workload)
        outcome = simulate(setup, workload, prefill, decode, give_up=True)
        run, summary = outcome.run, outcome.run.summary
        figures = ", ".join(f"{each.metric} {each.measured:.3g}" for each in run.slo[:2])
        print(
            f"{fleet} at {rate:.4g}/s {'held' if run.held else 'missed'}: {figures}; "
            f"{summary.requests} requests, sent at {summary.sent_rate:.4g}/s, "
            f"{outcome.prefilled_tokens / 1e6:.1f} M computed, {summary.cached_share:.1%} cached, "
            f"decode budget {setup.budgets['decode']}",
            flush=True,
        )
        outcomes.add(run.held)
        rate = rate * STRIDE if run.held else rate / STRIDE


def main(profile: str, trace: str, case: str, *fleets: str) -> None:
    options = cases(trace)[case]
    if not fleets:
        print(f"One unlimited cache reuses {reusable_share(Workload(options)):.1%}")
    for fleet in fleets:
        measure(profile, options, fleet)


if __name__ == "__main__":
    main(*sys.argv[1:])
