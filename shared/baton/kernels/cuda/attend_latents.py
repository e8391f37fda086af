"""Absorbed attention over all of a sequence's latents, straight from the pages.

Decode rows are divided by their spans, and chunks by their tiles and, if those are few, into equal
splits of the context. Both are data on the device, so one graph serves every length.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import TILE_TOKENS, Batch
from baton.kernels.cuda import latent_softmax as softmax
from baton.kernels.cuda.latent_softmax import begin, fetch_ahead, finish, share_of, take_in
from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.rows import lanes, row_span
from baton.kernels.latent import Latents

TILE = tl.constexpr(TILE_TOKENS)


def attend_latent_rows(
    queries: Latents, pages: Latents, batch: Batch, out: Tensor, scale: float, gain: float
) -> None:
    width, heads = lanes(batch), out.shape[1]
    tiling = softmax.tiling_for(width * heads, pages)
    parts, weights = softmax.new_parts(out, batch.shape.spans * width)
    launch(
        _attend_latent_span,
        (triton.cdiv(width * heads, tiling.queries), batch.shape.spans),
        *(*queries, *softmax.pool_arguments(pages), parts, weights),
        *(batch.row_start, batch.row_position, batch.span_row, batch.span_pages),
        *(batch.span_position, batch.span_length, batch.pages),
        *softmax.factors(pages, scale, gain),
        LANES=width,
        PAGE=pages.latent.shape[1],
        **softmax.constants(queries, tiling),
    )
    softmax.merge_spans(parts, weights, out, batch)


def attend_latent_chunks(
    queries: Latents,
    pages: Latents,
    batch: Batch,
    out: Tensor,
    scale: float,
    gain: float,
    skipped: int | None,
) -> None:
    """It may write anything to the tokens of decode rows."""
    tokens, heads, _ = out.shape
    tiling = softmax.tiling_for(TILE_TOKENS * heads, pages)
    splits = softmax.splits_for(triton.cdiv(tokens * heads, tiling.queries))
    parts, weights = softmax.new_parts(out, tokens * splits) if splits > 1 else (out, None)
    launch(
        _attend_latent_tile,
        (triton.cdiv(TILE_TOKENS * heads, tiling.queries), batch.shape.tiles, splits),
        *(*queries, *softmax.pool_arguments(pages), parts, weights),
        *(batch.tile_chunk, batch.tile_offset, batch.chunk_start, batch.chunk_length),
        *(batch.chunk_position, batch.chunk_pages, batch.pages),
        *(*softmax.factors(pages, scale, gain), -1 if skipped is None else skipped),
        PAGE=pages.latent.shape[1],
        **softmax.constants(queries, tiling),
    )
    if weights is not None:
        softmax.merge_splits(parts, weights, out)


@triton.jit
def tile_span(tile_chunk, tile_offset, chunk_start, chunk_length, chunk_position, tile):
    """Its chunk, its first token's index in the batch, its number of tokens, and their position."""
    chunk, offset = tl.load(tile_chunk + tile), tl.load(tile_offset + tile)
    count = tl.minimum(tl.load(chunk_length + chunk) - offset, TILE)
    return (
        chunk,
        tl.load(chunk_start + chunk) + offset,
        count,
        tl.load(chunk_position + chunk) + offset,
    )


@triton.jit
def _attend_run(
    q, q_shared, latent, shared, page_stride, parts, weights, own, query, part, real, newest,
    first, end, scale, gain,
    DIM: tl.constexpr, SHARED: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    """Over the positions from `first` to `end` of the pages `own`. Each query has its `newest`."""
    page = tl.load(own + first // PAGE, first < end, other=0)
    asking, more, peak, mass, total = begin(q, q_shared, query, real, latent, DIM, SHARED, BLOCK)
    t = tl.arange(0, BLOCK)
    for start in range(first, end, BLOCK):
        page_start = page.to(tl.int64) * page_stride
        # A turn ahead: as a load that feeds another, it would take a stage of the pipeline.
        page = tl.load(own + tl.minimum(start + BLOCK, end - 1) // PAGE)
        if AHEAD:
            coming = page.to(tl.int64) * page_stride, (start + BLOCK) % PAGE + t
            fetch_ahead(latent, *coming, DIM)
            fetch_ahead(shared, *coming, SHARED)
        seen = (start + t)[:, None] <= tl.minimum(newest, end - 1)[None, :]
        peak, mass, total = take_in(
            asking, more, peak, mass, total, latent, shared, page_start, start % PAGE + t,
            start + t < end, seen, scale,
        )  # fmt: skip
    finish(parts, weights, part, real, peak, mass, total, gain, latent, DIM)


@triton.jit
def _attend_latent_span(
    q, q_shared, latent, shared, page_stride, parts, weights, row_start, row_position,
    span_row, span_pages, span_position, span_length, pages, scale, gain,
    LANES: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    SHARED: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    span, first_query = tl.program_id(1), tl.program_id(0) * QUERIES
    row, planned = tl.load(span_row + span), tl.load(span_length + span)
    own = pages + tl.load(span_pages + span)
    token, count = row_span(row_start, row)
    position = tl.load(row_position + row) - tl.load(span_position + span)  # within the span
    wait(OVERLAP)
    release(OVERLAP)
    if (planned == 0) | (first_query >= count * HEADS):
        return
    g = first_query + tl.arange(0, QUERIES)
    _attend_run(
        q, q_shared, latent, shared, page_stride, parts, weights, own,
        token * HEADS + g, span * LANES * HEADS + g, g < count * HEADS, position + g // HEADS,
        0, tl.minimum(planned, position + count), scale, gain, DIM, SHARED, PAGE, BLOCK, AHEAD,
    )  # fmt: skip


@triton.jit(do_not_specialize=["skipped"])
def _attend_latent_tile(
    q, q_shared, latent, shared, page_stride, parts, weights, tile_chunk, tile_offset,
    chunk_start, chunk_length, chunk_position, chunk_pages, pages, scale, gain, skipped,
    PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    SHARED: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    first_query, split, splits = tl.program_id(0) * QUERIES, tl.program_id(2), tl.num_programs(2)
    chunk, token, count, position = tile_span(
        tile_chunk, tile_offset, chunk_start, chunk_length, chunk_position, tl.program_id(1)
    )
    own = pages + tl.load(chunk_pages + chunk)
    wait(OVERLAP)
    if (first_query >= count * HEADS) | (chunk == skipped):
        return
    g = first_query + tl.arange(0, QUERIES)
    lane, length = g // HEADS, position + tl.minimum(tl.cdiv(first_query + QUERIES, HEADS), count)
    first, end = share_of(length, split, splits, BLOCK)
    _attend_run(
        q, q_shared, latent, shared, page_stride, parts, weights, own, token * HEADS + g,
        ((token + lane) * splits + split) * HEADS + g % HEADS, lane < count, position + lane,
        first, end, scale, gain, DIM, SHARED, PAGE, BLOCK, AHEAD,
    )  # fmt: skip
