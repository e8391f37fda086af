"""Attention for decode rows: each span of a row's pages apart, then the spans merged.

Which spans there are is data on the device, so one graph serves every length of context. A row's
drafts share one pass over its pages.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda.launch import chip, launch, release, wait
from baton.kernels.cuda.pages import in_order, load_queries, loadable, widen
from baton.kernels.cuda.rows import lanes, row_span

DEEP_ROWS = 16  # from here on, a third stage of 16-bit pages pays where it fits
MAX_QUERIES = 32  # to a program, unless one token's heads are more
FLOOR = tl.constexpr(-1e30)  # under any score. With -inf, a query that sees nothing would be NaN


def attend_rows(
    q: Tensor,
    gate: Tensor | None,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    out: Tensor,
    gain: float,
    first_position: int,
) -> None:
    (_, heads, dim), kv_heads, shape = q.shape, keys.shape[2], batch.shape
    (keys, shrunk), (values, _) = loadable(keys), loadable(values)
    group, width = heads // kv_heads, lanes(batch)
    queries = max(min(width * group, MAX_QUERIES), group, 16)
    parts = q.new_empty((shape.spans, width, heads, dim), dtype=torch.float32)
    weights = q.new_empty((shape.spans, width, heads), dtype=torch.float32)
    launch(
        _attend_spans,
        (kv_heads * triton.cdiv(width * group, triton.next_power_of_2(queries)), shape.spans),
        *(q, keys, values, parts, weights, batch.row_start, batch.row_position, batch.span_row),
        *(batch.span_pages, batch.span_position, batch.span_length, batch.pages, keys.stride(0)),
        *(shrunk * math.log2(math.e) / math.sqrt(dim), shrunk * gain, first_position),
        KV_HEADS=kv_heads,
        GROUP=group,
        LANES=width,
        QUERIES=triton.next_power_of_2(queries),
        DIM=dim,
        WORDS=keys.shape[3],
        PAGE=keys.shape[1],
        BLOCK=64,
        num_stages=2 + (keys.shape[3] < dim or (chip().hopper and shape.rows >= DEEP_ROWS)),
    )
    band = min(dim, 64) if shape.rows == 1 else dim
    launch(
        _merge_spans,
        (heads * dim // band, shape.rows, width),
        *(parts, weights, gate, out, batch.row_start, batch.row_spans),
        0 if gate is None else gate.stride(0),
        HEADS=heads,
        DIM=dim,
        BLOCK=32 if shape.rows <= 8 else 8,
        BAND=band,
        EARLY=shape.rows == 1,
        num_warps=1 if shape.rows == 1 else 4,
        num_stages=1,
    )


@triton.jit(do_not_specialize=["first_position"])
def _attend_spans(
    q, keys, values, parts, weights, row_start, row_position, span_row, span_pages, span_position,
    span_length, pages, page_stride, scale, gain, first_position,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, QUERIES: tl.constexpr,
    DIM: tl.constexpr, WORDS: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    kv_head, span = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    row, planned = tl.load(span_row + span), tl.load(span_length + span)
    own, offset = pages + tl.load(span_pages + span), tl.load(span_position + span)
    page = tl.load(own)
    token, count = row_span(row_start, row)
    newest = tl.load(row_position + row) - offset  # as all positions here, from the span's start
    length = tl.minimum(planned, newest + count)
    first_query = tl.program_id(0) // KV_HEADS * QUERIES
    g, d, t = first_query + tl.arange(0, QUERIES), tl.arange(0, DIM), tl.arange(0, BLOCK)
    head, lane = kv_head * GROUP + g % GROUP, g // GROUP
    real = lane < count
    within = (t[:, None] * KV_HEADS + kv_head) * WORDS + tl.arange(0, WORDS)[None, :]
    wait(OVERLAP)
    release(OVERLAP)
    if (planned == 0) | (first_query >= count * GROUP):
        return
    at = ((token + lane) * KV_HEADS * GROUP + head)[:, None] * DIM + d[None, :]
    queries = load_queries(q + at, real[:, None], keys)
    peak = tl.full((QUERIES,), FLOOR, tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, DIM), tl.float32)
    for start in range(0, length, BLOCK):
        where = page.to(tl.int64) * page_stride + start % PAGE * KV_HEADS * WORDS
        # A turn ahead: as a load that feeds another, it would take a stage of the pipeline.
        page = tl.load(own + tl.minimum(start + BLOCK, length - 1) // PAGE)
        written = (start + t < length) & (start + t >= first_position - offset)
        k = widen(tl.load(keys + where + within, written[:, None], other=0), queries)
        v = widen(tl.load(values + where + within, written[:, None], other=0), queries)
        seen = written[None, :]
        if LANES > 1:
            seen &= start + t[None, :] <= newest + lane[:, None]
        scores = tl.where(seen, tl.dot(queries, k.T) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, shares = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
        mass = mass * shrink + tl.sum(shares, 1)
        total = tl.dot(shares.to(v.dtype), v, total * shrink[:, None])
        peak = higher
    part, mass = (span * LANES + lane) * KV_HEADS * GROUP + head, tl.where(mass == 0, 1.0, mass)
    total = in_order(total * (gain / mass)[:, None], keys)
    tl.store(parts + part[:, None] * DIM + d[None, :], total, real[:, None])
    tl.store(weights + part, peak + tl.log2(mass), real)


@triton.jit
def _merge_spans(
    parts, weights, gate, out, row_start, row_spans, gate_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, BAND: tl.constexpr,
    EARLY: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release(OVERLAP and EARLY)  # so that the next product reads its weights beside the pages
    head, row = tl.program_id(0) // (DIM // BAND), tl.program_id(1)
    d = tl.program_id(0) % (DIM // BAND) * BAND + tl.arange(0, BAND)
    first, last = tl.load(row_spans + row), tl.load(row_spans + row + 1)
    token, count = row_span(row_start, row)
    lane = tl.program_id(2)
    token += lane
    wait(OVERLAP)
    release(OVERLAP and not EARLY)
    if lane >= count:
        return
    if gate is not None:  # it is not needed before the end, so it loads beside the parts
        opening = tl.load(gate + token * gate_stride + head * DIM + d)
    peak, mass, total = float("-inf"), 0.0, tl.zeros((BAND,), tl.float32)
    for start in range(first, last, BLOCK):
        span = start + tl.arange(0, BLOCK)
        part, real = (span * tl.num_programs(2) + lane) * HEADS + head, span < last
        weight = tl.load(weights + part, real, other=float("-inf"))
        found = tl.load(parts + part[:, None] * DIM + d[None, :], real[:, None], other=0.0)
        higher = tl.maximum(peak, tl.max(weight))
        shrink, shares = tl.exp2(peak - higher), tl.exp2(weight - higher)
        mass = mass * shrink + tl.sum(shares)
        total = total * shrink + tl.sum(shares[:, None] * found, 0)
        peak = higher
    if gate is not None:
        total *= tl.sigmoid(opening.to(tl.float32))
    tl.store(out + (token * HEADS + head) * DIM + d, total / mass)
