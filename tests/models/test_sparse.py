"""DeepSeek-V3.2 and GLM-5, in what the tests of every family leave out."""

import contextlib
from functools import partial

import pytest
import torch

from baton.engine import build
from baton.errors import SetupError
from baton.parallel.rank import Rank
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.engine.test_speculation import with_oracle
from tests.models.test_model import load
from tests.support import quantized
from tests.support.adapters import adapter_for
from tests.support.reference import assert_matches, greedy, logprobs_in, random_prompt, score
from tests.support.sparse_checkpoints import TOP_K, build_deepseek_v32

THOROUGH = pytest.mark.thorough
PROMPT = random_prompt(4 * TOP_K)
CPU = torch.device("cpu")


def changed(folder, target, **config):
    return quantized.copy_with(folder, target / "model", quantized.tensors_of(folder), **config)


def distance(reply, model):
    return (torch.tensor(reply.logprobs) - logprobs_in(model, PROMPT, reply.tokens)).abs().mean()


@THOROUGH
def test_the_choice_of_tokens_shows_in_the_reply(deepseek_v32_folder, tmp_path):
    reply = Driver(deepseek_v32_folder).generate(PROMPT, 8)
    dense = changed(deepseek_v32_folder, tmp_path, index_topk=2048)
    assert_matches(deepseek_v32_folder, PROMPT, reply.tokens, reply.logprobs)
    assert reply.logprobs != pytest.approx(score(dense, PROMPT, reply.tokens), abs=0.1)


@THOROUGH
@pytest.mark.parametrize("family", ["deepseek_v32", "glm_dsa"])
def test_rejected_drafts_are_never_chosen(family, request):
    """The first prompt outgrows the top-k as it decodes."""
    folder = request.getfixturevalue(f"{family}_folder")
    driver, prompts = with_oracle(folder, 4, wrong=0.2), [random_prompt(TOP_K - 6), PROMPT]
    driver.oracle.texts = [prompt + greedy(folder, prompt, 20) for prompt in prompts]
    driver.poison()
    replies = [driver.submit(prompt, 20) for prompt in prompts]
    driver.finish()
    assert 5 < driver.scheduler.drafting.accepted < driver.scheduler.drafting.drafted
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches(folder, prompt, reply.tokens, reply.logprobs)


@THOROUGH
def test_lookup_speculation_matches_on_two_ranks(glm_dsa_folder):
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    driver = Driver(glm_dsa_folder, speculative_config=lookup, tensor_parallel_size=2)
    prompt = random_prompt(600)
    with contextlib.closing(driver.group):
        reply = driver.generate(prompt, 40)
    assert driver.scheduler.drafting.drafted
    assert_matches(glm_dsa_folder, prompt, reply.tokens, reply.logprobs)


WRITERS = {
    "block fp8": partial(quantized.write_block_fp8, size=32),
    "awq": partial(quantized.write_packed, method="awq", group=16),
}


@THOROUGH
@pytest.mark.parametrize("shares", [None, "1,9,3"])
@pytest.mark.parametrize("form", WRITERS)
def test_quantized_weights_answer_as_the_plain_ones_that_they_stand_for(form, shares, tmp_path):
    source = build_deepseek_v32(tmp_path / "source", qk_nope_head_dim=32)
    folder, plain = WRITERS[form](source, tmp_path / "quantized")
    ranks = {"tensor_parallel_size": 3, "rank_shares": shares} if shares else {}
    driver = Driver(folder, **ranks)
    with contextlib.closing(driver.group):
        reply = driver.generate(PROMPT, 8)
    assert all(each.matrices[0].bits for each in load(folder, Rank()).body.layers[0].linears)
    assert_matches(plain, PROMPT, reply.tokens, reply.logprobs)


@THOROUGH
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_a_model_rounded_on_load_answers_as_its_dequantized_weights(glm_dsa_folder, kind):
    driver = Driver(glm_dsa_folder, quantization=kind)
    reply, reference = driver.generate(PROMPT, 6), Reference(driver.source, CPU)
    assert (
        distance(reply, reference.load(torch.float32))
        < 1e-3
        < distance(reply, reference.original())
    )


@THOROUGH
def test_fp8_pages_cost_what_rounding_the_latents_does(deepseek_v32_folder, tmp_path):
    """With no rotation to speak of, `transformers` can round the same numbers."""
    folder = changed(deepseek_v32_folder, tmp_path, rope_scaling={"type": "linear", "factor": 1e12})
    driver = Driver(folder, kv_cache_dtype="fp8")
    reply, reference = driver.generate(PROMPT, 8), Reference(driver.source, CPU)
    assert driver.pools.layout.page_bytes == 64 * 2 * (32 + 16 + 32)
    exact = distance(reply, reference.load(torch.float32))
    assert distance(reply, reference.load(torch.float32, rounding=True)) < exact / 5


@THOROUGH
def test_an_adapter_on_the_absorbed_matrix_is_refused_by_name(deepseek_v32_folder):
    written = adapter_for(deepseek_v32_folder, 3, target_modules=("q_b_proj", "kv_b_proj"))
    adapters = Driver(deepseek_v32_folder, enable_lora=True).engine.runner.adapters
    with pytest.raises(SetupError, match=r"kv_b_proj, which latent attention absorbs"):
        adapters.read(written.folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func=softmax"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave=False"),
        ({"index_topk": 0}, "attend to nothing"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"index_topk_pattern": "SFF"}, r"layer 0 has \['shared'\]"),
        ({"index_topk_pattern": "FF"}, r"layer 2 has \[\]"),
        ({"num_nextn_predict_layers": 0}, "layers.3.enorm.weight"),
    ],
)
def test_what_would_change_the_maths_is_refused(glm_dsa_folder, tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        load(changed(glm_dsa_folder, tmp_path, **config), Rank())


def test_only_layers_with_an_indexer_keep_its_keys(glm_dsa_folder, tmp_path):
    """The second layer's indexer is stored, and is left out."""
    layout = load(changed(glm_dsa_folder, tmp_path, index_topk_pattern="FSS"), Rank()).layout
    assert layout.page_bytes == 64 * 4 * (3 * (32 + 16) + 32)


@THOROUGH
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them there")
def test_the_gpu_kernels_run_a_whole_model_in_the_interpreter(glm_dsa_folder, monkeypatch):
    """They get the strided views that a layer gives them."""
    pytest.importorskip("triton")
    from baton.kernels import cuda

    monkeypatch.setattr(build, "choose_kernels", lambda _: cuda)
    prompt = random_prompt(TOP_K + 9)
    reply = Driver(glm_dsa_folder).generate(prompt, 2)
    assert_matches(glm_dsa_folder, prompt, reply.tokens, reply.logprobs)
