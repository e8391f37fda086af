"""The official clients against a router, a prefill worker and a decode worker."""

import asyncio
import json
import subprocess

import httpx
import openai
import psutil
import pytest

from tests.router.api.scripted_api import anthropic_client, openai_client
from tests.router.text import templates
from tests.router.text.templates import PARAMETERS, QWEN, WEATHER
from tests.support.checkpoints import END_OF_TEXT, END_OF_TURN, MAX_POSITIONS, TOKEN_IDS
from tests.support.reference import random_prompt, score
from tests.support.servers import BATON, FRESH_BATON, baton, serve, wait_until

HI = [{"role": "user", "content": "Hi"}]
KEY = "key-7f3a"
# Random weights would reason for ever. This makes the reasoning end at once.
BRIEF = {str(TOKEN_IDS["</think>"]): 100}
NO_END = {str(END_OF_TEXT): -100, str(END_OF_TURN): -100}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def server(qwen_folder):
    flags = ["--prefill", 1, "--local-prefill-tokens", 0, "--served-model-name", "m"]
    flags += ["--state-slots", 320, "--max-num-seqs", 320, "--log-level", "debug"]
    flags += ["--chat-template", QWEN if QWEN.is_file() else templates.XML, "--api-key", KEY]
    with serve(qwen_folder, *flags, command=FRESH_BATON) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server
        server.assert_clean()


@pytest.fixture
def client(server):
    return openai_client(server.url, KEY)


def check_weather(arguments):
    assert len(arguments["city"]) <= 12 and arguments["days"] in range(1, 10)


def test_a_streamed_prompt_over_the_context_limit_gets_a_real_400(client):
    messages = [{"role": "user", "content": "1" * MAX_POSITIONS}]
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="m", messages=messages, stream=True)
    assert (refusal.value.param, refusal.value.code) == ("messages", "context_length_exceeded")


@pytest.mark.parametrize("options", [{"include_usage": True}, {"include_usage": False}, None])
def test_a_last_chunk_without_choices_comes_only_when_asked_for(client, options):
    fields = {"max_tokens": 4, "stream_options": options, "extra_body": {"ignore_eos": True}}
    chunks = list(client.chat.completions.create(model="m", messages=HI, stream=True, **fields))
    if options and options["include_usage"]:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 4)
    assert all(len(chunk.choices) == 1 and chunk.usage is None for chunk in chunks)
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]


@pytest.mark.parametrize("arguments", ['{"city": "Oslo"}', "", "{}", None, '{"city": '])
def test_a_tool_history_is_served_whatever_its_arguments(client, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    history = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "1", "content": "Fog"})
    fields = {"model": "m", "messages": history, "tools": [WEATHER], "max_tokens": 1}
    assert client.chat.completions.create(**fields).usage.completion_tokens == 1


def test_a_thinking_budget_holds_across_a_handoff_and_the_format_follows(server):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    body = {"messages": HI, "thinking_token_budget": 6, "response_format": schema, "n": 2}
    body |= {
        "allowed_token_ids": [*range(94), END_OF_TEXT, END_OF_TURN, TOKEN_IDS["</think>"]],
        "seed": 1,
    }
    body |= {"logit_bias": {TOKEN_IDS["</think>"]: -100}, "bad_words": ["x"], "max_tokens": 30}
    response = server.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})
    assert response.raise_for_status().headers["x-baton-prefill"]
    for choice in response.json()["choices"]:
        assert choice["token_ids"].index(TOKEN_IDS["</think>"]) == 6
        assert max(choice["token_ids"][:6]) < 94 and choice["message"]["content"] == "7"

    response = server.http.post("/v1/chat/completions", json=body | {"bad_words": ["7"]})
    assert response.status_code == 400 and "leave no token" in response.text


def test_prompt_logprobs_are_those_that_transformers_gives(server, qwen_folder):
    body = {"messages": HI, "prompt_logprobs": 2, "max_tokens": 1, "return_token_ids": True}
    reply = server.http.post("/v1/chat/completions", json=body | {"novel": 1}).json()
    prompt, scores = reply["prompt_token_ids"], reply["prompt_logprobs"]
    own = [each[str(token)] for token, each in zip(prompt[1:], scores[1:], strict=True)]
    expected = list(score(qwen_folder, prompt[:1], prompt[1:]))
    assert [each["logprob"] for each in own] == pytest.approx(expected, abs=1e-3)
    assert all(each["rank"] >= 1 for each in own)
    assert "baton_ignored_fields_total 1.0" in server.http.get("/metrics").text


def test_several_calls_stream_with_their_indices_and_the_same_json_as_unstreamed(client):
    fields = {"model": "m", "messages": HI, "tools": [WEATHER], "tool_choice": "required"}
    fields |= {"logit_bias": BRIEF | NO_END, "seed": 1, "n": 2, "max_tokens": 160}
    whole = client.chat.completions.create(**fields)
    streamed = {}
    for chunk in client.chat.completions.create(**fields, stream=True):
        for call in chunk.choices[0].delta.tool_calls or []:
            key = chunk.choices[0].index, call.index
            streamed[key] = streamed.get(key, "") + call.function.arguments
    assert streamed == {
        (choice.index, index): call.function.arguments
        for choice in whole.choices
        for index, call in enumerate(choice.message.tool_calls)
    }
    assert {0, 1} <= {index for _, index in streamed}
    for choice in whole.choices:
        for call in choice.message.tool_calls[:-1]:  # the last is cut off
            check_weather(json.loads(call.function.arguments))


def test_reasoning_cut_off_by_the_limit_is_reasoning_and_not_content(client):
    reply = client.chat.completions.create(model="m", messages=HI, max_tokens=5, temperature=0)
    choice = reply.choices[0]
    assert choice.message.reasoning_content and choice.message.content is None
    assert choice.finish_reason == "length"


