"""Real workers under DeepSeek's and Kimi's chats. The weights are a small hybrid Qwen's."""

import json
import shutil

import pytest

from tests.router.api.test_reuse import Client
from tests.router.text.families import write_markup_tokenizer
from tests.router.text.templates import WEATHER
from tests.router.text.test_grammar import check_weather
from tests.support.kimi_tokenizer import write_kimi_tokenizer
from tests.support.servers import baton, serve

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module", params=["deepseek_v4", "deepseek_v32", "kimi"])
def served(request, shallow_folder, tmp_path_factory):
    folder = shutil.copytree(shallow_folder, tmp_path_factory.mktemp("family") / request.param)
    (folder / "tokenizer.json").unlink()
    is_kimi = request.param == "kimi"
    (write_kimi_tokenizer if is_kimi else write_markup_tokenizer)(folder)
    flags = [] if is_kimi else ["--chat-template", request.param]
    with serve(folder, "--prefill", 1, "--decode", 1, *flags) as server:
        yield folder, server
        server.assert_clean()


@pytest.mark.parametrize("thinking", [True, False])
def test_five_chat_turns_reuse_what_they_share(served, thinking):
    folder, server = served
    client = Client(server, f"turns {thinking}", chat_template_kwargs={"enable_thinking": thinking})
    messages = [{"role": "system", "content": client.words(60)}]
    for _ in range(5):
        messages.append({"role": "user", "content": client.words(30)})
        messages.append(client.ask(messages))
    client.check(folder)


@pytest.mark.parametrize("thinking", [True, False])
def test_ten_tool_steps_and_a_user_turn_reuse_what_they_share(served, thinking):
    folder, server = served
    variables = {"enable_thinking": thinking}
    client = Client(server, f"steps {thinking}", tools=[WEATHER], chat_template_kwargs=variables)
    messages = [{"role": "user", "content": client.words(30)}]
    for step in range(10):
        message = client.ask(messages)
        function = {"name": "weather", "arguments": {"city": client.words(1), "days": 1}}
        message["tool_calls"] = [{"id": str(step), "function": function}]
        messages += [message, {"role": "tool", "content": client.words(12)}]
    messages += [client.ask(messages), {"role": "user", "content": client.words(30)}]
    client.ask(messages)
    client.check(folder)


def test_a_worker_holds_random_weights_to_a_valid_call(served):
    client = Client(served[1], "forced", tools=[WEATHER], reasoning_effort="none")
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    message = client.ask([{"role": "user", "content": "Oslo?"}], **forced)
    assert not message["content"] and client.choice["finish_reason"] == "tool_calls"
    check_weather(json.loads(message["tool_calls"][0]["function"]["arguments"]))


def test_verify_and_doctor_pass(served):
    folder, server = served
    for command in ("verify", folder, "--url", server.url), ("doctor", "--url", server.url):
        run = baton(*command)
        assert run.returncode == 0, run.stdout + run.stderr
