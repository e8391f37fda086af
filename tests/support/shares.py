"""Workers of unequal ranks, and their shares of random pools, cut without the handoff's code."""

import torch

from baton.engine.pools import Pools


def ranks(shares):
    """The options for a degree, or for shares such as "2,1"."""
    if isinstance(shares, int):
        return {"tensor_parallel_size": shares}
    return {"tensor_parallel_size": shares.count(",") + 1, "rank_shares": shares}


def rank_flags(shares):
    return [f"--{name.replace('_', '-')}={value}" for name, value in ranks(shares).items()]


def share(view, placed, rank):
    if not placed.tensor.parts:
        return view
    axis = placed.axis + 1
    return torch.cat(
        [view.narrow(axis, span.start, len(span)) for span in rank.spans(placed.tensor.parts)], axis
    )


def pools_of(layout, sender, receiver, device):
    """Four pages and two slots: whole, on the sending ranks, and as zeros on the receiving ones."""
    whole = Pools(layout, 4, 2, 0, device)
    whole.pages.random_(0, 64)  # no NaN among them, which a copy might not keep as it is
    whole.slots.random_(0, 64)
    sources, targets = (
        [Pools(layout, 4, 2, 0, device, rank) for rank in worker.all()]
        for worker in (sender, receiver)
    )
    for pools in sources:
        for placed in layout.in_page + layout.in_slot:
            name = placed.tensor.name
            pools.views[name].copy_(share(whole.views[name], placed, pools.rank))
    for pools in targets:
        pools.pages.zero_()
        pools.slots.zero_()
    return whole, sources, targets


def assert_holds_its_share(pools, whole, pages, slots):
    """Of each pair (the sender's, its own), and that nothing else was written."""
    layout = whole.layout
    for pool, tensors, pairs in (
        (pools.pages, layout.in_page, pages),
        (pools.slots, layout.in_slot, slots),
    ):
        own, theirs = map(list, zip(*pairs, strict=True))
        assert not pool[[row for row in range(len(pool)) if row not in theirs]].any()
        for placed in tensors:
            sent = share(whole.views[placed.tensor.name][own], placed, pools.rank)
            assert pools.views[placed.tensor.name][theirs].equal(sent)
