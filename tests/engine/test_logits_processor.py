"""Penalties, biases, min_tokens, grammars and logprobs, against `transformers`' own logits."""

import json
import re
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer

from baton.engine import logits_processor
from baton.engine.logits_processor import LogitsProcessor
from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.sequence import Sequence
from tests.engine.driver import Driver
from tests.support.checkpoints import END_OF_TEXT, END_OF_TURN, TOKEN_IDS
from tests.support.reference import assert_matches, distributions, load, random_prompt, score

ENDS = (END_OF_TEXT, END_OF_TURN)
DIGITS = r'start: /[0-9]{12}/ "!"'
PROMPT = random_prompt(40)
RULES = [
    {"repetition_penalty": 0.3},
    {"repetition_penalty": 3.0, "logit_bias": {PROMPT[0]: 6.0, 1000: 9.0}},
    {"presence_penalty": 2.0, "logit_bias": {1000: 5.0, 1001: 5.0}},
    {"frequency_penalty": 1.5, "logit_bias": {1000: 12.0}},
]


@pytest.fixture(scope="module")
def driver(qwen_folder):
    return Driver(qwen_folder, max_num_batched_tokens=17)


@pytest.fixture(scope="module")
def decode(qwen_folder):
    return Tokenizer.from_file(str(qwen_folder / "tokenizer.json")).decode


@torch.inference_mode()
def greedy_under(folder, reply, rules):
    """The token that the rules make likeliest after each prefix of `reply`."""
    logits = load(folder)(torch.tensor([PROMPT + reply])).logits[0, len(PROMPT) - 1 : -1]
    penalty = rules.get("repetition_penalty", 1)
    for length, row in enumerate(logits):
        for token in set(PROMPT + reply[:length]):
            row[token] *= 1 / penalty if row[token] > 0 else penalty
        for token, count in Counter(reply[:length]).items():
            row[token] -= rules.get("presence_penalty", 0) + count * rules.get(
                "frequency_penalty", 0
            )
        for token, bias in rules.get("logit_bias", {}).items():
            row[token] += bias
    return logits.argmax(-1).tolist()


def test_each_row_of_a_batch_gets_its_own_penalties_and_reports_raw_logprobs(qwen_folder, driver):
    plain = driver.submit(PROMPT, 24)
    replies = [driver.submit(PROMPT, 24, **rules) for rules in RULES]
    driver.finish()
    assert_matches(qwen_folder, PROMPT, plain.tokens, plain.logprobs)
    for rules, reply in zip(RULES, replies, strict=True):
        assert reply.tokens == greedy_under(qwen_folder, reply.tokens, rules)
        bias_alone = {"logit_bias": rules.get("logit_bias", {})}
        assert reply.tokens != greedy_under(qwen_folder, reply.tokens, bias_alone)
        assert_matches(qwen_folder, PROMPT, reply.tokens, reply.logprobs, sampled=True)


def test_choices_share_one_copy_of_a_large_bias_and_of_the_prompts_penalty(
    qwen_folder, driver, monkeypatch
):
    monkeypatch.setattr(logits_processor, "COPIED_ENTRIES", 100)
    uploaded, upload = [], logits_processor.upload
    monkeypatch.setattr(
        logits_processor, "upload", lambda a, d: uploaded.append(a.size) or upload(a, d)
    )
    bias = {token: token % 7 / 3 for token in range(2000)}
    rules = {"repetition_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": bias}
    sampling = Sampling(max_tokens=12, temperature=0, **rules)
    fields = {"tokens": pack(PROMPT), "prompt_len": 40, "sampling": sampling, "group": "g"}
    choices = [Sequence(Job(request=f"g{n}", attempt=0, **fields), "") for n in range(6)]
    for choice in choices:
        choice.processor = LogitsProcessor(choice.job, driver.engine.runner.grammars)
        driver.scheduler.add(choice)
    assert len({id(each.processor.bias) for each in choices}) == 1
    assert len({id(each.processor.prompt_penalty) for each in choices}) == 1
    driver.finish()
    assert max(uploaded) == len(bias)
    (reply,) = {tuple(choice.tokens[40:]) for choice in choices}
    assert list(reply) == greedy_under(qwen_folder, list(reply), rules)


