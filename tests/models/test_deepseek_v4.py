"""What is DeepSeek-V4's own. The tests that take every family also take this one."""

import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file

from baton.engine import build
from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import ModelOptions
from baton.parallel.rank import Rank
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.engine.test_speculation import with_oracle
from tests.models.test_model import load
from tests.models.test_sparse import changed
from tests.support import reference
from tests.support.adapters import write_adapter
from tests.support.deepseek_v4 import TOP_K, build_deepseek_v4
from tests.support.reference import assert_matches, logprobs_in, random_prompt, score

THOROUGH = pytest.mark.thorough
PROMPT = random_prompt(270)  # with two of HCA's entries, and far more of CSA's than are chosen
CPU = torch.device("cpu")


def test_a_prompt_in_chunks_matches_past_the_window_and_the_top_k(deepseek_v4_folder):
    driver, prompt = Driver(deepseek_v4_folder, max_num_batched_tokens=67), PROMPT[:140]
    driver.poison()
    reply = driver.generate(prompt, 6)
    assert_matches(deepseek_v4_folder, prompt, reply.tokens, reply.logprobs)


@THOROUGH
@pytest.mark.parametrize("config", [{"index_topk": 512}, {"sliding_window": 127}], ids=str)
def test_the_choice_of_entries_and_the_windows_edge_show(deepseek_v4_folder, tmp_path, config):
    reply = Driver(deepseek_v4_folder).generate(PROMPT, 8)
    assert_matches(deepseek_v4_folder, PROMPT, reply.tokens, reply.logprobs)
    other = score(changed(deepseek_v4_folder, tmp_path, **config), PROMPT, reply.tokens)
    assert reply.logprobs != pytest.approx(other, abs=5e-3)


@THOROUGH
@pytest.mark.parametrize("hints", [(11, 127, 256), (12, 128, 257), (13, 129, 255)], ids=str)
def test_it_resumes_from_checkpoints_around_the_compressors_boundaries(deepseek_v4_folder, hints):
    """All three are written inside one chunk. Each branch then finishes its group of 128."""
    driver = Driver(deepseek_v4_folder)
    driver.poison()
    driver.generate(PROMPT, 1, hints=hints)
    for hint in hints:
        driver.poison()
        branch = PROMPT[:hint] + random_prompt(-hint % 128 + 2, hint)
        reply = driver.generate(branch, 4)
        assert reply.cached == hint
        assert_matches(deepseek_v4_folder, branch, reply.tokens, reply.logprobs)


@THOROUGH
def test_it_resumes_from_the_end_of_a_reply(deepseek_v4_folder):
    driver, history = Driver(deepseek_v4_folder), PROMPT[:110]
    for count in 19, 3, 2:
        driver.poison()
        reply = driver.generate(history, count)
        assert reply.cached in (0, len(history) - 2)
        assert_matches(deepseek_v4_folder, history, reply.tokens, reply.logprobs)
        history = [*history, *reply.tokens, 7]
    assert reply.cached


@THOROUGH
@pytest.mark.parametrize("drafts", [3, 15])
def test_rejection_is_exact_across_the_compressors_boundaries(deepseek_v4_folder, drafts):
    """Replies cross 128 and 256, and the first outgrows the top-k."""
    prompts = [PROMPT[:length] for length in (4 * TOP_K - 6, 119, 126, 250)]
    prompts = [[300 + nth, *prompt[1:]] for nth, prompt in enumerate(prompts)]
    plain, driver = Driver(deepseek_v4_folder), with_oracle(deepseek_v4_folder, drafts, wrong=0.25)
    expected = [plain.submit(prompt, 24) for prompt in prompts]
    plain.finish()
    driver.oracle.texts = [p + reply.tokens for p, reply in zip(prompts, expected, strict=True)]
    driver.poison()
    replies = [driver.submit(prompt, 24) for prompt in prompts]
    driver.finish()
    assert 10 < driver.scheduler.drafting.accepted < driver.scheduler.drafting.drafted
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_matches(deepseek_v4_folder, prompt, reply.tokens, reply.logprobs)


@THOROUGH
def test_lookup_speculation_matches_on_two_ranks(deepseek_v4_folder):
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    driver = Driver(deepseek_v4_folder, speculative_config=lookup, tensor_parallel_size=2)
    prompt = random_prompt(500)
    with contextlib.closing(driver.group):
        reply = driver.generate(prompt, 30)
    assert driver.scheduler.drafting.drafted
    assert_matches(deepseek_v4_folder, prompt, reply.tokens, reply.logprobs)


