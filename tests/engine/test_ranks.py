"""Tensor parallelism inside one engine, under overlapped steps as a GPU runs them."""

import contextlib

import pytest

from tests.engine.driver import Driver
from tests.support.reference import assert_matches, random_prompt, score


def test_four_ranks_match_where_pairs_of_them_share_a_kv_head_and_a_mamba_group(bamba_folder):
    driver = Driver(bamba_folder, tensor_parallel_size=4, max_num_batched_tokens=50)
    with contextlib.closing(driver.group):
        assert driver.engine.runner.model.body.layers[0].sharers == 2
        prompts = [random_prompt(length) for length in (1, 70, 130)]
        replies = [driver.submit(prompt, 6) for prompt in prompts]
        scored = driver.submit(random_prompt(60), 1, prompt_logprobs=0)
        driver.finish()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches(bamba_folder, prompt, reply.tokens, reply.logprobs)
    first, *rest = random_prompt(60)
    found = [each.logprob for each in scored.prompt_logprobs]
    assert found == pytest.approx(score(bamba_folder, [first], rest), abs=1e-3)
