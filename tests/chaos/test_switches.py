"""Workers trade roles again and again under load, behind two routers."""

import contextlib
import random
import time
from statistics import median

import pytest

from tests.chaos.traffic import SCALE, SEED, Traffic, undisturbed
from tests.support.servers import route, start_worker

pytestmark = pytest.mark.thorough

SWITCHES = 12 * SCALE


def counted(client, name):
    lines = client.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def test_no_reply_changes_and_no_memory_leaks(qwen_folder):
    kinds = [("prefill", 1), ("decode", 1), ("decode", 2)]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker(role, qwen_folder, "--tensor-parallel-size", ranks))
            for role, ranks in kinds
        ]
        routers = [
            stack.enter_context(route(qwen_folder, workers, "--local-prefill-tokens", 0))
            for _ in range(2)
        ]
        ordering, expected = routers[0], undisturbed(routers[0])
        pids = {worker["id"]: worker["pid"] for worker in ordering.workers()}
        chance, seconds = random.Random(SEED), []
        with Traffic(routers[0], expected, 4) as traffic, Traffic(routers[1], expected, 4):
            for _ in range(SWITCHES):
                traffic.wait_for(traffic.count("completed") + 4)
                decoders = ordering.workers("decode")
                spare = ordering.workers("prefill") + (decoders if len(decoders) > 1 else [])
                worker = chance.choice(spare)
                role = "prefill" if worker["role"] == "decode" else "decode"
                began, path = time.monotonic(), f"/admin/workers/{worker['id']}/switch"
                assert ordering.http.post(path, json={"role": role}).json()["role"] == role
                seconds.append(time.monotonic() - began)

        moved = sum(counted(each, 'baton_migrations_total{outcome="ok"}') for each in routers)
        print(f"{moved:.0f} streams moved; a switch took {median(seconds):.2f} s in the median")
        print(f"and at most {max(seconds):.2f} s")
        assert moved
        for router in routers:
            router.assert_clean()
            assert {worker["id"]: worker["pid"] for worker in router.workers()} == pids
            assert counted(router, "baton_lost_workers_total") == 0