@pytest.mark.parametrize("rules", [*RULES, {"grammar": DIGITS, "stop_tokens": ENDS}])
def test_a_resumed_reply_goes_on_under_the_same_rules(driver, rules):
    whole = driver.generate(PROMPT, 20, **rules).tokens
    assert whole[:7] + driver.generate(PROMPT, 20, reply=whole[:7], **rules).tokens == whole


def test_a_stop_token_comes_as_soon_as_min_tokens_allows(driver):
    eager = {"logit_bias": {END_OF_TURN: 100.0}, "stop_tokens": ENDS}
    reply = driver.generate(PROMPT, 20, min_tokens=5, **eager)
    assert (reply.tokens.index(END_OF_TURN), reply.finish) == (5, "stop")


def test_a_grammar_holds_its_own_row_only_and_then_ends_it(qwen_folder, driver, decode):
    schema = {"type": "array", "items": {"enum": ["é", 1]}, "minItems": 2, "maxItems": 2}
    array = "start: %json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
    free = driver.submit(PROMPT, 30)
    digits, items = (
        driver.submit(PROMPT, 30, grammar=grammar, stop_tokens=ENDS, temperature=1.0)
        for grammar in (DIGITS, array)
    )
    driver.finish()
    assert_matches(qwen_folder, PROMPT, free.tokens, free.logprobs)
    assert re.fullmatch(r"\d{12}!", decode(digits.tokens))
    assert [item in ("é", 1) for item in json.loads(decode(items.tokens))] == [True, True]
    assert digits.finish == items.finish == "stop"


def test_a_grammar_waits_for_the_end_of_the_reasoning_in_the_reply(driver, decode):
    end = TOKEN_IDS["</think>"]
    held = {"grammar": DIGITS, "grammar_after": end, "stop_tokens": ENDS}
    prompt = [*PROMPT, end]
    assert driver.generate(prompt, 5, **held).tokens == driver.generate(prompt, 5).tokens
    reply = driver.generate(PROMPT, 20, logit_bias={end: 100.0}, **held)
    assert reply.tokens[0] == end and re.fullmatch(r"\d{12}!", decode(reply.tokens[1:]))


def test_a_grammar_that_fails_ends_its_request_only_and_does_not_quote_the_reply(driver):
    broken = driver.submit(PROMPT, 5, grammar="start: missing")
    strayed = driver.submit(PROMPT, 20, grammar=DIGITS, reply=[22, 23, 24, 25, 1000])
    healthy = driver.submit(PROMPT, 5)
    driver.finish()
    assert "missing" in broken.error and not broken.tokens
    assert "grammar" in strayed.error and not re.search("7.?8.?9", strayed.error)
    assert healthy.finish == "length"


def test_a_grammar_that_is_too_wide_after_its_forced_text_fails_before_any_step(driver):
    words = " | ".join(f'"x{n}" "!"' for n in range(2500))
    wide = f'start: "a long text that is forced: " ({words})'
    assert "items" in driver.engine.runner.grammars.compile(wide)
    reasoned = f"start: /(?s:.*)/ <[{TOKEN_IDS['</think>']}]> /\\n{{1,2}}/? ({words})"
    assert "items" in driver.engine.runner.grammars.compile(reasoned)


def test_prompt_logprobs_span_chunks_and_a_cached_prompt(qwen_folder, driver):
    driver.generate(PROMPT, 1)
    scored = driver.generate(PROMPT, 1, prompt_logprobs=3).prompt_logprobs
    expected = list(score(qwen_folder, PROMPT[:1], PROMPT[1:]))
    assert [each.logprob for each in scored] == pytest.approx(expected, abs=1e-3)
    top = distributions(qwen_folder, PROMPT[:1], PROMPT[1:]).topk(3)
    assert [each.top_tokens for each in scored] == top.indices.tolist()
