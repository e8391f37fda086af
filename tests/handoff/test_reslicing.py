"""Between any two arrangements, the writes and the scatter give each rank exactly its heads."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.cache.layout import CacheLayout, CacheTensor
from baton.handoff.reslice import gather, scatter
from baton.handoff.write import Write, legs
from baton.parallel.rank import Part, Rank, grouped
from baton.protocol.peers import Target
from tests.support.shares import assert_holds_its_share, pools_of

CPU = torch.device("cpu")
PAGES, SLOTS = [(1, 3), (2, 1)], [(1, 2)]


@st.composite
def layouts(draw):
    def heads_and_groups():
        groups, size = draw(st.integers(1, 5)), draw(st.integers(1, 4))
        return grouped(Part(groups * size, 3), Part(groups, 2))

    (_, keys), (values, groups) = heads_and_groups(), heads_and_groups()
    plain, channels = Part(draw(st.integers(1, 7))), (groups, values, groups)
    paged = [
        CacheTensor("keys", "bfloat16", 2, (keys.heads, 2), parts=(keys.of_width(1),)),
        CacheTensor("whole_entries", "uint8", 1, (5,), tokens_per_entry=4),
    ]
    window = 3, sum(part.size for part in channels)
    slot = [
        CacheTensor("window", "bfloat16", 2, window, parts=channels, axis=1),
        CacheTensor("state", "float32", 3, (plain.heads, 2, 3), parts=(plain,)),
        CacheTensor("whole_state", "float32", 1, (2, 7)),
    ]
    return CacheLayout(
        tuple(paged[: draw(st.integers(1, 2))]), tuple(slot[: draw(st.integers(1, 3))])
    )


@st.composite
def workers(draw):
    shares = draw(st.lists(st.sampled_from([1, 1, 1, 2, 2.4, 7]), min_size=1, max_size=5))
    return Rank(0, len(shares), tuple(shares), block=draw(st.sampled_from([1, 6])))


def write_without_nixl(source, targets):
    first, *others = (
        Target(str(index), b"", None, 0, 0, heads=heads)
        for index, heads in enumerate(targets[0].arrangement)
    )
    whole = Target(first.agent, b"", None, 0, 0, tuple(others), first.heads)
    for leg in legs(Write(whole, PAGES, SLOTS, lambda _: None), source):
        target = targets[int(leg.target.agent)]
        for kind in "pages", "slots":
            for own, theirs in getattr(leg, kind):
                pool, row = getattr(source, kind), getattr(target, kind)[theirs]
                if bundle := leg.bundle:
                    assert bundle.offset + bundle.size <= bundle.stride == len(row)
                    gather(pool, [own], bundle, row[bundle.offset :])
                else:
                    row.copy_(pool[own])


@settings(max_examples=60, deadline=None)
@given(layouts(), workers(), workers())
def test_each_rank_gets_its_heads_whatever_the_two_arrangements(layout, sender, receiver):
    whole, sources, targets = pools_of(layout, sender, receiver, CPU)
    for source in sources:
        write_without_nixl(source, targets)
    for pools in targets:
        if sources[0].arrangement != pools.arrangement:
            scatter(pools, [3, 1], 2, sources[0].arrangement)
        assert_holds_its_share(pools, whole, PAGES, SLOTS)
