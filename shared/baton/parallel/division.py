"""Divides a layer's heads among ranks, so that the rank that takes longest ends soonest.

A rank's time is its heads over its share. Of equal choices, the first ranks get less: the first
also samples.
"""

from functools import cache
from operator import truediv

Shares = tuple[float, ...]
Counts = tuple[int, ...]


def apportion(shares: Shares, units: int) -> Counts:
    """Each unit goes to the rank that would then have least for its share."""
    counts = [int(units * share / sum(shares)) for share in shares]
    for _ in range(units - sum(counts)):
        last_first = reversed(range(len(shares)))
        counts[min(last_first, key=lambda rank: (counts[rank] + 1) / shares[rank])] += 1
    return tuple(counts)


@cache
def apportion_groups(shares: Shares, groups: int, size: int) -> Counts:
    """Of groups with `size` units each. A rank gets whole groups, or a piece of a single one.

    Kernels take the same number of heads from every group that they are given.
    """
    if len(shares) == 1 or not groups or size == 1:
        return apportion(shares, groups * size)
    choices = [
        (taken * size, *apportion_groups(shares[1:], groups - taken, size))
        for taken in range(groups + 1)
    ]
    choices += [
        apportion(shares[:sharing], size) + apportion_groups(shares[sharing:], groups - 1, size)
        for sharing in range(2, len(shares))
    ]
    if groups == 1:
        choices.append(apportion(shares, size))
    return min(choices, key=lambda counts: (sorted(map(truediv, counts, shares))[::-1], counts))
