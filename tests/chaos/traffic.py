"""Clients that keep a fleet busy, and check each reply against the undisturbed one."""

import os
import random
import threading
import time
from collections import Counter
from itertools import cycle

from tests.chaos.streams import KINDS, Stream, prompt_of, run_all
from tests.support.servers import Client, wait_until

SCALE = int(os.environ.get("CHAOS_SCALE", "1"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
TENANTS = 40  # more prompts than the caches hold, so that they evict and handoffs carry pages
STUCK_S = 120


def undisturbed(client):
    """Requests with their replies: every kind of sampling, and prompts of 1 to 12 pages.

    Most are short, since a fault strikes as many requests whatever their length.
    """
    prompts = [(0, 1), (130, 40), (0, 20), (130, 1), (0, 70), (0, 9), (130, 130), (0, 60)] * 3
    prompts[-1] = (130, 600)
    lengths = cycle((2, 5, 8, 12, 16, 24, 40))
    shapes = zip(prompts, lengths, cycle(KINDS.values()))
    requests = [
        (prompt_of(shared, 1000) + prompt_of(own, 1001 + seed), length, kind)
        for seed, ((shared, own), length, kind) in enumerate(shapes)
    ]
    streams = [Stream(client, prompt, length, **kind) for prompt, length, kind in requests]
    return list(zip(requests, run_all(streams, 4), strict=True))


class Traffic:
    """One client in eight leaves early."""

    def __init__(self, client, expected, clients):
        self.client, self.expected = client, expected
        self.problems = []
        self._outcomes = [Counter() for _ in range(clients)]
        self._asked_at = [0.0] * clients
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(i,)) for i in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        outcomes = ("completed", "cancelled", "failed", "changed")
        print("requests:", ", ".join(f"{self.count(each):,} {each}" for each in outcomes))
        assert not self.problems

    def count(self, outcome):
        return sum(outcomes[outcome] for outcomes in self._outcomes)

    def wait_for(self, requests):
        """Until this many have completed."""
        while (done := self.count("completed")) < requests and not self.problems:
            self._until(lambda: self.count("completed") > done)

    def wait_for_those_before(self, moment):
        """Until every request that began before the moment has ended."""
        self._until(lambda: min(self._asked_at) > moment)

    def _until(self, condition):
        wait_until(lambda: self.problems or condition(), STUCK_S, self.client.workers)

    def _run(self, number):
        # A client each: a shared pool looks at all of its connections on every request.
        client = Client(self.client.url)
        with client.http:
            self._ask(client, number)

    def _ask(self, client, number):
        chance = random.Random(f"{SEED} {number}")
        while not self._stop.is_set() and not self.problems:
            (prompt, length, kind), tokens = chance.choice(self.expected)
            leave_after = chance.randrange(1, len(tokens)) if chance.random() < 1 / 8 else None
            salt = str(chance.randrange(TENANTS))
            stream = Stream(client, prompt, length, leave_after, cache_salt=salt, **kind)
            self._asked_at[number] = time.monotonic()
            stream.run()
            wanted = tokens[: len(stream.tokens)] if leave_after else tokens
            if stream.error or stream.tokens != wanted:
                self.problems.append((stream.headers, stream.error, stream.tokens, wanted))
                outcome = "failed" if stream.error else "changed"
            else:
                outcome = "cancelled" if leave_after else "completed"
            self._outcomes[number][outcome] += 1
