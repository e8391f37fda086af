import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_router.text import loose_json
from baton_router.text.calls import HERMES, LLAMA, XML
from baton_router.text.parser import Parser, Syntax
from baton_router.text.scanner import Scanner
from baton_router.text.stops import Stops
from tests.router.text.templates import xml_call

STRING = {"type": "string"}
FUNCTIONS = {
    "f": {
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "ratio": {"type": "number"},
            "flag": {"type": "boolean"},
            "items": {"type": "array"},
            "object": {"type": "object"},
            "open_api": {"type": "STRING", "nullable": True},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "code": {"$ref": "#/$defs/code"},
            "loop": {"$ref": "#/$defs/loop"},
        },
        "$defs": {"code": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"}},
    },
    "g": {},
    "h": {
        "allOf": [{"properties": {"n": {"type": "integer"}}}, {"properties": {"s": STRING}}],
        "additionalProperties": {"type": ["integer", "string"]},
    },
    "labels": {"additionalProperties": STRING},
}


def parse(parts, calls=XML, reasoning="closed", truncated=False, stops=(), **syntax):
    """The pieces, with neighbours of one kind joined."""
    parser = Parser(Syntax(reasoning, calls, FUNCTIONS, **syntax), Stops(stops))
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
        ("open_api", "None", None),
        ("open_api", "12", "12"),
        ("count", '"7"', 7),
        ("flag", "TRUE", True),
        ("items", "['rye', \"it's\", 'a \\'b\\' \"c\"']", ["rye", "it's", "a 'b' \"c\""]),
        ("items", '["one\ntwo\t", "\\d+\\x41\\u00e9",\n]', ["one\ntwo\t", "\\d+Aé"]),
        ("items", "('True', None, (1, 2,))", ["True", None, [1, 2]]),
        ("items", '"[1, 2]"', [1, 2]),
        pytest.param("items", str(["ab", None] * 200), ["ab", None] * 200, id="long"),
        ("object", "{'fresh': True, brand : None}", {"fresh": True, "brand": None}),
        ("items", "['rye'.upper()]", "['rye'.upper()]"),
        ("items", "[1 + 1]", "[1 + 1]"),
        ("items", "[1, 2", "[1, 2"),
        ("items", "[1] [2]", "[1] [2]"),
        pytest.param("items", "[" * 5000, "[" * 5000, id="deep"),
        ("text", "['rye']", "['rye']"),
        ("maybe", "['rye']", "['rye']"),
        ("undeclared", "(1)", "(1)"),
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
        (XML, "<function=other>\n<parameter=a>\n1\n</parameter>\n</function>"),
        (XML, "Write <function=g>\n</function> to call."),
        (XML, "Tags:\n<function=g> opens a call, and\n  <function=g>\n</function> is one."),
        (HERMES, 'Like so:\n```json\n{"name": "g", "arguments": {}}\n```'),
        (HERMES, '{"name": "Ada", "arguments": {}}'),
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


def calls_in(text, calls=XML, **syntax):
    """Each call as its name and arguments, and other text as it is."""
    pieces = parse(text, calls, **syntax)
    assert pieces == parse([text], calls, **syntax)
    return [json.loads(part) if kind == "arguments" else part for kind, part in pieces]


def test_types_are_found_through_all_of_and_for_keys_that_are_not_named():
    assert calls_in(xml_call("h", n=1, s=2)) == ["h", {"n": 1, "s": "2"}]
    assert calls_in(xml_call("labels", size=2)) == ["labels", {"size": "2"}]


@pytest.mark.parametrize(
    "value",
    [
        "End each value with </parameter> and go on.",
        "<function>\nsum\n</function>\n<count>1</count>",
        "a\n</parameter>\nb\n</tool_call>\nc",
        "</parameter>",
        "ends in </function>",
        "Close with </parameter></function></tool_call> and stop.",
        '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n',
        "grep <parameter=count>",
        "<parameter=other>\nnever closed",
        "For example:\n" + xml_call("f", count=1, text="x") + "\n" + xml_call("g") + "\nDone.",
        xml_call("f", count=1),
    ],
)
def test_tags_in_a_value_belong_to_it(value):
    for arguments in {"text": value}, {"text": value, "count": 2}, {"count": 2, "text": value}:
        text = xml_call("f", **arguments)
        assert calls_in(text) == ["f", arguments]
        assert calls_in(f"{text}\n{xml_call('g')}") == ["f", arguments, "g", {}]


