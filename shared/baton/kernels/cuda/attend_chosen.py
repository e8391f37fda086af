"""Sparse attention: each token's heads read just the entries that were chosen for it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import latent_softmax as softmax
from baton.kernels.cuda.latent_softmax import begin, fetch_ahead, finish, share_of, take_in
from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.latent import Latents, Source

LOG2_E = tl.constexpr(softmax.LOG2_E)


def attend_chosen(
    queries: Latents,
    sources: Sequence[Source],
    scale: float,
    gain: float,
    sinks: Tensor | None = None,
) -> Tensor:
    out = torch.empty_like(queries.latent)
    (tokens, heads, _), (first, *others) = out.shape, sources
    tiling = softmax.tiling_for(heads, first.pages)
    groups = triton.cdiv(heads, tiling.queries)
    blocks = triton.cdiv(first.chosen.entries.shape[1], tiling.entries)
    splits = min(softmax.splits_for(tokens * groups), blocks)
    parts, weights = softmax.new_parts(out, tokens * splits) if splits > 1 else (out, None)
    (second,) = others or [first]
    launch(
        _attend_chosen,
        (tokens * groups, splits),
        *(*queries, parts, weights, sinks, *softmax.factors(first.pages, scale, gain)),
        *(*softmax.pool_arguments(first.pages), *first.chosen),
        *(*softmax.pool_arguments(second.pages), *second.chosen),
        PAGE=first.pages.latent.shape[1],
        MOST=first.chosen.entries.shape[1],
        SECOND_PAGE=second.pages.latent.shape[1],
        SECOND_MOST=second.chosen.entries.shape[1] if others else 0,
        **softmax.constants(queries, tiling),
    )
    if weights is not None:
        softmax.merge_splits(parts, weights, out)
    return out


@triton.jit
def _take_source(
    asking, more, peak, mass, total, latent, shared, page_stride, entries, count, scale,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    first, end = share_of(count, tl.program_id(1), tl.num_programs(1), BLOCK)
    t = tl.arange(0, BLOCK)
    coming = tl.load(entries + first + t, first + t < end, other=0)
    for start in range(first, end, BLOCK):
        entry, written = coming, start + t < end
        coming = tl.load(entries + start + BLOCK + t, start + BLOCK + t < end, other=0)
        if AHEAD:
            place = (coming // PAGE).to(tl.int64) * page_stride, coming % PAGE
            fetch_ahead(latent, *place, asking.shape[0])
            if shared is not None:
                fetch_ahead(shared, *place, more.shape[0])
        peak, mass, total = take_in(
            asking, more, peak, mass, total, latent, shared,
            (entry // PAGE).to(tl.int64) * page_stride, entry % PAGE,
            written, written[:, None], scale,
        )  # fmt: skip
    return peak, mass, total


@triton.jit
def _attend_chosen(
    q, q_shared, parts, weights, sinks, scale, gain,
    latent, shared, page_stride, entries, counts,
    second_latent, second_shared, second_stride, second_entries, second_counts,
    PAGE: tl.constexpr, MOST: tl.constexpr, SECOND_PAGE: tl.constexpr, SECOND_MOST: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, SHARED: tl.constexpr, QUERIES: tl.constexpr,
    BLOCK: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    token, split = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % GROUPS * QUERIES + tl.arange(0, QUERIES)
    real = head < HEADS
    wait(OVERLAP)
    release(OVERLAP)
    asking, more, peak, mass, total = begin(
        q, q_shared, token * HEADS + head, real, latent, DIM, SHARED, BLOCK
    )
    if sinks is not None:
        # A sink is an entry whose value is zero, and the first split has it.
        peak = tl.where(split == 0, tl.load(sinks + head, real, other=0.0) * LOG2_E, peak)
        mass += ((split == 0) & (tl.arange(0, BLOCK) == 0))[:, None].to(tl.float32)
    peak, mass, total = _take_source(
        asking, more, peak, mass, total, latent, shared, page_stride,
        entries + token * MOST, tl.load(counts + token), scale, PAGE, BLOCK, AHEAD,
    )  # fmt: skip
    if SECOND_MOST:
        peak, mass, total = _take_source(
            asking, more, peak, mass, total, second_latent, second_shared, second_stride,
            second_entries + token * SECOND_MOST, tl.load(second_counts + token), scale,
            SECOND_PAGE, BLOCK, AHEAD,
        )  # fmt: skip
    part = (token * tl.num_programs(1) + split) * HEADS + head
    finish(parts, weights, part, real, peak, mass, total, gain, latent, DIM)
