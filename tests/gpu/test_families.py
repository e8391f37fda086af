"""Whole bf16 models with Mamba-2, experts or biases on the CUDA path, against `transformers`."""

from functools import partial

import pytest

from tests.engine.driver import Driver
from tests.gpu.conftest import LLAMA, QWEN
from tests.gpu.matching import assert_match_in_bf16
from tests.gpu.test_engine import ON_GPU, no_compiling  # noqa: F401
from tests.support.checkpoints import (
    build_bamba,
    build_granite,
    build_nemotron,
    build_qwen,
    build_qwen3,
    build_qwen3_next,
)
from tests.support.deepseek_v4 import build_deepseek_v4
from tests.support.kimi import build_kimi
from tests.support.reference import random_prompt
from tests.support.sparse_checkpoints import build_deepseek_v32, build_glm_dsa

# Heads of the published sizes: 64 by 128 in Mamba-2, and 128 or 64 in attention.
MAMBA2 = {"hidden_size": 512, "mamba_n_heads": 16, "mamba_d_state": 128, "mamba_chunk_size": 64}
# As in Nano: 16 heads to a KV head, 8 to a Mamba group, and widths of 3 and 2.5 packed runs.
NEMOTRON = {"hidden_size": 384, "intermediate_size": 1024, "head_dim": 128}
NEMOTRON |= {"num_attention_heads": 32, "num_key_value_heads": 2}
NEMOTRON |= {"mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 64}
NEMOTRON |= {"moe_intermediate_size": 320, "moe_shared_expert_intermediate_size": 640}
KIMI = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 128}
KIMI |= {"routed_scaling_factor": 1.1}  # or the few routes that bf16 changes are most of the error
KIMI |= {"linear_num_heads": 32, "linear_head_dim": 128, "num_attention_heads": 32}
KIMI |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# The published latents, heads and top-k, which the longest prompt outgrows.
SPARSE = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 128}
SPARSE |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_topk": 2048}
DEEPSEEK = {"num_attention_heads": 128, "num_key_value_heads": 128, "index_n_heads": 64}
DEEPSEEK |= {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
GLM = {"num_attention_heads": 64, "num_key_value_heads": 64, "index_n_heads": 32}
GLM |= {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
# Flash's heads and top-k, which 2,048 tokens fill.
FLASH = {"hidden_size": 512, "moe_intermediate_size": 128, "q_lora_rank": 1024, "o_lora_rank": 1024}
FLASH |= {"num_attention_heads": 64, "o_groups": 8, "head_dim": 512, "qk_rope_head_dim": 64}
FLASH |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
BUILDERS = {
    "deepseek_v4": partial(build_deepseek_v4, **FLASH),
    "deepseek_v32": partial(build_deepseek_v32, **SPARSE, **DEEPSEEK),
    "glm_dsa": partial(build_glm_dsa, **SPARSE, **GLM),
    "nemotron": partial(build_nemotron, **NEMOTRON, n_routed_experts=8, num_experts_per_tok=6),
    "nemotron_latent": partial(
        build_nemotron,
        pattern="M*E",
        **NEMOTRON,
        n_routed_experts=32,
        num_experts_per_tok=22,
        moe_latent_size=128,
    ),
    "bamba": partial(
        build_bamba, **MAMBA2, intermediate_size=1024, mlp_bias=True, mamba_proj_bias=True
    ),
    "granite_moe": partial(
        build_granite,
        **MAMBA2,
        num_attention_heads=8,
        attention_multiplier=0.1,
        num_local_experts=12,
        num_experts_per_tok=6,
        intermediate_size=128,
        shared_intermediate_size=256,
    ),
    "kimi": partial(build_kimi, **KIMI, num_local_experts=16, num_experts_per_tok=8),
    "qwen_moe": partial(
        build_qwen,
        **QWEN | {"num_key_value_heads": 2},
        num_experts=16,
        num_experts_per_tok=8,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    ),
    "qwen3_moe": partial(
        build_qwen3,
        **LLAMA,
        attention_bias=True,
        num_experts=16,
        num_experts_per_tok=8,
        moe_intermediate_size=128,
        mlp_only_layers=[0],
    ),
    "qwen3_next": partial(
        build_qwen3_next,
        **QWEN | {"num_key_value_heads": 2},
        num_experts=16,
        num_experts_per_tok=10,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=192,
    ),
}


@pytest.mark.parametrize("family", BUILDERS)
def test_prompts_and_checkpoints_match_and_nothing_compiles(family, tmp_path, no_compiling):  # noqa: F811
    folder = BUILDERS[family](tmp_path)
    driver = Driver(folder, kv_cache_tokens=16384, max_num_batched_tokens=2500, **ON_GPU)
    driver.poison()
    no_compiling()
    prompts, replies = [], []
    for lengths in ((1,), (2, 40), (3000,), (65, 257, 700, 9, 9)):
        prompts += [random_prompt(length, len(prompts) + n) for n, length in enumerate(lengths)]
        replies += [
            driver.submit(prompt, 40, temperature=0.8, hints=(9, 70) if len(prompt) > 70 else ())
            for prompt in prompts[len(replies) :]
        ]
        for _ in range(4):
            driver.step()
    driver.finish()
    driver.poison()
    prompts += [[*prompts[3][:70], 7], prompts[2] + replies[2].tokens + [7]]
    replies += [driver.generate(prompt, 40, temperature=0.8) for prompt in prompts[-2:]]
    assert [reply.cached for reply in replies[-2:]] == [70, 79]
    assert driver.engine.runner.graphs.replays > 100
    assert_match_in_bf16(folder, prompts, replies)
