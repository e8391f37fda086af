"""Workers whose state means different things must never exchange it."""

import asyncio
import contextlib

import pytest

from baton.protocol.connection import dial
from baton.protocol.messages import VERSION, Generate, Hello, Job, Peer, Returned, Sampling, Update
from baton.protocol.tokens import pack
from tests.support.checkpoints import build_qwen
from tests.support.faulty import start_faulty
from tests.support.reference import random_prompt
from tests.support.servers import route

pytest.importorskip("nixl")

FIELDS = ["revision", "dtype", "page_size", "quantization", "layout"]


@pytest.fixture(scope="module")
def fleet(qwen_folder, tmp_path_factory):
    """One prefill worker, and for each field a decode worker that differs from it in that one."""
    scratch = tmp_path_factory.mktemp("pairing")
    with contextlib.ExitStack() as stack:

        def start(role, folder=qwen_folder, dtype="bfloat16", flags=(), **env):
            worker = start_faulty(role, folder, "--dtype", dtype, *flags, folder=scratch, env=env)
            return stack.enter_context(worker)

        workers = {
            "sender": start("prefill"),
            "revision": start("decode", build_qwen(scratch / "other", seed=5)),
            "dtype": start("decode", dtype="float16"),
            "page_size": start("decode", FAULT_PAGE_TOKENS="32"),
            "quantization": start("decode", flags=["--quantization", "fp8"]),
            "layout": start("decode", flags=["--kv-cache-dtype", "fp8"]),
        }
        with route(qwen_folder, list(workers.values()), "--local-prefill-tokens", 0) as server:
            yield workers, server


def test_the_router_pairs_none_of_them_and_names_the_fields(fleet):
    _, server = fleet
    replies = server.complete_all([random_prompt(70, seed) for seed in range(4)])
    assert not any(reply.prefill_id for reply in replies)
    warnings = [line for line in server.process.output.splitlines() if "not be paired" in line]
    assert [field for field in FIELDS if field in "".join(warnings)] == FIELDS


@pytest.mark.parametrize("field", FIELDS)
def test_a_receiver_refuses_by_itself_and_names_the_field(fleet, field):
    workers, server = fleet

    async def order_handoff():
        """As a router would that knew no better."""
        hello = Hello(VERSION, "", f"test-{field}", "router")
        receiver, info = await dial(workers[field].address, hello)
        sender, _ = await dial(workers["sender"].address, hello)
        tokens, sampling = pack(random_prompt(70)), Sampling(max_tokens=8)
        job = Job(request=field, attempt=0, tokens=tokens, prompt_len=70, sampling=sampling)
        sender.send(Generate(job, Peer(info.id, info.address)))
        try:
            while True:
                for notice in (await sender.receive(Update)).notices:
                    if isinstance(notice, Returned):
                        return notice.reason
        finally:
            sender.abort()
            receiver.abort()

    assert f"{field} differs" in asyncio.run(asyncio.wait_for(order_handoff(), 20))
    server.assert_clean()
    assert server.total("received_bytes") == 0
