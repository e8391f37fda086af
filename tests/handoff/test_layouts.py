"""Pages and slots of any layout arrive whole through NIXL, from any degree to any other."""

import contextlib
import queue

import pytest
import torch
from msgspec.structs import replace

from baton.cache.layout import CacheLayout, CacheTensor
from baton.engine.pools import Pools
from baton.handoff import write as legs
from baton.handoff.mover import Mover
from baton.handoff.reslice import scatter
from baton.handoff.write import Write
from baton.parallel.rank import Part, Rank
from tests.scheduler.device import LAYOUTS

pytest.importorskip("nixl")

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HEADS = CacheLayout(
    (CacheTensor("keys", "bfloat16", 3, (6, 5), parts=(Part(6),)),),
    (
        CacheTensor("state", "float32", 2, (12, 3, 7), parts=(Part(12),)),
        CacheTensor("window", "bfloat16", 2, (3, 5 + 36), parts=(Part(1, 5), Part(12, 3)), axis=1),
    ),
)
PAGES, SLOTS = [(1, 4), (2, 1), (3, 2)], [(1, 2)]


def share(view, placed, rank):
    if not placed.tensor.parts:
        return view
    axis = placed.axis + 1
    return torch.cat(
        [view.narrow(axis, span.start, len(span)) for span in rank.spans(placed.tensor.parts)], axis
    )


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize(
    ("layout", "senders", "receivers"),
    [(HEADS, *degrees) for degrees in ((2, 2), (1, 2), (2, 1), (2, 3), (12, 2))]
    + [(LAYOUTS["DeepSeek-V4"], *degrees) for degrees in ((1, 1), (1, 2), (2, 1))],
)
def test_each_rank_receives_its_heads_and_nothing_else_changes(
    layout, senders, receivers, monkeypatch
):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(legs, "BATCH_BYTES", layout.page_bytes)  # so that a write has many legs
    whole = Pools(layout, 4, 2, 0, DEVICE)
    whole.pages.random_(0, 64)  # no NaN among them, which a copy might not keep as it is
    whole.slots.random_(0, 64)
    sources, targets = (
        [Pools(layout, 4, 2, 0, DEVICE, rank) for rank in Rank(0, degree).all()]
        for degree in (senders, receivers)
    )
    for pools in sources:
        for placed in layout.in_page + layout.in_slot:
            name = placed.tensor.name
            pools.views[name].copy_(share(whole.views[name], placed, pools.rank))
    for pools in targets:
        pools.pages.zero_()
        pools.slots.zero_()
    torch.cuda.is_available() and torch.cuda.synchronize()

    outcomes = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        movers = [stack.enter_context(contextlib.closing(Mover(p))) for p in sources + targets]
        first, *others = (mover.open_inbound().result() for mover in movers[senders:])
        for mover in movers[:senders]:
            mover.write(Write(replace(first, others=tuple(others)), PAGES, SLOTS, outcomes.put))
        assert [outcomes.get(timeout=60) for _ in sources] == [None] * senders

    for pools in targets:
        if senders != receivers:
            scatter(pools, [4, 1, 2], 2, senders)
        assert not pools.pages[[0, 3]].any() and not pools.slots[:2].any()
        for tensors, pairs in ((layout.in_page, PAGES), (layout.in_slot, SLOTS)):
            own, theirs = map(list, zip(*pairs, strict=True))
            for placed in tensors:
                sent = share(whole.views[placed.tensor.name][own], placed, pools.rank)
                assert as_bytes(pools.views[placed.tensor.name][theirs]).equal(as_bytes(sent))