TEXT, COUNT = "<parameter=text>\na\n</parameter>\n", "<parameter=count>\n2\n</parameter>\n"
ARGUMENTS = '{"text": "a", "count": 2}'


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (XML, f"<function=f>\n{TEXT}{COUNT}</function>\n</tool_call>"),
        (XML, f"<function=f>\n{TEXT}{COUNT}</function>"),
        (XML, f"<tool_call>\n<tool_call>\n<function=f>\n{TEXT}{COUNT}</function>\n</tool_call>"),
        (XML, f"<tool_call>\n<function=f>\n{TEXT}{COUNT}</tool_call>"),
        (XML, f"<tool_call>\n<function=F>\n{TEXT}{COUNT}</function>\n</tool_call></tool_call>"),
        (XML, f"<tool_call>\n<function=functions.f>\n{TEXT}{COUNT}</function>"),
        (XML, f"<tool_call>\n<function=f>\n<parameter=text>\na\n{COUNT}</function></tool_call>"),
        (XML, f"<tool_call><function=f>{TEXT}<parameter=count>2</function></tool_call>"),
        (XML, f"<tool_call><function=f>{TEXT}<parameter=count>\n2\n</tool_call>"),
        (XML, f'<tool_call><function name="f"><parameter="text">a</parameter>{COUNT}</function>'),
        (XML, f"<tool_call>\n<function=f>\n{ARGUMENTS}\n</function>\n</tool_call>"),
        (XML, f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'),
        (HERMES, f"<tool_call>\n<function=f>\n{TEXT}{COUNT}</function>\n</tool_call>"),
        (HERMES, f'{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'),
        (HERMES, f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}\n</tool_call>'),
        (HERMES, f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}}}\n</tool_call>'),
        (HERMES, f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS[:-1]}\n</tool_call>'),
        (HERMES, f'<tool_call>```json\n{{"name": "f", "arguments": {ARGUMENTS}}}```</tool_call>'),
        (HERMES, "<tool_call>{'name': 'f', 'arguments': {'text': 'a', count: 2,}}</tool_call>"),
        (HERMES, '<tool_call>{"name": "f", "text": "a", "count": 2}</tool_call>'),
    ],
)
def test_a_call_with_a_slip_is_read_as_it_was_meant(calls, text):
    call = ["f", {"text": "a", "count": 2}]
    assert calls_in(text, calls) == call
    assert calls_in(f"Wait.\n\n{text}\n{xml_call('g')}", calls) == ["Wait.", *call, "g", {}]
    assert calls_in(f"Hm.\n{text}\n", calls, reasoning="open") == ["Hm.", *call]


def test_a_tag_that_names_no_parameter_ends_the_call_and_loses_no_text():
    text = "<tool_call><function=g><parameter>1</parameter>"
    assert calls_in(text) == ["g", {}, "<parameter>1</parameter>"]


def test_text_after_a_call_that_lacks_its_closer_is_not_taken_into_its_value():
    text = f"<function=f>\n{TEXT}</function>\nAnd now:\n{xml_call('f', count=1)}"
    assert calls_in(text) == ["f", {"text": "a"}, "And now:", "f", {"count": 1}]


@pytest.mark.parametrize(
    ("calls", "unit"),
    [
        (XML, xml_call("f", text="<parameter=x><function=x><tool_call>")),
        (HERMES, '{"name": "f", "arguments": {"a":\n'),
        (HERMES, '{"name": "f", "a":\n'),
    ],
)
def test_a_model_that_repeats_a_slip_does_not_take_quadratic_time(monkeypatch, calls, unit):
    def counted(self, count):
        consumed.append(count)
        return consume(self, count)

    consumed, consume, text = [], Scanner.consume, unit * 300
    monkeypatch.setattr(Scanner, "consume", counted)
    monkeypatch.setattr("baton_router.text.scanner._MOST_REREAD_CHARS", 100)
    pieces = parse([text], calls, truncated=calls is HERMES)
    assert pieces == [("content", text)] or pieces.count(("call", "f")) == 300
    assert sum(consumed) < 8 * len(text)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-99, 99) | st.text("a'\"\\\n<}], é\0", max_size=6),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a':"), inner),
        max_leaves=6,
    )
)
def test_any_value_is_read_from_its_json_unchanged_and_from_its_python_spelling(value):
    for calls in HERMES, LLAMA:
        written = json.dumps({"v": value}, indent=1)
        text = f'{calls.opener}{{"name": "f", "arguments": {written}}}'
        assert parse(text, calls) == [("call", "f"), ("arguments", written)]
    assert calls_in(xml_call("f", items=[value])) == ["f", {"items": [value]}]


