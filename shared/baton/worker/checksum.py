"""Hashes a cached prefix as it lies in the pools, so that both ends of a transfer can compare."""

import xxhash

from baton.engine.loop import Engine
from baton.protocol.messages import Checksum, Checksummed


def checksum(engine: Engine, command: Checksum) -> Checksummed:
    memory, pools = engine.scheduler.memory, engine.runner.pools
    match = memory.tree.match(command.salt, command.tokens)
    # Whole pages only: the rest of a partly filled one may be anything.
    rows = [pools.pages[page] for page in match.pages[: match.resume // memory.layout.page_tokens]]
    if match.slot:
        rows.append(pools.slots[match.slot])
    digest = xxhash.xxh3_128()
    for row in rows:
        digest.update(row.cpu().numpy().data)
    return Checksummed(match.resume, sum(map(len, rows)), digest.hexdigest())
