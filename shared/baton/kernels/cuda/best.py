"""The entries with the best of one token's scores, found without a sort.

The row is read twice. The first pass keeps the peak of each column of WIDE scores, and the MOST-th
best peak is a bar that all the best scores reach. The second lists the scores that reach it, which
are few enough to bisect in registers. Where ties make them more, the whole row is bisected.
"""

import triton
import triton.language as tl

from baton.errors import SetupError
from baton.kernels.cuda.top_k import ordinal

LEAST_WIDTH, MOST_CHOSEN = 1024, 4096  # a shortlist has to fit in registers
AT_ONCE = tl.constexpr(4096)  # scores, since a scan takes a microsecond however few it has
HIGHEST = tl.constexpr(2**32 - 1)


def shortlist_width(most: int) -> int:
    if most > MOST_CHOSEN:
        raise SetupError(f"The GPU kernels take an index_topk of up to {MOST_CHOSEN}, not {most}.")
    return int(max(2 * triton.next_power_of_2(most), LEAST_WIDTH))


@triton.jit
def _candidates(scores, shortlist, listed, first, count, WIDE: tl.constexpr):
    """A block of the shortlist if there is one, or else of the row: indices and ordinals."""
    nth = first + tl.arange(0, WIDE)
    at = tl.where(listed, tl.load(shortlist + nth, listed & (nth < count), other=0), nth)
    return at, tl.where(nth < count, ordinal(tl.load(scores + at, nth < count, other=0.0)), 0)


@triton.jit
def _reaching(bar, ranks, scores, count, WIDE: tl.constexpr):
    """How many reach the bar: of `ranks`, which are the first block's, and of the row's rest."""
    found = (ranks >= bar).to(tl.int32)
    for first in range(WIDE, count, WIDE):
        at = first + tl.arange(0, WIDE)
        found += ((ordinal(tl.load(scores + at, at < count)) >= bar) & (at < count)).to(tl.int32)
    return tl.sum(found)


@triton.jit
def _bisect(ranks, scores, count, LEAST: tl.constexpr, ENOUGH: tl.constexpr):
    """A bar that LEAST reach, and at most ENOUGH unless they tie. And how many are over it."""
    WIDE: tl.constexpr = ranks.shape[0]
    least = tl.min(tl.where(tl.arange(0, WIDE) < count, ranks, HIGHEST))
    bar, top = tl.where(count > WIDE, 0, least), tl.where(count > WIDE, HIGHEST, tl.max(ranks))
    reaching, over = count, count * 0
    while (bar < top) & (reaching > ENOUGH):
        middle = bar + (top - bar >> 1) + 1
        found = _reaching(middle, ranks, scores, count, WIDE)
        if found >= LEAST:
            bar, reaching = middle, found
        else:
            top, over = middle - 1, found
    return bar, tl.where(reaching > ENOUGH, over, 0)


@triton.jit
def _ranks(scores, at, count):
    """A row has room past its end, so that it is read four scores at a time."""
    return tl.where(at < count, ordinal(tl.load(scores + at, at < tl.cdiv(count, 4) * 4)), 0)


@triton.jit
def _make_shortlist(scores, count, shortlist, MOST: tl.constexpr, WIDE: tl.constexpr):
    """It gives the list's length, and writes only its first WIDE."""
    BLOCK: tl.constexpr = max(WIDE, AT_ONCE)
    w, peaks = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.uint32)
    for first in tl.range(0, count, BLOCK, num_stages=2):
        peaks = tl.maximum(peaks, _ranks(scores, first + w, count))
    peaks = tl.max(peaks.reshape(BLOCK // WIDE, WIDE), 0)
    bar, _ = _bisect(peaks, scores, tl.minimum(count, WIDE), MOST, MOST + MOST // 8)
    length = 0
    for first in tl.range(0, count, BLOCK, num_stages=2):
        kept = ((_ranks(scores, first + w, count) >= bar) & (first + w < count)).to(tl.int32)
        place = length + tl.cumsum(kept) - 1
        tl.store(shortlist + place, first + w, (kept > 0) & (place < WIDE))
        length += tl.sum(kept)
    tl.debug_barrier()
    return length


@triton.jit
def _write(out, place, at, wanted, pages, PAGE: tl.constexpr):
    tl.store(out + place, tl.load(pages + at // PAGE, wanted) * PAGE + at % PAGE, wanted)


@triton.jit
def best_of(
    scores, count, shortlist, pages, out, MOST: tl.constexpr, PAGE: tl.constexpr, WIDE: tl.constexpr
):
    """Write their places in the pool, in their order. Of equal scores the earliest are taken."""
    w = tl.arange(0, WIDE)
    if count <= MOST:
        _write(out, w, w, w < count, pages, PAGE)
    else:
        length = count
        if count > WIDE:
            length = _make_shortlist(scores, count, shortlist, MOST, WIDE)
        listed = (count > WIDE) & (length <= WIDE)
        count = tl.where(listed, length, count)
        _, ranks = _candidates(scores, shortlist, listed, 0, count, WIDE)
        bar, over = _bisect(ranks, scores, count, MOST, MOST)
        above, level = 0, 0  # so far
        for first in range(0, count, WIDE):
            at, block = _candidates(scores, shortlist, listed, first, count, WIDE)
            higher, tied = block > bar, (block == bar) & (first + w < count)
            both = higher.to(tl.int32) + (tied.to(tl.int32) << 16)  # two counts in one scan
            sums, total = tl.cumsum(both), tl.sum(both)
            ties = level + (sums >> 16)
            place = above + (sums & 0xFFFF) + tl.minimum(ties, MOST - over) - 1
            _write(out, place, at, higher | tied & (ties <= MOST - over), pages, PAGE)
            above, level = above + (total & 0xFFFF), level + (total >> 16)
