"""State crosses between any two arrangements of ranks, and never to a worker that misreads it."""

import asyncio
import contextlib
import signal
import subprocess

import pytest

from baton.protocol.messages import Checksummed
from baton_launcher.transfers import meet, transfer
from tests.chaos.streams import Stream, begin
from tests.compatibility.checkout import RELEASE, unpack
from tests.compatibility.test_upgrade import counted
from tests.support.checkpoints import FAMILIES
from tests.support.faulty import start_faulty
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import route, start_worker, wait_until
from tests.support.shares import rank_flags

pytest.importorskip("nixl")

SPLIT = "--local-prefill-tokens", 0


def check(folder, replies):
    for reply in replies:
        assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)


async def push(sender, receiver):
    return await transfer(*[await meet(each.address, "") for each in (sender, receiver)], "", 128)


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_handoffs_migrations_and_pushes_between_three_arrangements(family, request, tmp_path):
    """Three equal ranks divide a group. Of the others, one rank has no head of most layers."""
    folder = request.getfixturevalue(f"{family}_folder")
    with contextlib.ExitStack() as stack:

        def start(role, shares):
            flags = *rank_flags(shares), "--max-num-batched-tokens", 48, "--kv-cache-tokens", 2048
            return stack.enter_context(start_faulty(role, folder, *flags, folder=tmp_path / shares))

        workers = [start("prefill", "1,1,1"), start("decode", "1,9"), start("decode", "3,1")]
        prefill, leaving, staying = workers
        with route(folder, workers[:2], *SPLIT) as server:
            first = server.complete_all([random_prompt(n, "unequal") for n in (2, 65, 150)], 20)
            later = server.complete(first[2].prompt + first[2].tokens + random_prompt(30))
            check(folder, [*first, later])
            assert all(reply.prefill_id for reply in first) and later.cached_tokens >= 142
            assert not server.total("prefilled_tokens", "decode")
            server.assert_clean()
        asyncio.run(push(leaving, prefill))

        with route(folder, workers, *SPLIT) as server:
            streams = [Stream(server, random_prompt(60, seed), 90) for seed in range(4)]
            with leaving.faults.on("slow_steps"), staying.faults.on("slow_steps"):
                begin(streams)
                leaving.signal(signal.SIGTERM)
                assert leaving.wait() == 0
            for stream in streams:
                assert_matches(folder, stream.body["prompt"], stream.result())
            assert not server.total("prefilled_tokens", "decode")
            assert counted(server, 'baton_migrations_total{outcome="ok"}')


@pytest.mark.thorough
@pytest.mark.parametrize("old_role", ["prefill", "decode"])
def test_the_last_release_exchanges_state_only_with_equal_ranks(old_role, qwen_folder, tmp_path):
    """Under a router of that release, too. Where it cannot, a request is computed again."""
    try:
        release = unpack(tmp_path)
    except subprocess.CalledProcessError:
        pytest.skip(f"needs {RELEASE} in this clone's history")
    new_role = "decode" if old_role == "prefill" else "prefill"
    with start_worker(old_role, qwen_folder, "--tensor-parallel-size", 2, env=release) as old:
        for shares, exchanges in (2, True), (4, True), ("3,1", False):
            with (
                start_worker(new_role, qwen_folder, *rank_flags(shares)) as new,
                route(qwen_folder, [old, new], *SPLIT, env=release) as server,
            ):
                before = server.total("received_bytes")
                check(qwen_folder, [server.complete(random_prompt(150, shares))])
                server.assert_clean()
                assert (server.total("received_bytes") > before) == exchanges
                if exchanges:
                    asyncio.run(push(old, new))
                else:
                    wait_until(lambda: "unequal" in old.output + new.output)


def test_a_checksum_takes_any_copy_of_a_head_but_needs_every_head():
    def of(*heads):
        return Checksummed(64, 1, str(heads), tuple(tuple(each) for each in heads))

    sent = of("a1", "a2", "b3")
    assert of("a2", "b3").is_copy_of(sent)
    assert not any(each.is_copy_of(sent) for each in (of("a2"), of("a2", "b3", "b4"), of()))
