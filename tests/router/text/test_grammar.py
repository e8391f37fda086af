import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton_router.text import trial
from baton_router.text.calls import HERMES, LLAMA, XML
from baton_router.text.dialect import Unenforceable
from baton_router.text.grammar import ContentFormat, build
from baton_router.text.lark import GrammarTooLarge
from baton_router.text.parser import Parser, Syntax
from baton_router.text.template import ChatTemplate
from baton_router.text.tokenizer import Disguise
from tests.router.text.templates import PARAMETERS, xml_call
from tests.support.checkpoints import CHAT_TEMPLATE, END_OF_TURN

RICH = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f"]},
        "code": {"type": "string", "pattern": r"^\d{3}$"},
        "limit": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 5}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
    },
    "required": ["unit", "code", "limit", "place"],
    "$defs": {"place": PARAMETERS | {"additionalProperties": False}},
}
FUNCTIONS = {"weather": PARAMETERS, "rich": RICH, "now": {}}
NUMBER = ContentFormat("json", {"type": "integer"})


def wander(vocabulary, grammar, seed):
    """The text of a model that picks any allowed token."""
    choose, matcher, tokens = random.Random(seed).choice, LLMatcher(vocabulary, grammar.lark), []
    while END_OF_TURN not in tokens:
        tokens.append(choose([t for t, bias in enumerate(matcher.compute_logit_bias()) if bias]))
        assert matcher.consume_token(tokens[-1])
    return tokens[:-1]


def check_weather(arguments):
    assert isinstance(arguments.pop("city"), str)
    assert arguments.pop("days") in range(1, 10)
    assert arguments in ({}, {"metric": True}, {"metric": False})