@THOROUGH
def test_it_loads_in_both_forms_that_save_pretrained_writes(deepseek_v4_folder, tmp_path):
    def check(name):
        assert name in load_file(saved / "model.safetensors")
        reply = Driver(saved).generate(PROMPT, 4)
        assert_matches(deepseek_v4_folder, PROMPT, reply.tokens, reply.logprobs)

    saved = build_deepseek_v4(tmp_path, published=False)
    assert "compress_ratios" not in (saved / "config.json").read_text()
    check("model.layers.0.attn.norm.weight")
    reference.load(deepseek_v4_folder).save_pretrained(saved, save_original_format=False)
    check("model.layers.0.self_attn.kv_norm.weight")


@THOROUGH
def test_fp8_entries_cost_what_rounding_the_same_numbers_does(deepseek_v4_folder):
    driver = Driver(deepseek_v4_folder, kv_cache_dtype="fp8")
    reply, models = driver.generate(PROMPT, 8), Reference(driver.source, CPU)
    exact, rounded = (
        (torch.tensor(reply.logprobs) - logprobs_in(model, PROMPT, reply.tokens)).abs().mean()
        for model in (models.load(torch.float32), models.load(torch.float32, rounding=True))
    )
    assert rounded < exact / 5


@THOROUGH
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_a_model_rounded_on_load_answers_as_its_dequantized_weights(deepseek_v4_folder, kind):
    driver = Driver(deepseek_v4_folder, quantization=kind)
    reply, model = driver.generate(PROMPT, 6), Reference(driver.source, CPU).load(torch.float32)
    assert reply.logprobs == pytest.approx(logprobs_in(model, PROMPT, reply.tokens), abs=1e-3)
    plain = score(deepseek_v4_folder, PROMPT, reply.tokens)
    assert reply.logprobs != pytest.approx(plain, abs=1e-2)


@THOROUGH
@pytest.mark.parametrize(("fp8", "entry", "index_key"), [(False, 1024, 256), (True, 584, 128)])
def test_flashs_entries_have_the_published_sizes(tmp_path, fp8, entry, index_key):
    from baton.models.load import load_model
    from benchmarks.shapes import write_shape

    options = {"load_format": "dummy", "kv_cache_dtype": "fp8" if fp8 else "auto"}
    folder = write_shape("deepseek-v4-flash", tmp_path)
    source = resolve(ModelOptions(model=str(folder), **options), weights=False)
    model = load_model(source, torch.device("meta"), torch.bfloat16, Rank())
    assert sum(each.nbytes for each in model.layout.in_page) == 32 * (entry + index_key) + entry
    window, csa, hca = 128 * 1024, 512 * entry + 16_000 * index_key, 500 * entry
    read = {layer.cache_bytes(64_000) for layer in model.body.layers}
    assert read == {0, window, window + csa + 2 * 5120, window + hca + 2048}


@THOROUGH
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"n_shared_experts": 2}, "n_shared_experts=2"),
        ({"num_key_value_heads": 2}, "num_key_value_heads=2"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"index_topk": 0}, "index_topk"),
        ({"o_groups": 3}, "o_groups=3"),
        ({"compress_ratios": [0, 2, 128]}, "cannot read"),
        ({"compress_ratios": [0, 4]}, "cannot read"),
        ({"compress_ratios": [0, 4, 0]}, r"layers\.2\.attn\.compressor\.ape"),
    ],
    ids=str,
)
def test_what_would_change_the_maths_is_refused(deepseek_v4_folder, tmp_path, config, message):
    with pytest.raises(SetupError, match=message):
        load(changed(deepseek_v4_folder, tmp_path, **config), Rank())


@THOROUGH
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deepseek_v41", "architectures": ["DeepseekV4ForCausalLM"]},
        {"model_type": "deepseek_v41_text"},
        {"architectures": ["DeepseekV41ForCausalLM"]},
    ],
)
def test_v4_1_is_refused_by_name_before_its_weights_are_looked_for(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=r"is DeepSeek-V4\.1, "):
        resolve(ModelOptions(model=str(tmp_path)), weights=True)


@THOROUGH
def test_an_adapter_on_the_grouped_projection_is_refused_by_name(deepseek_v4_folder, tmp_path):
    write_adapter(deepseek_v4_folder, tmp_path, target_modules=("q_b_proj", "o_a_proj"))
    adapters = Driver(deepseek_v4_folder, enable_lora=True).engine.runner.adapters
    with pytest.raises(SetupError, match="o_a_proj, which is a matrix for each group"):
        adapters.read(tmp_path)


@THOROUGH
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them there")
def test_the_gpu_kernels_run_a_whole_model_in_the_interpreter(tmp_path, monkeypatch):
    """They get the strided views that a layer gives them."""
    pytest.importorskip("triton")
    from baton.kernels import cuda

    monkeypatch.setattr(build, "choose_kernels", lambda _: cuda)
    folder = build_deepseek_v4(tmp_path, sliding_window=6, index_topk=2, compress_rate_hca=8)
    reply = Driver(folder).generate(prompt := PROMPT[:15], 2)
    assert_matches(folder, prompt, reply.tokens, reply.logprobs)
