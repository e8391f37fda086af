"""How a grammar holds the calls of Kimi, DeepSeek and GLM."""

import json
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton_router.text import trial
from baton_router.text.calls import DEEPSEEK_V4, GLM, KIMI
from baton_router.text.grammar import ContentFormat, build
from baton_router.text.parser import Parser, Syntax
from baton_router.text.tokenizer import Disguise, Tokenizer
from tests.router.text.families import dsml, write_markup_tokenizer, written
from tests.router.text.templates import PARAMETERS
from tests.router.text.test_grammar import FUNCTIONS, check_weather, wander
from tests.support.checkpoints import END_OF_TURN, write_tokenizer

pytestmark = pytest.mark.parametrize("calls", [KIMI, DEEPSEEK_V4, GLM], ids=lambda f: f.style)
OSLO = "weather", {"city": "Oslo", "days": 1}


class Model:
    def __init__(self, folder, markup):
        file = folder / "tokenizer.json"
        if markup == "text":
            write_tokenizer(folder)
            file.write_text(re.sub("tool_call>|think>", r"other_\g<0>", file.read_text()))
        else:
            write_markup_tokenizer(folder, special=markup == "special tokens")
        self.tokenizer = Tokenizer(folder)
        self.vocabulary = LLTokenizer(file.read_text(), eos_token=END_OF_TURN)

    def grammar(self, syntax, must_call=True, content=None):
        return build(self.tokenizer.added, syntax, content, must_call, frozenset(syntax.functions))

    def holds(self, text, syntax, **options):
        """As on a worker, a token must be in the mask, and the reply must be able to end."""
        matcher = LLMatcher(self.vocabulary, self.grammar(syntax, **options).lark, log_level=0)
        for token in *self.tokenizer.encode(text), END_OF_TURN:
            allowed = matcher.compute_logit_bias()[token]
            assert not matcher.is_error(), matcher.get_error()
            if not allowed:
                return False
            assert matcher.consume_token(token)
        return True


@pytest.fixture(
    scope="module",
    params=[
        "added tokens",
        *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("special tokens", "text")),
    ],
)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("markup"), request.param)


def syntax(calls, functions=FUNCTIONS, reasoning="closed", parallel=True):
    return Syntax(reasoning, calls, functions, parallel, enforced=True)


def made(text, syntax):
    pieces = [piece for piece in Parser(syntax).end(text) if piece[0] in ("call", "arguments")]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return [(name, json.loads(arguments)) for (_, name), (_, arguments) in pairs]


def test_a_required_call_is_what_the_model_was_trained_to_write_and_no_more(model, calls):
    one, two = written(calls, OSLO), written(calls, OSLO, ("now", {}))
    assert model.holds(two, syntax(calls)) and model.holds(one, syntax(calls, parallel=False))
    assert not model.holds(two, syntax(calls, parallel=False))
    wrong = [("other", {}), ("weather", {"city": "Oslo"}), ("weather", OSLO[1] | {"days": 10})]
    for text in "", f"So{one}", f"{one}So", *(written(calls, call) for call in wrong):
        assert not model.holds(text, syntax(calls))
    assert trial.fault(model.grammar(syntax(calls)).lark) is None


def test_strict_tools_leave_prose_free_of_all_but_markup(model, calls):
    def holds(text):
        return model.holds(text, syntax(calls), must_call=False)

    assert holds("a < b <") and holds("So <" + written(calls, OSLO)) and holds(written(calls, OSLO))
    assert not holds("So" + written(calls, ("weather", {}))) and not holds(f"A {calls.tokens[0]} b")


