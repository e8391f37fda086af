"""One `baton serve` with two models lives through these, in order."""

import json

import pytest

from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import serve

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def server(qwen_folder, llama_folder):
    qwen = {"model": str(qwen_folder), "name": "qwen", "prefill": 1, "local-prefill-tokens": 0}
    llama = {"model": str(llama_folder), "name": "llama", "chat-template": TEMPLATE}
    entries = json.dumps([qwen, llama | {"max-model-len": 512}])
    with serve(f"--models={entries}") as server:
        yield server


def test_each_model_answers_with_its_own_weights_template_and_limit(
    server, qwen_folder, llama_folder
):
    for name, folder in ("qwen", qwen_folder), ("llama", llama_folder):
        reply = server.complete(random_prompt(40), model=name)
        assert (reply.cached_tokens, bool(reply.prefill_id)) == (0, name == "qwen")
        assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)

    def tokenize(name):
        body = {"model": name, "messages": [{"role": "user", "content": "a"}]}
        return server.http.post("/tokenize", json=body).json()

    assert tokenize("llama")["count"] == 1 < tokenize("qwen")["count"] == tokenize(None)["count"]
    assert "Use `qwen` or `llama`" in tokenize("other")["error"]["message"]
    cards = server.http.get("/v1/models").json()["data"]
    assert {card["id"]: card["max_model_len"] for card in cards} == {"qwen": 16384, "llama": 512}
    served = sorted(worker["served_model_name"] for worker in server.workers())
    assert served == ["llama", "qwen", "qwen"]
