"""Placement with default flags, from the rates and the caches of real workers."""

from tests.chaos.cluster import WORKERS
from tests.chaos.streams import Stream, begin, prompt_of
from tests.support.servers import route

FRESH = 200


def computed(replies):
    return sum(len(reply.prompt) - reply.cached_tokens for reply in replies)


def test_chat_turns_compute_little_more_than_what_is_new(cluster):
    prompt, turns = prompt_of(1500, 100), []
    cluster.client.complete(prompt, 16)
    for turn in range(6):
        prompt = prompt[:-4] + prompt_of(FRESH, 101 + turn)
        turns.append(cluster.client.complete(prompt, 16))
    assert computed(turns) <= 1.10 * FRESH * len(turns)


def test_a_shared_system_prompt_is_computed_twice_at_most(cluster):
    system = prompt_of(1000, 200)
    replies = [cluster.client.complete(system + prompt_of(FRESH, 201 + i), 16) for i in range(8)]
    assert computed(replies[2:]) <= 1.02 * FRESH * 6


def test_a_popular_prefix_reaches_both_decode_workers_without_being_computed_again(cluster):
    client, system = cluster.client, prompt_of(3000, 300)
    for seed in (301, 302):
        client.complete(system + prompt_of(20, seed))
    replies = client.complete_all([system + prompt_of(50, 303 + i) for i in range(24)], 64)
    assert len({reply.decode_id for reply in replies}) == 2
    assert min(reply.cached_tokens for reply in replies) >= len(system)


def test_a_long_prompt_is_handed_off_while_streams_run(cluster):
    # On a busy machine, two ranks spend so long waiting for each other that tokens look free.
    workers = [
        process
        for process, flags in zip(cluster.processes, WORKERS, strict=True)
        if "--tensor-parallel-size" not in flags
    ]
    # And prefill workers that have had only tiny jobs take themselves and their links for slow.
    with route(cluster.model, workers, "--local-prefill-tokens", 0) as splitting:
        for seed in range(390, 396):
            assert splitting.complete(prompt_of(1536, seed), 2).prefill_id
    with route(cluster.model, workers) as client:
        streams = begin([Stream(client, prompt_of(9, 400 + i), 8000) for i in range(4)])
        before = str(client.workers())
        assert client.complete(prompt_of(8192, 400), 2).prefill_id, before
        for stream in streams:
            stream.leave_after = 0
            stream.result()
