"""Sparse attention: each token's heads read just the entries that were chosen for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import latent_softmax as softmax
from baton.kernels.cuda.latent_softmax import begin, fetch_ahead, finish, share_of, take_in
from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.latent import Chosen, Latents


def attend_chosen(
    queries: Latents, pages: Latents, chosen: Chosen, scale: float, gain: float
) -> Tensor:
    out = torch.empty_like(queries.latent)
    (tokens, heads, _), most = out.shape, chosen.entries.shape[1]
    tiling = softmax.tiling_for(heads, pages)
    groups = triton.cdiv(heads, tiling.queries)
    splits = min(softmax.splits_for(tokens * groups), triton.cdiv(most, tiling.entries))
    parts, weights = softmax.new_parts(out, tokens * splits) if splits > 1 else (out, None)
    launch(
        _attend_chosen,
        (tokens * groups, splits),
        *(*queries, parts, weights, *softmax.factors(pages, scale, gain)),
        *(*softmax.pool_arguments(pages), *chosen),
        PAGE=pages.latent.shape[1],
        MOST=most,
        **softmax.constants(queries, tiling),
    )
    if weights is not None:
        softmax.merge_splits(parts, weights, out)
    return out


@triton.jit
def _attend_chosen(
    q, q_shared, parts, weights, scale, gain, latent, shared, page_stride, entries, counts,
    PAGE: tl.constexpr, MOST: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, SHARED: tl.constexpr, QUERIES: tl.constexpr,
    BLOCK: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    token, split = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % GROUPS * QUERIES + tl.arange(0, QUERIES)
    real, own, t = head < HEADS, entries + token * MOST, tl.arange(0, BLOCK)
    wait(OVERLAP)
    release(OVERLAP)
    asking, more, peak, mass, total = begin(
        q, q_shared, token * HEADS + head, real, latent, DIM, SHARED, BLOCK
    )
    first, end = share_of(tl.load(counts + token), split, tl.num_programs(1), BLOCK)
    coming = tl.load(own + first + t, first + t < end, other=0)
    for start in range(first, end, BLOCK):
        entry, written = coming, start + t < end
        coming = tl.load(own + start + BLOCK + t, start + BLOCK + t < end, other=0)
        if AHEAD:
            place = (coming // PAGE).to(tl.int64) * page_stride, coming % PAGE
            fetch_ahead(latent, *place, DIM)
            if shared is not None:
                fetch_ahead(shared, *place, SHARED)
        peak, mass, total = take_in(
            asking, more, peak, mass, total, latent, shared,
            (entry // PAGE).to(tl.int64) * page_stride, entry % PAGE,
            written, written[:, None], scale,
        )  # fmt: skip
    part = (token * tl.num_programs(1) + split) * HEADS + head
    finish(parts, weights, part, real, peak, mass, total, gain, latent, DIM)
