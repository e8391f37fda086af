"""Drafts change no reply, and the draft head computes what it was trained to."""

import contextlib
import random

import pytest
import torch
from llguidance import LLMatcher

from baton.protocol.messages import ThinkingBudget
from baton.scheduler.step import Drafts
from tests.engine.driver import Driver
from tests.support import reference
from tests.support.checkpoints import END_OF_TEXT, TOKEN_IDS
from tests.support.draft_heads import draft_logits, watch_drafts
from tests.support.reference import random_prompt

THOROUGH = pytest.mark.thorough
MTP = {"method": "mtp", "num_speculative_tokens": 3}
PROMPT = random_prompt(57)
CLOSER = TOKEN_IDS["</think>"]


class Oracle:
    """It knows each reply. Its drafts are of any number, none too, and a few are wrong."""

    def __init__(self, wrong=0.2):
        self.texts, self.wrong, self.random = [], wrong, random.Random(0)

    def offer(self, sequence, position, most):
        known = list(sequence.tokens)
        text = next((each for each in self.texts if each[: len(known)] == known), [])
        length = (
            self.random.choice([most, most, self.random.randint(0, most)]) if self.wrong else most
        )
        right = [*text[position + 1 :], *[5] * most][:length]
        return Drafts(length, tuple(7 if self.random.random() < self.wrong else t for t in right))


def with_oracle(folder, drafts=4, wrong=0.2, **options):
    config = {"method": "ngram", "num_speculative_tokens": drafts}
    driver = Driver(folder, speculative_config=config, **options)
    driver.oracle = driver.scheduler.drafting.drafter = Oracle(wrong)
    return driver


def assert_same(ours, plain):
    assert (ours.tokens, ours.finish, ours.error) == (plain.tokens, plain.finish, plain.error)
    assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


@pytest.fixture(scope="module")
def plain(qwen_head_folder):
    return Driver(qwen_head_folder)


@pytest.fixture(scope="module")
def headed(qwen_head_folder):
    return Driver(qwen_head_folder, speculative_config=MTP, max_num_batched_tokens=24)


@pytest.fixture(scope="module")
def guided(qwen_head_folder):
    return with_oracle(qwen_head_folder, overlap=False)


@pytest.mark.parametrize("name", ["qwen_head", pytest.param("qwen_moe_head", marks=THOROUGH)])
def test_the_drafts_logits_are_those_of_transformers(name, request, monkeypatch):
    """After chunks, after a cache hit, and after steps that accepted and rejected drafts."""
    folder = request.getfixturevalue(f"{name}_folder")
    driver = Driver(folder, speculative_config=MTP, max_num_batched_tokens=24, overlap=False)
    driver.generate(PROMPT[:40], 1)
    driver.poison()
    seen = watch_drafts(driver, monkeypatch)
    assert driver.generate(PROMPT, 30).cached == 40
    assert 0 < driver.scheduler.drafting.accepted < driver.scheduler.drafting.drafted
    whole = [tokens for tokens, logits in seen.items() if len(logits) == 3]
    for tokens in whole[0], whole[-1]:
        expected = draft_logits(folder, tokens, 3)
        torch.testing.assert_close(torch.stack(seen[tokens]), expected, atol=1e-4, rtol=0)


def test_a_head_that_is_often_right_changes_no_reply_of_a_batch(headed, qwen_head_folder):
    drafting, prompts = headed.scheduler.drafting, [random_prompt(n, 1) for n in (1, 60, 125)]
    before = drafting.drafted, drafting.accepted
    headed.poison()
    replies = [headed.submit(prompt, 40) for prompt in prompts]
    headed.finish()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.tokens) == 40
        reference.assert_matches(qwen_head_folder, prompt, reply.tokens, reply.logprobs)
    assert 0.2 < (drafting.accepted - before[1]) / (drafting.drafted - before[0]) < 0.9


@pytest.mark.parametrize(
    ("family", "drafts", "overlap"),
    [
        ("bamba", 4, True),
        ("qwen", 15, False),
        *(pytest.param(name, 2, True, marks=THOROUGH) for name in ("llama", "granite", "qwen_moe")),
        *(pytest.param(name, 15, False, marks=THOROUGH) for name in ("granite_moe", "kimi")),
        pytest.param("kimi", 5, True, marks=THOROUGH),
        *(pytest.param(name, 7, True, marks=THOROUGH) for name in ("nemotron", "nemotron_latent")),
    ],
)
def test_every_family_takes_back_its_rejected_drafts(family, drafts, overlap, request):
    folder = request.getfixturevalue(f"{family}_folder")
    driver = with_oracle(folder, drafts, wrong=0.1, overlap=overlap)
    prompts = [random_prompt(length) for length in (2, 55)]
    driver.oracle.texts = [prompt + reference.greedy(folder, prompt, 45) for prompt in prompts]
    driver.poison()
    replies = [driver.submit(prompt, 45) for prompt in prompts]
    driver.finish()
    assert 10 < driver.scheduler.drafting.accepted < driver.scheduler.drafting.drafted
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_matches(folder, prompt, reply.tokens, reply.logprobs)
        longer = [*prompt, *reply.tokens, 300]
        after = driver.generate(longer, 2)
        assert after.cached == len(longer) - 2
        reference.assert_matches(folder, longer, after.tokens, after.logprobs)


