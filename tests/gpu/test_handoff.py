"""Handoffs from GPU memory to GPU memory, through real processes."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.gpu.conftest import QWEN
from tests.gpu.matching import assert_match_in_bf16
from tests.support.draft_heads import build_with_head
from tests.support.faulty import start_faulty
from tests.support.reference import random_prompt, score
from tests.support.servers import route, serve, wait_until

SPLIT = ("--prefill", 1, "--local-prefill-tokens", 0, "--dtype", "bfloat16")


def test_handed_off_sequences_match_while_four_slots_are_reused_at_once(wide_qwen):
    draw = random.Random(0)
    lengths = [1, 2, 40, 3000, *(draw.randrange(3, 300) for _ in range(196))]
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    stops = list(range(300, 2048, 25))  # so that most replies end with a step in flight
    flags = *SPLIT, "--state-slots", 4, "--max-num-batched-tokens", 1024, "--kv-cache-tokens", 65536
    with serve(wide_qwen, *flags) as client, ThreadPoolExecutor(16) as pool:

        def complete(prompt):
            return client.complete(prompt, 40, temperature=1.0, min_tokens=8, stop_token_ids=stops)

        replies = list(pool.map(complete, prompts))
        client.assert_clean()
        assert client.total("prefilled_tokens") == sum(lengths)
    assert all(reply.prefill_id for reply in replies)
    assert len({len(reply.tokens) for reply in replies}) > 10
    assert_match_in_bf16(wide_qwen, prompts, replies)


def test_fp8_pages_and_a_draft_heads_state_are_handed_off(tmp_path):
    folder, prompts = build_with_head(tmp_path, **QWEN), [random_prompt(n) for n in (1, 70, 700)]
    flags = *SPLIT, "--max-num-seqs", 4, "--state-slots", 16, "--kv-cache-tokens", 8192
    flags += "--max-num-batched-tokens", 128, "--quantization", "fp8", "--kv-cache-dtype", "fp8"
    with serve(folder, *flags) as client:
        replies = client.complete_all(prompts, 100)
        assert client.total("accepted_tokens") > 0.15 * client.total("drafted_tokens") > 0
    for prompt, reply in zip(prompts, replies, strict=True):
        exact = score(folder, prompt, reply.tokens, device="cuda")
        assert reply.prefill_id
        assert (torch.tensor(reply.logprobs) - torch.tensor(exact)).abs().mean() < 0.1


def test_streams_migrate_with_steps_in_their_journals_and_resume_from_the_cache(
    wide_qwen, tmp_path
):
    flags = "--dtype", "bfloat16", "--max-num-seqs", 8, "--max-num-batched-tokens", 256
    flags += "--kv-cache-tokens", 16384, "--state-slots", 32
    prompts = [random_prompt(40 + seed, seed) for seed in range(8)]
    with (
        start_faulty("decode", wide_qwen, *flags, folder=tmp_path / "leaving") as leaving,
        start_faulty("decode", wide_qwen, *flags, folder=tmp_path / "staying") as staying,
        route(wide_qwen, [leaving, staying]) as client,
        ThreadPoolExecutor(len(prompts)) as pool,
    ):

        def view(process):
            return next(each for each in client.workers() if each["pid"] == process.pid)

        with leaving.faults.on("slow_steps"), staying.faults.on("slow_steps"):
            running = []
            for prompt in prompts:  # one by one, so that their journals differ in length
                running.append(pool.submit(client.complete, prompt, 150, temperature=1.0))
                wait_until(
                    lambda: (
                        client.total("prefilled_tokens") == sum(map(len, prompts[: len(running)]))
                    )
                )
            before = view(staying)
            assert view(leaving)["running"] > 1
            leaving.signal(signal.SIGTERM)
            wait_until(lambda: view(staying)["running"] == len(prompts))
        replies = [each.result() for each in running]
        assert view(staying)["prefilled_tokens"] == before["prefilled_tokens"]
        turns = [[*reply.prompt, *reply.tokens, 7] for reply in replies]
        later = client.complete_all(turns, 20, temperature=1.0)
    assert [reply.cached_tokens for reply in later] == [len(turn) - 2 for turn in turns]
    assert_match_in_bf16(wide_qwen, prompts, replies)
    assert_match_in_bf16(wide_qwen, turns, later)
