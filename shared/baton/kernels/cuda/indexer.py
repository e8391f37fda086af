"""The indexer of sparse attention: it stores its keys, scores all entries, and takes the best.

A run is a decode row, or a tile of a chunk. Scores are kept for only a few runs at a time, in room
that suits the longest sequence, so a graph serves every length and the memory is bounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import TILE_TOKENS, Batch
from baton.kernels.cuda.attend_latents import tile_span
from baton.kernels.cuda.best import best_of, shortlist_width
from baton.kernels.cuda.latent import HEADS_AT_ONCE, require_width, turned, turning
from baton.kernels.cuda.latent_softmax import read, share_of
from baton.kernels.cuda.launch import chip, launch, release, wait
from baton.kernels.cuda.pages import load_queries, loadable, storable, store
from baton.kernels.cuda.rows import lanes, row_span
from baton.kernels.latent import SCORES_AT_ONCE, Chosen, IndexSpec

# The queries that share a pass over the keys, the keys of a block, warps and stages.
HOPPER_TILING, SMALL_TILING = (256, 64, 4, 3), (128, 64, 4, 2)
PROGRAMS_WANTED = 4  # for each processor
LEAST_SPLITS = 8  # of a run's entries, so that one long row among short ones is not left alone


def index(q: Tensor, x: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch) -> Chosen:
    _, page, dim = keys.shape
    require_width("index_head_dim", dim, 128)
    queries = q.new_empty((len(q), heads := q.shape[1] // dim, dim))
    launch(
        _store_index_keys,
        (len(q), 1 + triton.cdiv(heads, HEADS_AT_ONCE)),
        *(q, x, queries, storable(keys), spec.norm, spec.rotation, batch.rotary, batch.entry),
        *(q.stride(0), x.stride(0), keys.stride(0), spec.eps),
        HEADS=heads,
        DIM=dim,
        TURNED=0 if spec.rotation is None else spec.rotation.shape[1],
        INTERLEAVED=spec.interleaved,
        PAGE=page,
        BLOCK=HEADS_AT_ONCE,
    )
    return choose(queries, x[:, dim:], keys, batch, spec.most, spec.longest)


def choose(
    queries: Tensor,
    weights: Tensor,
    keys: Tensor,
    batch: Batch,
    most: int,
    longest: int,
    tokens_per_entry: int = 1,
) -> Chosen:
    (tokens, heads, dim), (pages, page, _), shape = queries.shape, keys.shape, batch.shape
    chosen = Chosen(batch.pages.new_empty((tokens, most)), batch.pages.new_zeros(tokens))
    room = triton.cdiv(min(longest // tokens_per_entry, pages * page), 64) * 64 + 64
    columns, block, warps, stages = HOPPER_TILING if chip().hopper else SMALL_TILING
    padded, keys, wide = (
        max(triton.next_power_of_2(heads), 16),
        loadable(keys)[0],
        shortlist_width(most),
    )
    rows = None, None, batch.row_start, None, batch.row_position, batch.row_pages
    tiles = batch.tile_chunk, batch.tile_offset, batch.chunk_start, batch.chunk_length
    kinds = [
        (rows, shape.rows, lanes(batch)),
        ((*tiles, batch.chunk_position, batch.chunk_pages), shape.tiles, TILE_TOKENS),
    ]
    for tables, runs, height in kinds:
        at_once = max(min(SCORES_AT_ONCE // ((room + wide) * height), runs), 1)
        # A token's scores, and then its shortlist.
        scores = queries.new_empty((at_once * height, room + wide), dtype=torch.float32)
        together = max(min(columns // padded, height), 1)
        common = {"HEIGHT": height, "PER": tokens_per_entry, "PAGE": page, "MOST": most}
        for first in range(0, runs, at_once):
            count = min(at_once, runs - first)
            wanted = PROGRAMS_WANTED * chip().processors // (count * height // together)
            launch(
                _score_entries,
                (
                    height // together,
                    count,
                    min(max(wanted, LEAST_SPLITS), triton.cdiv(room, block)),
                ),
                *(queries, weights, keys, scores, *tables, batch.pages, first),
                *(weights.stride(0), keys.stride(0), scores.stride(0)),
                **common,
                HEADS=heads,
                PADDED=padded,
                TOGETHER=together,
                DIM=dim,
                BLOCK=block,
                num_warps=warps,
                num_stages=stages,
            )
            launch(
                _take_best,
                (height, count),
                *(scores, *chosen, *tables, batch.pages, first, scores.stride(0)),
                **common,
                WIDE=wide,
                num_warps=8,
            )
        del scores
    return chosen


@triton.jit
def _store_index_keys(
    q, x, out, keys, norm, rotation, rotary, entry, q_stride, x_stride, page_stride, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    cos, sin, partner = turning(rotation, tl.load(rotary + token), d, TURNED, INTERLEAVED)
    place = tl.load(entry + token)
    wait(OVERLAP)
    release(OVERLAP)
    if tl.program_id(1) == 0:
        own = tl.load(x + token * x_stride + d).to(tl.float32)
        other = tl.load(x + token * x_stride + partner).to(tl.float32)
        mean = tl.sum(own) / DIM
        gain = tl.rsqrt(tl.sum((own - mean) * (own - mean)) / DIM + eps)
        own = (own - mean) * gain * tl.load(norm + d) + tl.load(norm + DIM + d)
        other = (other - mean) * gain * tl.load(norm + partner) + tl.load(norm + DIM + partner)
        stored = keys + (place // PAGE).to(tl.int64) * page_stride + place % PAGE * DIM
        store(stored + d, own * cos + other * sin, 1.0)
    else:
        head = (tl.program_id(1) - 1) * BLOCK + tl.arange(0, BLOCK)[:, None]
        queries = turned(q + token * q_stride + head * DIM, head < HEADS, d, cos, sin, partner)
        tl.store(out + (token * HEADS + head) * DIM + d[None, :], queries, head < HEADS)


@triton.jit
def _run(tile_chunk, tile_offset, starts, lengths, positions, first_pages, run):
    """Its first token's index in the batch, how many it has, their position, and their pages."""
    if tile_chunk is None:
        token, count = row_span(starts, run)
        owner, position = run, tl.load(positions + run)
    else:
        owner, token, count, position = tile_span(
            tile_chunk, tile_offset, starts, lengths, positions, run
        )
    return token, count, position, tl.load(first_pages + owner)


