import contextlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from baton_router.text import patterns, trial
from baton_router.text.calls import HERMES, XML
from baton_router.text.dialect import Unenforceable
from baton_router.text.grammar import ContentFormat, build
from baton_router.text.lark import GrammarTooLarge
from baton_router.text.parser import Parser, Syntax
from tests.router.text.templates import xml_call

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
MAP = {"type": "object", "additionalProperties": INTEGER}


def held_to(schema):
    return build({}, None, ContentFormat("json", schema))


@pytest.mark.parametrize(
    ("pattern", "right", "wrong"),
    [
        (r"^[^]{2}$", "a\n", "abc"),
        (r"^[[\]&&~~]+$", "[&~]", "a"),
        (r"^[\w\-.\/]+\:\<$", "a-/.:<", "é:<"),
        (r"^[\w-.]$", "-", ","),
        (r"^{\d+?}$", "{12}", "{\u0661}"),
        (r"^(?<year>\d{4})$|^now$", "now", "2026now"),
        (r"(^|/)src(/|$)", "a/src", "asrc"),
        (r"^\p{Lu}\u00e9\u{1F600}\uD83D\uDE00\cJ$", "Äé😀😀\n", "äé😀😀\n"),
        (r"(?i)\Aa|b\Z", "xB", "xA"),
        (r'^[^"\\]\\$', "a\\", "a/"),
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(tokenizer, accepts, pattern, right, wrong):
    schema = STRING | {"pattern": pattern}
    for text, fits in (right, True), (wrong, False):
        assert accepts(held_to(schema), json.dumps(text, ensure_ascii=False)) == fits
        syntax = Syntax("closed", XML, {"f": {"properties": {"v": schema}}})
        grammar = build(tokenizer.added, syntax, None, True, frozenset("f"))
        assert accepts(grammar, xml_call("f", v=text)) == fits


PARTS = ["a", "b", ".", "[ab]", "[^a]", "(", "(?:", ")", "|", "^", "$", "*", "+?", "{2}", r"\d"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(PARTS), max_size=7).map("".join), st.lists(st.text("ab1", max_size=4))
)
def test_a_translated_pattern_finds_what_the_original_does(pattern, texts):
    try:
        translated = patterns.translate(pattern)
    except patterns.Untranslatable:
        return
    for text in texts:
        assert bool(re.fullmatch(translated, text)) == bool(re.search(pattern, text))


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
        ({"type": "STRING", "nullable": True}, None, 1),
        ({"type": "list", "items": {"type": "int"}, "uniqueItems": False}, [1, 1], ["a"]),
        ({"items": [STRING, INTEGER], "additionalItems": False}, ["a", 1], ["a", 1, 1]),
        (MAP | {"propertyNames": STRING}, {"a": 1}, {"a": "b"}),
        (MAP | {"propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        (MAP | {"propertyNames": {"pattern": "^x"}}, {"xa": 1}, {"ax": 1}),
        (MAP | {"propertyNames": {"minLength": 2}}, {"aa": 1}, {"a": 1}),
        ({"properties": {"a": INTEGER}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        (STRING | {"format": "uri-reference", "maxLength": 2.0, "minLength": None}, "..", "abc"),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, -5, 0.5),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 0.5, -1),
        ({"$schema": "mine", "$ref": "#/$defs/Größe[a b]", "$defs": {"Größe[a b]": STRING}}, "", 1),
        ({"$ref": "#/$defs/a/anyOf/1", "$defs": {"a": {"anyOf": [STRING, INTEGER]}}}, 1, "a"),
        ({"$ref": "Place", "$defs": {"a": STRING | {"$id": "Place"}}}, "a", 1),
        ({"$ref": "#place", "$defs": {"a": STRING | {"$anchor": "place"}}}, "a", 1),
        ({"type": "array", "items": {"$ref": "#"}}, [[[]]], [[1]]),
        ({"type": "object", "properties": [], "required": None}, {}, []),
        (STRING | {"$defs": {"unused": {"uniqueItems": True}}}, "a", 1),
        (
            {"const": {"pattern": "(?=", "maxItems": 2**31}},
            {"pattern": "(?=", "maxItems": 2**31},
            {},
        ),
        ({"properties": {"not": INTEGER, "if": STRING}}, {"not": 1, "if": ""}, {"if": 1}),
    ],
)
def test_schemas_of_other_dialects_are_enforced(accepts, schema, right, wrong):
    assert accepts(held_to(schema), json.dumps(right))
    assert not accepts(held_to(schema), json.dumps(wrong))


@pytest.mark.parametrize("calls", [XML, HERMES])
@pytest.mark.parametrize(
    ("schema", "way_out"),
    [
        ({"type": "array", "uniqueItems": True}, "a `list` in place of a `set`"),
        (STRING | {"pattern": r"^(?!\.).+@.+$"}, "in your own code"),
        (STRING | {"pattern": r"\p{Nothing}"}, "in your own code"),
        (STRING | {"pattern": "a(b"}, "in your own code"),
        ({"$ref": "#/$defs/missing"}, "under `$defs`"),
        ({"propertyNames": {"$ref": "#"}}, "`patternProperties`"),
        ({"type": "datetime"}, "JSON's types"),
        ({"if": STRING, "then": STRING}, "`anyOf`"),
        ({"type": "array", "items": {"oneOf": [STRING, STRING | {"maxLength": 3}]}}, "`anyOf`"),
        ({"type": "object", "patternProperties": {"a": STRING, "b": INTEGER}}, "two of"),
        ({"properties": {"a": STRING, "b": STRING, "c": STRING}, "minProperties": 2}, "required"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_place_only_in_a_strict_tool(
    calls, schema, way_out
):
    root = {
        "properties": {"a": {"$ref": "#/$defs/A"}},
        "$defs": {"A": {"properties": {"b": schema}}},
    }
    syntax = Syntax("closed", calls, {"f": root})
    assert not LLMatcher.validate_grammar(build({}, syntax, None, True).lark)
    with pytest.raises(Unenforceable) as refusal:
        grammar = build({}, syntax, None, True, frozenset("f"))
        raise grammar.dialect.explain(trial.fault(grammar.lark))
    assert re.search(r"at `\$defs.A.properties.b(.items)?` of the function `f`", str(refusal.value))
    assert way_out in str(refusal.value) and refusal.value.can_be_skipped


KEYWORDS = ["type", "properties", "required", "items", "enum", "const", "pattern", "format", "$ref"]
KEYWORDS += ["allOf", "anyOf", "oneOf", "not", "additionalProperties", "patternProperties", "$id"]
KEYWORDS += ["propertyNames", "minLength", "maxProperties", "minProperties", "minimum", "nullable"]
ATOMS = [None, True, False, 0, 2, -1.5, "a", "object", "string", "#", "#/properties/a", "[", {}]
NONSENSE = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYWORDS, "a"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(KEYWORDS), NONSENSE, max_size=3), st.booleans())
def test_no_schema_makes_the_writer_or_the_parser_fail(schema, strict):
    for root in schema, {"properties": {"a": schema}}:
        syntax = Syntax("closed", XML, {"f": root})
        assert json.loads(Parser(syntax).end(xml_call("f", a=1))[1][1])["a"] in (1, "1")
        with contextlib.suppress(Unenforceable, GrammarTooLarge):
            error = LLMatcher.validate_grammar(
                build({}, syntax, None, True, frozenset("f" * strict)).lark
            )
            assert not error or "JSON schema" in error.partition("\n")[0]
