"""How the calls of Kimi, DeepSeek and GLM are read."""

import json
import random
import re

import pytest

from baton_router.text import loose_json
from baton_router.text.calls import BAR, DEEPSEEK_V4, DSML, GLM, KIMI
from baton_router.text.parser import Parser, Syntax
from tests.router.text.families import FORMATS, dsml, written
from tests.router.text.test_parser import FUNCTIONS, parse

each_format = pytest.mark.parametrize("calls", FORMATS.values(), ids=FORMATS)
ARGUMENTS = {"text": '\n 007 "é" </b> <\\\n', "count": 12, "items": [1, {"a": None}], "flag": True}
ONE = [("call", "f"), ("arguments", '{"text": "a", "count": 1}')]
TEXT, COUNT = '<@parameter name="text" string="true">a', '<@parameter name="count" string="false">1'
INVOKE = f'<@invoke name="f">\n{TEXT}</@parameter>\n{COUNT}</@parameter>\n</@invoke>'
SECTION = f"<@tool_calls>\n{INVOKE}\n</@tool_calls>"


def read(text, calls, **syntax):
    """It is the same whole as character by character."""
    pieces = parse([text], calls, **syntax)
    assert parse(text, calls, **syntax) == pieces
    return pieces


def tokens(text, calls):
    """The smallest parts that the text can come in."""
    return re.findall("|".join([*map(re.escape, calls.tokens), "."]), text, re.DOTALL)


@each_format
@pytest.mark.parametrize("enforced", [False, True])
def test_reasoning_text_and_calls_come_apart(calls, enforced):
    text = "Hm.</think>So:" + written(calls, ("f", ARGUMENTS), ("g", {}))
    assert read(text, calls, reasoning="open", enforced=enforced) == [
        ("reasoning", "Hm."),
        ("content", "So:"),
        *[("call", "f"), ("arguments", json.dumps(ARGUMENTS, ensure_ascii=False))],
        *[("call", "g"), ("arguments", "{}")],
    ]


@each_format
def test_a_string_streams_and_one_call_can_end_the_reply(calls):
    text = written(calls, ("f", {"text": "first line"}), ("g", {}))
    parser, cut = Parser(Syntax("closed", calls, FUNCTIONS, parallel=False)), text.index(" line")
    parser.feed(text[:cut])
    assert parser.feed(" line") == [("arguments", " line")]
    assert parser.feed(text[cut + 5 :]) == [("arguments", '"}')] and parser.done


@each_format
def test_calls_in_the_reasoning_count_only_if_they_end_the_reply(calls):
    text = "Hm." + written(calls, ("f", {"text": "a", "count": 1}))
    assert read(text, calls, reasoning="open") == [("reasoning", "Hm."), *ONE]
    closed = [("reasoning", text), ("content", "No.")]
    assert read(text + "</think>No.", calls, reasoning="open") == closed


@each_format
def test_a_call_cut_off_anywhere_has_no_markup_and_is_not_passed_off_as_whole(calls):
    arguments = {"text": "abc", "items": [1], "maybe": "d", "count": 12}
    parts, seen = tokens("So" + written(calls, ("f", arguments)), calls), set()
    for end in range(2, len(parts) + 1):
        pieces = dict(parse(parts[:end], calls, truncated=True))
        seen.add(pieces.get("arguments", ""))
        assert json.dumps(arguments).startswith(pieces.get("arguments", ""))
        assert calls is GLM or pieces["content"].rstrip("<\n") == "So"
    assert {'{"text": "ab', json.dumps(arguments)} <= seen


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<@tool_calls>\n", ""),
        ("<@tool_calls>", "<@toolcalls>"),
        ("<@tool_calls>", "<@function_calls>\n<@tool_calls>"),
        ("<@tool_calls>", "<@tool_calls"),
        ("<@tool_calls>", "@tool_calls>"),
        ("\n</@tool_calls>", ""),
        ("\n</@tool_calls>", "\n</@tool_c"),
        ("\n</@invoke>", ""),
        ("\n</@invoke>\n</@tool_calls>", ""),
        ("</@parameter>\n</@invoke>\n</@tool_calls>", "</"),
        ("</@parameter>\n</@invoke>\n</@tool_calls>", "</@param"),
        ("</@invoke>", "</@invoke>\n</@invoke>"),
        ("</@parameter>", ""),
        ("</@parameter>", "</@parameter"),
        ("</@parameter>", "</@>"),
        ("</@parameter>", "<@/parameter>"),
        ("</@parameter>", "</parameter>"),
        ("</@parameter>", "</@parameter></@parameter>"),
        (INVOKE, INVOKE.replace("@", "")),
        (INVOKE, '<@invoke name="f">\n{"text": "a", "count": 1}\n</@invoke>'),
        ("@", "|DSML|"),
        ("@", f"{BAR}{DSML}{BAR}"),
        ('name="f"', "name=functions.F"),
        ('name="text"', "name='text'"),
        (' string="false"', ""),
        ('string="false"', 'string="true"'),
        ('string="true"', 'string="false"'),
        ("<@invoke", f"<@invoke>\n{TEXT}</@parameter>\n</@invoke>\n<@invoke"),
    ],
)
def test_dsml_with_a_slip_is_still_the_call_and_nothing_else(old, new):
    assert old in SECTION
    text = dsml("So:\n\n" + SECTION.replace(old, new))
    assert read(text, DEEPSEEK_V4) == [("content", "So:"), *ONE]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('name="count"', '"count"'),
        ('string="false">', 'string="false"'),
        ("a</@parameter>", "a</@parameter> and more</@parameter>"),
        ("a</@parameter>", f"Write {SECTION} to call.</@parameter>"),
        ("a</@parameter>", "a @ b</@parameter>"),
        (INVOKE, '<@invoke name="f">\n{"text": "a\n</@invoke>'),
    ],
)
def test_dsml_that_cannot_be_read_is_one_unfinished_call(old, new):
    call, (kind, arguments) = read(dsml(SECTION.replace(old, new)), DEEPSEEK_V4)
    assert (call, kind) == (("call", "f"), "arguments")
    assert "DSML" not in arguments and loose_json.decode(arguments) is None


