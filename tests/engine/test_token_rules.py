"""Allowed tokens, bad words and thinking budgets, against `transformers`' own logits."""

import pytest
import torch

from baton.protocol.messages import ThinkingBudget
from baton.protocol.tokens import pack
from tests.engine.driver import Driver
from tests.support.checkpoints import END_OF_TURN, TOKEN_IDS
from tests.support.reference import assert_matches, distributions, random_prompt

PROMPT = random_prompt(20)
OPEN, CLOSE = TOKEN_IDS["<think>"], TOKEN_IDS["</think>"]


@pytest.fixture(scope="module")
def driver(qwen_folder):
    return Driver(qwen_folder)


def test_each_row_takes_the_likeliest_of_its_own_allowed_tokens(qwen_folder, driver):
    sets = [[5, 700, 900], list(range(1000, 2000))]
    free = driver.submit(PROMPT, 8)
    replies = [driver.submit(PROMPT, 8, allowed_token_ids=pack(allowed)) for allowed in sets]
    driver.finish()
    assert_matches(qwen_folder, PROMPT, free.tokens, free.logprobs)
    for allowed, reply in zip(sets, replies, strict=True):
        best = distributions(qwen_folder, PROMPT, reply.tokens)[:, allowed].argmax(-1)
        assert reply.tokens == torch.tensor(allowed)[best].tolist()


def test_a_bad_word_is_barred_at_its_last_token_and_only_within_the_reply(driver):
    rules = {"logit_bias": {7: 90.0, 8: 60.0, 9: 30.0}}
    rules["bad_words"] = (7, 7, 7), (7, 8), (PROMPT[-1], 7), (5,)
    assert driver.generate(PROMPT, 6, **rules).tokens == [7, 7, 9, 7, 7, 9]
    assert driver.generate(PROMPT, 6, reply=[7, 7], **rules).tokens == [9, 7, 7, 9]
    assert driver.generate(PROMPT, 2, **rules | {"bad_words": ((7,), (8,))}).tokens == [9, 9]


@pytest.mark.parametrize("tokens", [0, 4])
def test_a_budget_closes_the_reasoning_once_in_any_batch_and_after_any_move(driver, tokens):
    chance = {"temperature": 100.0, "seed": 3, "logit_bias": {CLOSE: -100.0}}
    rules = chance | {"thinking_budget": ThinkingBudget(tokens, CLOSE)}
    alone = driver.generate(PROMPT, 8, **rules).tokens
    free = driver.submit(PROMPT, 8, **chance)
    resumed = [driver.submit(PROMPT, 8, reply=alone[:cut], **rules) for cut in range(8)]
    driver.finish()
    assert alone[: tokens + 1] == [*free.tokens[:tokens], CLOSE] and alone.count(CLOSE) == 1
    assert CLOSE not in free.tokens
    assert [reply.tokens for reply in resumed] == [alone[cut:] for cut in range(8)]


@pytest.mark.parametrize(
    ("said", "opener", "rest"),
    [
        ([CLOSE], None, [7, 7, 7, 7]),
        ([OPEN], OPEN, [7, 7, CLOSE, 7]),
        ([9, OPEN], OPEN, [7, 7, CLOSE, 7]),
        ([9, 9, 9, OPEN], OPEN, [7, 7, 7, 7]),
    ],
)
def test_a_budget_counts_only_while_the_reasoning_is_open(driver, said, opener, rest):
    rules = {"thinking_budget": ThinkingBudget(2, CLOSE, opener), "logit_bias": {7: 100.0}}
    assert driver.generate(PROMPT, len(said) + 4, reply=said, **rules).tokens == rest


def test_a_budget_waits_until_the_grammar_allows_the_closer(driver):
    grammar = f"start: <[7]> <[7]> <[7]>+ <[{CLOSE}]>"
    rules = {"thinking_budget": ThinkingBudget(1, CLOSE), "logit_bias": {7: 100.0}}
    reply = driver.generate(PROMPT, 4, grammar=grammar, stop_tokens=(END_OF_TURN,), **rules)
    assert reply.tokens == [7, 7, 7, CLOSE]


@pytest.mark.parametrize(
    "rules",
    [
        {"allowed_token_ids": pack([10**6])},
        {"bad_words": ((1, -1),)},
        {"thinking_budget": ThinkingBudget(0, 10**6)},
    ],
)
def test_a_token_outside_the_vocabulary_ends_its_own_request_only(driver, rules):
    broken, healthy = driver.submit(PROMPT, 2, **rules), driver.submit(PROMPT, 2)
    driver.finish()
    assert "outside the vocabulary" in broken.error and healthy.finish == "length"


def test_a_scored_token_has_its_rank(qwen_folder, driver):
    scored = driver.generate(PROMPT, 1, prompt_logprobs=0).prompt_logprobs
    order = distributions(qwen_folder, PROMPT[:1], PROMPT[1:]).argsort(descending=True).tolist()
    expected = [row.index(token) + 1 for row, token in zip(order, PROMPT[1:], strict=True)]
    assert [each.rank for each in scored] == pytest.approx(expected, abs=1)
    assert driver.generate(PROMPT[:5], 1).tokens[0] == order[4][0]
    best = driver.generate([*PROMPT[:5], order[4][0]], 1, prompt_logprobs=0).prompt_logprobs
    assert best[-1].rank == 1