@pytest.mark.parametrize("calls", [XML, HERMES, LLAMA])
@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_whatever_the_grammar_allows_parses_to_valid_calls(
    tokenizer, tokenizer_folder, vocabulary, calls, tags_are_tokens
):
    if not tags_are_tokens:
        renamed = (tokenizer_folder / "tokenizer.json").read_text().replace("tool_call>", "other>")
        vocabulary = LLTokenizer(renamed, eos_token=END_OF_TURN)
    syntax = Syntax("closed", calls, FUNCTIONS, enforced=True)
    grammar = build(tokenizer.added if tags_are_tokens else {}, syntax, None, must_call=True)
    seen = set()
    for seed in range(25):
        pieces = Parser(syntax).end(tokenizer.decode(wander(vocabulary, grammar, seed)))
        assert [kind for kind, _ in pieces] == ["call", "arguments"] * max(len(pieces) // 2, 1)
        for (_, name), (_, text) in zip(pieces[::2], pieces[1::2], strict=True):
            seen.add(name)
            arguments = json.loads(text)
            if name == "rich":
                assert arguments["unit"] in ("c", "f")
                assert len(arguments["code"]) == 3 and arguments["code"].isdigit()
                assert arguments["limit"] in (None, *range(6))
                check_weather(arguments["place"])
            elif name == "weather":
                check_weather(arguments)
            else:
                assert arguments == {}
    assert seen == set(FUNCTIONS)


def test_a_required_call_takes_what_the_template_writes_and_no_prose(tokenizer, accepts):
    call = xml_call("weather", city="São\nPaulo", days=3, metric=True)
    many = build(tokenizer.added, Syntax("closed", XML, FUNCTIONS), None, must_call=True)
    one = build(tokenizer.added, Syntax("closed", XML, FUNCTIONS, False), None, must_call=True)
    assert accepts(many, f"{call}\n{call}") and accepts(one, call)
    assert not accepts(one, f"{call}\n{call}")
    for wrong in "Sure. " + call, xml_call("other"), xml_call("weather", city="Oslo"), "":
        assert not accepts(many, wrong)


@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_strict_tools_leave_prose_free_and_hold_only_the_calls(tokenizer, accepts, tags_are_tokens):
    added = tokenizer.added if tags_are_tokens else {}
    grammar = build(added, Syntax("closed", XML, FUNCTIONS), None, strict=frozenset(FUNCTIONS))

    def check(text):
        return accepts(grammar, text if tags_are_tokens else Disguise(tokenizer.added)(text))

    assert check("No need for a <tool>.")
    assert check(xml_call("now"))
    assert check("Let me see.\n\n" + xml_call("weather", city="Oslo", days=1))
    assert not check("Let me see.\n\n" + xml_call("weather", city="Oslo", days=10))


def test_a_format_holds_only_after_the_reasoning(tokenizer, accepts):
    opened = build(tokenizer.added, Syntax("open", XML), NUMBER)
    assert accepts(opened, "Many?\n</think>\n\n42")
    assert not accepts(opened, "</think>\n\nmany") and not accepts(opened, "42")

    optional = build(tokenizer.added, Syntax("optional", XML), NUMBER)
    assert accepts(optional, "42") and accepts(optional, "<think>\nMany?\n</think>\n\n42")
    assert not accepts(optional, "<think>\nMany?")


@pytest.mark.parametrize("tags_are_tokens", [True, False])
def test_a_model_whose_template_knows_no_reasoning_cannot_think_its_way_out_of_a_format(
    tokenizer, vocabulary, tags_are_tokens
):
    prompt = ChatTemplate(tokenizer, CHAT_TEMPLATE, reasoning_format="qwen3").reasoning("Hi\n")
    syntax = Syntax(prompt, XML)
    grammar = build(tokenizer.added if tags_are_tokens else {}, syntax, NUMBER)
    matcher = LLMatcher(vocabulary, grammar.lark)
    allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
    assert {tokenizer.decode([token])[0] for token in allowed} == set("-0123456789")
    assert Parser(syntax).end("<think>Hm.</think>1") == [("reasoning", "Hm."), ("content", "1")]


@pytest.fixture(params=["tags are tokens", "tags are text"])
def holds(request, tokenizer, accepts):
    """Whether the grammar of some tools takes a text."""
    is_token = request.param == "tags are tokens"

    def check(text, functions=FUNCTIONS, reasoning="closed", calls=XML, must_call=True):
        syntax = Syntax(reasoning, calls, functions, enforced=True)
        grammar = build(
            tokenizer.added if is_token else {}, syntax, None, must_call, frozenset(functions)
        )
        return accepts(grammar, text if is_token else Disguise(tokenizer.added)(text))

    return check


GOOD, BAD = xml_call("weather", city="Oslo", days=1), xml_call("weather", city="Oslo", days=10)


def test_a_required_call_may_end_the_reasoning_but_nothing_else_may(holds):
    for text in f"Hm.\n\n{GOOD}", f"{GOOD}\nor\n</think>\n\n{GOOD}", f"A <tool_call> tag:\n{GOOD}":
        assert holds(text, reasoning="open")
    for text in "Hm.", f"Hm.\n{BAD}", f"{GOOD} or not", f"{GOOD}\n</think>\n\n", "A <tool_call>":
        assert not holds(text, reasoning="open")
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    assert holds(f"Hm.\n{call}", reasoning="open", calls=HERMES)
    assert not holds(f"Hm.\n{call} Hm.", reasoning="open", calls=HERMES)


@pytest.mark.parametrize("reasoning", ["closed", "open", "optional"])
def test_a_strict_call_without_its_opener_is_held_too(holds, reasoning):
    def check(text):
        return holds(text.replace("<tool_call>\n", ""), reasoning=reasoning, must_call=False)

    assert check(GOOD) and check(f"So:\n{GOOD}") and not check(f"So:\n{BAD}") and not check(BAD)
    assert check(f"<function=other>\nis text, and so is <function=now>\n{GOOD}")


@pytest.mark.parametrize("reasoning", ["closed", "open", "optional"])
@pytest.mark.parametrize("must_call", [True, False])
def test_a_model_that_keeps_writing_tags_gets_only_valid_calls_through(
    tokenizer, vocabulary, reasoning, must_call
):
    schema = {"properties": {"a": {"type": "string"}, "b": {"const": 1}}, "required": ["a", "b"]}
    syntax = Syntax(reasoning, XML, {"f": schema}, enforced=True)
    compiled = LLMatcher(vocabulary, build(tokenizer.added, syntax, None, must_call).lark)
    texts = ["<think>", "</think>", "<tool_call>", "\n</tool_call>", "\n", " ", "1", "x>\n", "f>\n"]
    texts += ["<function=", "</function>", "<parameter=a>\n", "<parameter=b>\n", "</parameter>"]
    texts += ["\n</parameter>\n", "\n<function=f>\n", "</tool_call>", "<|im_end|>"]
    choices, rng, calls = [tokenizer.encode(text) for text in texts], random.Random(0), 0
    for _ in range(60):
        matcher, tokens = compiled.deep_copy(), []
        while END_OF_TURN not in tokens:
            fitting = [each for each in choices if matcher.validate_tokens(each) == len(each)]
            step = rng.choice(fitting or [[t] for t in range(256) if matcher.validate_tokens([t])])
            assert matcher.consume_tokens(step)
            tokens += step
        pieces = Parser(syntax).end(tokenizer.decode(tokens[:-1]))
        arguments = [json.loads(text) for kind, text in pieces if kind == "arguments"]
        assert arguments or not must_call, tokenizer.decode(tokens)
        assert all(each.keys() == {"a", "b"} and each["b"] == 1 for each in arguments)
        calls += len(arguments)
    assert calls


def test_a_call_that_nothing_requires_may_be_cut_into_tokens_in_any_way(tokenizer, vocabulary):
    grammar = build(tokenizer.added, Syntax("closed", XML, FUNCTIONS), None)
    matcher = LLMatcher(vocabulary, grammar.lark)
    letters = [token for char in "\n<function=weather>" for token in tokenizer.encode(char)]
    for token in tokenizer.added["<tool_call>"], *letters:
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)