def test_stray_dsml_is_left_out_of_the_text_and_plain_tags_are_not():
    text = 'A <@invoke> tag, @ and </@tool_calls> <invoke name="f"> a < b | DSML <'
    assert read(dsml(text), DEEPSEEK_V4) == [
        ("content", 'A tag, and <invoke name="f"> a < b | DSML <')
    ]


def test_a_dsml_value_has_the_type_that_its_tag_says_where_the_schema_allows_both():
    arguments = {"maybe": "null", "other": "12", "more": 12, "text": "</parameter>\n<parameter>"}
    assert json.loads(read(written(DEEPSEEK_V4, ("f", arguments)), DEEPSEEK_V4)[1][1]) == arguments


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (KIMI.opener, ""),
        ("<|tool_call_begin|>", ""),
        ("<|tool_call_argument_begin|>", "\n"),
        ("<|tool_call_end|>", ""),
        ("}<|tool_call_end|>", "<|tool_call_end|>"),
        (KIMI.closer, ""),
        ("|>", "|> \n"),
        ("functions.f:0", "f:12"),
        ("functions.f:0", "functions.F"),
        ("functions.f:0", "functionsf5"),
        ("functions.f:0", "functions_f_5"),
        (KIMI.opener, f"{KIMI.opener}<|tool_call_begin|><|tool_call_argument_begin|>{{}}"),
    ],
)
def test_kimis_call_with_a_slip_is_still_the_call_and_nothing_else(old, new):
    text = written(KIMI, ("f", {"text": "a", "count": 1})).replace(old, new)
    assert read(text, KIMI) == ONE


def test_kimis_unknown_function_and_odd_arguments_are_passed_on():
    assert read(written(KIMI, ("other", ""), ("f", "[1]")), KIMI) == [
        *[("call", "other"), ("arguments", "{}")],
        *[("call", "f"), ("arguments", "[1]")],
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [("<arg_key>", "\n<arg_key>"), ("><", ">\n<"), ("</tool_call>", ""), ("1</arg_value>", "1")],
)
def test_glms_call_with_a_slip_is_still_the_call(old, new):
    assert read(written(GLM, ("f", {"text": "a", "count": 1})).replace(old, new), GLM) == ONE


def test_glms_tags_are_text_where_no_call_goes_on():
    value = "a </arg_value> b </tool_call> c"
    pieces = read("A <tool_call> tag. " + written(GLM, ("f", {"text": value})), GLM)
    assert pieces[0] == ("content", "A <tool_call> tag.")
    assert json.loads(pieces[2][1]) == {"text": value}


@each_format
@pytest.mark.parametrize("rounds", [100, pytest.param(10_000, marks=pytest.mark.thorough)])
def test_any_damage_reads_the_same_in_any_split_and_leaks_no_markup(calls, rounds):
    rng = random.Random(0)
    whole = "Hm.</think>So" + written(calls, ("f", {"text": "a", "items": [1]}), ("g", {}))
    words = re.findall("|".join([*map(re.escape, calls.tokens), r"</think>|\w+|."]), whole, re.S)
    for _ in range(rounds):
        parts = words[:]
        for _ in range(rng.randrange(1, 5)):
            at, other = rng.randrange(len(parts) + 1), rng.randrange(len(words))
            parts[at : at + rng.choice([0, 1, 3, 99])] = words[other:][: rng.choice([0, 1, 3, 9])]
        syntax = {flag: rng.random() < 0.3 for flag in ("truncated", "enforced")}
        pieces = read("".join(parts), calls, reasoning=rng.choice(["open", "closed"]), **syntax)
        for kind, text in pieces:
            if calls.style == "dsml" and kind != "reasoning":
                assert DSML not in text or (syntax["enforced"] and kind == "arguments"), parts
            elif calls is KIMI and kind == "content":
                assert "<|tool_call" not in text, parts
