"""What a model gets slightly wrong, and what a schema asks too much, on every chat route."""

import json

import pytest

from tests.router.text.templates import xml_call

SAVE = {"type": "object", "properties": {"text": {"type": "string"}, "tags": {"type": "array"}}}
SET = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
HI = [{"role": "user", "content": "Hi"}]


def chat(api, stream, **fields):
    tools = [{"type": "function", "function": {"name": "save", "parameters": SAVE}}]
    fields |= {"model": "m", "messages": HI, "tools": tools}
    if stream:
        chunks = list(api.openai.chat.completions.create(**fields, stream=True))
        parts = [chunk.choices[0].delta for chunk in chunks]
    else:
        parts = [api.openai.chat.completions.create(**fields).choices[0].message]
    return (
        "".join(getattr(part, "reasoning", "") for part in parts),
        "".join(part.content or "" for part in parts),
        "".join(call.function.arguments for part in parts for call in part.tool_calls or []),
    )


def responses(api, stream, **fields):
    tools = [{"type": "function", "name": "save", "parameters": SAVE, "strict": False}]
    request = {"model": "m", "input": HI, "tools": tools, "extra_body": fields}
    if stream:
        reply = list(api.openai.responses.create(**request, stream=True))[-1].response
    else:
        reply = api.openai.responses.create(**request)
    arguments = "".join(item.arguments for item in reply.output if item.type == "function_call")
    return reply.output[0].content[0].text, reply.output_text, arguments


def messages(api, stream, **fields):
    request = {"model": "m", "messages": HI, "max_tokens": 2000, "extra_body": fields}
    request |= {"tools": [{"name": "save", "input_schema": SAVE}], "thinking": {"type": "adaptive"}}
    if stream:
        with api.anthropic.messages.stream(**request) as events:
            blocks = events.get_final_message().content
    else:
        blocks = api.anthropic.messages.create(**request).content
    return (
        blocks[0].thinking,
        "".join(block.text for block in blocks if block.type == "text"),
        "".join(json.dumps(block.input) for block in blocks if block.type == "tool_use"),
    )


@pytest.fixture(params=[chat, responses, messages])
def ask(request, api):
    """The reasoning, text and arguments of a reply, which are the same if it is streamed."""

    def both(said, **fields):
        api.backend.say(said)
        whole = request.param(api, False, **fields)
        assert request.param(api, True, **fields) == whole
        return whole

    return both


def test_a_call_with_many_slips_ends_reasoning_that_was_never_closed(ask):
    call = xml_call("save", text="a </parameter> b", tags="['x', None]")
    reasoning, text, arguments = ask("Hm.\n" + call.removeprefix("<tool_call>\n"))
    assert (reasoning, text) == ("Hm.", "")
    assert json.loads(arguments) == {"text": "a </parameter> b", "tags": ["x", None]}


def test_a_stop_string_ends_the_answer_and_not_the_reasoning(ask):
    assert ask("Q: one\n</think>\n\nTwo. Q: three", stop=["Q:"]) == ("Q: one", "Two. ", "")


def test_a_required_call_is_held_from_the_first_token_and_no_stop_string_cuts_it(api):
    value = "Q:\n<parameter=tags>"  # which without a grammar would begin the next value
    api.backend.say("Hm.\n</think>\n\n" + xml_call("save", text=value))
    reply = chat(api, False, tool_choice="required", stop=["Q:"])
    assert json.loads(reply[2]) == {"text": value}
    sampling = api.backend.generation.sampling
    assert sampling.grammar and sampling.grammar_after is None


FORMAT = {"type": "json_schema", "schema": SET}
STRICT = {"name": "save", "strict": True}
REFUSED = [
    ("chat/completions", {"response_format": {"type": "json_schema", "json_schema": FORMAT}}, True),
    ("chat/completions", {"structured_outputs": {"json": SET}}, False),
    ("chat/completions", {"tools": [{"function": STRICT | {"parameters": SET}}]}, True),
    ("responses", {"text": {"format": FORMAT | {"name": "n"}}}, True),
    ("messages", {"output_config": {"format": FORMAT}}, False),
    ("messages", {"tools": [STRICT | {"input_schema": SET}]}, True),
]


@pytest.mark.parametrize(("route", "fields", "has_strict"), REFUSED)
def test_a_refused_schema_names_its_place_and_a_way_out(api, route, fields, has_strict):
    chat = {"input": HI} if route == "responses" else {"messages": HI, "max_tokens": 9}
    reply = api.http.post(f"/v1/{route}", json=chat | fields)
    message = reply.json()["error"]["message"]
    assert reply.status_code == 400
    assert "`uniqueItems`, at `properties.tags`" in message and "`list`" in message
    assert ("set `strict` to false" in message) == has_strict