@triton.jit(do_not_specialize=["first_run"])
def _score_entries(
    q, weights, keys, scores, tile_chunk, tile_offset, starts, lengths, positions, first_pages,
    pages, first_run, weights_stride, page_stride, stride,
    HEIGHT: tl.constexpr, PER: tl.constexpr, PAGE: tl.constexpr, MOST: tl.constexpr,
    HEADS: tl.constexpr, PADDED: tl.constexpr, TOGETHER: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Only the order of a token's scores counts, so they lack every constant factor."""
    top, run = tl.program_id(0) * TOGETHER, tl.program_id(1)
    token, count, position, own = _run(
        tile_chunk, tile_offset, starts, lengths, positions, first_pages, first_run + run
    )
    visible = (position + tl.minimum(top + TOGETHER, count)) // PER  # to the last of these tokens
    first, end = share_of(visible, tl.program_id(2), tl.num_programs(2), BLOCK)
    wait(OVERLAP)
    release(OVERLAP)
    if (top >= count) | (visible <= MOST) | (first >= end):
        return
    column, t = tl.arange(0, TOGETHER * PADDED), tl.arange(0, BLOCK)
    lane, head = top + column // PADDED, column % PADDED
    real, asker = (lane < count) & (head < HEADS), (token + lane).to(tl.int64)
    coming = tl.load(pages + own + (first + t) // PAGE, first + t < end, other=0)
    asked = q + (asker * HEADS + head)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    asking = load_queries(asked, real[:, None], keys).T
    shares = tl.load(weights + asker * weights_stride + head, real, other=0.0).to(tl.float32)
    outs = scores + (run * HEIGHT + top + tl.arange(0, TOGETHER))[None, :] * stride
    for start in range(first, end, BLOCK):
        at, page = start + t, coming
        coming = tl.load(pages + own + (at + BLOCK) // PAGE, at + BLOCK < end, other=0)
        k = read(keys, page.to(tl.int64) * page_stride, at % PAGE, at < end, asking, DIM)
        terms = tl.maximum(tl.dot(k, asking), 0.0) * shares[None, :]
        tl.store(outs + at[:, None], tl.sum(terms.reshape(BLOCK, TOGETHER, PADDED), 2))


@triton.jit(do_not_specialize=["first_run"])
def _take_best(
    scores, entries, counts, tile_chunk, tile_offset, starts, lengths, positions, first_pages,
    pages, first_run, stride,
    HEIGHT: tl.constexpr, PER: tl.constexpr, PAGE: tl.constexpr, MOST: tl.constexpr,
    WIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    lane, run = tl.program_id(0), tl.program_id(1)
    token, count, position, own = _run(
        tile_chunk, tile_offset, starts, lengths, positions, first_pages, first_run + run
    )
    wait(OVERLAP)
    release(OVERLAP)
    if lane >= count:
        return
    visible, row = (position + lane + 1) // PER, scores + (run * HEIGHT + lane) * stride
    shortlist = (row + stride - WIDE).to(tl.pointer_type(tl.int32))
    out = entries + (token + lane).to(tl.int64) * MOST
    tl.store(counts + token + lane, tl.minimum(visible, MOST))
    best_of(row, visible, shortlist, pages + own, out, MOST, PAGE, WIDE)
