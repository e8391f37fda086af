"""Attention for prefill chunks, a tile of tokens at a time, straight from the pages."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.batch import TILE_TOKENS, Batch
from baton.kernels.cuda.launch import chip, launch, wait
from baton.kernels.cuda.pages import in_order, load_queries, loadable, widen


def attend_chunks(
    q: Tensor,
    gate: Tensor | None,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    out: Tensor,
    gain: float,
    skipped: int | None,
) -> None:
    (keys, shrunk), (values, _) = loadable(keys), loadable(values)
    (_, heads, dim), (_, page, kv_heads, words) = q.shape, keys.shape
    roomy = chip().hopper or dim <= 128  # in shared memory
    together = 2 if roomy and heads // kv_heads % 2 == 0 else 1  # heads that share one pass
    key_pages, value_pages = (
        TensorDescriptor.from_tensor(pool.flatten(2), [1, page, words]) if chip().hopper else None
        for pool in (keys, values)
    )
    launch(
        _attend_tile,
        (heads // together, batch.shape.tiles),
        *(q, gate, keys, values, key_pages, value_pages, out, batch.tile_chunk, batch.tile_offset),
        *(batch.chunk_start, batch.chunk_length, batch.chunk_position, batch.chunk_pages),
        *(batch.pages, 0 if gate is None else gate.stride(0), keys.stride(0)),
        *(shrunk * math.log2(math.e) / math.sqrt(dim), shrunk * gain),
        -1 if skipped is None else skipped,
        HEADS=heads,
        KV_HEADS=kv_heads,
        TOGETHER=together,
        DIM=dim,
        WORDS=words,
        PAGE=page,
        TILE=TILE_TOKENS,
        num_stages=1 + roomy + (chip().hopper and words < dim),
        num_warps=4 * together,
    )


@triton.jit
def absorb(scores, v, peak, mass, total, scale):
    """One step of the running softmax."""
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    shrink, shares = tl.exp2(peak - higher), tl.exp2(scores * scale - higher[:, None])
    total = tl.dot(shares.to(v.dtype), v, total * shrink[:, None])
    return higher, mass * shrink + tl.sum(shares, 1), total


@triton.jit(do_not_specialize=["skipped"])
def _attend_tile(
    q, gate, keys, values, key_pages, value_pages, out, tile_chunk, tile_offset,
    chunk_start, chunk_length, chunk_position, chunk_pages, pages, gate_stride, page_stride, scale,
    gain, skipped,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, TOGETHER: tl.constexpr, DIM: tl.constexpr,
    WORDS: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    chunk, offset = tl.load(tile_chunk + tl.program_id(1)), tl.load(tile_offset + tl.program_id(1))
    length = tl.minimum(tl.load(chunk_length + chunk) - offset, TILE)
    begin = tl.load(chunk_position + chunk) + offset
    own = pages + tl.load(chunk_pages + chunk)
    wait(OVERLAP)
    if (length <= 0) | (chunk == skipped):
        return
    m, d, t = tl.arange(0, TOGETHER * TILE), tl.arange(0, DIM), tl.arange(0, PAGE)
    step = tl.minimum(m % TILE, length - 1)
    token = (tl.load(chunk_start + chunk) + offset + step).to(tl.int64)
    head = tl.program_id(0) * TOGETHER + m // TILE
    kv_head = tl.program_id(0) * TOGETHER // (HEADS // KV_HEADS)
    within = (t[:, None] * KV_HEADS + kv_head) * WORDS + tl.arange(0, WORDS)[None, :]
    asking = q + (token * HEADS + head)[:, None] * DIM + d[None, :]
    queries = load_queries(asking, tl.full((1, 1), 1, tl.int1), keys)
    peak = tl.full((TOGETHER * TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TOGETHER * TILE,), tl.float32)
    total = tl.zeros((TOGETHER * TILE, DIM), tl.float32)

    whole = (begin + 1) // PAGE  # pages that every token of the tile sees all of
    page = tl.load(own)
    for index in range(whole):
        if key_pages is None:
            k = tl.load(keys + page.to(tl.int64) * page_stride + within)
            v = tl.load(values + page.to(tl.int64) * page_stride + within)
        else:
            k = key_pages.load([page, 0, kv_head * WORDS]).reshape(PAGE, WORDS)
            v = value_pages.load([page, 0, kv_head * WORDS]).reshape(PAGE, WORDS)
        page = tl.load(own + tl.minimum(index + 1, whole - 1))
        k, v = widen(k, queries), widen(v, queries)
        peak, mass, total = absorb(tl.dot(queries, k.T), v, peak, mass, total, scale)
    for index in tl.range(whole, tl.cdiv(begin + length, PAGE), num_stages=1):
        where = tl.load(own + index).to(tl.int64) * page_stride
        position = index * PAGE + t
        written = (position < begin + length)[:, None]
        k = widen(tl.load(keys + where + within, written, other=0), queries)
        v = widen(tl.load(values + where + within, written, other=0), queries)
        seen = position[None, :] <= (begin + step)[:, None]
        scores = tl.where(seen, tl.dot(queries, k.T), float("-inf"))
        peak, mass, total = absorb(scores, v, peak, mass, total, scale)

    total = in_order(total * (gain / mass)[:, None], keys)
    if gate is not None:
        opening = tl.load(gate + (token * gate_stride + head * DIM)[:, None] + d[None, :])
        total *= tl.sigmoid(opening.to(tl.float32))
    outs = out + (token * HEADS + head)[:, None] * DIM + d[None, :]
    tl.store(outs, total, (m % TILE < length)[:, None])
