"""LoRA adapters on the CUDA path, mixed in graphs, against `transformers` with each one merged."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from baton.loading.adapter import CONFIG, WEIGHTS
from tests.engine.driver import Driver
from tests.gpu.conftest import QWEN
from tests.gpu.matching import assert_match_in_bf16
from tests.gpu.test_engine import ON_GPU, no_compiling  # noqa: F401
from tests.gpu.test_families import BUILDERS
from tests.support import reference
from tests.support.adapters import projections
from tests.support.checkpoints import build_qwen

MODELS = {"dense": partial(build_qwen, **QWEN), "experts": BUILDERS["qwen_moe"]}
MODELS["kimi"] = BUILDERS["kimi"]


@torch.no_grad()
def write_and_merge(model_folder, folder, rank):
    """By hand, since a GPU host may lack `peft`."""
    model, tensors = copy.deepcopy(reference.load(model_folder)), {}
    torch.manual_seed(rank)
    for name in projections(model):
        weight = model.get_submodule(name).weight
        a = (torch.randn(rank, weight.shape[1]) / weight.shape[1] ** 0.5).bfloat16()
        b = (torch.randn(len(weight), rank) * 0.15 / rank**0.5).bfloat16()
        weight += 2 * b.float() @ a.float()
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    merged = shutil.copytree(model_folder, folder / "merged")
    model.save_pretrained(merged)
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))
    return folder, merged


@pytest.mark.parametrize("kind", MODELS)
def test_mixed_adapters_match_in_graphs_and_nothing_compiles(kind, tmp_path, no_compiling):  # noqa: F811
    base = MODELS[kind](tmp_path / "base")
    lora = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32}
    driver = Driver(base, kv_cache_tokens=32768, max_num_batched_tokens=2500, **ON_GPU | lora)
    models = {"": base}
    for rank in 8, 16, 24:  # more than there are places
        adapter, merged = write_and_merge(base, tmp_path / str(rank), rank)
        models[driver.engine.runner.adapters.read(adapter)] = merged
    driver.poison()
    no_compiling()
    prompts = [reference.random_prompt(length) for length in (1, 40, 3000, 100, 700)]
    replies = {digest: [] for digest in models}
    for prompt in prompts:
        for digest in models:
            replies[digest].append(driver.submit(prompt, 24, temperature=0.8, adapter=digest))
            driver.step()
    driver.finish()
    assert driver.engine.runner.graphs.replays > 100
    for digest, merged in models.items():
        assert_match_in_bf16(merged, prompts, replies[digest])
