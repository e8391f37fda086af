"""A rank's share of each layer on the CUDA path. Both ranks use one GPU, so gloo sums for them."""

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


@pytest.mark.parametrize("family", ["bamba", "qwen_moe", "with a draft head"])
def test_two_ranks_match(family, tmp_path, monkeypatch):
    monkeypatch.setattr(group, "choose_devices", lambda _: [torch.device("cuda:0")] * 2)
    folder = BUILDERS.get(family, partial(build_with_head, **QWEN))(tmp_path)
    options = {"enforce_eager": True, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    driver = Driver(folder, tensor_parallel_size=2, **ON_GPU | options)
    with contextlib.closing(driver.group):
        prompts = [random_prompt(length) for length in (1, 65, 300)]
        replies = [driver.submit(prompt, 40, temperature=0.8) for prompt in prompts]
        driver.finish()
    assert_match_in_bf16(folder, prompts, replies)
