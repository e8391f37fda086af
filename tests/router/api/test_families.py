"""A step of an agent with Kimi's, DeepSeek's and GLM's calls, on every chat route."""

import json

import pytest

from baton.protocol.tokens import unpack
from baton_router.text.calls import GLM, KIMI
from tests.router.api.scripted_api import scripted_api
from tests.router.api.test_calls import HI, SAVE
from tests.router.text.families import FORMATS, GLM_TEMPLATE, write_markup_tokenizer, written
from tests.support.checkpoints import END_OF_TEXT
from tests.support.kimi_tokenizer import write_kimi_tokenizer

MADE = [("save", {"text": "São\n<b>", "tags": [1]}), ("save", {})]
TEMPLATES = {"v4": "deepseek_v4", "glm": GLM_TEMPLATE}


@pytest.fixture(
    scope="module",
    params=["kimi", "v4", *(pytest.param(n, marks=pytest.mark.thorough) for n in ("v32", "glm"))],
)
def family(request, folder, tmp_path_factory):
    own = tmp_path_factory.mktemp(request.param)
    config = json.loads((folder / "config.json").read_text())
    if request.param == "v32":  # which gets its template by that alone
        config |= {"architectures": None, "model_type": "deepseek_v32"}
    (own / "config.json").write_text(json.dumps(config))
    if request.param == "kimi":
        write_kimi_tokenizer(own)
    else:
        write_markup_tokenizer(own, special=True)  # which replies leave out, unless they parse it
    with scripted_api(own, chat_template=TEMPLATES.get(request.param)) as api:
        yield api, FORMATS[request.param]


def chat(api, stream, history, required):
    request = {"model": "m", "messages": history, "reasoning_effort": "low"}
    request["tools"] = [{"type": "function", "function": {"name": "save", "parameters": SAVE}}]
    request["tool_choice"] = "required" if required else "auto"
    if stream:
        with api.openai.chat.completions.stream(**request) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = api.openai.chat.completions.create(**request).choices[0].message
    calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
    results = [{"role": "tool", "tool_call_id": id, "content": "Done"} for id, _, _ in calls]
    return message.content, calls, [message.model_dump(exclude_none=True), *results]


def responses(api, stream, history, required):
    request = {"model": "m", "input": history, "reasoning": {"effort": "low"}}
    request["tools"] = [{"type": "function", "name": "save", "parameters": SAVE, "strict": False}]
    request["tool_choice"] = "required" if required else "auto"
    if stream:
        reply = list(api.openai.responses.create(**request, stream=True))[-1].response
    else:
        reply = api.openai.responses.create(**request)
    items = [item for item in reply.output if item.type == "function_call"]
    calls = [(item.call_id, item.name, json.loads(item.arguments)) for item in items]
    results = [{"type": "function_call_output", "call_id": c[0], "output": "Done"} for c in calls]
    output = [item.model_dump(exclude_none=True) for item in reply.output]
    return reply.output_text, calls, output + results


def messages(api, stream, history, required):
    request = {"model": "m", "messages": history, "max_tokens": 2000}
    request |= {"tools": [{"name": "save", "input_schema": SAVE}], "thinking": {"type": "adaptive"}}
    request["tool_choice"] = {"type": "any" if required else "auto"}
    if stream:
        with api.anthropic.messages.stream(**request) as events:
            blocks = events.get_final_message().content
    else:
        blocks = api.anthropic.messages.create(**request).content
    calls = [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "Done"} for id, _, _ in calls]
    reply = {"role": "assistant", "content": [b.model_dump(exclude_none=True) for b in blocks]}
    text = "".join(block.text for block in blocks if block.type == "text")
    return text, calls, [reply, {"role": "user", "content": results}]


@pytest.mark.parametrize("route", [chat, responses, messages])
@pytest.mark.parametrize(("stream", "required"), [(True, False), (False, True)])
def test_a_reply_comes_back_as_the_tokens_that_the_model_wrote(family, route, stream, required):
    api, calls = family
    backend, text = api.backend, "" if required else "So:"
    reply = backend.tokenizer.encode(
        "Hm.</think>" * (calls is not KIMI) + text + written(calls, *MADE)
    )
    backend.tokens = [*reply, END_OF_TEXT]
    content, made, step = route(api, stream, HI, required)
    assert (content or "", [call[1:] for call in made]) == (text, MADE)
    assert bool(backend.generation.sampling.grammar) == required

    so_far = unpack(backend.generation.prompt).tolist() + reply
    route(api, stream, HI + step, required)
    if calls is not GLM:  # whose template here drops the reasoning
        assert unpack(backend.generation.prompt).tolist()[: len(so_far)] == so_far
    if calls is KIMI:
        assert "of functions.save:0\nDone" in backend.prompt and "save:1\nDone" in backend.prompt


def test_tool_choice_none_bars_the_token_that_calls_begin_with(family):
    api, calls = family
    tools = [{"type": "function", "function": {"name": "save"}}]
    api.openai.chat.completions.create(model="m", messages=HI, tools=tools, tool_choice="none")
    (barred,) = dict(api.backend.generation.sampling.logit_bias)
    assert api.backend.tokenizer.decode([barred]) in calls.opener
