"""Mixes the residual streams between two layers, in two kernels.

The first takes in the result of the layer before, and scores the new streams while it has them in
registers, a run of columns to each program. The second adds up those parts, writes the next layer's
input and begins its norm. Sinkhorn's rounds are a long chain of tiny sums, so they have a program
of their own beside that work.
"""

import torch
import triton
import triton.language as tl

from baton.kernels.cuda.launch import launch, padded, release, wait
from baton.kernels.cuda.norm import begin_norm
from baton.kernels.cuda.tiling import FEW_ROWS
from baton.kernels.interface import Normed
from baton.kernels.streams import Mixer, Streams

COLUMNS = 64  # of a tile
READ_BLOCK = 1024
SINGLE_ROWS = 2  # so few are scored sooner one by one, without tensor cores


def mix_streams(streams: Streams, mixer: Mixer, out: Normed) -> Streams:
    old, old_gates, old_result = streams
    (rows, count, width), (terms, scores, _) = old.shape, mixer.weights.shape
    values = old if old_result is None else old.new_empty(old.shape)
    # With few rows the weights are most of the reading, which is spread over the whole device.
    height, span = (16, COLUMNS) if rows <= FEW_ROWS else (32, 4 * COLUMNS)
    height = 1 if rows <= SINGLE_ROWS else height
    splits, room = triton.cdiv(width, span), max(triton.next_power_of_2(scores + 1), 32)
    parts = old.new_empty((rows, splits, room), dtype=torch.float32)  # the squares come last
    sizes = {"COUNT": count, "WIDTH": width, "SCORES": scores, "ROOM": room}
    launch(
        _write_and_score,
        (splits, triton.cdiv(rows, height)),
        *(old, *old.stride()[:2], old_gates, old_result, values, mixer.weights, parts, rows),
        **sizes,
        TERMS=terms,
        SPAN=span,
        BM=height,
        BK=COLUMNS,
        num_stages=1,
    )
    gates = result = None
    if scores > count:
        gates, result = parts.new_empty((rows, 1 + count, count)), torch.empty_like(out.values)
    launch(
        _read,
        (rows, triton.cdiv(width, READ_BLOCK) + (gates is not None)),
        *(values, *values.stride()[:2], parts, mixer.scale, mixer.base, gates, result, out.values),
        *begin_norm(out, READ_BLOCK),
        0 if out.squares is None else out.squares.stride(0),
        *(mixer.norm_eps, mixer.eps),
        **sizes,
        SPLITS=splits,
        ROUNDS=mixer.rounds,
        BLOCK=READ_BLOCK,
        num_warps=2 if height == 1 else 4,
    )
    return Streams(values, gates, result)