def fits(holds, schema, **arguments):
    return holds(xml_call("f", **arguments), {"f": schema})


def test_xml_arguments_come_in_any_order_and_each_at_most_once(holds):
    assert holds(xml_call("weather", metric=True, days=1, city=""))
    assert not holds(GOOD.replace("</function>", "<parameter=days>\n1\n</parameter>\n</function>"))
    wide = {"properties": {f"p{n}": {"type": "integer"} for n in range(70)}}
    assert fits(holds, wide, p1=1, p69=2) and not fits(holds, wide, p1="x")


def test_a_string_may_hold_any_tag_but_a_line_that_is_its_own_closing_tag(holds):
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
    value = "End with </parameter>\n</function>\n<parameter=b>\n  </parameter>"
    assert fits(holds, schema, a=value) and not fits(holds, schema, a="x\n</parameter>\ny")
    parser = Parser(Syntax("closed", XML, {"f": schema}, enforced=True))
    assert json.loads(parser.end(xml_call("f", a=value))[1][1]) == {"a": value}


@pytest.mark.parametrize("most", [200, 2000])
def test_a_string_with_a_long_limit_can_be_closed(holds, most):
    schema = {"properties": {"a": {"type": "string", "minLength": 1, "maxLength": most}}}
    assert fits(holds, schema, a="short") and fits(holds, schema, a="x" * most)
    for wrong in "", "x" * (most + 1), "x\n</parameter>\ny":
        assert not fits(holds, schema, a=wrong)


def test_all_of_holds_arguments_to_each_of_its_parts(holds):
    one = {"properties": {"n": {"minimum": 2}, "s": {"pattern": "a"}}, "required": ["s"]}
    two = {"properties": {"n": {"type": "integer", "maximum": 3}, "s": {"maxLength": 2}}}
    schema = {"allOf": [{"$ref": "#/definitions/one"}, two], "definitions": {"one": one}}
    assert fits(holds, schema, n=2, s="ba")
    for wrong in {"n": 2}, {"s": "b"}, {"s": "aaa"}, {"s": "a", "n": 1}, {"s": "a", "n": 4}:
        assert not fits(holds, schema, **wrong)


def test_further_keys_are_taken_only_as_the_schema_says(holds):
    schema = {"properties": {"a": {"const": "x"}}, "additionalProperties": {"type": "integer"}}
    assert fits(holds, schema, b=1, a="x", ab=2)
    assert not fits(holds, schema, b="x") and not fits(holds, schema, a=1)
    patterned = {"patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}
    assert fits(holds, patterned, **{"x-a": 1}) and not fits(holds, patterned, y=1)
    assert fits(holds, {"type": "object"}, any="thing")
    assert not fits(holds, {"type": "object", "properties": {}}, any="thing")
    counted = {"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 1, "maxProperties": 2}
    assert [fits(holds, counted, **dict.fromkeys("abc"[:n], 1)) for n in range(4)] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": ["integer", "null"]}, None, "x"),
        ({"type": "integer", "nullable": True}, "null", "x"),
        ({"const": True}, True, False),
        ({"type": "string", "format": "date"}, "2026-02-28", "2026-02-31"),
        ({"type": "string", "pattern": "^a$|^b/c$"}, "b/c", "ab/c"),
        ({"type": ["string", "null"], "pattern": "^[a-z]{5}$"}, None, "abc"),
        ({"enum": ["10x", 1]}, 1, 10),
        ({"items": {"type": "integer"}}, [1], [[]]),
    ],
)
def test_an_xml_value_is_held_to_its_schema(holds, schema, right, wrong):
    root = {"properties": {"v": schema}}
    assert fits(holds, root, v=right) and not fits(holds, root, v=wrong)


