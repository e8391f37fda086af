"""Every family, in every way of serving, through real processes, matches `transformers`."""

import asyncio
import contextlib
import signal
from types import SimpleNamespace

import psutil
import pytest

from baton.protocol.connection import dial
from baton.protocol.messages import VERSION, Hello
from baton_launcher.transfers import transfer
from tests.chaos.streams import Stream, begin
from tests.support.checkpoints import FAMILIES
from tests.support.faulty import start_faulty
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import is_running, route, wait_until
from tests.support.shares import rank_flags

pytest.importorskip("nixl")

# Ranks of the prefill worker, the decode worker, and the one that takes its streams over. Four are
# more than the KV heads and DeltaNet's key heads. Granite has one Mamba group, whose norm then
# spans the ranks. A string gives unequal shares.
DEGREES = {
    "qwen": (2, 2, 1),
    "llama": (1, 2, 1),
    "bamba": (2, 1, 1),
    "granite": (1, "3,5", 1),
    "qwen_moe": (1, 4, 1),
    "granite_moe": (2, 1, 1),
    "qwen3": (1, 2, 1),
    "qwen3_moe": (2, 1, 1),
    "qwen3_next": (4, 1, 1),
    "kimi": (2, 3, 1),
    "nemotron": (2, 3, 1),
    "nemotron_latent": (1, 2, 1),
    "deepseek_v32": (2, 3, 1),
    "glm_dsa": (1, 2, 1),
    "deepseek_v4": (2, 3, 1),
}
CHUNK = 48
# These keep much what Llama, Bamba or Qwen does. tests/engine runs them too, in one process.
LIKE_OTHERS = "qwen3", "qwen3_moe", "kimi", "nemotron", "nemotron_latent", "deepseek_v32", "glm_dsa"


def in_make_test(families):
    """The test runs on the others too, in `make test-all`."""
    params = [pytest.param(n, marks=[pytest.mark.thorough] * (n not in families)) for n in FAMILIES]
    return pytest.mark.parametrize("fleet", params, indirect=True, scope="module")


EACH_SHARDING = in_make_test(set(FAMILIES) - {*LIKE_OTHERS, "deepseek_v4"})
# What happens to a running sequence depends only on what its layers keep: DeltaNet's or Mamba-2's.
EACH_KIND_OF_STATE = in_make_test({"qwen", "granite"})


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    folder = request.getfixturevalue(f"{request.param}_folder")
    pool = 11 * 128 if request.param == "deepseek_v4" else 14 * 64  # in whole pages
    flags = ["--max-num-batched-tokens", CHUNK, "--kv-cache-tokens", pool]
    with contextlib.ExitStack() as stack:

        def start(role, index):
            own = [*flags, *rank_flags(DEGREES[request.param][index])]
            scratch = tmp_path_factory.mktemp(role)
            return stack.enter_context(start_faulty(role, folder, *own, folder=scratch))

        workers = [start("prefill", 0), start("decode", 1)]
        server = stack.enter_context(route(folder, workers, "--local-prefill-tokens", 0))

        def check(replies):
            for reply in replies:
                assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)
            server.assert_clean()

        yield SimpleNamespace(
            server=server, workers=workers, folder=folder, check=check, start=start
        )


@EACH_SHARDING
def test_split_and_chunked(fleet):
    prompts = [random_prompt(length, "split") for length in (2, 40, CHUNK + 1, 64, 65, 257)]
    replies = fleet.server.complete_all(prompts, 12)
    fleet.check(replies)
    assert all(reply.prefill_id for reply in replies)
    for worker in fleet.server.workers("decode"):
        assert worker["received_bytes"] and not worker["prefilled_tokens"]


@EACH_SHARDING
def test_cached(fleet):
    first = fleet.server.complete(random_prompt(150, "cached"))
    fleet.server.assert_clean()
    second = fleet.server.complete(first.prompt + first.tokens + random_prompt(30, "cached"))
    fleet.check([first, second])
    assert second.cached_tokens >= 142


@EACH_SHARDING
def test_a_pushed_prefix_has_the_same_checksum_at_any_degree(fleet):
    async def describe(worker):
        connection, info = await dial(worker.address, Hello(VERSION, "", "test", "router"))
        connection.abort()
        return info

    async def push_from_the_prefill_worker():
        sender, receiver = [await describe(worker) for worker in fleet.workers]
        moved = await transfer(sender, receiver, "", 128)
        assert moved.size == 128 // sender.page_tokens * sender.page_bytes + sender.slot_bytes

    asyncio.run(push_from_the_prefill_worker())


@EACH_KIND_OF_STATE
def test_colocated_and_preempted(fleet):
    with route(fleet.folder, fleet.workers[1:2]) as alone:
        before = alone.total("preemptions")
        # All seven are admitted with room for 128 tokens, which leaves too few pages for the rest.
        prompts = [random_prompt(100, seed) for seed in range(7)]
        answer = alone.http.post("/v1/completions", json=alone.body(prompts, 34)).json()
        alone.assert_clean()
        assert alone.total("preemptions") > before
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        assert_matches(fleet.folder, prompt, choice["token_ids"], logprobs)


@EACH_KIND_OF_STATE
def test_migrated_and_then_left_by_a_killed_worker(fleet):
    """It comes last, since it uses the workers up."""
    prefill, leaving, staying = workers = [*fleet.workers, fleet.start("decode", 2)]
    prompts = [random_prompt(60, f"migrated {n}") for n in range(4)]

    def view(process):
        return next(each for each in server.workers() if each["pid"] == process.pid)

    with route(fleet.folder, workers, "--local-prefill-tokens", 0) as server:
        streams = [Stream(server, prompt, 90) for prompt in prompts]
        with leaving.faults.on("slow_steps"), staying.faults.on("slow_steps"):
            begin(streams)
            assert view(leaving)["running"]
            before = view(staying)
            leaving.signal(signal.SIGTERM)
            wait_until(lambda: view(staying)["running"] == len(streams))
        for prompt, stream in zip(prompts, streams, strict=True):
            assert_matches(fleet.folder, prompt, stream.result())
        assert view(staying)["prefilled_tokens"] == before["prefilled_tokens"]
        assert view(staying)["received_bytes"] > before["received_bytes"]
    assert leaving.wait() == 0

    # Whichever rank of a worker dies, the others end with it.
    for worker, victim in ((prefill, -1), (staying, 0)):
        ranks = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children()]
        ranks[victim].kill()
        assert worker.wait(10) != 0
        wait_until(lambda ranks=ranks: not any(is_running(rank.pid) for rank in ranks), 10)
