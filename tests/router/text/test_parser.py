import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_router.text.calls import HERMES, LLAMA, XML
from baton_router.text.parser import Parser, Syntax
from tests.router.text.templates import xml_call

FUNCTIONS = {
    "f": {
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "ratio": {"type": "number"},
            "flag": {"type": "boolean"},
            "items": {"type": "array"},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"$ref": "#/$defs/code"},
            "loop": {"$ref": "#/$defs/loop"},
        },
        "$defs": {"code": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"}},
    },
    "g": {},
}


def parse(parts, calls=XML, reasoning="closed", truncated=False, parallel=True):
    """The pieces, with neighbours of one kind joined."""
    parser = Parser(Syntax(reasoning, calls, FUNCTIONS, parallel))
    pieces = [piece for part in parts for piece in parser.feed(part)]
    joined = []
    for kind, text in pieces + parser.end(truncated=truncated):
        if joined and joined[-1][0] == kind != "call":
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "", ""),
        ("text", '  a "b"\n\n\\ é\n', '  a "b"\n\n\\ é\n'),
        ("text", "a </function> <tool_call> b", "a </function> <tool_call> b"),
        ("count", "7", 7),
        ("count", "seven", "seven"),
        ("ratio", "2", 2),
        ("ratio", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("items", '[1, {"a": null}]', [1, {"a": None}]),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("code", "1", "1"),
        ("loop", "1", 1),
        ("undeclared", '{"a": 1}', {"a": 1}),
    ],
)
def test_xml_arguments_are_typed_by_their_schema(key, written, value):
    (call, arguments) = parse(xml_call("f", **{key: written}))
    assert call == ("call", "f")
    assert arguments[1] == json.dumps({key: value}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (XML, xml_call("f", text="a}") + "\n" + xml_call("g")),
        (XML, "<tool_call><function=f><parameter=text>a}\n</function></tool_call>" + xml_call("g")),
        (
            HERMES,
            '<tool_call>\n{"name": "f", "arguments": {"text": "a}"}}\n</tool_call>\n'
            '<tool_call>{"name": "g"}</tool_call>',
        ),
        (
            HERMES,
            '<tool_call>{"arguments": {"text": "a}"}, "name": "f"}</tool_call>'
            '<tool_call>{"name": "g", "arguments": "{}"}',
        ),
        (
            LLAMA,
            '<|python_tag|>{"name": "f", "parameters": {"text": "a}"}}; '
            '{"type": "function", "name": "g", "parameters": {}}',
        ),
    ],
)
def test_two_calls_are_read_in_every_format(calls, text):
    expected = [("call", "f"), ("arguments", '{"text": "a}"}'), ("call", "g"), ("arguments", "{}")]
    assert parse(text, calls) == parse([text], calls) == expected
    assert parse(text, calls, parallel=False) == expected[:2]


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (XML, "Write \n<tool_call> to call, and <tool_"),
        (HERMES, '<tool_call>{"name": 3}</tool_call>\n'),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, ' {"answer": 42}'),
    ],
)
def test_what_only_resembles_a_call_stays_content(calls, text):
    assert parse(text, calls) == [("content", text)]


def test_reasoning_content_and_a_call_are_told_apart_without_the_space_between_them():
    text = "\nI should\ncall " + xml_call("f") + ".\n</think>\n\nOne moment.\n\n" + xml_call("g")
    expected = [
        ("reasoning", "I should\ncall " + xml_call("f") + "."),
        ("content", "One moment."),
        ("call", "g"),
        ("arguments", "{}"),
    ]
    assert parse(text, reasoning="open") == expected
    assert parse("<think>" + text, reasoning="optional") == expected


def test_a_model_that_may_reason_need_not():
    assert parse("<b>Hi</think>", reasoning="optional") == [("content", "<b>Hi</think>")]


def test_a_call_cut_off_anywhere_is_never_passed_off_as_whole():
    text = xml_call("f", text="abc", count=12)
    for end in range(text.index("</function>")):
        arguments = dict(parse(text[:end], truncated=True)).get("arguments", "")
        assert '{"text": "abc", "count": 12}'.startswith(arguments.partition("\\n")[0])
        assert not arguments.endswith("}")


def test_a_long_string_argument_streams_before_it_ends():
    parser = Parser(Syntax("closed", XML, FUNCTIONS))
    parser.feed("<tool_call>\n<function=f>\n<parameter=text>\nfirst")
    assert parser.feed(" line") == [("arguments", " line")]


FRAGMENTS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<", "</", "<tool"],
    *["<function=f>", "</function>", "<parameter=text>", "<parameter=count>", "</parameter>"],
    *['{"name": "f", "arguments": ', '{"name": "g", "parameters": {', '{"name"', '"a": 1', "{"],
    *["}", "[", "]", '"', "\\", ";", ",", "\n", "\n\n", " ", "7", "word", "é", "語"],
    *["<tool_call>\n<function=f>\n<parameter=text>\n", "\n</parameter>\n", xml_call("f", count=1)],
    *['<tool_call>\n{"name": "f", "arguments": {"text": "', '"}}\n</tool_call>'],
]


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    cuts=st.sets(st.integers(0, 200), max_size=12),
    calls=st.sampled_from([XML, HERMES, LLAMA]),
    reasoning=st.sampled_from(["closed", "closed", "open", "optional"]),
    truncated=st.booleans(),
    parallel=st.booleans(),
)
def test_any_split_of_any_text_gives_the_same_result(text, cuts, calls, **syntax):
    parts = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    whole = parse([text], calls, **syntax)
    assert parse(parts, calls, **syntax) == whole
    assert parse(text, calls, **syntax) == whole
