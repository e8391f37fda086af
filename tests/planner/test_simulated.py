"""The planner on a simulated fleet, which it reads through the router's own metrics."""

from bisect import bisect_left
from collections import Counter
from itertools import groupby

import numpy as np
import pytest
from prometheus_client import generate_latest

from baton.cache.layout import CacheTensor
from baton_loadtest.options import WorkerModelOptions, WorkloadOptions
from baton_loadtest.simulator.cluster import Cluster
from baton_loadtest.simulator.profile import Profile, StepTime, Work
from baton_loadtest.simulator.setup import Setup
from baton_loadtest.simulator.timing import chunk_work
from baton_loadtest.workload import Workload
from baton_planner.options import PolicyOptions
from baton_planner.policy import Policy
from baton_planner.reading import ROLES
from baton_planner.routers import combine, parse
from baton_router.fleet import Fleet
from baton_router.metrics import BUCKETS, Metrics

START_S = 150
LOAD_S = 1800
OPTIONS = PolicyOptions(ttft=5, tpot=0.05, max_prefill=16, max_decode=16)


def made_up_profile():
    """About a 30B model on one GPU: slow enough that few requests load it."""

    def timed(work):
        return StepTime(work, 0.02 + work.rows * 4e-4 + work.tokens * 1e-4)

    prefills = [timed(chunk_work(0, tokens)) for tokens in (16, 256, 2048, 8192)]
    mixed = [timed(chunk_work(0, tokens, 32, 0)) for tokens in (224, 2016)]
    return Profile(
        model="made up",
        device="none",
        paged=(CacheTensor("kv", "bfloat16", 16, (2048,)),),
        slot=(CacheTensor("state", "float32", 48, (1 << 19,)),),
        pages=4096,
        slots=128,
        max_num_seqs=96,
        max_num_batched_tokens=8192,
        max_model_len=32768,
        overlap=True,
        steps=[timed(Work(rows)) for rows in (1, 32, 96)] + prefills + mixed,
        lone_steps=prefills,
    )


class Observer:
    """Keeps a router's metrics for the simulated fleet."""

    def __init__(self, cluster):
        self.cluster, self.fleet, self.draining = cluster, Fleet(), set()
        self.metrics = Metrics(self.fleet)
        self.scrape, self.time, self.gaps_seen = None, 0, Counter()

    def read(self, now):
        for view in list(self.fleet.workers.values()):
            if view.id not in self.cluster.workers:
                self.fleet.leave(view)
        for worker in self.cluster.workers.values():
            view = self.fleet.workers.get(worker.id) or self.fleet.join(worker.info, worker.load())
            self.metrics.count_load(worker.info.role, view.load, worker.load())
            view.report(worker.load())
            view.draining = worker.id in self.draining
        for number, record in enumerate(self.cluster.records):
            seen, self.gaps_seen[number] = self.gaps_seen[number], len(record.gaps)
            for gap, repeats in zip(record.gaps[seen:], record.repeats[seen:], strict=True):
                self.metrics._gaps[bisect_left(BUCKETS, gap)] += repeats
            if self.time < (record.first or 0) <= now:
                self.metrics._ttft.observe(record.ttft)
            if self.time < record.ended <= now:
                self.metrics.tpot.observe(record.tpot)
        text = generate_latest(self.metrics.registry).decode()
        before, self.scrape = self.scrape, parse(text)[""]
        self.time = now
        return combine(now, [(before, self.scrape)] if before else [])


def simulate(**workload):
    """Load for LOAD_S, then none. Returns (time, prefill, decode) at each change, and requests."""
    workload = Workload(WorkloadOptions(duration=LOAD_S, **workload))
    setup = Setup(made_up_profile(), WorkerModelOptions(profile=""), workload)
    cluster = Cluster(setup, workload, prefill=1, decode=1)
    observer, policy, history = Observer(cluster), Policy(OPTIONS), []
    # A running worker, or the time at which one will be.
    pools = {role: [w for w in cluster.workers.values() if w.info.role == role] for role in ROLES}
    for now in range(0, LOAD_S + 900, 10):
        cluster.run_until(now)
        for role, pool in pools.items():
            pool[:] = [cluster.add_worker(role) if each == now else each for each in pool]
        wanted = {role: len(pool) for role, pool in pools.items()}
        for role, decision in policy.decide(observer.read(now), wanted).items():
            pool = pools[role]
            pool += [now + START_S] * (decision.size - len(pool))
            while len(pool) > decision.size:
                if not isinstance(worker := pool.pop(), int):
                    observer.draining.add(worker.id)
                    cluster.drain(worker)
        history.append((now, *map(len, pools.values())))
    return [next(run) for _, run in groupby(history, lambda each: each[1:])], cluster.records


@pytest.mark.parametrize(
    ("role", "workload"),
    [
        pytest.param(
            "prefill",
            {"input_tokens": "4000..12000", "output_tokens": "32", "request_rate": 3},
            marks=pytest.mark.thorough,
        ),
        ("decode", {"input_tokens": "100..200", "output_tokens": "1000..3000", "request_rate": 2}),
    ],
)
def test_only_the_pool_that_is_short_grows_and_then_settles(role, workload):
    changes, records = simulate(**workload)
    late = [record for record in records if record.planned > LOAD_S - 600]
    ttft, tpot = (np.percentile([getattr(r, name) for r in late], 99) for name in ("ttft", "tpot"))
    print(changes, f"p99 in the last 10 minutes: TTFT {ttft:.2f} s, TPOT {tpot * 1e3:.0f} ms")

    times, prefill, decode = zip(*changes, strict=True)
    grown, other = (prefill, decode) if role == "prefill" else (decode, prefill)
    assert set(other) == {1}
    peak = grown.index(max(grown))
    # The backlog that builds up while workers start makes it overshoot, to 9 with some seeds.
    settled = [size for time, size in zip(times, grown, strict=True) if time <= LOAD_S][-1]
    assert 3 <= settled <= 6 and grown[peak] <= 2 * settled
    assert list(grown) == sorted(grown[:peak]) + sorted(grown[peak:], reverse=True), "it flaps"
    assert not [time for time in times if LOAD_S - 600 < time <= LOAD_S]
    assert grown[-1] == 1
    assert ttft < OPTIONS.ttft and tpot < OPTIONS.tpot
    assert all(record.ended and not record.error for record in records)