def test_300_streams_all_reach_the_workers_at_once(server):
    async def main():
        pool = openai.DefaultAsyncHttpxClient(limits=httpx.Limits(max_connections=None))
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key=KEY, http_client=pool, max_retries=0
        ) as client:
            fields = {"max_tokens": 10_000, "stream": True, "extra_body": {"ignore_eos": True}}
            # Each returns once it has a token, and none can end before it is closed.
            streams = await asyncio.gather(
                *(client.completions.create(model="m", prompt=[n], **fields) for n in range(300))
            )
            assert len({stream.response.headers["x-request-id"] for stream in streams}) == 300
            wait_until(lambda: sum(w["running"] + w["waiting"] for w in server.workers()) >= 300)
            await asyncio.gather(*(stream.close() for stream in streams))

    asyncio.run(main())
    server.assert_clean()


def test_a_schema_holds_after_the_reasoning_and_across_a_handoff(client):
    schema = PARAMETERS | {"additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema}}
    for fields in {"logit_bias": BRIEF}, {"extra_body": NO_THINKING}:
        raw = client.chat.completions.with_raw_response.create(
            model="m", messages=HI, response_format=format, seed=2, **fields
        )
        assert raw.headers["x-baton-prefill"] != raw.headers["x-baton-decode"]
        check_weather(json.loads(raw.parse().choices[0].message.content))


def test_a_streamed_tool_loop_works_on_the_chat_route(client):
    def step(messages, **fields):
        with client.chat.completions.stream(
            model="m", messages=messages, tools=[WEATHER], seed=3, extra_body=NO_THINKING, **fields
        ) as stream:
            return stream.get_final_completion().choices[0]

    first = step(HI, tool_choice={"type": "function", "function": {"name": "weather"}})
    (call,) = first.message.tool_calls
    check_weather(json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": "Fog"}
    second = step([*HI, first.message, result], stop=["a", "e"])
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")


def test_a_streamed_tool_loop_works_on_the_responses_route(client):
    def step(items, **fields):
        tools = [{"type": "function", **WEATHER["function"]}]
        with client.responses.stream(model="m", input=items, tools=tools, **fields) as stream:
            return stream.get_final_response()

    named = {"type": "function", "name": "weather"}
    first = step(HI, tool_choice=named, extra_body={"seed": 3, "logit_bias": BRIEF})
    call = first.output[-1]
    check_weather(json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Fog"}
    three_tokens = {"logit_bias": {END_OF_TURN: 100}, "min_tokens": 3, "seed": 3}
    second = step([*HI, *first.output, result], extra_body=NO_THINKING | three_tokens)
    assert second.output_text and second.status == "completed"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 2


def test_a_streamed_tool_loop_works_on_the_messages_route(server):
    def step(messages, **fields):
        tools = [{"name": "weather", "input_schema": PARAMETERS}]
        with anthropic_client(server.url, KEY).messages.stream(
            model="m", messages=messages, tools=tools, extra_body={"seed": 3}, **fields
        ) as stream:
            return stream.get_final_message()

    first = step(HI, tool_choice={"type": "tool", "name": "weather"}, max_tokens=200)
    (call,) = first.content
    check_weather(call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Fog"}
    history = [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    second = step(history, max_tokens=3)
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "max_tokens")
    assert second.content[0].text


def test_echo_gives_the_logprobs_that_transformers_gives(qwen_folder, server):
    prompts = [random_prompt(length, length) for length in (2, 70)]
    completions = openai_client(server.url, KEY, strict=False).completions
    reply = completions.create(model="m", prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = list(score(qwen_folder, prompt[:1], prompt[1:]))
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_baton_chat_keeps_the_history_and_prints_only_the_answer_to_its_output(server):
    flags = ["--url", server.url, "--api-key", KEY, "--temperature", "0", "--max-tokens", "6"]
    lines = "Hi\nHi\n/clear\nHi\n"
    done = subprocess.run([*BATON, "chat", *flags], input=lines, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "\n" * 3)

    def thought(messages):
        fields = {"messages": messages, "temperature": 0, "max_tokens": 6}
        reply = server.http.post("/v1/chat/completions", json=fields).json()
        return reply["choices"][0]["message"]["reasoning"]

    first, second = thought(HI), thought([*HI, {"role": "assistant", "content": ""}, *HI])
    assert done.stderr == first + second + first and first != second

    refused = baton("chat", "--url", server.url, "-q", "Hi", env={"OPENAI_API_KEY": ""})
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "--api-key" in refused.stderr


def test_neither_prompts_nor_keys_reach_the_logs_or_the_metrics(server):
    secret = "confidential"
    call = {"function": {"name": secret, "arguments": secret}}
    for fields in (
        {},
        {"model": secret},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
        {"structured_outputs": {"regex": secret + "("}},
    ):
        body = {"messages": [{"role": "user", "content": secret}], "max_tokens": 2} | fields
        server.http.post("/v1/chat/completions", json=body | {"cache_salt": secret})
    server.http.get(f"/{secret}", headers={"authorization": f"Bearer {secret}"})
    told = server.process.output + server.http.get("/metrics").text
    assert secret not in told and KEY not in told


def test_the_router_has_done_all_this_without_torch(server, client):
    client.chat.completions.create(model="m", messages=HI, max_tokens=1)
    mapped = [
        {region.path for region in child.memory_maps()}
        for child in psutil.Process(server.process.pid).children(recursive=True)
        if any(each.laddr.port == httpx.URL(server.url).port for each in child.net_connections())
    ]
    (router,) = [paths for paths in mapped if any("/tokenizers/" in path for path in paths)]
    assert not any("libtorch" in path for path in router)
