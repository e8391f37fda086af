"""The k-th greatest logit of a row, by bisection on the few groups of tokens that can hold it."""

import triton
import triton.language as tl

GROUP = tl.constexpr(64)
GROUPS_AT_ONCE = tl.constexpr(64)


@triton.jit
def ordinal(values):
    """An unsigned integer that orders as the float does."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def _listed(logits, shortlist, first, listed, VOCAB: tl.constexpr):
    at = first + tl.arange(0, GROUPS_AT_ONCE)
    group = tl.load(shortlist + at, at < listed, other=VOCAB)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(logits + token, token < VOCAB, other=float("-inf"))


@triton.jit
def kth_logit(
    logits, peaks, shortlist, k, peak, temperature, VOCAB: tl.constexpr, GROUPS: tl.constexpr
):
    """That logit, and the mass of the tokens that reach it. `peaks` has each group's greatest."""
    group = tl.arange(0, GROUPS)
    real = group * GROUP < VOCAB
    ranks = ordinal(tl.load(peaks + group, real, other=float("-inf")))
    # The k greatest logits lie in the groups with the k greatest peaks.
    bar, bit = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32)
    for _ in range(32):
        bar = tl.where(tl.sum((ranks >= bar | bit).to(tl.int32)) >= k, bar | bit, bar)
        bit >>= 1
    chosen = ((ranks >= bar) & real).to(tl.int32)
    listed = tl.sum(chosen)
    tl.store(shortlist + tl.cumsum(chosen) - 1, group, chosen > 0)
    tl.debug_barrier()

    ranks = ordinal(_listed(logits, shortlist, 0, listed, VOCAB))
    bar, bit = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32)
    for _ in range(32):
        reaching = (ranks >= bar | bit).to(tl.int32)
        for first in range(GROUPS_AT_ONCE, listed, GROUPS_AT_ONCE):
            further = ordinal(_listed(logits, shortlist, first, listed, VOCAB))
            reaching += (further >= bar | bit).to(tl.int32)
        bar = tl.where(tl.sum(reaching) >= k, bar | bit, bar)
        bit >>= 1

    floor, mass = float("inf"), 0.0
    for first in range(0, listed, GROUPS_AT_ONCE):
        values = _listed(logits, shortlist, first, listed, VOCAB)
        kept = ordinal(values) >= bar
        floor = tl.minimum(floor, tl.min(tl.where(kept, values, float("inf"))))
        mass += tl.sum(tl.where(kept, tl.exp((values - peak) / temperature), 0.0))
    return floor, mass
