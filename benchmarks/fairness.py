"""A light tenant beside one that offers five times the fleet's capacity.

    python benchmarks/fairness.py                  # simulated H100s
    python benchmarks/fairness.py --model MODEL    # real processes; other flags go to `baton serve`

The light tenant's p99 time to first token must stay within twice its value on the idle fleet plus
one full step, and total throughput within 5% of first come, first served. It exits with 1 if not.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from baton.protocol.messages import Claim
from baton_loadtest.client import Client, connect
from baton_loadtest.dialogue import Author
from baton_loadtest.options import WorkerModelOptions, WorkloadOptions
from baton_loadtest.record import Record
from baton_loadtest.simulator.cluster import Cluster
from baton_loadtest.simulator.profile import read_profile
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.simulator.timing import chunk_work
from baton_loadtest.workload import Conversation, Workload

OVERLOAD = 5
LIGHT_TOKENS = 32
# The heavy tenant's prompts and replies, and the fleet's prefill and decode workers.
SIMULATED = {
    "prompts of 4,000": ("2000..6000", "16..48", 0, 1),
    "prompts of 40,000": ("30000..50000", "16..48", 0, 1),
    "all seats taken": ("200..800", "500..1500", 0, 1),
    "all pages taken": ("8000..16000", "500..1500", 0, 1),
    "prompts of 4,000, split": ("2000..6000", "16..48", 1, 1),
    "all seats taken, split": ("200..800", "500..1500", 1, 1),
}

# Runs (tenant, workload) pairs together for a time, and gives the records of each.
Offer = Callable[[list[tuple[str, Workload]], float], list[list[Record]]]


@dataclass
class Result:
    capacity: float
    idle_s: float
    step_s: float
    first_come_s: float
    fair_s: float
    throughput: float  # against first come, first served

    @property
    def bound_s(self) -> float:
        return 2 * self.idle_s + self.step_s

    def show(self, name: str) -> bool:
        holds = self.fair_s <= self.bound_s and self.throughput >= 0.95
        times = self.idle_s, self.bound_s, self.fair_s, self.first_come_s
        cells = [f"{self.capacity:.1f}", *(f"{each * 1e3:,.0f}" for each in times)]
        print(
            row(name, *cells, f"{self.throughput:.1%}", "held" if holds else "MISSED"), flush=True
        )
        return holds


def row(name: str, *cells: str) -> str:
    return f"{name:<26}" + "".join(f"{cell:>12}" for cell in cells)


def workload(prompt: str, reply: str, seconds: float, **pace: float) -> Workload:
    options = WorkloadOptions(input_tokens=prompt, output_tokens=reply, duration=seconds, **pace)
    return Workload(options)


def p99(records: list[Record], seconds: float) -> float:
    """A request without a token by the end counts with what it has waited."""
    return float(np.percentile([(r.first or seconds) - r.planned for r in records], 99))


def tokens_done(runs: list[list[Record]]) -> int:
    """Without prompts that were prefilled only to wait for a decode worker."""
    begun = [record for records in runs for record in records if record.repeats]
    return sum(record.prompt_tokens + 1 + sum(record.repeats) for record in begun)


def before_last_step(prompt: str, step_tokens: int) -> int:
    """The bound's step is a full one at the end of the heavy tenant's longest prompt."""
    return max(int(prompt.rpartition("..")[2]) - step_tokens, 0)


def compare(
    offer: Offer, prompt: str, reply: str, clients: int, args: argparse.Namespace, step_s: float
) -> Result:
    span = 2 * args.seconds  # of which the first third is for the fleet to fill
    (full,) = offer([("", workload(prompt, reply, span, concurrency=clients))], span)
    capacity = sum((record.first or 0) > span / 3 for record in full) / (span * 2 / 3)
    seconds = max(args.seconds, args.requests / capacity)
    heavy = workload(prompt, reply, seconds, request_rate=OVERLOAD * capacity)
    light = workload(str(LIGHT_TOKENS), "8", seconds - 1, request_rate=args.light_rate, seed=1)
    (idle,) = offer([("light", light)], seconds)
    first_come, fair = [], []
    for _ in range(args.rounds):  # in turn, so that a busy machine slows both alike
        first_come += offer([("", heavy), ("", light)], seconds)
        fair += offer([("heavy", heavy), ("light", light)], seconds)
    waits = [p99([r for own in runs[1::2] for r in own], seconds) for runs in (first_come, fair)]
    ratio = tokens_done(fair) / tokens_done(first_come)
    return Result(capacity, p99(idle, seconds), step_s, *waits, ratio)


def simulated(
    prompt: str, reply: str, prefill: int, decode: int, args: argparse.Namespace
) -> Result:
    options = WorkerModelOptions(profile=args.profile)
    setup = Setup(read_profile(args.profile), options, Workload(WorkloadOptions()))

    def offer(loads: list[tuple[str, Workload]], seconds: float) -> list[list[Record]]:
        (tenant, first), *others = loads
        cluster = Cluster(setup, first, prefill, decode, Claim(tenant))
        records = [cluster.records, *(cluster.offer(load, Claim(name)) for name, load in others)]
        cluster.run_until(seconds)
        return records

    most = setup.budgets["prefill"]
    step_s = setup.timing.step_s(chunk_work(before_last_step(prompt, most), most))
    return compare(offer, prompt, reply, 2 * setup.seats * decode, args, step_s)


@contextlib.contextmanager
def serving(model: str, flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "baton_launcher", "serve", model, *flags]
    command += ["--port", "0", "--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert launcher.stdout is not None
            urls = (m[1] for line in launcher.stdout if (m := re.search(r"at (http\S+)", line)))
            yield next(urls, None) or sys.exit("The server did not start.")
        finally:
            launcher.terminate()


async def send(url: str, key: str, load: Workload, seconds: float, vocab: int) -> list[Record]:
    """What is unanswered at the end is given up."""
    records, author, start = [], Author(secrets.token_hex(8), vocab), time.perf_counter()

    async def ask(client: Client, conversation: Conversation) -> None:
        turn = conversation.turns[0]
        prompt = author.tokens(turn.pieces).tolist()
        records.append(record := Record(time.perf_counter(), prompt_tokens=len(prompt)))
        body = {"prompt": prompt, "max_tokens": turn.output_tokens}
        await client.ask(body | {"ignore_eos": True, "return_token_ids": True}, record)

    async def in_turn(client: Client) -> None:
        for conversation in conversations:
            await ask(client, conversation)

    conversations = iter(load)
    async with connect(url, None, key, 600) as client:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                for _ in range(load.clients):
                    tasks.create_task(in_turn(client))
                for conversation in () if load.clients else conversations:
                    await asyncio.sleep(start + conversation.at - time.perf_counter())
                    tasks.create_task(ask(client, conversation))
    for record in records:
        record.planned, record.first = record.planned - start, record.first and record.first - start
    return records


def real(args: argparse.Namespace, flags: list[str]) -> Result:
    with contextlib.ExitStack() as stack:
        keys = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "keys.json"
        tenants = [{"name": name, "keys": [name]} for name in ("heavy", "light")]
        keys.write_text(json.dumps({"version": 1, "tenants": tenants}))
        flags = [*flags, "--max-num-batched-tokens", str(args.step_tokens)]
        plain = stack.enter_context(serving(args.model, flags))
        keyed = stack.enter_context(serving(args.model, [*flags, "--keys-file", str(keys)]))

        def offer(loads: list[tuple[str, Workload]], seconds: float) -> list[list[Record]]:
            async def together() -> list[list[Record]]:
                url = keyed if loads[0][0] else plain
                runs = (send(url, key, load, seconds, args.vocab) for key, load in loads)
                records = await asyncio.gather(*runs)
                await asyncio.sleep(2)  # for the workers to drop what was given up
                return records

            return asyncio.run(together())

        def prefill_s(tokens: int) -> float:
            alone = workload(str(tokens), "1", args.seconds, concurrency=1)
            (records,) = offer([("", alone)], args.seconds)
            return float(np.median([record.ttft for record in records if record.first]))

        history = before_last_step(args.prompt, args.step_tokens)
        step_s = prefill_s(history + args.step_tokens) - (prefill_s(history) if history else 0)
        return compare(offer, args.prompt, args.reply, args.clients, args, step_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", help="the simulated cases with this in their names")
    parser.add_argument("--profile", default="qwen3.5-4b-h100")
    parser.add_argument("--seconds", type=float, default=30, help="the shortest run")
    parser.add_argument("--requests", type=int, default=150, help="the fewest that a run serves")
    parser.add_argument("--light-rate", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model")
    parser.add_argument("--prompt", default="500..1500", help="of the heavy tenant, with --model")
    parser.add_argument("--reply", default="4..12", help="likewise")
    parser.add_argument("--clients", type=int, default=8, help="enough to fill that fleet")
    parser.add_argument("--step-tokens", type=int, default=512)
    parser.add_argument("--vocab", type=int, default=1000)
    args, flags = parser.parse_known_args()
    print("The light tenant's p99 TTFT in ms. Capacity is in the heavy tenant's requests a second.")
    print(row("", "capacity", "idle", "bound", "fair", "first come", "throughput"))
    if args.model:
        held = [real(args, flags).show(Path(args.model).name)]
        print(f"Load average {os.getloadavg()[1]:.1f} on {len(os.sched_getaffinity(0))} cores")
    else:
        names = [name for name in SIMULATED if args.only in name]
        held = [simulated(*SIMULATED[name], args).show(name) for name in names]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
