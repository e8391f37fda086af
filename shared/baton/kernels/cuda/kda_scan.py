"""KDA's scan. One kernel prepares all blocks of tokens at once, and a second takes S through them.

With a decay for each channel, the decay between two tokens must go into the factors of their
product. Measured from a block's start, one factor would grow without bound. So a block is halved
again and again, and each pair of tokens is measured from the cut between them: both shrink.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import SCAN_BLOCK_TOKENS, Batch
from baton.kernels.cuda.launch import chip, launch, wait

BLOCK = tl.constexpr(SCAN_BLOCK_TOKENS)
LEVELS = tl.constexpr(SCAN_BLOCK_TOKENS.bit_length() - 1)
# `benchmarks/kda.py --tune` times the alternatives.
BLOCK_WARPS, BLOCK_STAGES = 4, 1
BAND, SCAN_WARPS, SCAN_STAGES = 64, 4, 3  # a program takes BAND rows of a head's state


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log2_decay: Tensor,
    beta: Tensor,
    states: Tensor,
    batch: Batch,
) -> Tensor:
    """In scan order. It overwrites all but beta, and prepares blocks in the dtype of the decays."""
    (length, heads, dim), bounds = v.shape, batch.segment_bounds
    blocks, band = length // SCAN_BLOCK_TOKENS, min(BAND, dim)
    pairs = v.new_empty((blocks, heads, 2, SCAN_BLOCK_TOKENS, SCAN_BLOCK_TOKENS))
    decays = v.new_empty((blocks, heads, dim), dtype=torch.float32)
    prepared = q, k, log2_decay.view(k.dtype), pairs, decays
    launch(
        _prepare_block,
        (heads, blocks),
        *(*prepared, log2_decay, beta, _spans(v.device, log2_decay.dtype)),
        *(bounds[-1], batch.shape.chunks),
        HEADS=heads,
        DIM=dim,
        num_warps=BLOCK_WARPS,
        num_stages=BLOCK_STAGES,
    )
    launch(
        _scan_blocks,
        (dim // band, heads, batch.shape.chunks),
        *(*prepared, v, states, states.stride(0), bounds, batch.segment_read),
        *(batch.segment_write, batch.shape.rounds, bounds.stride(0), batch.segment_read.stride(0)),
        HEADS=heads,
        DIM=dim,
        BAND=band,
        STAGES=SCAN_STAGES if chip().hopper else 2,
        num_warps=SCAN_WARPS,
    )
    return v


@cache
def _spans(device: torch.device, dtype: torch.dtype) -> Tensor:
    """For each kind of cut, a row for each token: 1 for the decays between that and its cut.

    Cuts halve runs of 2, 4, 8 and so on tokens. The last two are the block's start and its end.
    """
    t = torch.arange(SCAN_BLOCK_TOKENS, device=device)
    halves = [(t | half - 1) & ~half for half in (1 << level for level in range(LEVELS.value))]
    before_cut = torch.stack([*halves, *(torch.full_like(t, last) for last in (-1, len(t) - 1))])
    return ((t <= t[:, None]) != (t <= before_cut[..., None])).to(dtype)


@triton.jit
def _fade(log_decay, spans, cut):
    """The tensor cores add up a span's terms, with no subtraction, so no exponent is above zero."""
    t, s = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    span = tl.load(spans + (cut * BLOCK + t) * BLOCK + s)
    return tl.exp2(tl.dot(span, log_decay)).to(log_decay.dtype)


