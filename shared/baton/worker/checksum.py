"""Hashes a cached prefix as it lies in the pools, so that both ends of a transfer can compare."""

import xxhash

from baton.engine.loop import Engine
from baton.engine.pools import Pools
from baton.protocol.messages import Checksum, Checksummed
from baton.worker.ranks.group import RankGroup
from baton.worker.ranks.messages import Digest


def checksum(engine: Engine, group: RankGroup, command: Checksum) -> Checksummed:
    """Its digest is the same in any arrangement, as long as all copies of a head agree."""
    memory, runner = engine.scheduler.memory, engine.runner
    layout, match = memory.layout, memory.tree.match(command.salt, command.tokens)
    # Whole pages only: the rest of a partly filled one may be anything.
    pages = list(match.pages[: match.resume // layout.page_tokens])
    others = group.call(Digest(pages, match.slot), set[tuple[str, str]])
    heads = head_digests(runner.pools, pages, match.slot).union(*(each.result() for each in others))
    size = len(pages) * layout.page_bytes + bool(match.slot) * layout.slot_bytes
    digest = xxhash.xxh3_128_hexdigest(" ".join(sorted(map(":".join, heads))).encode())
    return Checksummed(match.resume, size, digest, tuple(heads))


def head_digests(pools: Pools, pages: list[int], slot: int) -> set[tuple[str, str]]:
    """A name and a hash for each head that this rank holds."""
    found = set()
    for pool, ids, tensors in (
        (pools.pages, pages, pools.own.in_page),
        (pools.slots, [slot] if slot else [], pools.own.in_slot),
    ):
        for placed in tensors if ids else ():
            raw = pool[ids, placed.offset : placed.offset + placed.nbytes].cpu()
            columns = raw.view(len(ids) * placed.rows, placed.nbytes // placed.rows)
            for part, run in enumerate(placed.runs):
                for head in run.heads:
                    data = columns.narrow(1, run.at(head), run.width).contiguous().numpy().data
                    name = f"{placed.tensor.name}/{part}/{head}"
                    found.add((name, xxhash.xxh3_64_hexdigest(data)))
    return found
