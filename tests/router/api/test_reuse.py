"""Chats under a template with Qwen3.5's habits compute little more than an ideal cache would."""

import random
import string

import pytest

from baton.protocol.tokens import pack, shared_length
from tests.router.text.templates import LIKE_QWEN, QWEN, WEATHER, needs_qwen_template
from tests.support.checkpoints import TOKEN_IDS
from tests.support.reference import assert_matches
from tests.support.servers import serve

REAL = needs_qwen_template, pytest.mark.thorough


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((False, 0, 1), id="one worker"),
        pytest.param((False, 2, 2), id="four workers"),
        pytest.param((True, 0, 1), id="one worker, qwen", marks=REAL),
        pytest.param((True, 2, 2), id="four workers, qwen", marks=REAL),
    ],
)
def server(request, shallow_folder):
    real, prefill, decode = request.param
    flags = ["--chat-template", QWEN if real else LIKE_QWEN]
    flags += ["--prefill", prefill, "--decode", decode]
    with serve(shallow_folder, *flags) as server:
        yield server
        server.assert_clean()


class Client:
    """Counts the prompt tokens that were computed, and the fewest that could have been."""

    def __init__(self, server, salt, **fields):
        self.server = server
        self.fields = {"cache_salt": salt, "return_token_ids": True, "logprobs": True} | fields
        self.random = random.Random(salt)
        self.seen = []
        self.computed = self.fewest = 0
        self.prefilled_before = server.total("prefilled_tokens")

    def words(self, count):
        letters = string.ascii_lowercase
        return " ".join("".join(self.random.choices(letters, k=4)) for _ in range(count))

    def ask(self, messages, **fields):
        body = {"messages": messages, "max_tokens": 6, "temperature": 0} | self.fields | fields
        reply = self.server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        self.prompt, self.choice = reply["prompt_token_ids"], reply["choices"][0]
        self.cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        self.shared = max((shared_length(pack(s), pack(self.prompt)) for s in self.seen), default=0)
        if self.seen:  # the first prompt would only water the ratio down
            self.computed += len(self.prompt) - self.cached
            self.fewest += len(self.prompt) - self.shared
        else:
            self.first = len(self.prompt)
        self.seen.append(self.prompt + self.choice["token_ids"])
        return self.choice["message"]

    def check(self, folder):
        print(f"computed {self.computed} tokens, of at least {self.fewest}")
        assert self.computed <= 1.10 * self.fewest
        self.server.assert_clean()
        prefilled = self.server.total("prefilled_tokens") - self.prefilled_before
        assert prefilled == self.first + self.computed
        logprobs = [entry["logprob"] for entry in self.choice["logprobs"]["content"]]
        assert_matches(folder, self.prompt, self.choice["token_ids"], logprobs)


@pytest.mark.parametrize("thinking", [True, False])
def test_five_chat_turns_reuse_what_they_share(shallow_folder, server, thinking):
    client = Client(server, f"turns {thinking}", chat_template_kwargs={"enable_thinking": thinking})
    messages = [{"role": "system", "content": client.words(60)}]
    for _ in range(5):
        messages.append({"role": "user", "content": client.words(30)})
        messages.append(client.ask(messages))
    client.check(shallow_folder)


@pytest.mark.parametrize("reasoning", ["sent back", "dropped", "off"])
def test_twenty_tool_steps_and_a_user_turn_reuse_what_they_share(shallow_folder, server, reasoning):
    variables = {"enable_thinking": reasoning != "off"}
    client = Client(server, reasoning, tools=[WEATHER], chat_template_kwargs=variables)
    messages = [{"role": "user", "content": client.words(30)}]
    for step in range(20):
        message = client.ask(messages)
        # Random weights reason, but do not get round to a call.
        function = {"name": "weather", "arguments": {"city": client.words(1), "days": 1}}
        message["tool_calls"] = [{"id": str(step), "function": function}]
        if reasoning == "dropped":
            message["reasoning"] = message["reasoning_content"] = None
        messages += [message, {"role": "tool", "content": client.words(12)}]
    messages += [client.ask(messages), {"role": "user", "content": client.words(30)}]
    client.ask(messages)
    assert client.cached == client.shared
    client.check(shallow_folder)


def test_a_reply_sent_back_unchanged_is_not_computed_again(server):
    # The grammar forces every token, so the reply tokenizes again just as it came.
    tool = {
        "name": "dial",
        "parameters": {"properties": {"n": {"const": "7" * 200}}, "required": ["n"]},
    }
    client = Client(server, "unchanged", tools=[{"type": "function", "function": tool}])
    off = {"enable_thinking": False}
    messages = [{"role": "user", "content": client.words(30)}]
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    # It also allows a newline after the call, which the worker might reach and Qwen never writes.
    forced["logit_bias"] = {TOKEN_IDS["<|im_end|>"]: 100}
    messages.append(client.ask(messages, chat_template_kwargs=off, **forced))
    reply_end = len(client.seen[0])
    server.assert_clean()  # the router ended this reply, and the worker files it on hearing so
    client.ask([*messages, {"role": "tool", "content": "Busy"}], chat_template_kwargs=off)
    assert client.shared >= reply_end - 1
    assert client.cached >= reply_end - 2


def test_the_second_chat_with_a_known_system_prompt_and_tools_reuses_them(server):
    client = Client(server, "system", tools=[WEATHER])
    system = {"role": "system", "content": client.words(100)}
    for question in "1" + client.words(30), "2" + client.words(30):
        client.ask([system, {"role": "user", "content": question}])
    assert client.cached == client.shared > client.prompt.index(TOKEN_IDS["<|im_end|>"])
