import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton_router.text import trial
from baton_router.text.calls import HERMES, LLAMA, XML
from baton_router.text.grammar import ContentFormat, build
from baton_router.text.parser import Parser, Syntax
from baton_router.text.tokenizer import Disguise
from tests.router.text.templates import PARAMETERS, xml_call
from tests.support.checkpoints import END_OF_TURN, TOKEN_IDS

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


@pytest.fixture(scope="module")
def vocabulary(tokenizer_folder):
    return LLTokenizer((tokenizer_folder / "tokenizer.json").read_text(), eos_token=END_OF_TURN)


@pytest.fixture
def accepts(tokenizer, vocabulary):
    def check(grammar, text):
        matcher = LLMatcher(vocabulary, grammar.lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    return check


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
    syntax = Syntax("closed", calls, FUNCTIONS)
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
    assert opened.after == TOKEN_IDS["</think>"]
    assert accepts(opened, "\n\n42") and not accepts(opened, "\n\nmany")

    optional = build(tokenizer.added, Syntax("optional", XML), NUMBER)
    assert optional.after is None
    assert accepts(optional, "42") and accepts(optional, "<think>\nMany?\n</think>\n\n42")
    assert not accepts(optional, "<think>\nMany?")


def test_with_tools_and_a_format_the_reply_is_either(tokenizer, accepts):
    grammar = build(tokenizer.added, Syntax("closed", XML, FUNCTIONS), NUMBER)
    assert accepts(grammar, "42") and accepts(grammar, xml_call("now"))
    assert not accepts(grammar, "many")


def test_patterns_and_choices_are_enforced(accepts):
    pattern = build({}, None, ContentFormat("regex", r"\d+/\d+"))
    assert accepts(pattern, "3/4") and not accepts(pattern, "3/")
    choice = build({}, None, ContentFormat("choice", ["sí", 'say "no"']))
    assert accepts(choice, "sí") and accepts(choice, 'say "no"') and not accepts(choice, "si")


def test_a_bound_that_means_no_limit_compiles():
    schema = {"type": "array", "maxItems": 2**31 - 1, "items": {"maxLength": 2**31 - 1}}
    assert trial.fault(build({}, None, ContentFormat("json", schema)).lark) is None


def test_a_schema_that_would_crash_the_compiler_is_only_refused():
    chain = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(3000)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d3000": {}}}
    assert "too deep" in trial.fault(build({}, None, ContentFormat("json", schema)).lark)


def test_a_keyword_that_cannot_be_enforced_is_named_unless_the_schema_is_lenient():
    schema = {"type": "array", "uniqueItems": True}
    assert "uniqueItems" in trial.fault(build({}, None, ContentFormat("json", schema)).lark)
    assert trial.fault(build({}, None, ContentFormat("json", schema, lenient=True)).lark) is None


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


@pytest.mark.parametrize("calls", [XML, HERMES])
def test_a_pattern_that_looks_ahead_is_refused_only_in_a_strict_tool(calls):
    schema = {"properties": {"email": {"type": "string", "pattern": r"^(?!\.).+@.+$"}}}
    syntax = Syntax("closed", calls, {"f": schema})
    assert trial.fault(build({}, syntax, None, must_call=True).lark) is None
    assert "regex" in trial.fault(build({}, syntax, None, True, strict=frozenset("f")).lark)