@triton.jit(do_not_specialize=["chunks"])
def _prepare_block(
    all_q, all_k, late_keys, all_pairs, decays, log_decays, betas, spans, last_bounds, chunks,
    HEADS: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Leaves q and k decayed from the block's start, k decayed to its end, and its whole decay.

    Its two matrices of pairs are (I + beta K K^T)^-1 beta and Q K^T, as in the reference.
    """
    FINE: tl.constexpr = spans.dtype.element_ty
    head, block = tl.program_id(0), tl.program_id(1)
    t, d = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    s, place = tl.arange(0, BLOCK)[None, :], block * BLOCK + t
    used = block * BLOCK < tl.load(last_bounds + chunks)
    wait(OVERLAP)
    if not used:
        return
    own = (place * HEADS + head) * DIM + d
    q, k = tl.load(all_q + own).to(FINE), tl.load(all_k + own).to(FINE)
    beta, log_decay = tl.load(betas + place * HEADS + head), tl.load(log_decays + own)
    whole = tl.exp2(tl.sum(log_decay.to(tl.float32), 0))
    tl.store(decays + (block * HEADS + head) * DIM + d, whole[None, :])
    tl.store(late_keys + own, k * _fade(log_decay, spans, LEVELS + 1))
    early = _fade(log_decay, spans, LEVELS)
    tl.store(all_q + own, q * early)
    tl.store(all_k + own, k * early)

    # The inverse grows with the halves: that of [[A, 0], [C, B]] has -B^-1 C A^-1 in its corner.
    inverse = (t == s).to(FINE)
    overlaps = tl.where(t == s, tl.sum(q.to(tl.float32) * k, 1)[:, None], 0.0).to(FINE)
    for level in range(LEVELS):
        fade = _fade(log_decay, spans, level)
        keys, parted = k * fade, (t > s) & ((t ^ s) >> level == 1)
        overlaps = tl.where(parted, tl.dot(q * fade, keys.T).to(FINE), overlaps)
        corner = tl.where(parted, -beta * tl.dot(keys, keys.T), 0.0).to(FINE)
        inverse += tl.dot(inverse, tl.dot(corner, inverse).to(FINE)).to(FINE)

    pairs = all_pairs + ((block * HEADS + head) * 2 * BLOCK + t) * BLOCK + s
    tl.store(pairs, inverse * tl.load(betas + (block * BLOCK + s) * HEADS + head))
    tl.store(pairs + BLOCK * BLOCK, overlaps.to(tl.float32))


@triton.jit(do_not_specialize=["rounds", "bounds_stride", "segment_stride"])
def _scan_blocks(
    all_q, all_k, late_keys, all_pairs, decays, all_v, states, slot_stride,
    bounds, reads, writes, rounds, bounds_stride, segment_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, BAND: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One band of one chunk. A product's result is the next one's left factor, in registers."""
    head, chunk = tl.program_id(1), tl.program_id(2)
    wait(OVERLAP)
    if tl.load(bounds + chunk) == tl.load(bounds + chunk + 1):
        return
    t, d = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    e = tl.program_id(0) * BAND + tl.arange(0, BAND)
    cells, read = (head * DIM + e[:, None]) * DIM + d, tl.load(reads + chunk).to(tl.int64)
    state = tl.load(states + read * slot_stride + cells, read >= 0, other=0.0)
    for round in range(rounds):
        edge = bounds + round * bounds_stride + chunk
        first, end = tl.load(edge) // BLOCK, tl.load(edge + 1) // BLOCK
        for block in tl.range(first, end, num_stages=STAGES):
            own = ((block * BLOCK + t) * HEADS + head) * DIM
            pairs = all_pairs + ((block * HEADS + head) * 2 * BLOCK + t) * BLOCK + t.T
            q, k, v = tl.load(all_q + own + d), tl.load(all_k + own + d), tl.load(all_v + own + e)
            before, solve = state.to(k.dtype), tl.load(pairs).T
            recalled = (-tl.dot(before, k.T)).to(k.dtype)
            updates = tl.dot(recalled, solve, tl.dot(v.T, solve)).to(k.dtype)
            found = tl.dot(updates, tl.load(pairs + BLOCK * BLOCK).T, tl.dot(before, q.T))
            state *= tl.load(decays + (block * HEADS + head) * DIM + d)
            state = tl.dot(updates, tl.load(late_keys + own + d), state)
            tl.store(all_v + own + e, (found * DIM**-0.5).T)
        write = tl.load(writes + round * segment_stride + chunk).to(tl.int64)
        tl.store(states + write * slot_stride + cells, state, first < end)
