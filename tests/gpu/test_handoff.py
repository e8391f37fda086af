"""Handoffs from GPU memory to GPU memory, through real processes."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.gpu.matching import assert_match_in_bf16
from tests.support.reference import random_prompt
from tests.support.servers import serve

SPLIT = ("--prefill", 1, "--local-prefill-tokens", 0, "--dtype", "bfloat16")


def test_handed_off_sequences_match_while_four_slots_are_reused_at_once(wide_qwen):
    draw = random.Random(0)
    lengths = [1, 2, 40, 3000, *(draw.randrange(3, 300) for _ in range(196))]
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    stops = list(range(300, 2048, 25))  # so that most replies end with a step in flight
    flags = *SPLIT, "--state-slots", 4, "--max-num-batched-tokens", 1024
    with serve(wide_qwen, *flags) as client, ThreadPoolExecutor(16) as pool:

        def complete(prompt):
            return client.complete(prompt, 40, temperature=1.0, min_tokens=8, stop_token_ids=stops)

        replies = list(pool.map(complete, prompts))
        client.assert_clean()
        assert client.total("prefilled_tokens") == sum(lengths)
    assert all(reply.prefill_id for reply in replies)
    assert len({len(reply.tokens) for reply in replies}) > 10
    assert_match_in_bf16(wide_qwen, prompts, replies)