@triton.jit(do_not_specialize=["M"])
def _write_and_score(
    old, row_stride, stream_stride, gates, result, new, weights, parts, M,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, SCORES: tl.constexpr, ROOM: tl.constexpr,
    TERMS: tl.constexpr, SPAN: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    # Both terms are rows of the left operand, which gives Hopper the 64 that it wants.
    split, both = tl.program_id(0), tl.arange(0, 2 * ROOM)[:, None]
    term, score = both // ROOM, both % ROOM
    m = (tl.program_id(1) * BM + tl.arange(0, BM)[:, None]).to(tl.int64)
    own, wanted = (
        weights + (term * SCORES + score) * COUNT * WIDTH,
        (term < TERMS) & (score < SCORES),
    )
    held = ()  # type: tuple[tl.tensor, ...]
    for stream in tl.static_range(COUNT if SPAN == BK else 0):  # while the kernel before ends
        at = split * BK + tl.arange(0, BK)[None, :]
        held = held + (tl.load(own + stream * WIDTH + at, wanted & (at < WIDTH), other=0.0),)  # noqa: RUF005
    wait(OVERLAP)
    release(OVERLAP)
    total, squares = tl.zeros((2 * ROOM, BM), tl.float32), tl.zeros((BM, BK), tl.float32)
    for start in range(0, SPAN, BK):
        k = split * SPAN + start + tl.arange(0, BK)
        real = (m < M) & (k < WIDTH)[None, :]
        # All are loaded before any is stored, so that the loads overlap.
        streams = ()  # type: tuple[tl.tensor, ...]
        for source in tl.static_range(COUNT):
            where = old + m * row_stride + source * stream_stride + k[None, :]
            streams = streams + (tl.load(where, real, other=0.0),)  # noqa: RUF005
        if result is not None:
            added = tl.load(result + m * WIDTH + k[None, :], real, other=0.0)
            streams = _mixed(streams, added, gates + m * (COUNT + 1) * COUNT, m < M, COUNT)
        for stream in tl.static_range(COUNT):
            # The mask keeps the compiler from mixing them a second time in the product's layout.
            values = tl.where(real, streams[stream], 0.0).to(old.dtype.element_ty)
            squares += values.to(tl.float32) * values.to(tl.float32)
            if SPAN == BK:
                tile = held[stream]
            else:
                inside = wanted & (k < WIDTH)[None, :]
                tile = tl.load(own + stream * WIDTH + k[None, :], inside, other=0.0)
            if BM == 1:
                total += tl.sum(tile.to(tl.float32) * values.to(tl.float32), 1, keep_dims=True)
            else:
                total = tl.dot(tile, values.T, total)
        if result is not None:
            for stream in tl.static_range(COUNT):
                tl.store(new + (m * COUNT + stream) * WIDTH + k[None, :], streams[stream], real)
    n, scores = tl.arange(0, ROOM)[None, :], tl.sum(total.reshape(2, ROOM, BM), 0).T
    scores = tl.where(n == ROOM - 1, tl.sum(squares, 1, keep_dims=True), scores)
    tl.store(parts + (m * tl.num_programs(0) + split) * ROOM + n, scores, m < M)


@triton.jit
def _mixed(streams, result, gates, real, COUNT: tl.constexpr):
    mixed = ()  # type: tuple[tl.tensor, ...]
    for target in tl.static_range(COUNT):
        total = tl.load(gates + target, real, other=0.0) * result
        for source in tl.static_range(COUNT):
            gate = tl.load(gates + (1 + source) * COUNT + target, real, other=0.0)
            total += gate * streams[source]
        mixed = mixed + (total.to(result.dtype),)  # noqa: RUF005
    return mixed


@triton.jit
def _read(
    values, row_stride, stream_stride, parts, scale, base, gates, result, out,
    norm, weighted, squares, squares_stride, norm_eps, eps,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, SCORES: tl.constexpr, ROOM: tl.constexpr,
    SPLITS: tl.constexpr, ROUNDS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    n, k = tl.arange(0, ROOM), block * BLOCK + tl.arange(0, BLOCK)
    scales = tl.load(scale + n, n < SCORES, other=0.0)
    bases = tl.load(base + n, n < SCORES, other=0.0)
    if squares is not None:
        gains = tl.load(norm + k, k < WIDTH, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    split, stream = tl.arange(0, padded(SPLITS))[:, None], tl.arange(0, padded(COUNT))
    sums = tl.load(parts + (row * SPLITS + split) * ROOM + n[None, :], split < SPLITS, other=0.0)
    where = values + row * row_stride + stream[:, None] * stream_stride + k[None, :]
    streams = tl.load(where, (stream < COUNT)[:, None] & (k < WIDTH)[None, :], other=0.0)
    sums = tl.sum(sums, 0)
    mean = tl.sum(tl.where(n == ROOM - 1, sums, 0.0)) / (COUNT * WIDTH)
    scores = sums * tl.rsqrt(mean + norm_eps) * scales + bases
    if block * BLOCK < WIDTH:
        reading = tl.sigmoid(tl.gather(scores, stream, 0)) + eps
        total = tl.sum(reading[:, None] * streams, 0)
        tl.store(out + row * WIDTH + k, total, k < WIDTH)
        if result is not None:
            tl.store(result + row * WIDTH + k, 0.0, k < WIDTH)
        if squares is not None:
            tl.store(weighted + row * WIDTH + k, total * gains, k < WIDTH)
            tl.store(squares + block * squares_stride + row, tl.sum(total * total))
    elif gates is not None:
        _write_gates(gates + row * (COUNT + 1) * COUNT, scores, eps, COUNT, ROUNDS)


@triton.jit
def _write_gates(gates, scores, eps, COUNT: tl.constexpr, ROUNDS: tl.constexpr):
    SIDE: tl.constexpr = padded(COUNT)
    n = tl.arange(0, scores.shape[0])
    tl.store(gates + n - COUNT, 2 * tl.sigmoid(scores), (n >= COUNT) & (n < 2 * COUNT))
    source, target = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    real, at = (source < COUNT) & (target < COUNT), source * COUNT + target
    between = tl.gather(scores, tl.where(real, 2 * COUNT + at, 0).reshape(SIDE * SIDE), 0)
    between = tl.where(target < COUNT, between.reshape(SIDE, SIDE), float("-inf"))
    between = tl.exp(between - tl.max(between, 1, keep_dims=True))
    between = tl.where(real, between / tl.sum(between, 1, keep_dims=True) + eps, 0.0)
    between /= tl.sum(between, 0, keep_dims=True) + eps
    for _ in range(ROUNDS - 1):
        between /= tl.sum(between, 1, keep_dims=True) + eps
        between /= tl.sum(between, 0, keep_dims=True) + eps
    tl.store(gates + COUNT + at, between, real)
