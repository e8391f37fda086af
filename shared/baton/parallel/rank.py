"""Which heads each rank of a worker holds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from baton.parallel.division import Shares, apportion, apportion_groups

Span = range  # of indices along one axis of a tensor

# Unequal shares of channels are multiples of these, which the GPU's products are fastest with.
FEW_CHANNELS_STEP, MANY_CHANNELS_STEP, MANY_CHANNELS = 16, 128, 4096
LEAST_BLOCK = 32  # of the columns that share a scale, for the GPU's kernels


class Grouping(NamedTuple):
    """A layer's heads, of which each group has something in common, such as a KV head."""

    heads: int
    groups: int
    width: int  # of a head, in the matrix that reads the heads' results


@dataclass(frozen=True)
class Part:
    """A run of heads along one axis of a tensor. A rank holds a head whole or not at all."""

    heads: int
    width: int = 1
    grouping: Grouping | None = None  # whose heads, or whose groups, these are
    own: Span | None = None  # this rank's heads, where its layer has chosen them

    @property
    def size(self) -> int:
        return self.heads * self.width

    def of_width(self, width: int) -> "Part":
        """The same heads in another tensor, and so on the same ranks."""
        return replace(self, width=width)


def grouped(heads: Part, groups: Part) -> tuple[Part, Part]:
    """Keeps heads with their group. Ranks that divide one group's heads each have a copy of it."""
    grouping = Grouping(heads.heads, groups.heads, heads.width)
    return replace(heads, grouping=grouping), replace(groups, grouping=grouping)


def channels(count: int) -> Part:
    """An axis that has no heads, such as a feed-forward layer's inner one."""
    return Part(count, grouping=Grouping(count, count, 1))


@dataclass(frozen=True)
class Rank:
    index: int = 0
    degree: int = 1
    shares: Shares = ()  # of all the ranks. With none they are equal
    block: int = 1  # quantized matrices are cut at multiples of so many rows and columns

    @property
    def leads(self) -> bool:
        return self.index == 0

    def all(self) -> list["Rank"]:
        return [replace(self, index=index) for index in range(self.degree)]

    def holds(self, part: Part) -> range:
        """Its heads, which may be none."""
        if part.own is not None:
            return part.own
        shares = self.shares or (1,) * self.degree
        if part.grouping is None:
            return _ranges(apportion(shares, part.heads))[self.index]
        own, heads = _divide(part.grouping, shares, self.block)[self.index], part.grouping.heads
        first = own.start * part.heads // heads
        return range(first, -(-own.stop * part.heads // heads) if own else first)

    def count(self, part: Part) -> int:
        return len(self.holds(part))

    def spans(self, parts: Iterable[Part]) -> list[Span]:
        """Its share of each part, where the parts lie side by side."""
        spans, offset = [], 0
        for part in parts:
            held = self.holds(part)
            spans.append(range(offset + held.start * part.width, offset + held.stop * part.width))
            offset += part.size
        return spans


@cache
def _divide(grouping: Grouping, shares: Shares, block: int) -> list[range]:
    (heads, groups, width), degree = grouping, len(shares)
    size, step, least = heads // groups, block // math.gcd(block, width), 1
    if width == 1:
        step = math.lcm(step, FEW_CHANNELS_STEP if heads < MANY_CHANNELS else MANY_CHANNELS_STEP)
        least = min(block, LEAST_BLOCK)
    # Equal shares are the fastest there are, even where they make quantization blocks smaller.
    equal = len(set(shares)) == 1 and not (groups % degree and degree % groups)
    if equal and not heads % (degree * least):
        return _ranges([heads // degree] * degree)
    if size % step:
        step = math.lcm(size, step)
        counts = apportion(shares, -(-heads // step))
    else:
        counts = apportion_groups(shares, groups, size // step)
    return [range(heads)[own.start * step : own.stop * step] for own in _ranges(counts)]


def _ranges(counts: Iterable[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