def test_the_reasoning_cannot_end_a_reply_that_owes_a_call_or_a_format(model, calls):
    call, thinking = written(calls, OSLO), syntax(calls, reasoning="open")
    for text in f"Hm.</think>{call}", f"Hm.{call}", f"{call} or</think>{call}":
        assert model.holds(text, thinking) and made(text, thinking) == [OSLO]
    for text in "Hm.", "Hm.</think>", f"{call} or not":
        assert not model.holds(text, thinking)
    either = {"must_call": False, "content": ContentFormat("json", {"type": "integer"})}
    for answer, fits in (call, True), ("42", True), ("many", False):
        assert model.holds(f"Hm.</think>{answer}", thinking, **either) == fits


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string", "maxLength": 500}, ["", "\n</b> <\n", "x" * 500], ["x" * 501]),
        ({"type": ["integer", "null", "boolean"]}, [1, None, False], ["x", "None"]),
        ({"enum": ["10x", 1]}, ["10x", 1], [10]),
        ({}, ["x", 1.5, [1], None], []),
    ],
)
def test_a_value_is_held_to_its_schema_and_read_back(model, calls, schema, right, wrong):
    for root in {"properties": {"v": schema}}, {"additionalProperties": schema or True}:
        one = syntax(calls, {"f": root})
        for value in right:
            text = written(calls, ("f", {"v": value}))
            assert model.holds(text, one) and made(text, one) == [("f", {"v": value})]
        assert not any(model.holds(written(calls, ("f", {"v": value})), one) for value in wrong)


def test_json_may_spell_a_closing_tag(calls):
    arguments = {"v": [dsml("</@parameter>"), "</arg_value></tool_call>", "<|tool_call_end|>"]}
    one = syntax(calls, {"f": {"properties": {"v": {"type": "array"}}}})
    assert made(written(calls, ("f", arguments)), one) == [("f", arguments)]


def test_whatever_the_grammar_allows_parses_to_valid_calls(model, calls):
    grammar, seen = model.grammar(syntax(calls)), set()
    for seed in range(12):
        text = model.tokenizer.decode(wander(model.vocabulary, grammar, seed))
        assert made(text, syntax(calls))
        for name, arguments in made(text, syntax(calls)):
            seen.add(name)
            if name == "now":
                assert arguments == {}
            else:
                check_weather(arguments["place"] if name == "rich" else arguments)
    assert seen == set(FUNCTIONS)


@pytest.mark.thorough
@pytest.mark.parametrize("reasoning", ["closed", "open", "optional"])
@pytest.mark.parametrize("must_call", [True, False])
def test_a_model_that_keeps_writing_markup_gets_only_valid_calls_through(
    model, calls, reasoning, must_call
):
    schema = {"properties": {"a": {"maxLength": 30}, "b": {"const": 1}}, "required": ["a", "b"]}
    schema["properties"]["a"]["type"] = "string"
    one, rng = syntax(calls, {"f": schema}, reasoning), random.Random(0)
    compiled = LLMatcher(model.vocabulary, model.grammar(one, must_call).lark, log_level=0)
    call = written(calls, ("f", {"a": "x", "b": 1}))
    texts = ["<think>", "</think>", "\n", "<", "</parameter>", "|DSML|", '<invoke name="f">']
    texts += [call, written(calls, ("f", {})), calls.opener, *calls.tokens]
    as_text = Disguise(model.tokenizer.added)(texts)
    choices = [model.tokenizer.encode(each) for each in [*texts, *as_text]]
    whole = model.tokenizer.encode(call)
    choices += [whole[at : at + size] for at in range(len(whole)) for size in (1, 7)]
    count = 0
    for _ in range(15):
        matcher, tokens = compiled.deep_copy(), []
        while END_OF_TURN not in tokens:
            fitting = [each for each in choices if matcher.validate_tokens(each) == len(each)]
            fitting += [[END_OF_TURN]] * 5 * matcher.is_accepting()
            step = rng.choice(fitting or [[t] for t in range(256) if matcher.validate_tokens([t])])
            assert all(map(matcher.consume_token, step))
            tokens += step
        text = model.tokenizer.decode(tokens[:-1])
        found = made(text, one)
        assert found or not must_call, text
        assert all(each.keys() == {"a", "b"} and each["b"] == 1 for _, each in found), text
        count += len(found)
    assert count


@pytest.mark.thorough
def test_a_thousand_strict_tools_stay_within_the_limits_of_the_matcher(model, calls):
    many = syntax(calls, {f"tool_{n}": PARAMETERS for n in range(1000)}, "open")
    text = "Hm.</think>So:" + written(calls, ("tool_7", OSLO[1]), ("tool_77", OSLO[1]))
    assert model.holds(text, many, must_call=False)
