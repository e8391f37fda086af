"""Seeded faults under load. CHAOS_SEED picks another order of them.

A CHAOS_SCALE of N gives N rounds of every fault, and 100 * N * N completed requests.
"""

import random
import signal
import time
from contextlib import contextmanager, nullcontext
from itertools import cycle

import pytest

from tests.chaos.cluster import WORKER_TIMEOUT_S, Cluster, metric
from tests.chaos.streams import KINDS, Stream, prompt_of, run_all
from tests.chaos.traffic import SCALE, SEED, Traffic, undisturbed
from tests.support.checkpoints import build_qwen
from tests.support.draft_heads import LOOKUP_FLAGS, MTP_FLAGS, build_with_head
from tests.support.servers import route, start_worker

REQUESTS = 100 * SCALE**2
CLIENTS = min(12 * SCALE, 64)  # a step costs little more for many streams than for one
WORKERS = (
    ("decode", "--kv-cache-tokens", 32 * 64),  # the one that is flooded
    ("decode", "--kv-cache-tokens", 128 * 64),
    ("decode", "--kv-cache-tokens", 128 * 64),
    ("decode", "--kv-cache-tokens", 128 * 64, "--tensor-parallel-size", 2),
    ("prefill",),
    ("prefill",),
)
# Further flags, for the workers in turn. Those that look drafts up pair with those that do not.
DRAFTS = {"none": [()], "head": [MTP_FLAGS], "lookup": [LOOKUP_FLAGS, LOOKUP_FLAGS, ()]}
# Each begins with one page and ends with six, unless a schema ends it. So they outgrow 32 pages
# even when other traffic lets them in one by one.
FLOOD_STREAMS, FLOOD_PROMPT, FLOOD_TOKENS = 15, 62, 310
FLOOD_WAVES = 6


@pytest.fixture
def cluster(tmp_path, drafts):
    """The model has one layer of each kind."""
    build = build_qwen if drafts == "none" else build_with_head
    model = build(tmp_path, num_hidden_layers=2, vocab_size=1024)
    workers = [(*worker, *flags) for worker, flags in zip(WORKERS, cycle(DRAFTS[drafts]))]
    with Cluster(model, workers) as cluster:
        cluster.start()
        yield cluster


@contextmanager
def without_drafts(model):
    with start_worker("decode", model) as worker, route(model, [worker]) as client:
        yield client


class Faults:
    """A restart overlaps with the next fault, but one decode worker is always left."""

    def __init__(self, cluster, chance, plain):
        self.cluster, self.chance = cluster, chance
        self.flooder = cluster.enter_context(route(cluster.model, cluster.processes[:1]))
        self.long_replies = run_all(self._long_streams(plain, len(KINDS)))

    def kill(self):
        self._victim().kill()

    def kill_several(self):
        """Three of the four decode workers, and a prefill worker."""
        self.cluster.heal()
        victims = self.chance.sample(self.cluster.ready("decode"), 3)
        victims.append(self.chance.choice(self.cluster.ready("prefill")))
        for process in victims:
            process.signal(signal.SIGKILL)
        for process in victims:
            process.wait()

    def drain(self):
        process = self._victim()
        process.signal(signal.SIGTERM)
        assert process.wait(90) == 0

    def freeze(self):
        self.cluster.freeze(self._victim())

    def pause(self):
        """Too short for the router to notice, so the worker carries on where it was."""
        process = self._victim()
        process.signal(signal.SIGSTOP)
        time.sleep(WORKER_TIMEOUT_S / 3)
        process.signal(signal.SIGCONT)

    def lose_redis(self):
        self.cluster.redis.kill()
        time.sleep(1.5)

    def flood(self):
        """A second router fills one worker's pool with long replies, until it preempts."""
        self.cluster.restart_dead()
        self.flooder.process.wait_for(self.flooder.ready)
        before = self.flooder.total("preemptions")
        # Beside the other traffic, too few of a wave's streams may be running at once.
        for _ in range(FLOOD_WAVES):
            replies = run_all(self._long_streams(self.flooder, FLOOD_STREAMS))
            assert replies == self.long_replies * (FLOOD_STREAMS // len(KINDS))
            if self.flooder.total("preemptions") > before:
                return
        pytest.fail("the flooded worker never preempted")

    def _long_streams(self, client, count):
        prompt = prompt_of(FLOOD_PROMPT, 0)
        return [
            Stream(client, prompt, FLOOD_TOKENS, cache_salt=str(self.chance.random()), **kind)
            for _, kind in zip(range(count), cycle(KINDS.values()))
        ]

    def _victim(self):
        if len(self.cluster.ready("decode")) < 2:
            self.cluster.heal()
        return self.chance.choice(self.cluster.ready("prefill") + self.cluster.ready("decode"))


@pytest.mark.parametrize(
    "drafts",
    [pytest.param(name, marks=[pytest.mark.thorough] * (name != "none")) for name in DRAFTS],
)
def test_no_request_fails_or_changes_under_a_mix_of_faults(cluster, drafts):
    chance, client, began = random.Random(SEED), cluster.client, time.monotonic()
    with nullcontext(client) if drafts == "none" else without_drafts(cluster.model) as plain:
        expected, faults = undisturbed(plain), Faults(cluster, chance, plain)
    kinds = [faults.kill, faults.kill_several, faults.drain, faults.freeze, faults.pause]
    kinds += [faults.lose_redis, faults.flood]
    order = [fault for _ in range(SCALE) for fault in chance.sample(kinds, len(kinds))]
    ended = [0.0, 0.0]
    with Traffic(client, expected, CLIENTS) as traffic:
        for number, fault in enumerate(order, 1):
            traffic.wait_for(REQUESTS * number // (len(order) + 1))
            # A request may meet two faults. One that met three could fairly run out of retries.
            traffic.wait_for_those_before(ended[-2])
            if traffic.problems:
                break
            done, seconds = traffic.count("completed"), time.monotonic() - began
            print(f"{fault.__name__} after {done:,} requests and {seconds:.0f} s")
            fault()
            ended.append(time.monotonic())
            cluster.restart_dead()
        traffic.wait_for(REQUESTS)
    cluster.heal()
    client.assert_clean()

    samples = {
        "lost workers": "lost_workers_total",
        "resumes": 'resumes_total{cause="lost_worker"}',
        "preemptions": 'fleet_preemptions_total{role="decode"}',
        "handoffs": 'handoffs_total{outcome="ok"}',
        "migrations": 'migrations_total{outcome="ok"}',
        "accepted drafts": 'fleet_accepted_tokens_total{role="decode"}',
    }
    counts = {name: int(metric(client, f"baton_{sample}")) for name, sample in samples.items()}
    print(f"{len(order)} faults:", ", ".join(f"{n:,} {name}" for name, n in counts.items()))
    assert counts["resumes"] and counts["handoffs"]
    assert bool(counts["accepted drafts"]) == (drafts != "none")