def test_a_thousand_strict_tools_stay_within_the_limits_of_the_matcher(tokenizer, vocabulary):
    functions = {f"tool_{n}": PARAMETERS for n in range(1000)}
    grammar = build(tokenizer.added, Syntax("open", XML, functions), None)
    matcher = LLMatcher(vocabulary, grammar.lark)
    for token in tokenizer.encode("Hm.\n</think>\n\nSo:\n" + GOOD.replace("weather", "tool_7")):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)


def test_with_tools_and_a_format_the_reply_is_either(tokenizer, accepts):
    grammar = build(tokenizer.added, Syntax("closed", XML, FUNCTIONS), NUMBER)
    assert accepts(grammar, "42") and accepts(grammar, xml_call("now"))
    assert not accepts(grammar, "many")


def test_patterns_and_choices_are_enforced(accepts):
    pattern = build({}, None, ContentFormat("regex", r"\d+/\d+"))
    assert accepts(pattern, "3/4") and not accepts(pattern, "3/")
    choice = build({}, None, ContentFormat("choice", ["sí", 'say "no"']))
    assert accepts(choice, "sí") and accepts(choice, 'say "no"') and not accepts(choice, "si")


@pytest.mark.parametrize(
    "text", ['root ::= sum # a note\nsum ::= [0-9] ("+" sum)?', 'start: D ("+" D)*\nD: /[0-9]/']
)
def test_a_clients_own_grammar_holds_after_the_reasoning(tokenizer, accepts, text):
    grammar = build(tokenizer.added, Syntax("open"), ContentFormat("grammar", text))
    assert accepts(grammar, "Hm.</think>\n\n1+2") and not accepts(grammar, "Hm.</think>\n\n1+")


def test_a_grammar_with_a_syntax_error_is_refused():
    with pytest.raises(Unenforceable, match="not valid GBNF"):
        build({}, None, ContentFormat("grammar", "root ::= ("))
    assert trial.fault(build({}, None, ContentFormat("grammar", "start: missing")).lark)


def test_references_that_loop_allow_anything_but_many_of_them_are_refused(monkeypatch):
    monkeypatch.setattr("baton_router.text.lark._MOST_CHARS", 2**18)

    def looping(count):
        keys = {f"p{n}": {"$ref": "#/$defs/loop", "minLength": n} for n in range(count)}
        schema = {"properties": keys, "$defs": {"loop": {"$ref": "#/$defs/loop"}}}
        return build({}, Syntax("closed", XML, {"f": schema}), None, must_call=True)

    assert "<parameter=p1>" in looping(2).lark
    with pytest.raises(GrammarTooLarge):
        looping(100)


def test_a_bound_that_means_no_limit_compiles():
    schema = {"type": "array", "maxItems": 2**31 - 1, "items": {"maxLength": 2**31 - 1}}
    assert trial.fault(build({}, None, ContentFormat("json", schema)).lark) is None


def test_a_schema_that_would_crash_the_compiler_is_only_refused():
    chain = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(3000)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d3000": {}}}
    assert "too deep" in trial.fault(build({}, None, ContentFormat("json", schema)).lark)


def test_references_in_an_xml_argument_lead_where_they_do_in_the_whole_schema(tokenizer, accepts):
    many = {"type": "array", "items": {"$ref": "#/properties/one"}}
    schema = {"properties": {"one": {"type": "integer"}, "many": many}}
    grammar = build(tokenizer.added, Syntax("closed", XML, {"f": schema}), None, must_call=True)
    assert accepts(grammar, xml_call("f", many="[1, 2]"))
    assert not accepts(grammar, xml_call("f", many="[[]]"))


def test_arguments_that_are_a_union_must_fit_one_of_its_branches(tokenizer, accepts):
    schema = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    schema["anyOf"] = [{"required": ["a"]}, {"required": ["b"]}]
    grammar = build(tokenizer.added, Syntax("closed", XML, {"f": schema}), None, must_call=True)
    assert accepts(grammar, xml_call("f", a=1)) and accepts(grammar, xml_call("f", b=1))
    assert not accepts(grammar, xml_call("f")) and not accepts(grammar, xml_call("f", a="x"))
