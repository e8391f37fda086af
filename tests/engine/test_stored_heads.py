"""A head that loads wrongly changes no reply, so its own outputs are compared."""

import pytest
import torch

from baton.kernels import reference as kernels
from tests.engine.driver import Driver
from tests.support.draft_heads import HEAD_FORMS, MTP_FLAGS, store_head
from tests.support.reference import random_prompt
from tests.support.servers import baton

FORMS = [
    pytest.param(form, marks=[pytest.mark.thorough] * (form != "FP8, plain head"))
    for form in HEAD_FORMS
    if form != "experts stacked"  # which the others are compared with
]


@pytest.mark.parametrize("form", FORMS)
def test_a_head_computes_the_same_however_it_is_stored(
    qwen_moe_head_folder, tmp_path, monkeypatch, form
):
    seen, draft = [], kernels.draft
    monkeypatch.setattr(
        kernels, "draft", lambda x, *rest: seen.append(x.clone()) or draft(x, *rest)
    )
    outputs = []
    for folder in store_head(form, qwen_moe_head_folder, tmp_path):
        driver = Driver(folder, speculative_config={"method": "mtp"})
        seen.clear()
        driver.generate(random_prompt(20), 8)
        outputs.append(torch.cat(seen))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_baton_warm_starts_the_engine_that_drafts(qwen_head_folder):
    done = baton("warm", qwen_head_folder, *MTP_FLAGS, "--kv-cache-tokens", 1024)
    assert done.returncode == 0 and "Speculating by mtp" in done.stdout + done.stderr
