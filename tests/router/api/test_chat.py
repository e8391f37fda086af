import json

import pytest

from tests.router.api.scripted_api import scripted_api
from tests.router.text import templates
from tests.router.text.templates import WEATHER, xml_call
from tests.support.checkpoints import END_OF_TURN, TOKEN_IDS

HI = [{"role": "user", "content": "Hi"}]
OSLO, LIMA = {"city": 'Os"lo', "days": 2}, {"city": "Lima", "days": 1, "metric": True}
TWO_CALLS = "Both.\n</think>\n\nWait.\n\n" + "\n".join(
    xml_call("weather", **arguments) for arguments in (OSLO, LIMA)
)


def chat(api, messages=HI, **fields):
    return api.openai.chat.completions.create(model="m", messages=messages, **fields)


def streamed(api, messages=HI, **fields):
    with api.openai.chat.completions.stream(model="m", messages=messages, **fields) as stream:
        return stream.get_final_completion()


def calls(reply):
    return [(c.function.name, c.function.arguments) for c in reply.choices[0].message.tool_calls]


@pytest.mark.parametrize("ask", [chat, streamed])
def test_reasoning_comes_apart_from_content_under_both_names(api, ask):
    api.backend.say("123\n</think>\n\nHello")
    reply = ask(api, stream_options={"include_usage": True})
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == (
        "123",
        "123",
        "Hello",
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == 5


@pytest.mark.parametrize(
    "field", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_can_be_turned_off(api, field):
    assert chat(api, extra_body=field).choices[0].message.content == "Hello"
    assert api.backend.prompt.endswith("</think>\n\n")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_taken_back_under_either_name(api, name):
    chat(api, [*HI, {"role": "assistant", "content": None, name: "Hm."}, {"role": "tool"}])
    assert "<think>\nHm.\n</think>" in api.backend.prompt


def test_two_calls_are_the_same_streamed_or_not_wherever_the_deltas_are_cut(api):
    api.backend.say(TWO_CALLS)
    whole = chat(api, tools=[WEATHER])
    assert calls(whole) == [("weather", json.dumps(OSLO)), ("weather", json.dumps(LIMA))]
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        "Wait.",
        "tool_calls",
    )

    # With a token for each character, even the tags are cut at every position.
    encode = api.backend.tokenizer.encode
    api.backend.tokens = [*(token for char in TWO_CALLS for token in encode(char)), END_OF_TURN]
    for size in [*range(1, 12), *range(12, len(api.backend.tokens), 13)]:
        api.backend.tokens_per_delta = size
        reply = streamed(api, tools=[WEATHER])
        assert calls(reply) == calls(whole)
        made = reply.choices[0].message.tool_calls
        assert [call.index for call in made] == [0, 1] and made[0].id != made[1].id


def test_without_parallel_calls_the_reply_ends_after_the_first(api):
    api.backend.say(TWO_CALLS)
    reply = chat(api, tools=[WEATHER], parallel_tool_calls=False)
    assert (len(calls(reply)), reply.choices[0].finish_reason) == (1, "tool_calls")
    assert api.backend.replies[0].stopped == {0}


def test_a_call_cut_off_by_the_limit_ends_in_length(api):
    api.backend.say(TWO_CALLS)
    reply = chat(api, tools=[WEATHER], max_completion_tokens=len(api.backend.tokens) - 20)
    assert reply.choices[0].finish_reason == "length"


def test_tool_choice_none_keeps_the_prompt_and_bars_the_call(api):
    chat(api, tools=[WEATHER])
    api.backend.say(TWO_CALLS)
    assert chat(api, tools=[WEATHER], tool_choice="none").choices[0].message.tool_calls is None
    auto, none = (reply.generations[0] for reply in api.backend.replies)
    assert auto.prompt == none.prompt and auto.sampling.grammar is None
    assert none.sampling.logit_bias == {TOKEN_IDS["<tool_call>"]: -100}


def test_a_named_function_is_the_only_one_in_the_grammar(api):
    other = {"type": "function", "function": {"name": "other"}}
    chat(api, tools=[WEATHER, other], tool_choice=other)
    sampling = api.backend.generation.sampling
    assert "other" in sampling.grammar and "weather" not in sampling.grammar


def test_a_streamed_tool_loop_sends_back_exactly_what_the_model_wrote(api):
    said = "Look.\n</think>\n\n" + xml_call("weather", **LIMA)
    api.backend.say(said)
    message = streamed(api, tools=[WEATHER]).choices[0].message
    before = api.backend.prompt
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Fog"}
    api.backend.say("Done.\n</think>\n\nFoggy.")
    assert (
        streamed(api, [*HI, message, result], tools=[WEATHER]).choices[0].message.content
        == "Foggy."
    )
    assert api.backend.prompt.startswith(before + said + "<|im_end|>")


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (templates.JSON_IN_TAGS, '<tool_call>\n{"name": "weather", "arguments": {"days": 1}}'),
        (templates.BARE_JSON, '{"name": "weather", "parameters": {"days": 1}}'),
    ],
)
def test_another_template_brings_its_own_format_of_calls(folder, template, said):
    with scripted_api(folder, chat_template=template) as api:
        api.backend.say(said)
        assert calls(streamed(api, tools=[WEATHER])) == [("weather", '{"days": 1}')]


def test_null_stands_for_any_optional_field(api):
    schema = api.http.get("/openapi.json").json()["components"]["schemas"]
    nulls = {
        name: dict.fromkeys(schema[name]["properties"]) for name in ("ChatRequest", "ChatMessage")
    }
    function = {"name": "f", "description": None, "parameters": None, "strict": None}
    body = nulls["ChatRequest"] | {"audio": None, "messages": [nulls["ChatMessage"] | HI[0]]}
    for tools in None, [{"type": None, "function": function}]:
        assert (
            api.http.post("/v1/chat/completions", json=body | {"tools": tools}).status_code == 200
        )
    assert "null" not in api.backend.prompt and "None" not in api.backend.prompt


def test_every_role_and_form_of_content_reaches_the_prompt(api):
    chat(
        api,
        [
            {"role": "developer", "content": [{"type": "text", "text": "A"}]},
            {"role": "system", "content": "B"},
            {"role": "user", "content": [{"type": "text", "text": "C"}, "D"]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "E"}]},
            {"role": "assistant", "function_call": {"name": "F", "arguments": '{"x": "G"}'}},
            {"role": "function", "name": "f", "content": "H"},
            {"role": "system", "content": "I"},
        ],
    )
    assert "".join(filter(str.isupper, api.backend.prompt)) == "ABCDEFGHI"


def test_logprobs_give_the_bytes_of_tokens_that_are_not_whole_characters(api):
    api.backend.say("é")
    entries = chat(api, logprobs=True, top_logprobs=2, n=2).choices[1].logprobs.content
    assert bytes(entries[0].bytes + entries[1].bytes).decode() == "é"
    assert [entry.logprob for entry in entries] == [-t / 1000 for t in api.backend.tokens]
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.001, -9999]


def test_a_last_message_can_be_continued(api):
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    reply = chat(api, messages, extra_body={"continue_final_message": True})
    assert api.backend.prompt.endswith("Well,") and reply.choices[0].message.content == "Hello"


def test_tokenize_gives_the_prompt_of_a_chat(api):
    reply = chat(api, tools=[WEATHER], extra_body={"return_token_ids": True})
    answer = api.http.post("/tokenize", json={"messages": HI, "tools": [WEATHER]}).json()
    assert answer["tokens"] == reply.prompt_token_ids
    assert reply.choices[0].token_ids == api.backend.tokens