def test_only_the_calls_that_end_a_reply_count_in_reasoning_that_never_closes():
    draft, call = xml_call("f", count=1), xml_call("f", count=2)
    thought = f"Perhaps\n{draft}\nNo, <tool_call> needs 2."
    text = f"{thought}\n\n{call}\n{xml_call('g')}\n"
    assert calls_in(text, reasoning="open") == [thought, "f", {"count": 2}, "g", {}]
    assert calls_in(text, reasoning="open", parallel=False) == [thought, "f", {"count": 2}]
    assert parse(text, reasoning="open", truncated=True) == [("reasoning", text)]
    assert parse(text + "</think>", reasoning="open") == [("reasoning", text.rstrip())]
    for unfit in xml_call("other"), call[: call.index("2") + 1], call + " or not":
        assert parse(unfit, reasoning="open") == [("reasoning", unfit)]


def test_reasoning_streams_again_as_soon_as_it_goes_on_past_a_draft():
    parser = Parser(Syntax("open", XML, FUNCTIONS))
    assert parser.feed("Say " + xml_call("g")) == [("reasoning", "Say")]
    assert parser.feed(" or") == [("reasoning", f" {xml_call('g')} or")]


@pytest.mark.parametrize("reasoning", ["open", "optional"])
def test_stop_strings_apply_from_the_start_of_the_answer(reasoning):
    text = "<think>" * (reasoning == "optional") + "Q: 1\n\n2\n</think>\n\nSeven.\nQ: more"
    for parts in text, [text]:
        pieces = parse(parts, reasoning=reasoning, stops=["Q:", "\n\n", "<"])
        assert pieces == [("reasoning", "Q: 1\n\n2"), ("content", "Seven.\n")]
    assert parse("<b>Q:", reasoning="optional", stops=["b"]) == [("content", "<")]


def test_a_model_that_may_reason_need_not():
    assert parse("<b>Hi</think>", reasoning="optional") == [("content", "<b>Hi</think>")]


def test_a_call_cut_off_anywhere_is_never_passed_off_as_whole():
    text = xml_call("f", text="abc", count=12)
    for end in range(text.index("</function>")):
        arguments = dict(parse(text[:end], truncated=True)).get("arguments", "")
        assert '{"text": "abc", "count": 12}'.startswith(arguments.partition("\\n")[0])
        assert not arguments.endswith("}")
    text = xml_call("f", text="a\n</function>\n" + xml_call("g", x=1) + "\nb")
    for end in range(text.index("</function>"), text.index("</function>") + 12):
        assert not parse(text[:end], truncated=True)[1][1].endswith("}")
    text = '<tool_call>{"name": "f", "arguments": {"items": [1, {"a": true}], "count": 12}'
    for end in range(text.index("items"), len(text)):
        assert loose_json.decode(parse(text[:end], HERMES, truncated=True)[1][1]) is None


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
    *["<function=f>\n", "\n<function=g>\n", "<parameter=items>\n", "\n</function>\n", "```json"],
    *["'", "True", "a:", "\\u00", "(", ")", '<parameter name="a">', "{'name': 'g'}", "<function"],
]


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    cuts=st.sets(st.integers(0, 200), max_size=12),
    calls=st.sampled_from([XML, HERMES, LLAMA]),
    reasoning=st.sampled_from(["closed", "closed", "open", "optional"]),
    truncated=st.booleans(),
    parallel=st.booleans(),
    enforced=st.sampled_from([False, False, True]),
    stops=st.sampled_from([(), (), (), ("7", "\n\n"), ("</tool_call>",)]),
)
def test_any_split_of_any_text_gives_the_same_result(text, cuts, calls, **syntax):
    parts = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    whole = parse([text], calls, **syntax)
    assert parse(parts, calls, **syntax) == whole
    assert parse(text, calls, **syntax) == whole
