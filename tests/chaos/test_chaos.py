"""Seeded faults under load. CHAOS_SEED picks another order of them."""

import asyncio
import os
import random
import signal
import threading
import time
import uuid
from collections import Counter
from itertools import cycle, permutations

import psutil
import pytest

from baton.protocol.connection import dial
from baton.protocol.messages import (
    VERSION,
    Generate,
    Hello,
    Job,
    Peer,
    Ping,
    Push,
    Sampling,
    Update,
)
from baton.protocol.tokens import pack
from tests.chaos.cluster import ROLES, WORKER_TIMEOUT_S, metric
from tests.chaos.streams import KINDS, Stream, prompt_of, run_all
from tests.support.servers import wait_until

SCALE = int(os.environ.get("CHAOS_SCALE", "1"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
CLIENTS = 8
# A short warm-up does not meet the largest step, whose scratch memory the allocator keeps.
MEMORY_SLACK = 1.05 if SCALE >= 10 else 1.15
ONE_TOKEN = Sampling(max_tokens=1)
TENANTS = 40  # more prompts than the caches hold, so that they evict and handoffs carry pages


def make_requests():
    """Short and long prompts, some with a prefix in common, under every kind of sampling."""
    shapes = zip(range(24), cycle((0, 300)), cycle((1, 40, 130, 500, 900)), cycle(KINDS.values()))
    return [
        (prompt_of(shared, 1000) + prompt_of(own, 1001 + seed), 8 + 3 * seed, kind)
        for seed, shared, own, kind in shapes
    ]


@pytest.fixture(scope="module")
def expected(shared_cluster):
    shared_cluster.heal()
    requests = make_requests()
    streams = [Stream(shared_cluster.client, *request[:2], **request[2]) for request in requests]
    return list(zip(requests, run_all(streams, CLIENTS), strict=True))


class Traffic:
    """Clients that check each reply against the undisturbed one. One in eight leaves early."""

    def __init__(self, client, expected):
        self.client, self.expected = client, expected
        self.outcomes, self.problems = [], []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=(i,)) for i in range(CLIENTS)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        print("requests:", dict(Counter(self.outcomes)))
        assert not self.problems

    def wait_for(self, requests):
        """Until this many have completed."""
        enough = lambda: self.problems or self.outcomes.count("completed") >= requests  # noqa: E731
        wait_until(enough, 120 * SCALE, "the requests to complete")

    def _ask(self, number):
        chance = random.Random(f"{SEED} {number}")
        while not self._stop.is_set() and not self.problems:
            (prompt, length, kind), tokens = chance.choice(self.expected)
            leave_after = chance.randrange(1, len(tokens)) if chance.random() < 1 / 8 else None
            salt = str(chance.randrange(TENANTS))
            stream = Stream(self.client, prompt, length, leave_after, cache_salt=salt, **kind)
            stream.run()
            wanted = tokens[: len(stream.tokens)] if leave_after else tokens
            if stream.error or stream.tokens != wanted:
                self.problems.append((stream.headers, stream.error, stream.tokens, wanted))
            self.outcomes.append("cancelled" if leave_after else "completed")


def freeze(cluster, process):
    process.signal(signal.SIGSTOP)
    wait_until(lambda: process.pid not in [worker["pid"] for worker in cluster.client.workers()])
    time.sleep(1)
    process.signal(signal.SIGCONT)


def pause(_, process):
    """Too short for the router to notice, so the worker carries on where it was."""
    process.signal(signal.SIGSTOP)
    time.sleep(WORKER_TIMEOUT_S / 3)
    process.signal(signal.SIGCONT)


def kill(_, process):
    process.kill()


def drain(_, process):
    process.signal(signal.SIGTERM)
    assert process.wait(90) == 0


def lose_redis(cluster, _):
    cluster.redis.kill()
    time.sleep(1.5)


async def connect_every_pair(addresses):
    """Workers connect at their first transfer, so have each push a prefix to every other."""
    hello = Hello(VERSION, "", "soak", "router")
    links = [await dial(address, hello) for address in addresses]
    tokens, salt = pack(prompt_of(200, 0)), uuid.uuid4().hex

    async def command(connection, message, answers):
        connection.send(message)
        while not (answer := answers(await connection.receive(Update))):
            connection.send(Ping())
        return answer[0]

    job = Job(request=salt, attempt=0, tokens=tokens, prompt_len=200, sampling=ONE_TOKEN, salt=salt)
    await command(links[0][0], Generate(job), lambda update: update.outputs)
    for (connection, _), (_, peer) in permutations(links, 2):
        push = Push(0, tokens, salt, Peer(peer.id, peer.address))
        assert (await command(connection, push, lambda update: update.notices)).ok
    for connection, _ in links:
        await connection.close()


def footprint(cluster):
    """By process: resident MiB and open descriptors, once everything is idle."""
    cluster.heal()
    cluster.client.assert_clean()
    asyncio.run(connect_every_pair([process.address for process in reversed(cluster.processes)]))
    time.sleep(1)
    sizes = {}
    for process in (psutil.Process(p.pid) for p in [cluster.client.process, *cluster.processes]):
        # The test's own client keeps as many connections open as it has needed at once.
        own = sum(f":{c.laddr.port}" in cluster.client.url for c in process.net_connections())
        memory = process.memory_info()  # less mapped files, which the kernel drops as it likes
        sizes[process.pid] = ((memory.rss - memory.shared) >> 20, process.num_fds() - own)
    return sizes


@pytest.mark.thorough
def test_no_process_grows_during_a_soak_with_freezes(cluster, expected):
    # The warm-up touches the pools, whose memory is not resident until then.
    with Traffic(cluster.client, expected) as traffic:
        traffic.wait_for(40 * SCALE)
    warm = footprint(cluster)
    victims = cycle(cluster.processes[index] for index in (2, 0, 3, 1))
    with Traffic(cluster.client, expected) as traffic:
        for number in range(1, 2 * SCALE + 1):
            traffic.wait_for(40 * number - 20)
            freeze(cluster, next(victims))
            cluster.heal()
    end = footprint(cluster)
    print("(MiB, descriptors) after warm-up:", warm, "and at the end:", end)
    assert end.keys() == warm.keys()
    for pid, (memory, descriptors) in end.items():
        assert memory <= warm[pid][0] * MEMORY_SLACK
        assert descriptors <= warm[pid][1]


def test_no_request_fails_or_changes_under_a_mix_of_faults(cluster, expected):
    chance = random.Random(SEED)
    faults = [kill, drain, freeze, pause, lose_redis]
    with Traffic(cluster.client, expected) as traffic:
        for _ in range(SCALE):
            for fault in chance.sample(faults, len(faults)):
                if traffic.problems:
                    break
                time.sleep(chance.uniform(0.2, 1))
                # Restarts overlap with the next faults, but one decode worker is always left.
                ready = {w["pid"] for w in cluster.client.workers() if w["state"] == "ready"}
                up = [index for index, each in enumerate(cluster.processes) if each.pid in ready]
                spare = [i for i in up if ROLES[i] == "prefill" or {2, 3} <= set(up)]
                if not spare:
                    cluster.heal()
                index = chance.choice(spare or range(len(ROLES)))
                print(f"{fault.__name__}: {ROLES[index]} worker {index}")
                fault(cluster, cluster.processes[index])
                cluster.restart_dead()
            cluster.heal()
        traffic.wait_for(110 * SCALE)
    for name in ('resumes_total{cause="lost_worker"}', 'migrations_total{outcome="ok"}'):
        print(name, metric(cluster.client, f"baton_{name}"))
