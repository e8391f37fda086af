"""State stays exact under overlapped steps, as a GPU runs them, whatever memory held before."""

import pytest
import torch

from tests.engine.driver import Driver
from tests.support.checkpoints import EACH_FAMILY, FAMILIES
from tests.support.reference import assert_matches, greedy, random_prompt


@pytest.fixture(params=EACH_FAMILY)
def folder(request):
    return request.getfixturevalue(f"{request.param}_folder")


def assert_all_match(folder, prompts, replies):
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.error is None
        assert_matches(folder, prompt, reply.tokens, reply.logprobs)


def variant(family, *more, always=False):
    """The other families keep what one of these does, and have most of their variants thorough."""
    quick = (always and family != "deepseek_v4") or family in ("qwen", "llama", "bamba", "granite")
    return pytest.param(family, *more, marks=[pytest.mark.thorough] * (not quick))


@pytest.mark.parametrize(
    ("folder", "budget"),
    [variant(each, budget, always=budget == 17) for each in FAMILIES for budget in (1, 17, 100)],
    indirect=["folder"],
)
def test_chunked_prompts_match_on_memory_full_of_nan(folder, budget):
    driver = Driver(folder, max_num_batched_tokens=budget)
    driver.poison()
    lengths = (1, 2, 63, 65) if budget == 1 else (1, 63, 65, 257, 700)
    prompts = [random_prompt(length, length) for length in lengths]
    replies = [driver.submit(prompt, 10) for prompt in prompts]
    driver.finish()
    assert_all_match(folder, prompts, replies)


def test_streams_that_stop_with_a_step_in_flight_get_only_their_own_tokens(qwen_folder):
    driver = Driver(qwen_folder)
    prompts = [random_prompt(20 + n, n) for n in range(7)]
    wanted = [greedy(qwen_folder, prompt, 2 + 3 * n) for n, prompt in enumerate(prompts)]
    wanted = [tokens[: tokens.index(tokens[-1]) + 1] for tokens in wanted]
    replies = [
        driver.submit(prompt, 50, stop_tokens=(tokens[-1],))
        for prompt, tokens in zip(prompts, wanted, strict=True)
    ]
    driver.finish()
    assert [reply.tokens for reply in replies] == wanted
    assert {reply.finish for reply in replies} == {"stop"}


@pytest.mark.parametrize("folder", [variant(each) for each in FAMILIES], indirect=True)
def test_preempted_streams_match(folder):
    driver = Driver(folder, kv_cache_tokens=9 * 64)
    prompts = [random_prompt(60, seed) for seed in range(8)]
    replies = [driver.submit(prompt, 100) for prompt in prompts]
    driver.finish()
    assert driver.scheduler.preemptions
    assert [len(reply.tokens) for reply in replies] == [100] * 8
    assert_all_match(folder, prompts, replies)


def test_checkpoints_inside_one_chunk_resume_exactly(qwen_folder):
    driver = Driver(qwen_folder)
    prompt, hints = random_prompt(200, 0), (9, 70, 128, 150)
    driver.generate(prompt, 2, hints=hints)
    for hint in (*hints, 192):
        driver.poison()
        branch = prompt[:hint] + random_prompt(3, hint + 1)
        reply = driver.generate(branch, 4)
        assert reply.cached == hint
        assert_all_match(qwen_folder, [branch], [reply])


def test_a_segment_shorter_than_the_convolution_keeps_the_older_window(qwen_folder):
    driver = Driver(qwen_folder, max_num_batched_tokens=39)
    prompt = random_prompt(60, 0)
    driver.generate(prompt, 1, hints=(40,))
    branch = prompt[:40] + random_prompt(1, 1)
    reply = driver.generate(branch, 4)
    assert reply.cached == 40
    assert_all_match(qwen_folder, [branch], [reply])


def test_the_end_of_a_stopped_reply_is_a_checkpoint_that_includes_its_stop_token(qwen_folder):
    driver = Driver(qwen_folder)
    prompt = random_prompt(50, 0)
    last = greedy(qwen_folder, prompt, 12)[-1]
    first = driver.generate(prompt, 50, stop_tokens=(last,))
    history = prompt + first.tokens + random_prompt(9, 1)
    second = driver.generate(history, 4)
    assert second.cached == len(prompt) + len(first.tokens)
    assert_all_match(qwen_folder, [history], [second])


def test_prompts_that_arrive_together_compute_their_shared_prefix_once(folder):
    driver = Driver(folder, max_num_batched_tokens=128)
    prompts = [random_prompt(300, 0) + random_prompt(20, seed) for seed in range(1, 6)]
    replies = [driver.submit(prompt, 3) for prompt in prompts]
    driver.finish()
    assert driver.scheduler.prefilled_tokens == 300 + 5 * 20
    assert_all_match(folder, prompts, replies)


def test_a_single_slot_still_resumes_from_its_checkpoint(qwen_folder):
    driver = Driver(qwen_folder, state_slots=1)
    prompt = random_prompt(70, 0)
    history = prompt + driver.generate(prompt, 5).tokens + [7]
    reply = driver.generate(history, 4)
    assert reply.cached == 74
    assert_all_match(qwen_folder, [history], [reply])


def test_nan_logits_fail_their_own_request_and_are_never_cached(qwen_text_folder):
    driver = Driver(qwen_text_folder)
    good, bad = random_prompt(40, 0), [5, *random_prompt(40, 1)]
    driver.engine.runner.model.embedding.table[5] = torch.nan
    replies = [driver.submit(prompt, 4) for prompt in (bad, good)]
    driver.finish()
    assert "not finite" in replies[0].error
    assert replies[0].tokens == []
    assert_all_match(qwen_text_folder, [good], replies[1:])
    assert driver.generate(bad, 4).cached == 0
