"""Tensor parallelism inside one engine, under overlapped steps as a GPU runs them."""

import contextlib

import pytest
import torch

from baton.parallel.rank import Rank
from baton.worker.ranks.messages import HoldAdapter
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.loading.test_formats import model_of
from tests.support.adapters import adapter_for
from tests.support.checkpoints import FAMILIES, QWEN_EXPERTS, build_qwen
from tests.support.quantized import FP8, copy_with, tensors_of
from tests.support.reference import assert_matches, logprobs_in, random_prompt, score
from tests.support.shares import ranks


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
    model = assert_ranks_match(bamba_folder, **ranks("0.1,2,1,1"))
    assert all(layer.idle for layer in model.body.layers) and model.body.layers[0].divides_a_group


# Three equal ranks divide a group of heads. With 1,9,3 the first has no head of most layers.
@pytest.mark.thorough
@pytest.mark.parametrize("shares", ["1,1,1", "1,9,3"])
@pytest.mark.parametrize("family", FAMILIES)
def test_unequal_ranks_match(family, shares, request):
    folder = request.getfixturevalue(f"{family}_folder")
    assert_ranks_match(folder, **ranks(shares))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_unequal_ranks_cut_between_blocks_and_answer_as_the_dequantized_weights(kind, tmp_path):
    wide = {"moe_intermediate_size": 320, "shared_expert_intermediate_size": 640}
    wide |= {"linear_num_key_heads": 1, "linear_num_value_heads": 12, "num_hidden_layers": 2}
    driver = Driver(build_qwen(tmp_path, **QWEN_EXPERTS | wide), quantization=kind, **ranks("2,1"))
    with contextlib.closing(driver.group):
        reply = driver.generate(prompt := random_prompt(70), 6)
    delta_net, experts, *_ = driver.engine.runner.model.body.layers
    assert delta_net.output.matrix.inputs == experts.spec.stacks[0].down.inputs == 256
    dequantized = Reference(driver.source, torch.device("cpu")).load(torch.float32)
    expected = logprobs_in(dequantized, prompt, reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["kimi", "nemotron_latent", "deepseek_v32"])
def test_quantized_weights_fp8_pages_and_lookup_answer_as_on_one_rank(family, request):
    folder, prompt = request.getfixturevalue(f"{family}_folder"), random_prompt(30) * 3
    options = {"quantization": "int4", "kv_cache_dtype": "fp8"}
    options |= {"speculative_config": {"method": "ngram"}}
    alone, driver = Driver(folder, **options), Driver(folder, **options, **ranks("1,9,3"))
    with contextlib.closing(driver.group):
        found, expected = (each.generate(prompt, 12) for each in (driver, alone))
    assert found.tokens == expected.tokens
    assert found.logprobs == pytest.approx(expected.logprobs, abs=0.02)  # FP8 may round otherwise


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen-fp8-dense", "awq"])
def test_a_published_format_matches_where_a_rank_has_none_of_it(published, name):
    folder, twin = published(name)
    driver = Driver(folder, **ranks("1,40"))
    with contextlib.closing(driver.group):
        reply = driver.generate(prompt := random_prompt(70), 4)
    assert_matches(twin, prompt, reply.tokens, reply.logprobs)


@pytest.mark.thorough
@pytest.mark.parametrize(("shares", "bits"), [("0.001,2,1", 0), ("1,1", 8)])
def test_ranks_choose_the_drafts_that_one_would(qwen_head_folder, tmp_path, shares, bits):
    """With the first shares, the first rank has none of the vocabulary."""
    folder = qwen_head_folder
    if bits:
        tensors = tensors_of(folder)
        scale = tensors["lm_head.weight"].abs().amax(1, keepdim=True) / 448
        tensors["lm_head.weight"] = (tensors["lm_head.weight"] / scale).to(FP8)
        folder = copy_with(folder, tmp_path / "fp8", tensors | {"lm_head.weight_scale": scale})

    def run(**options):
        driver = Driver(folder, speculative_config={"method": "mtp"}, **options)
        with contextlib.closing(driver.group):
            replies = [driver.submit(random_prompt(length, 1), 40) for length in (1, 60)]
            driver.finish()
        assert driver.engine.runner.model.embedding.head.matrix.bits == bits
        drafting = driver.scheduler.drafting
        assert 10 < drafting.accepted < drafting.drafted
        return [reply.tokens for reply in replies], drafting.drafted, drafting.accepted

    assert run(**ranks(shares)) == run()


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["bamba", "qwen3_next", "kimi", "nemotron_latent", "glm_dsa"])
def test_an_adapter_is_cut_as_the_unequal_ranks_are(family, request):
    folder = request.getfixturevalue(f"{family}_folder")
    driver, adapter = Driver(folder, enable_lora=True, **ranks("1,9,3")), adapter_for(folder)
    with contextlib.closing(driver.group):
        digest = driver.engine.runner.adapters.read(adapter.folder)
        for held in driver.group.call(HoldAdapter(str(adapter.folder), digest)):
            held.result()
        reply = driver.generate(prompt := random_prompt(70), 6, adapter=digest)
    assert_matches(adapter.merged, prompt, reply.tokens, reply.logprobs)


@pytest.mark.parametrize("family", ["qwen", "llama"])
def test_a_rank_holds_only_its_share_of_the_vocabulary(family, request):
    folder = request.getfixturevalue(f"{family}_folder")
    whole, own = (model_of(folder, rank).embedding for rank in (Rank(), Rank(0, 2, (1, 3))))
    assert own.nbytes == whole.nbytes / 4