def grammar(lark):
    return LLMatcher.grammar_from_lark(lark)


RULES = {
    "seeded": {"temperature": 0.3, "top_k": 20, "top_p": 0.9, "seed": 3, "logprobs": 2},
    "penalties": {
        "logit_bias": dict.fromkeys(range(400, 406), 14.0),
        "frequency_penalty": 0.4,
        "presence_penalty": 0.7,
        "repetition_penalty": 1.1,
    },
    "min_tokens": {"logit_bias": {500: 50.0}, "stop_tokens": (500,), "min_tokens": 7},
    "bad words": {"logit_bias": {400: 60.0, 401: 40.0}, "bad_words": ((400, 400, 400),)},
    "no token left": {"allowed_token_ids": b"\x90\x01\0\0", "bad_words": ((400,) * 4,)},
    "grammar": {"grammar": grammar('start: /[a-m]{30}/ "." /[n-z]{20}/')},
    "grammar that cannot go back": {
        "grammar": grammar("start: x /[n-z]+/\nx[max_tokens=5]: /[a-m]+/")
    },
    "grammar that ends": {"grammar": grammar("start: /[a-m]{4}/"), "stop_tokens": (END_OF_TEXT,)},
    "grammar that ends before the reply": {"grammar": grammar("start: /[a-m]{4}/")},
    "grammar after reasoning": {
        "thinking_budget": ThinkingBudget(2, CLOSER),
        "grammar": grammar('start: "{" /[a-m]{30}/ "}"'),
        "grammar_after": CLOSER,
    },
}


@pytest.mark.parametrize("rules", RULES)
def test_a_requests_rules_see_the_drafts_before_each_token(rules, plain, guided, headed):
    expected = plain.generate(PROMPT, 24, **RULES[rules])
    guided.oracle.texts = [PROMPT + expected.tokens]
    for guided.oracle.wrong in 0, 0.3:
        accepted = guided.scheduler.drafting.accepted
        assert_same(guided.generate(PROMPT, 24, **RULES[rules]), expected)
        assert guided.oracle.wrong or guided.scheduler.drafting.accepted > accepted
    beside = headed.submit(PROMPT[:9], 24)
    assert_same(headed.generate(PROMPT, 24, **RULES[rules]), expected)
    assert len(beside.tokens) == 24


@pytest.mark.parametrize("length", range(14, 19))
def test_a_stop_among_right_drafts_leaves_a_checkpoint_at_the_replys_end(length, plain, headed):
    """Neither the accepted drafts after it nor the step in flight may get into that state."""
    prompt = random_prompt(20, length)
    free = plain.generate(prompt, length).tokens
    rules = {"stop_tokens": (free[-1],), "salt": "stops"}
    reply = headed.generate(prompt, 60, **rules)
    assert (reply.tokens, reply.finish) == (free[: free.index(free[-1]) + 1], "stop")
    longer = [*prompt, *reply.tokens, 300, 301]
    after = headed.generate(longer, 3, salt="stops")
    assert after.cached == len(longer) - 2
    assert_same(after, plain.generate(longer, 3))


@pytest.mark.parametrize("keeps_state", [True, pytest.param(False, marks=THOROUGH)])
def test_preempted_sequences_go_on_exactly(qwen_head_folder, keeps_state):
    """The second gives way. Its checkpoint lasts only if the first needs no further page."""
    driver = Driver(qwen_head_folder, speculative_config=MTP, kv_cache_tokens=5 * 64)
    prompts = [random_prompt(length, length) for length in (60, 170)]
    replies = [driver.submit(prompt, 60 if keeps_state else 80) for prompt in prompts]
    driver.finish()
    assert driver.scheduler.preemptions and driver.scheduler.drafting.accepted
    assert (driver.scheduler.prefilled_tokens < 60 + 170 + 10) == keeps_state
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.assert_matches(qwen_head_folder, prompt, reply.tokens, reply.logprobs)


@THOROUGH
def test_every_rank_takes_back_the_drafts_of_a_step_in_flight(qwen_head_folder, plain):
    """As on a GPU. A worker on a CPU plans no step ahead."""
    driver = Driver(qwen_head_folder, speculative_config=MTP, tensor_parallel_size=2)
    with contextlib.closing(driver.group):
        assert_same(driver.generate(PROMPT, 40), plain.generate(PROMPT, 40))
    assert 0 < driver.scheduler.drafting.accepted < driver.scheduler.drafting.drafted
