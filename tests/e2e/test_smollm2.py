"""What a new user does first: a real model, by its Hub id, with the official client."""

import json
import re
import shlex

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.reference import assert_matches
from tests.support.servers import baton, serve

openai = pytest.importorskip("openai")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
POOL = ["--kv-cache-tokens", 4096]


@pytest.fixture(scope="module")
def server():
    with serve(SMOLLM2, *POOL, "--prefill", 1, "--local-prefill-tokens", 0) as server:
        yield server


def test_the_openai_client_chats_streamed_and_not(server, smollm2_folder):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [SMOLLM2]
    request = {"model": SMOLLM2, "messages": QUESTION, "temperature": 0, "max_tokens": 64}

    whole = client.chat.completions.create(
        **request, logprobs=True, extra_body={"return_token_ids": True}
    )
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    logprobs = [token.logprob for token in choice.logprobs.content]
    assert_matches(smollm2_folder, whole.prompt_token_ids, choice.token_ids, logprobs)

    chunks = list(client.chat.completions.create(**request, stream=True))
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert server.total("received_bytes") > 0


def test_the_curl_line_is_a_request_that_works(server):
    words = shlex.split(re.search(r"curl .*", server.process.output)[0])
    body = json.loads(words[words.index("-d") + 1])
    answer = server.http.post(words[1], json=body).raise_for_status().json()
    assert answer["choices"][0]["message"]["content"]


@pytest.mark.thorough
def test_verify_passes_on_the_running_server(server):
    run = baton("verify", SMOLLM2, "--url", server.url)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "The server matches transformers" in run.stdout
    assert re.search(r"next turn +748 +[1-9]\d\d ", run.stdout), run.stdout


@pytest.mark.thorough
def test_a_colocated_server_matches(smollm2_folder):
    with serve(SMOLLM2, *POOL, "--prefill", 0) as server:
        texts = ["Once upon a time", "def fibonacci(n):\n" + "    # Think first.\n" * 12]
        prompts = [
            server.http.post("/tokenize", json={"prompt": t}).json()["tokens"] for t in texts
        ]
        for reply in server.complete_all(prompts, 16):
            assert reply.prefill_id is None
            assert_matches(smollm2_folder, reply.prompt, reply.tokens, reply.logprobs)
