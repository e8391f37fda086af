"""Quantized models on the CUDA path, in graphs, against `transformers` with the same rounding."""

from functools import partial

import pytest
import torch

from baton_launcher.reference import Reference
from tests.engine.driver import Driver
from tests.gpu.conftest import QWEN
from tests.gpu.test_engine import ON_GPU, no_compiling  # noqa: F401
from tests.gpu.test_families import BUILDERS
from tests.support.checkpoints import build_qwen
from tests.support.quantized import write_block_fp8
from tests.support.reference import logprobs_in, random_prompt

DENSE = partial(build_qwen, **QWEN)
CASES = {
    "fp8 and pages": (DENSE, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "int4": (DENSE, {"quantization": "int4"}),
    "block fp8 experts": (BUILDERS["qwen_moe"], {}),
    "int4 mamba experts": (BUILDERS["granite_moe"], {"quantization": "int4"}),
    "fp8 kimi": (BUILDERS["kimi"], {"quantization": "fp8"}),
    "fp8 nemotron": (BUILDERS["nemotron"], {"quantization": "fp8"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_model_matches_and_nothing_compiles(case, tmp_path, no_compiling):  # noqa: F811
    build, flags = CASES[case]
    folder = build(tmp_path / "plain")
    if not flags:
        folder = write_block_fp8(folder, tmp_path / "fp8", 128)[0]
    driver = Driver(folder, kv_cache_tokens=16384, max_num_batched_tokens=2500, **ON_GPU | flags)
    driver.poison()
    no_compiling()
    prompts = [random_prompt(length) for length in (1, 40, 3000, 100, 700)]
    replies = []
    for prompt in prompts:
        replies.append(driver.submit(prompt, 40, temperature=0.8))
        for _ in range(4):
            driver.step()
    driver.finish()
    assert driver.engine.runner.graphs.replays > 100

    reference = Reference(driver.source, torch.device("cuda"))
    pairs = [(prompt, reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
    exact, rounded = (
        torch.cat([logprobs_in(model, *pair) for pair in pairs])
        for model in (reference.load(torch.float32), reference.load(torch.bfloat16, rounding=True))
    )
    ours = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
    assert (ours - exact).abs().mean() <= 2 * (rounded - exact).abs().mean()
