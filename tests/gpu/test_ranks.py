"""A rank's share of each layer on the CUDA path.

With a GPU for each rank it runs NCCL inside CUDA graphs. Otherwise all use one GPU, and gloo.
"""

import contextlib
from functools import partial

import pytest
import torch

from baton.worker.ranks import group
from tests.engine.driver import Driver
from tests.gpu.conftest import QWEN
from tests.gpu.matching import assert_match_in_bf16
from tests.gpu.test_engine import ON_GPU
from tests.gpu.test_families import BUILDERS
from tests.support.draft_heads import build_with_head
from tests.support.reference import random_prompt
from tests.support.shares import ranks

WITH_HEAD = partial(build_with_head, **QWEN)


# Three equal ranks divide groups of heads unevenly. With 1,20 the first has none of some layers.
@pytest.mark.parametrize(
    ("family", "shares"),
    [
        *((family, 2) for family in ("bamba", "qwen_moe", "with a draft head")),
        *((family, "1,1,1") for family in ("bamba", "with a draft head")),
        ("nemotron", "2,1,1"),
        ("kimi", "2,1"),
        ("deepseek_v32", "2,1"),
        ("qwen3_next", "1,20"),
    ],
)
def test_ranks_match(family, shares, tmp_path, monkeypatch):
    options = ranks(shares) | {"max_num_batched_tokens": 128, "max_num_seqs": 4}
    if (degree := options["tensor_parallel_size"]) > torch.cuda.device_count():
        monkeypatch.setattr(group, "choose_devices", lambda _: [torch.device("cuda:0")] * degree)
        options["enforce_eager"] = True
    folder = BUILDERS.get(family, WITH_HEAD)(tmp_path)
    driver = Driver(folder, **ON_GPU | options)
    with contextlib.closing(driver.group):
        prompts = [random_prompt(length) for length in (1, 65, 300)]
        replies = [driver.submit(prompt, 40, temperature=0.8) for prompt in prompts]
        driver.finish()
    assert_match_in_bf16(folder, prompts, replies)
    if drafting := driver.scheduler.drafting:
        assert drafting.accepted > 0.1 * drafting.drafted > 0
