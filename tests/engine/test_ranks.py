"""Tensor parallelism inside one engine, under overlapped steps as a GPU runs them."""

import contextlib

import pytest
import torch

from baton.errors import SetupError
from baton.kernels.interface import Mamba2Spec
from baton.loading.source import resolve
from baton.models.bamba import Bamba
from baton.models.qwen3_5 import Qwen35
from baton.models.weights import Weights
from baton.options import ModelOptions
from baton.parallel.rank import Rank
from tests.engine.driver import Driver
from tests.support.reference import assert_matches, random_prompt, score


def load(family, folder, rank):
    source = resolve(ModelOptions(model=str(folder)), weights=True)
    return family(source, Weights(source, torch.device("cpu"), torch.float32, rank))


def test_four_ranks_match_where_pairs_of_them_share_a_kv_head_and_a_mamba_group(bamba_folder):
    driver = Driver(bamba_folder, tensor_parallel_size=4, max_num_batched_tokens=50)
    with contextlib.closing(driver.engine.runner.crew):
        spec = driver.engine.runner.model.layers[0].spec
        assert isinstance(spec, Mamba2Spec) and spec.sharers == 2
        prompts = [random_prompt(length) for length in (1, 70, 130)]
        replies = [driver.submit(prompt, 6) for prompt in prompts]
        scored = driver.submit(random_prompt(60), 1, prompt_logprobs=0)
        driver.finish()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches(bamba_folder, prompt, reply.tokens, reply.logprobs)
    first, *rest = random_prompt(60)
    found = [each.logprob for each in scored.prompt_logprobs]
    assert found == pytest.approx(score(bamba_folder, [first], rest), abs=1e-3)


def test_rows_of_a_projection_stay_aligned_with_one_gate_to_a_rank(qwen_folder):
    layer = load(Qwen35, qwen_folder, Rank(3, 4)).layers[0]
    assert (layer.spec.key_heads, layer.spec.value_heads) == (1, 1)
    assert len(layer.project) == 104  # q and k of 16, v and z of 32, two gates, and padding


def test_a_degree_that_does_not_suit_the_heads_is_refused(bamba_folder):
    with pytest.raises(SetupError, match="size 3 does not suit the model's 8 Mamba heads"):
        load(Bamba, bamba_folder, Rank(0, 3))
