"""Latent attention for one long chunk, on keys and values that are made from the latents first.

A pair of tokens then costs under a third of the arithmetic that it costs absorbed. The context is
expanded a piece at a time, so the memory does not grow with it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import LongChunk
from baton.kernels.cuda.attend_chunks import absorb
from baton.kernels.cuda.attend_rows import FLOOR
from baton.kernels.cuda.latent_softmax import LOG2_E
from baton.kernels.cuda.launch import chip, launch, wait
from baton.kernels.latent import EXPANDED_AT_ONCE, Latents, LatentSpec

# Queries and keys of a tile, warps and stages.
HOPPER_TILING, SMALL_TILING = (128, 64, 8, 3), (64, 32, 4, 2)
# That pay for expanding their context: usually, and beside FlashInfer's kernel on 16-bit pages.
LEAST_TOKENS = 112, 304


def suits(spec: LatentSpec, chunk: LongChunk, fast_absorbed: bool) -> bool:
    if chunk.position and chunk.length < LEAST_TOKENS[fast_absorbed]:
        return False
    return all(width in (16, 32, 64, 128) for width in (spec.key_dim, spec.value_up.shape[1]))


def attend_expanded(
    q: Tensor,
    q_shared: Tensor,
    spec: LatentSpec,
    pages: Latents,
    all_pages: Tensor,
    chunk: LongChunk,
    out: Tensor,
) -> None:
    """Fill in the chunk's rows. The three tensors are [tokens, heads, channels]."""
    assert pages.shared is not None
    (heads, both, _), page = spec.up.shape, pages.latent.shape[1]
    rows, context = slice(chunk.start, chunk.start + chunk.length), chunk.position + chunk.length
    totals = out.new_empty(out[rows].shape, dtype=torch.float32)
    weights = totals.new_empty(totals.shape[:2])
    queries, keys, warps, stages = HOPPER_TILING if chip().hopper else SMALL_TILING
    step = max(EXPANDED_AT_ONCE // (heads * both * page), 1) * page
    for first in range(0, context, step):
        length = min(step, context - first)
        own = all_pages[chunk.pages + first // page :][: triton.cdiv(length, page)]
        latent, shared = (
            pool.index_select(0, own).flatten(0, 1)[:length].to(q.dtype)
            for pool in (pages.latent, pages.shared)
        )
        launch(
            _attend_piece,
            (triton.cdiv(chunk.length, queries), heads),
            *(q[rows], q_shared[rows], latent @ spec.up.flatten(0, 1).T, shared),
            *(totals, weights, out[rows], q.stride(0), q.stride(1)),
            *(spec.score_scale * spec.page_scale * LOG2_E, spec.page_scale),
            *(chunk.length, chunk.position - first, length, first, context - first - length),
            KEY=spec.key_dim,
            VALUE=both - spec.key_dim,
            SHARED=shared.shape[1],
            HEADS=heads,
            TILE=queries,
            BLOCK=keys,
            num_warps=warps,
            num_stages=stages,
        )


@triton.jit
def _scores(
    asking, more, own, shared, at, written,
    KEY: tl.constexpr, VALUE: tl.constexpr, SHARED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Of the keys at those positions, and their values."""
    where = own + at[:, None] * HEADS * (KEY + VALUE)
    k = tl.load(where + tl.arange(0, KEY), written, other=0.0)
    k_shared = tl.load(shared + at[:, None] * SHARED + tl.arange(0, SHARED), written, other=0.0)
    v = tl.load(where + KEY + tl.arange(0, VALUE), written, other=0.0)
    return tl.dot(more, k_shared.T, tl.dot(asking, k.T)), v


@triton.jit(do_not_specialize=["tokens", "position", "length", "before", "after"])
def _attend_piece(
    q, q_shared, expanded, shared, totals, weights, out, q_stride, head_stride, scale, gain,
    tokens, position, length, before, after,
    KEY: tl.constexpr, VALUE: tl.constexpr, SHARED: tl.constexpr, HEADS: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Positions count from the piece's first. It has so many tokens `before` and `after` it."""
    # The latest tile first: it attends to the most.
    top, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE, tl.program_id(1)
    token, t = top + tl.arange(0, TILE), tl.arange(0, BLOCK)
    real, query = (token < tokens)[:, None], token.to(tl.int64) * HEADS + head
    results = query[:, None] * VALUE + tl.arange(0, VALUE)
    wait(OVERLAP)
    asked = q + token.to(tl.int64)[:, None] * q_stride + head * head_stride
    asking = tl.load(asked + tl.arange(0, KEY), real, other=0.0)
    more = tl.load(q_shared + query[:, None] * SHARED + tl.arange(0, SHARED), real, other=0.0)
    peak = tl.load(weights + query, (token < tokens) & (before > 0), other=FLOOR)
    mass = tl.zeros((TILE,), tl.float32) + (before > 0)
    total = tl.load(totals + results, real & (before > 0), other=0.0)

    own = expanded + head * (KEY + VALUE)
    whole = tl.maximum(tl.minimum(position + top + 1, length), 0) // BLOCK * BLOCK  # seen by all
    everything = tl.full((1, 1), 1, tl.int1)
    for start in range(0, whole, BLOCK):
        scores, v = _scores(
            asking, more, own, shared, start + t, everything, KEY, VALUE, SHARED, HEADS
        )
        peak, mass, total = absorb(scores, v, peak, mass, total, scale)
    for start in tl.range(whole, tl.minimum(position + top + TILE, length), BLOCK, num_stages=1):
        at = start + t
        scores, v = _scores(
            asking, more, own, shared, at, (at < length)[:, None], KEY, VALUE, SHARED, HEADS
        )
        seen = at[None, :] <= tl.minimum(position + token, length - 1)[:, None]
        peak, mass, total = absorb(
            tl.where(seen, scores, float("-inf")), v, peak, mass, total, scale
        )

    if after > 0:
        tl.store(totals + results, total / mass[:, None], real)
        tl.store(weights + query, peak + tl.log2(mass), token < tokens)
    else:
        tl.store(out + results, total * (gain / mass)[:, None], real)
