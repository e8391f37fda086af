"""One `baton serve` with two models lives through these, in order."""

import contextlib
import io
import json
import os
import signal

import pytest

from baton.errors import SetupError
from baton_launcher import cli
from tests.chaos.streams import KINDS, Stream, begin, prompt_of, run_all
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import baton, serve

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def server(qwen_folder, llama_folder):
    qwen = {"model": str(qwen_folder), "name": "qwen", "prefill": 1, "local-prefill-tokens": 0}
    llama = {"model": str(llama_folder), "name": "llama", "chat-template": TEMPLATE}
    entries = json.dumps([qwen, llama | {"max-model-len": 512}])
    with serve(f"--models={entries}", "--fleet-token", "known") as server:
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


@pytest.mark.thorough
def test_doctor_and_verify_reach_every_model(server, llama_folder):
    flags = ["--no-machine", "--tokens", 200, "--fleet-token", "known", "--url", server.url]
    done = baton("doctor", *flags)
    assert done.returncode == 0 and "of llama" in done.stdout and "of qwen" in done.stdout
    done = baton("verify", llama_folder, "--served-model-name", "llama", "--url", server.url)
    assert done.returncode == 0, done.stdout


def change(server, *arguments):
    """Runs a command in this process, and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.app([*map(str, arguments), "--url", server.url], standalone_mode=False)
    return printed.getvalue()


def refusal(server, *arguments):
    with pytest.raises(SetupError) as raised:
        change(server, *arguments)
    return str(raised.value)


def pool(server, role, model="qwen"):
    return [worker for worker in server.workers(role) if worker["served_model_name"] == model]


def metric(server, series):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(series))


@contextlib.contextmanager
def streaming(server):
    """Streams run throughout the block, and each must be what an undisturbed fleet gives."""

    def streams(length):
        kinds = [KINDS["greedy"], KINDS["sampled"]] * 2
        return [
            Stream(server, prompt_of(70, seed), length, model="qwen", **kind)
            for seed, kind in enumerate(kinds)
        ]

    disturbed = begin(streams(16000))
    yield disturbed
    marks = [len(stream.tokens) for stream in disturbed]
    for stream, mark in zip(disturbed, marks, strict=True):
        stream.leave_after = mark + 5
    assert [len(stream.result()) >= stream.leave_after for stream in disturbed] == [True] * 4
    shortest = min(len(stream.tokens) for stream in disturbed)
    assert run_all(streams(shortest)) == [stream.tokens[:shortest] for stream in disturbed]
    assert metric(server, "baton_lost_workers_total") == 0
    server.assert_clean()


def test_the_last_decode_worker_of_a_model_is_neither_drained_nor_switched(server):
    (only,) = pool(server, "decode")
    assert "--force" in refusal(server, "drain", only["id"])
    assert "no other decode worker" in refusal(server, "drain", only["id"], "--switch-to=prefill")
    assert "name one of qwen, llama" in refusal(server, "scale", "--decode", 2)
    assert "GiB free" in refusal(server, "scale", "--decode", 1024, "--model", "qwen")
    for body, status in (
        ('{"decod": 2}', 400),
        ('{"decode": 0}', 400),
        ("{", 400),
        (" " * 10**5, 413),
    ):
        assert server.http.post("/admin/scale", content=body).status_code == status
    assert [worker["state"] for worker in server.workers()] == ["ready"] * 3


def test_workers_trade_roles_under_load_and_keep_their_process_and_cache(server):
    (was_prefill,), (was_decode,) = pool(server, "prefill"), pool(server, "decode")
    prompt = random_prompt(200, seed=7)
    earlier = server.complete(prompt, model="qwen")
    with streaming(server):
        said = change(server, "scale", "--prefill", 0, "--decode", 2, "--model", "qwen")
        assert said == "0 prefill and 2 decode workers are ready.\n"
        change(server, "drain", was_decode["address"], "--switch-to", "prefill")
    assert metric(server, 'baton_migrations_total{model="qwen",outcome="ok"}') == 4
    (prefill,), (decode,) = pool(server, "prefill"), pool(server, "decode")
    assert (prefill["pid"], decode["pid"]) == (was_decode["pid"], was_prefill["pid"])

    # Only the worker that decoded the first reply has a checkpoint at its end.
    again = server.complete(prompt + earlier.tokens + random_prompt(30), model="qwen")
    assert (again.prefill_id, again.cached_tokens) == (was_decode["id"], 207)


@pytest.mark.thorough
def test_the_fleet_grows_and_shrinks_under_load(server):
    (first,) = pool(server, "decode")
    change(server, "scale", "--decode", 2, "--model", "qwen")
    with streaming(server):
        assert "has drained" in baton("drain", first["id"], "--url", server.url).stdout
        change(server, "scale", "--prefill", 0, "--model", "qwen")
    (left,) = pool(server, None)
    assert left["role"] == "decode" and left["id"] != first["id"]
    assert len(pool(server, "decode", "llama")) == 1


@pytest.mark.thorough
def test_a_worker_that_has_switched_is_restarted_in_its_new_role(server):
    change(server, "scale", "--decode", 2, "--model", "qwen")
    change(server, "scale", "--prefill", 1, "--decode", 1, "--model", "qwen")
    (switched,) = pool(server, "prefill")
    os.kill(switched["pid"], signal.SIGKILL)
    server.process.wait_for(
        lambda: [w for w in pool(server, "prefill") if w["id"] != switched["id"]]
    )


def test_a_model_without_workers_leaves_the_other_serving_and_can_be_brought_back(server):
    def statuses():
        return [server.http.get(f"/ready?model={name}").status_code for name in ("", "llama")]

    change(server, "drain", pool(server, "decode", "llama")[0]["id"], "--force")
    assert statuses() == [200, 503]
    assert server.complete(random_prompt(10), model="qwen").tokens
    change(server, "scale", "--decode", 1, "--model", "llama")
    assert statuses() == [200, 200]
    assert "Traceback" not in server.process.output
