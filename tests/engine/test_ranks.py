"""Tensor parallelism inside one engine, under overlapped steps as a GPU runs them."""

import contextlib

import pytest

from tests.engine.driver import Driver
from tests.support.checkpoints import FAMILIES
from tests.support.reference import assert_matches, random_prompt, score


def assert_ranks_match(folder, **options):
    driver = Driver(folder, max_num_batched_tokens=50, **options)
    with contextlib.closing(driver.group):
        prompts = [random_prompt(length) for length in (1, 70, 130)]
        replies = [driver.submit(prompt, 20) for prompt in prompts]
        scored = driver.submit(random_prompt(60), 1, prompt_logprobs=0)
        driver.finish()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches(folder, prompt, reply.tokens, reply.logprobs)
    first, *rest = random_prompt(60)
    found = [each.logprob for each in scored.prompt_logprobs]
    assert found == pytest.approx(score(folder, [first], rest), abs=1e-3)
    return driver.engine.runner.model


def test_ranks_match_where_the_first_has_no_heads_and_others_divide_a_group(bamba_folder):
    model = assert_ranks_match(bamba_folder, tensor_parallel_size=4, rank_shares="0.1,2,1,1")
    assert all(layer.idle for layer in model.body.layers) and model.body.layers[0].divides_a_group


# Three equal ranks divide a group of heads. Of 1,9,3 the first has none, and has the bias of none.
@pytest.mark.thorough
@pytest.mark.parametrize("shares", ["1,1,1", "1,9,3"])
@pytest.mark.parametrize("family", FAMILIES)
def test_unequal_ranks_match(family, shares, request):
    folder = request.getfixturevalue(f"{family}_folder")
    assert_ranks_match(folder, tensor_parallel_size=3, rank_shares=shares)
