"""Matrix products for a few rows, where all that counts is how fast the weights are read."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import chip, launch, prefetch, release, silu, wait
from baton.kernels.interface import Normed
from baton.kernels.matrix import Matrix

MAX_ROWS = 64
TILE_OUTPUTS = 64
MAX_SPLITS = tl.constexpr(8)


class Tiling(NamedTuple):
    rows: int
    depth: int
    stages: int
    prefetch: int  # bytes of each weight row to start reading before the input is ready
    splits: int = 1  # of the inner dimension, where there are too few tiles to fill the device


def product(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    *,
    squares: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    add_to: Normed | None = None,
    scale: float = 1.0,
) -> None:
    """out = x W^T, over the RMS that `squares` give, and with SwiGLU if `gated`.

    With `add_to`, whose values are `out`, the product is scaled and added, and its norm is begun.
    """
    (rows, depth), outputs = x.shape, out.shape[1]
    tiling = choose_tiling(rows, outputs, depth, gated, add_to is not None)
    tiles, (partials, tickets) = triton.cdiv(outputs, TILE_OUTPUTS), _workspace(x.device)
    launch(
        _product,
        (tiles, tiling.splits),
        *(x, matrix.values, out, squares, *begin_norm(add_to), partials, tickets),
        *(rows, outputs, depth, out.stride(0), eps, scale),
        triton.cdiv(triton.cdiv(depth, tiling.depth), tiling.splits) * tiling.depth,
        tiling.prefetch,
        PARTS=0 if squares is None else triton.next_power_of_2(len(squares)),
        GATED=gated,
        SPLIT=tiling.splits > 1,
        EVEN=depth % tiling.depth == 0,
        BM=tiling.rows,
        BN=TILE_OUTPUTS,
        BK=tiling.depth,
        num_stages=tiling.stages,
    )


def begin_norm(x: Normed | None) -> tuple[Tensor | None, ...]:
    """The norm's weight, and where a kernel that writes `x` leaves `weighted` and `squares`."""
    if x is None or len(x.values) > MAX_ROWS:
        return None, None, None
    rows, width = x.values.shape
    x.weighted = torch.empty_like(x.values)
    shape = triton.cdiv(width, TILE_OUTPUTS), max(triton.next_power_of_2(rows), 16)
    x.squares = x.values.new_empty(shape, dtype=torch.float32)
    return x.norm.weight, x.weighted, x.squares


@cache
def choose_tiling(rows: int, outputs: int, depth: int, gated: bool, add: bool) -> Tiling:
    """As measured on an H100. Stages are sized so that two programs share a processor."""
    block_rows = max(triton.next_power_of_2(rows), 16)
    if add:
        splits = round(1.2 * chip().processors / triton.cdiv(outputs, TILE_OUTPUTS))
        splits = max(min(splits, depth // 256, MAX_SPLITS.value), 1)
        return Tiling(block_rows, 128, 4 if rows <= 32 else 3, 512, splits)
    if gated and (rows > 16 or not chip().hopper):
        return Tiling(block_rows, 64, 4, 256)
    return Tiling(block_rows, 128, 3, 256)


@cache
def _workspace(device: torch.device) -> tuple[Tensor, Tensor]:
    programs = 4 * chip().processors  # more than any split product has
    partials = torch.empty((programs, MAX_ROWS, TILE_OUTPUTS), device=device)
    return partials, torch.zeros(programs, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["M", "ahead"])
def _product(
    x, w, out, squares, norm, weighted, new_squares, partials, tickets,
    M, N, K, out_stride, eps, factor, span, ahead,
    PARTS: tl.constexpr, GATED: tl.constexpr, SPLIT: tl.constexpr,
    EVEN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0), tl.program_id(1)
    m, n, k = tl.arange(0, BM), tile * BN + tl.arange(0, BN), tl.arange(0, BK)
    first = split * span
    last = tl.minimum(first + span, K)
    up = tl.cast(N, tl.int64) * K
    if OVERLAP:
        # The weights do not depend on the kernel before, so memory need not idle while it ends.
        lane = tl.arange(0, 128)
        piece = tl.minimum(ahead, 2 * (last - first)) // (128 // BN) // 16 * 16
        if piece > 0:
            row = tl.minimum(tile * BN + lane % BN, N - 1).to(tl.int64)
            start = w + row * K + first + lane // BN * (piece // 2)
            prefetch(start, piece)
            if GATED:
                prefetch(start + up, piece)
    if norm is not None:
        gains = tl.load(norm + n, n < N, other=0.0)
    wait(OVERLAP)

    # The weights are the left operand, whose tile has to be tall. So the result is transposed.
    ws = w + tl.minimum(n, N - 1).to(tl.int64)[:, None] * K + (first + k)[None, :]
    xs = x + m[None, :] * K + (first + k)[:, None]
    total = tl.zeros((BN, BM), tl.float32)
    lifted = tl.zeros((BN, BM), tl.float32)
    if squares is not None:
        part = tl.arange(0, PARTS)[:, None]
        known = tl.load(squares + part * BM + m[None, :], part * BN < K, other=0.0)
    for at in range(first, last, BK):
        inside = tl.full((BK,), 1, tl.int1) if EVEN else at + k < K
        inputs = tl.load(xs, (m < M)[None, :] & inside[:, None], other=0.0)
        weights = tl.load(ws, inside[None, :], other=0.0, eviction_policy="evict_first")
        total = tl.dot(weights, inputs, total)
        if GATED:
            weights = tl.load(ws + up, inside[None, :], other=0.0, eviction_policy="evict_first")
            lifted = tl.dot(weights, inputs, lifted)
        ws += BK
        xs += BK
    release(OVERLAP)

    if squares is not None:
        scale = tl.rsqrt(tl.sum(known, 0) / K + eps)[None, :]
        total *= scale
        lifted *= scale
    if GATED:
        total = silu(total) * lifted
    valid = (n < N)[:, None] & (m < M)[None, :]
    outs = out + m[None, :] * out_stride + n[:, None]
    finishes = True
    if SPLIT:
        # The last program to arrive adds up the parts, in a fixed order, so results repeat.
        splits = tl.num_programs(1)
        parts = partials + tile * splits * BM * BN + m[None, :] * BN + tl.arange(0, BN)[:, None]
        tl.store(parts + split * BM * BN, total, valid)
        tl.debug_barrier()
        finishes = tl.atomic_add(tickets + tile, 1, sem="acq_rel") == splits - 1
    if finishes:
        if new_squares is not None:
            before = tl.load(outs, valid, other=0.0).to(tl.float32)
        if SPLIT:
            tl.store(tickets + tile, 0)
            total = tl.zeros((BN, BM), tl.float32)
            for other in tl.static_range(MAX_SPLITS):
                wanted = valid & (other < splits)
                total += tl.load(parts + other * BM * BN, wanted, other=0.0, cache_modifier=".cg")
        if new_squares is not None:
            total = total * factor + before
            tl.store(weighted + m[None, :] * N + n[:, None], total * gains[:, None], valid)
            tl.store(new_squares + tile * BM + m, tl.sum(tl.where(valid, total * total, 0.0), 0))
        tl.store(outs, total, valid)
