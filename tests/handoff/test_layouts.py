"""Pages and slots of any layout arrive whole through NIXL, from any degree to any other."""

import contextlib
import queue

import pytest
import torch
from msgspec.structs import replace

from baton.cache.layout import CacheLayout, CacheTensor
from baton.handoff import write as legs
from baton.handoff.mover import Mover
from baton.handoff.reslice import scatter
from baton.handoff.write import Write
from baton.parallel.rank import Part, Rank, grouped
from tests.scheduler.device import LAYOUTS
from tests.support.shares import assert_holds_its_share, pools_of

pytest.importorskip("nixl")

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
VALUES, GROUP = grouped(Part(12, 3), Part(1, 5))
HEADS = CacheLayout(
    (CacheTensor("keys", "bfloat16", 3, (6, 5), parts=(Part(6),)),),
    (
        CacheTensor("state", "float32", 2, (12, 3, 7), parts=(VALUES.of_width(1),)),
        CacheTensor("window", "bfloat16", 2, (3, 5 + 36), parts=(GROUP, VALUES), axis=1),
    ),
)
PAGES, SLOTS = [(1, 4), (2, 1), (3, 2)], [(1, 2)]


@pytest.mark.parametrize(
    ("layout", "senders", "receivers"),
    [(HEADS, *degrees) for degrees in ((2, 2), (1, 2), (2, 1), (2, 3), (12, 2), (5, 3))]
    + [(LAYOUTS["DeepSeek-V4"], *degrees) for degrees in ((1, 1), (1, 2), (2, 1))],
)
def test_each_rank_receives_its_heads_and_nothing_else_changes(
    layout, senders, receivers, monkeypatch
):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(legs, "BATCH_BYTES", layout.page_bytes)  # so that a write has many legs
    whole, sources, targets = pools_of(layout, Rank(0, senders), Rank(0, receivers), DEVICE)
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
            scatter(pools, [4, 1, 2], 2, sources[0].arrangement)
        assert_holds_its_share(pools, whole, PAGES, SLOTS)
