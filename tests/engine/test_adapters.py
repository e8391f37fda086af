"""LoRA adapters in one engine, against `transformers` with each merged by `peft`."""

import copy
import itertools

import peft
import pytest
import torch

from baton.engine.fit import Fit
from baton.engine.sizing import DeviceMemory
from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.support.adapters import adapter_for
from tests.support.checkpoints import FAMILIES
from tests.support.reference import assert_matches, logprobs_in, random_prompt, score

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
QUICK = {"bamba", "qwen3_next"}  # between them, every kind of layer


def hold(driver, written):
    return driver.engine.runner.adapters.read(written.folder)


def assert_mixed_batch_matches(folder, **options):
    """Three adapters for two places, of several ranks, one of them on a few modules only."""
    driver = Driver(folder, max_num_batched_tokens=50, **LORA | options)
    adapters = [
        adapter_for(folder),
        adapter_for(folder, 1, r=20),
        adapter_for(folder, 2, target_modules=("k_proj", "o_proj", "o_b_proj")),
    ]
    models = {"": folder} | {hold(driver, each): each.merged for each in adapters}
    driver.poison()
    cases = list(itertools.product([random_prompt(3), random_prompt(70)], models))
    replies = [driver.submit(prompt, 8, adapter=digest) for prompt, digest in cases]
    driver.finish()
    for (prompt, digest), reply in zip(cases, replies, strict=True):
        assert_matches(models[digest], prompt, reply.tokens, reply.logprobs)
        if digest:
            assert reply.logprobs != pytest.approx(score(folder, prompt, reply.tokens), abs=0.01)
    return driver


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.thorough) for f in FAMILIES]
)
def test_each_sequence_of_a_batch_answers_as_the_model_with_its_adapter_merged(family, request):
    assert_mixed_batch_matches(request.getfixturevalue(f"{family}_folder"))


@pytest.mark.parametrize("kind", ["int4", pytest.param("fp8", marks=pytest.mark.thorough)])
def test_an_adapter_over_quantized_weights_stays_unrounded(qwen_moe_folder, kind):
    driver, written = (
        Driver(qwen_moe_folder, quantization=kind, **LORA),
        adapter_for(qwen_moe_folder),
    )
    prompt = random_prompt(40)
    reply = driver.generate(prompt, 6, adapter=hold(driver, written))
    dequantized = copy.deepcopy(Reference(driver.source, torch.device("cpu")).load(torch.float32))
    merged = peft.PeftModel.from_pretrained(dequantized, written.folder).merge_and_unload()
    expected = logprobs_in(merged, prompt, reply.tokens).tolist()
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)


def test_a_draft_head_that_knows_no_adapter_changes_no_reply(qwen_head_folder):
    driver = assert_mixed_batch_matches(qwen_head_folder, speculative_config={"method": "mtp"})
    assert driver.scheduler.drafting.accepted > 0


def test_a_step_without_adapters_runs_none_of_their_work(qwen_moe_folder, monkeypatch):
    driver, plain = Driver(qwen_moe_folder, **LORA), Driver(qwen_moe_folder)
    driver.generate(random_prompt(9), 2, adapter=hold(driver, adapter_for(qwen_moe_folder)))
    monkeypatch.setattr("baton.layers.linear.Lora", None)
    assert driver.generate(random_prompt(9), 4) == plain.generate(random_prompt(9), 4)


def test_the_places_count_before_a_model_loads(llama_folder):
    source = resolve(ModelOptions(model=str(llama_folder)), weights=False)
    memory = DeviceMemory(True, 7 << 28, 7 << 28)
    Fit(source, EngineOptions(enable_lora=True), memory).require()
    options = EngineOptions(enable_lora=True, max_loras=256, max_lora_rank=512)
    with pytest.raises(SetupError, match="a lower --max-loras"):
        Fit(source, options, memory).require()
