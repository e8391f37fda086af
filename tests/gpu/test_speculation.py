"""Drafts in the graphs, with steps that overlap."""

import pytest

from tests.engine.driver import Driver
from tests.engine.test_speculation import MTP, Oracle
from tests.gpu.conftest import QWEN
from tests.gpu.matching import assert_match_in_bf16
from tests.gpu.test_engine import ON_GPU, no_compiling  # noqa: F401
from tests.gpu.test_families import BUILDERS, FLASH
from tests.support import deepseek_v4_forms
from tests.support.draft_heads import build_with_head
from tests.support.reference import random_prompt

SIZES = ON_GPU | {"kv_cache_tokens": 32768, "max_num_batched_tokens": 2500}


def run_together(driver, prompts, **sampling):
    replies = []
    for prompt in prompts:
        replies.append(driver.submit(prompt, 70, **sampling))
        for _ in range(2):
            driver.step()
    driver.finish()
    return replies


def test_a_checkpoints_head_drafts_by_default_and_nothing_compiles(tmp_path, no_compiling):  # noqa: F811
    folder = build_with_head(tmp_path, **QWEN)
    driver = Driver(folder, **SIZES)
    driver.poison()
    no_compiling()
    prompts = [random_prompt(length) for length in (1, 40, 3000, 100, 700, *range(50, 66))]
    replies = run_together(driver, prompts)
    drafting = driver.scheduler.drafting
    assert drafting.most == MTP["num_speculative_tokens"]
    assert 0.2 < drafting.accepted / drafting.drafted < 0.95

    longer = [[*prompt, *reply.tokens, 7] for prompt, reply in zip(prompts, replies, strict=True)]
    rules = {"temperature": 0.2, "presence_penalty": 0.5, "grammar": "start: <[300-1200]>+"}
    again = run_together(driver, longer[:5], **rules)
    assert [reply.cached for reply in again] == [len(each) - 2 for each in longer[:5]]
    assert all(300 <= token <= 1200 for reply in again for token in reply.tokens[:-1])
    assert_match_in_bf16(folder, prompts + longer[:5], replies + again)


def test_deepseek_v4_as_published_drafts_by_default(tmp_path, no_compiling):  # noqa: F811
    source = deepseek_v4_forms.build_with_head(tmp_path, **FLASH)
    folder, twin = deepseek_v4_forms.write_published(source, tmp_path / "flash", "flash")
    driver = Driver(folder, **SIZES)
    driver.poison()
    no_compiling()
    prompts = [random_prompt(length) for length in (1, 40, 700, 100, *range(50, 56))]
    replies, drafting = run_together(driver, prompts), driver.scheduler.drafting
    assert 0.1 < drafting.accepted / drafting.drafted < 0.95
    assert_match_in_bf16(twin, prompts, replies)


@pytest.mark.parametrize(
    ("family", "drafts"), [("qwen_moe", 15), ("bamba", 7), ("nemotron", 7), ("kimi", 3)]
)
def test_long_rows_match(family, drafts, tmp_path):
    folder = BUILDERS[family](tmp_path)
    config = {"method": "ngram", "num_speculative_tokens": drafts}
    driver = Driver(folder, speculative_config=config, **SIZES)
    # Rounding soon parts a reply from the one that the oracle knows, so there are many.
    prompts = [random_prompt(length) for length in (1, 40, 300, *range(60, 69))]
    first = run_together(driver, prompts, temperature=1.0)
    oracle = driver.scheduler.drafting.drafter = Oracle(wrong=0.05)
    oracle.texts = [prompt + reply.tokens for prompt, reply in zip(prompts, first, strict=True)]
    driver.poison()
    replies = run_together(driver, prompts, temperature=1.0, salt="again")
    assert_match_in_bf16(folder, prompts, replies)
    assert driver.scheduler.drafting.accepted > 20
