"""A process that fills a peer's page through NIXL, once for each target on its standard input."""

import sys
import time

import msgspec
import torch

from baton.cache.layout import CacheLayout, CacheTensor
from baton.engine.pools import Pools
from baton.handoff.agent import Agent, TransferError
from baton.handoff.fence import this_process
from baton.protocol.peers import Target

FILL = 7


def one_page():
    layout = CacheLayout((CacheTensor("keys", "uint8", 1, (1 << 16,)),))
    return Pools(layout, 1, 0, 0, torch.device("cpu"))


def write(agent, target):
    handle = agent.prepare(target, [(1, 1)], [])
    deadline, landed = time.monotonic() + 20, agent.post(handle)
    while not landed and time.monotonic() < deadline:
        time.sleep(0.001)
        landed = agent.poll(handle)
    agent.release(handle)
    return "landed" if landed else "stuck"


def main():
    pools = one_page()
    pools.pages.fill_(FILL)
    agent, met = Agent(pools), set()
    print("answer:", msgspec.json.encode(this_process()).decode(), flush=True)
    for line in sys.stdin:
        target = msgspec.json.decode(line, type=Target)
        if target not in met:
            agent.meet(target)
            met.add(target)
        try:
            outcome = write(agent, target)
        except TransferError:
            outcome = "failed"
        print("answer:", outcome, flush=True)


if __name__ == "__main__":
    main()
