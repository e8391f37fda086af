"""Times a transfer between two live workers, and checks that every byte arrived.

It speaks to them as a router does, and moves a cached prefix through the code of every handoff.
"""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle

from baton.handoff.peer_connection import keep_pinging
from baton.protocol.connection import Connection, dial
from baton.protocol.messages import (
    VERSION,
    Checksum,
    Checksummed,
    Command,
    Failed,
    Generate,
    Hello,
    Job,
    Notice,
    Output,
    Peer,
    Push,
    Pushed,
    Returned,
    Sampling,
    Update,
    WorkerInfo,
)
from baton.protocol.tokens import cut, pack

TAIL = 2  # tokens after the prefix: with just one, an older worker would keep an earlier checkpoint
ROUNDS = 3  # the first also sets up the connection, so the fastest counts
DIAL_S = 10.0
ANSWER_S = 300.0
SAFE_VOCAB = 256  # every model has these tokens


class TransferError(Exception):
    """The text says what went wrong."""


@dataclass(frozen=True)
class Transfer:
    size: int  # in bytes
    seconds: float  # from the command to the answer, so with the offer and the acknowledgement


class _Visit:
    def __init__(self, connection: Connection, info: WorkerInfo) -> None:
        self.info = info
        self._connection = connection

    async def ask(self, command: Command) -> Notice | Output:
        """The worker's last word on the command."""
        self._connection.send(command)
        async with asyncio.timeout(ANSWER_S):
            while True:
                update: Update = await self._connection.receive(Update)
                for notice in update.notices:
                    if isinstance(notice, Failed | Returned):
                        raise TransferError(f"{self.info.id}: {notice.reason}")
                    if isinstance(notice, Pushed | Checksummed):
                        return notice
                if update.outputs:
                    return update.outputs[-1]


@asynccontextmanager
async def _visit(address: str, token: str) -> AsyncIterator[_Visit]:
    hello = Hello(VERSION, token, f"doctor-{secrets.token_hex(4)}", "router", checks_names=True)
    try:
        async with asyncio.timeout(DIAL_S):
            connection, info = await dial(address, hello)
        pings = asyncio.create_task(keep_pinging(connection))
        try:
            yield _Visit(connection, info)
        finally:
            pings.cancel()
            connection.abort()
    except (ConnectionError, TimeoutError) as error:
        raise TransferError(str(error) or "no answer in time") from error


async def meet(address: str, token: str) -> WorkerInfo:
    async with _visit(address, token) as visit:
        return visit.info


def choose_pairs(workers: list[WorkerInfo]) -> list[tuple[WorkerInfo, WorkerInfo]]:
    """As few as have each worker in one: from prefill to decode, or else among decode workers."""
    groups: dict[frozenset[tuple[str, str]], list[WorkerInfo]] = {}
    for worker in workers:
        groups.setdefault(frozenset(worker.pairing.items()), []).append(worker)
    pairs: list[tuple[WorkerInfo, WorkerInfo]] = []
    for group in groups.values():
        senders = [worker for worker in group if worker.role == "prefill"]
        receivers = [worker for worker in group if worker.role == "decode"]
        if not senders:
            senders, receivers = receivers[::2], receivers[1::2]
        turns = range(max(len(senders), len(receivers)))
        pairs += [pair[1:] for pair in zip(turns, cycle(senders), cycle(receivers))]
    return pairs


async def transfer(sender: WorkerInfo, receiver: WorkerInfo, token: str, tokens: int) -> Transfer:
    for worker in sender, receiver:
        if not worker.can_hand_off:
            raise TransferError(f"{worker.id} has no NIXL")
        if not worker.prefix_caching:
            raise TransferError(f"the test moves a cached prefix, and {worker.id} caches none")
    # Whole pages, with room for the tokens that follow them and for the one that is sampled.
    most = min(sender.max_model_len, receiver.max_model_len) - TAIL - 1
    length = min(max(tokens, sender.page_tokens), most) // sender.page_tokens * sender.page_tokens
    async with (
        _visit(sender.address, token) as sending,
        _visit(receiver.address, token) as receiving,
    ):
        rounds = [await _round(sending, receiving, length) for _ in range(ROUNDS)]
    return min(rounds, key=lambda each: each.seconds)


async def _round(sending: _Visit, receiving: _Visit, length: int) -> Transfer:
    salt, prompt = secrets.token_hex(16), pack(random.choices(range(SAFE_VOCAB), k=length + TAIL))
    prefix = cut(prompt, 0, length)
    job = Job(
        request=f"doctor/{salt}",
        attempt=0,
        tokens=prompt,
        prompt_len=length + TAIL,
        sampling=Sampling(max_tokens=1),
        salt=salt,
        hints=(length,),
    )
    await sending.ask(Generate(job))
    sent = await sending.ask(Checksum(prefix, salt))
    assert isinstance(sent, Checksummed)
    if not sent.size:
        raise TransferError(f"{sending.info.id} had no room to cache the prefix")

    began = time.monotonic()
    pushed = await sending.ask(
        Push(0, prefix, salt, Peer(receiving.info.id, receiving.info.address))
    )
    seconds = time.monotonic() - began
    if pushed != Pushed(0, ok=True):
        raise TransferError("it failed or was declined: see the sender's log")
    received = await receiving.ask(Checksum(prefix, salt))
    assert isinstance(received, Checksummed)
    if received.tokens != sent.tokens:
        raise TransferError(f"{receiving.info.id} had no room to cache the prefix")
    if not received.is_copy_of(sent):
        raise TransferError(f"the checksums differ: {sent.digest} and {received.digest}")
    return Transfer(sent.size, seconds)
