"""Nemotron 3's calls, and its own chat templates where they are at hand."""

import json
from functools import partial

import pytest
from transformers import AutoTokenizer

from baton.protocol.tokens import pack, shared_length
from baton_router.text.calls import XML
from baton_router.text.chat import Call, Turn
from baton_router.text.grammar import build
from baton_router.text.parser import Parser, Syntax
from baton_router.text.stops import Stops
from baton_router.text.template import ChatTemplate
from tests.router.text.templates import PARAMETERS, QWEN, WEATHER, xml_call
from tests.router.text.test_prompt import SYSTEM, prompt

CALLS = [
    Call("id1", "weather", {"city": "Oslo", "days": 2}),
    Call("id2", "weather", {"city": "007", "days": 3}),
]
QUESTION = Turn("user", ["Oslo?"])


@pytest.fixture(params=["nemotron-3-nano-30b-a3b", "nemotron-3-super-120b-a12b-fp8"])
def source(request):
    if not (file := QWEN.parents[1] / request.param / QWEN.name).is_file():
        pytest.skip("needs Nemotron 3's template")
    return file.read_text()


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("must_call", [True, False])
def test_a_held_reply_may_end_with_a_newline_after_its_call(
    tokenizer, accepts, must_call, parallel
):
    syntax = Syntax("closed", XML, {"weather": PARAMETERS}, parallel=parallel)
    grammar = build(tokenizer.added, syntax, None, must_call, frozenset(["weather"]))
    call = xml_call("weather", city="Oslo", days=2)
    assert [accepts(grammar, call + end) for end in ("", "\n", "\n\n")] == [True, True, False]


def test_a_tool_history_tokenizes_as_apply_chat_template_does(tokenizer, tokenizer_folder, source):
    calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in CALLS]
    messages = [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls},
        *[{"role": "tool", "content": "Rain"}] * 2,
        {"role": "system", "content": "Be brief."},
    ]
    expected = AutoTokenizer.from_pretrained(tokenizer_folder).apply_chat_template(
        messages, [WEATHER], chat_template=source, add_generation_prompt=True
    )
    step = Turn("assistant", [], "Hm.", CALLS), *[Turn("tool", ["Rain"])] * 2
    turns = QUESTION, *step, Turn("system", ["Be brief."])
    assert prompt(tokenizer, source, *turns, tools=[WEATHER]).tokens == expected["input_ids"]


@pytest.mark.parametrize("thought", ["Hm.", None])
@pytest.mark.parametrize("words", ["I will look.", ""])
def test_a_reply_as_the_template_writes_it_is_parsed_and_allowed(
    tokenizer, accepts, source, thought, words
):
    fields = {"tools": [WEATHER], "variables": {"enable_thinking": bool(thought)}}
    asked = prompt(tokenizer, source, QUESTION, **fields)
    answer = Turn("assistant", [words], thought, CALLS)
    whole = prompt(tokenizer, source, QUESTION, answer, add_header=False, **fields).tokens
    assert whole[: len(asked.tokens)] == asked.tokens
    reply = tokenizer.decode(whole[len(asked.tokens) :]).removesuffix("<|im_end|>\n")

    syntax = Syntax(asked.reasoning, ChatTemplate(tokenizer, source).calls, {"weather": PARAMETERS})
    parser, found = Parser(syntax, Stops(())), {}
    for kind, text in [
        *(piece for letter in reply for piece in parser.feed(letter)),
        *parser.end(),
    ]:
        found[kind] = found.get(kind, "") + text
    assert (found.get("reasoning"), found.get("content", "")) == (thought, words)
    assert found["call"] == "weather" * 2
    assert found["arguments"] == "".join(json.dumps(call.arguments) for call in CALLS)
    held = partial(build, tokenizer.added, syntax, None, strict=frozenset(["weather"]))
    assert accepts(held(), reply)
    # A call that is required begins at once.
    assert accepts(held(must_call=True), reply.lstrip()) == (not words)


@pytest.mark.parametrize("thought", ["Hm.", None])
def test_hints_lie_where_later_prompts_branch_off(tokenizer, source, thought):
    def tokens(*turns):
        variables = {"enable_thinking": bool(thought)}
        return prompt(tokenizer, source, SYSTEM, *turns, tools=[WEATHER], variables=variables)

    step = [Turn("assistant", [], thought, CALLS[:1]), Turn("tool", ["Rain"])]
    now = tokens(QUESTION, *step)
    for later in (
        tokens(Turn("user", ["And in Lima?"])),
        tokens(QUESTION, *step, *step),
        tokens(QUESTION, *step, Turn("assistant", ["Wet."], thought), Turn("user", ["Thanks"])),
    ):
        shared = shared_length(pack(now.tokens), pack(later.tokens))
        assert any(shared - 1 <= hint <= shared for hint in now.hints)
