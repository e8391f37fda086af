"""A router uses only workers of its own model, and `baton status` says why one is unused."""

import contextlib

import pytest

from baton.protocol.messages import Cached
from baton.protocol.tokens import pack
from tests.router.scripted import ScriptedWorker, read, routing, until
from tests.support.checkpoints import build_qwen
from tests.support.reference import random_prompt
from tests.support.servers import baton, route, start_worker, wait_until

OURS = {"architecture": "Llama", "tokenizer": "a"}


@pytest.mark.anyio
@pytest.mark.parametrize("identity", [{}, OURS, OURS | {"later": "1"}], ids=["old", "same", "new"])
async def test_a_foreign_worker_counts_for_nothing_beside_one_of_any_release(identity):
    cache = [Cached(1, 0, "", pack([1, 2]))]
    other = ScriptedWorker("d1", cache, identity=OURS | {"tokenizer": "b"}, max_model_len=8)
    own = ScriptedWorker("d2", identity=identity)
    own.loaded.clear()
    async with routing(other, own, wait=False) as (router, *_):
        router.fleet.identity = OURS
        await until(lambda: router.workers)
        assert not router.ready
        asked = router.ask()
        own.loaded.set()
        own.emit(await own.begin(10), 1, [11], "length")
        assert await read(await asked) == [10, 11]
        assert router.max_model_len == own.info.max_model_len
        assert router.metric("fleet_checkpoints") == 0
        for state in ("ready", "foreign"):
            assert router.metric("fleet_workers", role="decode", state=state) == 1

        other.say(draining=True)
        assert await other.hears_nothing()
        other.die()
        await until(lambda: not router.fleet.foreign)
        assert router.metric("lost_workers_total") == 0


@pytest.fixture(scope="module")
def fleet(qwen_folder, llama_folder, tmp_path_factory):
    """The router has the old weights, as in a rollout."""
    tuned = build_qwen(tmp_path_factory.mktemp("tuned"), seed=7)
    models = [("prefill", qwen_folder), ("decode", tuned), ("decode", llama_folder)]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start_worker(*each)) for each in models]
        with route(qwen_folder, workers) as server:
            yield server, workers, {worker["model"]: worker for worker in server.workers()}, tuned


def test_new_weights_serve_and_another_model_does_not(fleet):
    server, _, listed, tuned = fleet
    replies = server.complete_all([random_prompt(40, seed) for seed in range(4)])
    assert {reply.decode_id for reply in replies} == {listed[str(tuned)]["id"]}


def test_a_worker_is_listed_with_the_size_of_its_weights(fleet, llama_folder):
    saved = (llama_folder / "model.safetensors").stat().st_size
    assert fleet[2][str(llama_folder)]["weight_bytes"] == pytest.approx(saved, rel=0.05)


def test_status_shows_each_model_and_why_a_worker_is_unused(fleet, qwen_folder, llama_folder):
    server, _, listed, tuned = fleet
    said = baton("status", "--url", server.url).stdout
    for model, worker in listed.items():
        assert any(worker["id"] in line and model in line for line in said.splitlines())
    foreign, lonely, used = (listed[str(each)]["id"] for each in (llama_folder, qwen_folder, tuned))
    assert f"{foreign} is unused: it serves another model" in said
    assert "architecture is LlamaForCausalLM, not Qwen3_5" in said
    assert f"{lonely} is unused: no decode worker has its weights" in said
    assert f"{used} is unused" not in said


@pytest.mark.parametrize(("key", "other"), [("api", "admin"), ("admin", "api")])
def test_status_asks_for_the_key_that_the_router_has(fleet, qwen_folder, key, other):
    flags = ["--workers", fleet[1][1].address, f"--{key}-key", "secret"]
    with route(qwen_folder, [], *flags, wait=False) as server:
        server.process.wait_for_output("worker .* joined")
        wait_until(lambda: server.http.get("/ready").status_code == 200)
        refused = baton("status", "--url", server.url)
        assert refused.returncode and f"--{key}-key" in refused.stderr
        assert f"--{other}-key" not in refused.stderr
        both = [f"--{key}-key", "secret", f"--{other}-key", "unused"]
        assert "1 decode" in baton("status", "--url", server.url, *both).stdout
