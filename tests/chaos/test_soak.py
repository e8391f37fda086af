"""No process leaks memory or descriptors while workers freeze under load."""

import asyncio
import time
import uuid
from itertools import cycle, permutations

import psutil
import pytest

from baton.protocol.connection import dial
from baton.protocol.messages import (
    VERSION,
    Generate,
    Hello,
    Job,
    Peer,
    Ping,
    Push,
    Sampling,
    Update,
)
from baton.protocol.tokens import pack
from tests.chaos.streams import prompt_of
from tests.chaos.traffic import SCALE, Traffic, undisturbed

CLIENTS = 8
# A short warm-up does not meet the largest step, whose scratch memory the allocator keeps.
MEMORY_SLACK = 1.05 if SCALE >= 10 else 1.15
ONE_TOKEN = Sampling(max_tokens=1)


async def connect_every_pair(addresses):
    """Workers connect at their first transfer, so have each push a prefix to every other."""
    hello = Hello(VERSION, "", "soak", "router")
    links = [await dial(address, hello) for address in addresses]
    tokens, salt = pack(prompt_of(200, 0)), uuid.uuid4().hex

    async def command(connection, message, answers):
        connection.send(message)
        while not (answer := answers(await connection.receive(Update))):
            connection.send(Ping())
        return answer[0]

    job = Job(request=salt, attempt=0, tokens=tokens, prompt_len=200, sampling=ONE_TOKEN, salt=salt)
    await command(links[0][0], Generate(job), lambda update: update.outputs)
    for (connection, _), (_, peer) in permutations(links, 2):
        push = Push(0, tokens, salt, Peer(peer.id, peer.address))
        assert (await command(connection, push, lambda update: update.notices)).ok
    for connection, _ in links:
        await connection.close()


def footprint(cluster):
    """By process: resident MiB and open descriptors, once everything is idle."""
    cluster.heal()
    cluster.client.assert_clean()
    asyncio.run(connect_every_pair([process.address for process in reversed(cluster.processes)]))
    time.sleep(1)
    sizes = {}
    for process in (psutil.Process(p.pid) for p in [cluster.client.process, *cluster.processes]):
        # The test's own client keeps as many connections open as it has needed at once.
        own = sum(f":{c.laddr.port}" in cluster.client.url for c in process.net_connections())
        memory = process.memory_info()  # less mapped files, which the kernel drops as it likes
        sizes[process.pid] = ((memory.rss - memory.shared) >> 20, process.num_fds() - own)
    return sizes


@pytest.mark.thorough
def test_no_process_grows_during_a_soak_with_freezes(cluster):
    expected = undisturbed(cluster.client)
    # The warm-up touches the pools, whose memory is not resident until then.
    with Traffic(cluster.client, expected, CLIENTS) as traffic:
        traffic.wait_for(40 * SCALE)
    warm = footprint(cluster)
    victims = cycle(cluster.processes[index] for index in (2, 0, 3, 1))
    with Traffic(cluster.client, expected, CLIENTS) as traffic:
        for number in range(1, 2 * SCALE + 1):
            traffic.wait_for(40 * number - 20)
            cluster.freeze(next(victims))
            cluster.heal()
    end = footprint(cluster)
    print("(MiB, descriptors) after warm-up:", warm, "and at the end:", end)
    assert end.keys() == warm.keys()
    for pid, (memory, descriptors) in end.items():
        assert memory <= warm[pid][0] * MEMORY_SLACK
        assert descriptors <= warm[pid][1]
