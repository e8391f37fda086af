"""Whole bf16 models on the CUDA path, against `transformers`."""

import pytest
import torch

from tests.engine.driver import Driver
from tests.gpu.matching import assert_match_in_bf16
from tests.support.reference import random_prompt

ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_num_seqs": 40, "state_slots": 64}


@pytest.fixture(scope="module")
def qwen(wide_qwen):
    return Driver(wide_qwen, kv_cache_tokens=32768, **ON_GPU)


@pytest.fixture
def no_compiling(monkeypatch):
    import triton

    def refuse(*, repr, **_):
        raise AssertionError(f"compiled after the warm-up: {repr}")

    return lambda: monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", refuse)


@pytest.mark.parametrize("family", ["wide_qwen", "wide_llama"])
def test_prompts_of_every_size_match_and_nothing_compiles(request, family, no_compiling):
    folder = request.getfixturevalue(family)
    driver = Driver(folder, kv_cache_tokens=32768, max_num_batched_tokens=3000, **ON_GPU)
    driver.poison()
    no_compiling()
    prompts, replies = [], []
    for lengths in ((1, 2, 40), (63,), (5000,), (65, 257, 700, 9, 9, 9), (1024,)):
        prompts += [random_prompt(length, len(prompts) + n) for n, length in enumerate(lengths)]
        replies += [
            driver.submit(prompt, 40, temperature=0.8, top_k=50, top_p=0.9, presence_penalty=0.5)
            for prompt in prompts[len(replies) :]
        ]
        for _ in range(4):
            driver.step()
    driver.finish()
    assert driver.engine.runner.graphs.replays > 100
    assert_match_in_bf16(folder, prompts, replies)


def test_a_stream_matches_while_the_batch_grows_and_other_slots_stay_untouched(wide_qwen, qwen):
    qwen.poison()
    prompts = [random_prompt(30 + seed, seed) for seed in range(9)]
    replies = []
    for rows in (1, 3, 5, 7, 9):
        replies += [qwen.submit(prompt, 60) for prompt in prompts[len(replies) : rows]]
        for _ in range(7):
            qwen.step()
    qwen.finish()
    slots = qwen.scheduler.memory.slots
    free = slots.take(slots.free)
    assert free and (qwen.pools.slots[free] == 0xFF).all()
    slots.release(free)
    assert_match_in_bf16(wide_qwen, prompts, replies)


def test_checkpoints_in_prompts_and_at_the_ends_of_replies_resume(wide_qwen, qwen):
    prompt, hints = random_prompt(900, 0), (9, 70, 128, 555)
    qwen.generate(prompt, 2, hints=hints)
    prompts = [prompt[:hint] + random_prompt(3, hint) for hint in (*hints, 892)]
    cached = [*hints, 892]
    for length in (3, 17, 22):  # which leave 2, all and 5 steps in the journal
        start = random_prompt(100, length)
        prompts.append(start + qwen.generate(start, length).tokens + [7])
        cached.append(99 + length)
    qwen.poison()
    replies = [qwen.generate(prompt, 20) for prompt in prompts]
    assert [reply.cached for reply in replies] == cached
    assert_match_in_bf16(wide_qwen, prompts, replies)


def test_4000_decode_steps_do_not_drift_from_one_fp32_pass(wide_qwen, qwen):
    prompt = random_prompt(50, 0)
    reply = qwen.generate(prompt, 4000, temperature=1.0)
    errors = assert_match_in_bf16(wide_qwen, [prompt], [reply])
    assert errors[-1000:].mean() < 1.25 * errors[:1000].mean()


def test_graphs_captured_on_nothing_replay_at_64k_tokens(long_qwen):
    driver = Driver(long_qwen, kv_cache_tokens=1 << 17, **ON_GPU)
    prompt = random_prompt(1 << 16, 0)
    driver.generate(prompt, 1)
    before = driver.engine.runner.graphs.replays
    reply = driver.generate(prompt, 50, temperature=1.0)
    assert driver.engine.runner.graphs.replays - before == 3 * 50  # forward, head and sampler
    assert_match_in_bf16(long_qwen, [prompt], [reply])


def test_a_grammar_holds_and_prompt_logprobs_agree_with_decoding(qwen):
    prompt = random_prompt(200, 5)
    first = qwen.generate(prompt, 30, temperature=1.0)
    scored = qwen.generate(prompt + first.tokens, 1, prompt_logprobs=1).prompt_logprobs
    again = torch.tensor([each.logprob for each in scored[-30:]])
    assert (again - torch.tensor(first.logprobs)).abs().mean() < 0.1
    forced = qwen.generate(prompt, 3, temperature=1.0, grammar="start: <[700]> <[701]> <[702]>")
    assert forced.tokens == [700, 701, 702]
