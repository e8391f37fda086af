"""One fault at a time, each with what is promised for it.

Steps are slowed until the fault has struck, so that short streams are still running then.
"""

import json
import signal
from collections import Counter
from itertools import cycle, pairwise

import pytest

from tests.chaos.cluster import WORKER_TIMEOUT_S, metric
from tests.chaos.streams import KINDS, NUMBERS, Stream, begin, prompt_of, run_all
from tests.support.servers import wait_until

REPLY_TOKENS, ITEMS = 128, 32
SHORTER = {"structured_outputs": {"json": NUMBERS | {"minItems": ITEMS, "maxItems": ITEMS}}}


def streams_of(client, count):
    kinds = zip(range(count), cycle((KINDS | {"schema": KINDS["schema"] | SHORTER}).values()))
    return [Stream(client, prompt_of(70, seed), REPLY_TOKENS, **kind) for seed, kind in kinds]


@pytest.fixture(scope="module")
def undisturbed(shared_cluster):
    shared_cluster.heal()
    return run_all(streams_of(shared_cluster.client, 32))


def busiest(streams):
    return Counter(stream.headers["x-baton-decode"] for stream in streams).most_common(1)[0]


def results(streams):
    return [stream.result() for stream in streams]


def test_a_drain_moves_16_streams_with_no_token_changed_and_none_recomputed(cluster, undisturbed):
    client = cluster.client
    migrations = 'baton_migrations_total{outcome="ok"}'
    before = metric(client, migrations)
    with cluster.faults.on("slow_steps"):
        streams = begin(streams_of(client, 32))
        worker, count = busiest(streams)
        process = cluster.process_of(worker)
        prefilled = {w["id"]: w["prefilled_tokens"] for w in client.workers() if w["id"] != worker}
        assert client.http.post(f"/admin/workers/{worker}/drain").status_code == 200
        assert process.wait() == 0
    assert results(streams) == undisturbed
    assert metric(client, migrations) - before == count >= 16
    assert {w["id"]: w["prefilled_tokens"] for w in client.workers()} == prefilled
    assert len(json.loads(streams[2].text)) == ITEMS


def test_streams_outlive_a_frozen_worker_which_is_clean_once_it_thaws(cluster, undisturbed):
    with cluster.faults.on("slow_steps"):
        streams = begin(streams_of(cluster.client, 6))
        worker, _ = busiest(streams)
        cluster.process_of(worker).signal(signal.SIGSTOP)
    assert results(streams) == undisturbed[:6]
    pauses = [later - earlier for each in streams for earlier, later in pairwise(each.times)]
    assert max(pauses) >= WORKER_TIMEOUT_S - 1
    cluster.heal()
    assert worker in [each["id"] for each in cluster.client.workers()]


def test_streams_outlive_redis_both_prefill_workers_and_a_decode_worker(cluster, undisturbed):
    client = cluster.client
    resumes = 'baton_resumes_total{cause="lost_worker"}'
    before = metric(client, resumes)
    with cluster.faults.on("slow_steps"):
        streams = begin(streams_of(client, 6))
        worker, count = busiest(streams)
        for process in (cluster.redis, *cluster.processes[:2], cluster.process_of(worker)):
            process.kill()
    assert results(streams) == undisturbed[:6]
    assert metric(client, resumes) - before == count
    assert client.complete(prompt_of(2000, 1)).prefill_id is None
    wait_until(lambda: metric(client, "baton_redis_up") == 0)


def test_a_new_router_knows_the_caches_and_its_death_frees_its_sequences(cluster):
    prompt = prompt_of(1500, 2)
    cluster.client.complete(prompt)
    with cluster.router() as other:
        wait_until(lambda: cluster.is_whole(other))
        checkpoints = "baton_fleet_checkpoints"
        wait_until(lambda: metric(other, checkpoints) == metric(cluster.client, checkpoints) > 0)
        assert other.complete([*prompt, 301, 302]).cached_tokens >= len(prompt) - 8

        streams = begin([Stream(other, prompt_of(9, seed), 8000) for seed in range(2)])
        wait_until(lambda: cluster.client.total("running") == 2)
        other.process.kill()
        cluster.client.assert_clean(timeout=5)
        wait_until(lambda: all(stream.error for stream in streams))


def test_a_router_finishes_its_streams_on_sigterm(cluster, undisturbed):
    with cluster.router() as other:
        with cluster.faults.on("slow_steps"):
            streams = begin(streams_of(other, 3))
            other.process.signal(signal.SIGTERM)
            wait_until(lambda: not other.ready())
            assert not streams[0].finish
        assert results(streams) == undisturbed[:3]
        assert other.process.wait() == 0
