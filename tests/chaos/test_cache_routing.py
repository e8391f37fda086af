"""Placement with default flags, from the rates and the caches of real workers."""

from tests.chaos.streams import Stream, begin_on, prompt_of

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
    client = cluster.client
    decoders = [worker["id"] for worker in client.workers("decode")]
    streams = begin_on(decoders, 3, lambda seed: Stream(client, prompt_of(9, 400 + seed), 8000))
    try:
        assert client.complete(prompt_of(8192, 400), 2).prefill_id, client.workers()
    finally:  # or they would fail the next tests on this cluster
        for stream in streams:
            stream.leave_after = 0
    for stream in streams:
        stream.result()
