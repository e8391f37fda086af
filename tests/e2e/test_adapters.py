"""LoRA adapters through real routers and workers, against `transformers` with each merged."""

import contextlib
import shutil
import signal

import pytest

from tests.chaos.streams import Stream, begin
from tests.support.adapters import adapter_for
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import baton, route, serve, start_worker, wait_until

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def load(client, name, folder, **fields):
    return client.http.post(LOAD, json={"lora_name": name, "lora_path": str(folder)} | fields)


def names(client):
    return [card["id"] for card in client.http.get("/v1/models").json()["data"]]


def check(client, name, merged, prompt):
    reply = client.complete(prompt, model=name)
    assert_matches(merged, prompt, reply.tokens, reply.logprobs)
    return reply


@pytest.fixture(scope="module")
def first(qwen_folder):
    return adapter_for(qwen_folder)


@pytest.fixture(scope="module")
def second(qwen_folder):
    return adapter_for(qwen_folder, 1)


@pytest.fixture(scope="module")
def server(qwen_folder, first):
    """Every prompt is handed off, and each worker has two ranks and one place."""
    flags = "--prefill", 1, "--local-prefill-tokens", 0, "--tensor-parallel-size", 2
    flags += "--served-model-name", "base", "--enable-lora", "--max-loras", 1
    with serve(qwen_folder, *flags, "--lora-modules", f"first={first.folder}") as server:
        yield server
        server.assert_clean()


def test_an_adapter_of_the_flags_is_listed_and_has_a_cache_of_its_own(server, qwen_folder, first):
    card = server.http.get("/v1/models/first").json()
    assert (names(server), card["parent"]) == (["base", "first"], "base")
    prompt = random_prompt(200)
    assert check(server, "base", qwen_folder, prompt).cached_tokens == 0
    reply = check(server, "first", first.merged, prompt)
    assert reply.prefill_id and reply.cached_tokens == 0
    assert check(server, "first", first.merged, [*prompt, *reply.tokens, 300]).cached_tokens >= 199


def test_a_name_is_loaded_replaced_and_unloaded_while_serving(server, first, second, tmp_path):
    folder, prompt = shutil.copytree(second.folder, tmp_path / "own"), random_prompt(150)
    assert load(server, "own", folder).text == "Success: LoRA adapter 'own' added successfully."
    assert all(each["adapters"]["own"] == "loaded" for each in server.workers())
    assert check(server, "own", second.merged, prompt).prefill_id

    shutil.copytree(first.folder, folder, dirs_exist_ok=True)
    assert "load_inplace" in load(server, "own", folder).json()["error"]["message"]
    assert load(server, "own", folder, load_inplace=True).status_code == 200
    assert check(server, "own", first.merged, [*prompt, 300]).cached_tokens == 0

    statuses = [server.http.post(UNLOAD, json={"lora_name": "own"}).status_code for _ in range(2)]
    gone = server.http.post("/v1/completions", json=server.body(prompt, model="own"))
    assert (statuses, gone.status_code, names(server)) == ([200, 404], 404, ["base", "first"])


def test_adapters_take_turns_at_one_place(server, qwen_folder, first, second):
    assert load(server, "second", second.folder).status_code == 200
    models = {"base": qwen_folder, "first": first.merged, "second": second.merged}
    streams = [Stream(server, random_prompt(n), 12, model=name) for n in (5, 70) for name in models]
    for stream in begin(streams):
        assert_matches(models[stream.body["model"]], stream.body["prompt"], stream.result())
    server.http.post(UNLOAD, json={"lora_name": "second"}).raise_for_status()


def test_an_adapter_that_cannot_be_served_is_refused_and_changes_nothing(
    server, first, llama_folder
):
    refusal = load(server, "first", adapter_for(llama_folder).folder, load_inplace=True)
    assert refusal.status_code == 400
    assert "Cannot serve the adapter first. It adapts model.layers.0" in refusal.text
    assert "There is no folder" in load(server, "other", first.folder / "absent").text
    assert "is a model's name" in load(server, "base", first.folder).text
    check(server, "first", first.merged, random_prompt(9))


@pytest.mark.thorough
def test_a_bad_adapter_in_the_flags_stops_the_start(llama_folder, first):
    done = baton("decode", llama_folder, "--enable-lora", "--lora-modules", f"x={first.folder}")
    assert done.returncode and "Cannot serve the adapter x. It adapts" in done.stderr


@pytest.mark.thorough
def test_streams_and_names_outlive_every_process_that_was_there_when_they_loaded(
    qwen_folder, first, second
):
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(start_worker("decode", qwen_folder, "--enable-lora"))
        new = stack.enter_context(start_worker("decode", qwen_folder, "--enable-lora"))
        new.wait_for_output("is ready")
        new.signal(signal.SIGSTOP)  # so that it joins late, and then at once
        with route(qwen_folder, [old]) as loader:
            assert load(loader, "own", first.folder).status_code == 200
        client = stack.enter_context(route(qwen_folder, [old], "--workers", new.address))
        prompt = random_prompt(30)
        (stream,) = begin([Stream(client, prompt, 600, model="own")])
        assert load(client, "own", second.folder, load_inplace=True).status_code == 200

        new.signal(signal.SIGCONT)
        wait_until(lambda: new.output.count("Loaded the adapter own") == 2)
        old.signal(signal.SIGTERM)
        assert old.wait() == 0
        assert_matches(first.merged, prompt, stream.result())
        assert 'baton_migrations_total{outcome="ok"} 1' in client.http.get("/metrics").text
        check(client, "own", second.merged, prompt)
