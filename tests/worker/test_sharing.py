"""What a request's choices share crosses a connection once."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from baton.protocol import sharing
from baton.protocol.connection import Connection, dial
from baton.protocol.images import Image
from baton.protocol.messages import VERSION, Generate, Hello, Job, Peer, Ping, Sampling, Welcome
from baton.protocol.peers import Offer, Process
from baton.protocol.tokens import pack
from tests.router.scripted import info

pytestmark = pytest.mark.anyio

PART = 100_000  # bytes, about, of each of the four things that are shared
JOB = Job(
    request="r",
    attempt=0,
    tokens=pack(range(PART // 4)),
    prompt_len=PART // 4,
    sampling=Sampling(
        max_tokens=9, grammar="g" * PART, logit_bias=dict.fromkeys(range(PART // 12), 1.0)
    ),
    images=(Image(0, 1, 1, b"digest", b"i" * PART),),
    group="group",
)


def offer(job):
    process = Process("", "", 1, 0.0)
    fields = {
        "router": "",
        "room": 1,
        "fingerprint": {},
        "sender": Peer("", ""),
        "process": process,
    }
    return Offer(id=1, cargo="prefilled", job=job, **fields)


async def carry(messages, restores_jobs=True):
    """What arrives, each one's size on the wire in parts, and the receiving end."""
    accepted = asyncio.get_running_loop().create_future()
    arrived, sizes = [], []

    async def accept(reader, writer):
        connection, read = Connection(reader, writer), reader.readexactly
        await connection.receive(Hello)
        connection.send(Welcome(info("d"), restores_jobs))
        reader.readexactly = lambda size: sizes.append(size) or read(size)
        accepted.set_result(connection)

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        sending, _ = await dial(address, Hello(VERSION, "", "test", "router"))
        receiving = await accepted
        with contextlib.ExitStack() as stack:
            stack.callback(sending.abort)
            stack.callback(receiving.abort)
            for message in messages:
                sending.send(message)
                arrived.append(await receiving.receive(Generate | Offer | Ping))
    return arrived, [round(size / PART) for size in sizes[1::2]], receiving


@pytest.mark.parametrize("wrap", [Generate, offer])
async def test_later_choices_omit_what_they_share_and_arrive_whole(wrap):
    resumed = replace(JOB, request="resumed", tokens=JOB.tokens + pack([7, 8]))
    other_prompt = replace(JOB, tokens=JOB.tokens[::-1])
    jobs = [JOB, resumed, Ping(), JOB, other_prompt, replace(JOB, group="other"), JOB]
    messages = [job if isinstance(job, Ping) else wrap(job) for job in jobs]
    arrived, sizes, _ = await carry(messages)
    assert arrived == messages
    assert sizes == [4, 0, 0, 0, 1, 4, 1]
    first, last = arrived[0].job, arrived[-1].job
    assert first.images is last.images and first.sampling.logit_bias is last.sampling.logit_bias


async def test_a_worker_of_the_last_release_gets_whole_jobs():
    assert (await carry([Generate(JOB)] * 2, restores_jobs=False))[1] == [4, 4]


@pytest.mark.parametrize("limit", ["IDLE_S", "KEPT_BYTES"])
async def test_both_ends_forget_a_request_together(monkeypatch, limit):
    monkeypatch.setattr(sharing, limit, 0)
    arrived, sizes, receiving = await carry([Generate(JOB), Ping()] * 2)
    assert (arrived[2], sizes) == (Generate(JOB), [4, 0, 4, 0])
    assert not receiving._restorer._last
