"""Matrix products for a few rows, where all that counts is how fast the weights are read."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import chip, launch, prefetch, release, silu, wait

MAX_ROWS = 64
MAX_PROGRAMS = 1024  # of a product that is split along its inner dimension


class Tiling(NamedTuple):
    rows: int
    outputs: int
    depth: int
    stages: int
    splits: int = 1
    prefetch: int = 0  # bytes of each weight row to start reading before the input is ready
    warps: int = 4


def product(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    *,
    eps: float | None = None,
    gated: bool = False,
    add: bool = False,
    tiling: Tiling | None = None,
) -> None:
    """out = x W^T. `eps` normalises x first, `gated` applies SwiGLU, and `add` adds to `out`."""
    (rows, depth), outputs = x.shape, out.shape[1]
    tiling = tiling or choose_tiling(rows, outputs, depth, gated, add)
    partials, tickets = _workspace(x.device)
    launch(
        _product,
        (triton.cdiv(outputs, tiling.outputs), tiling.splits),
        *(x, weight, out, partials, tickets, rows, outputs, depth, eps or 0.0),
        triton.cdiv(triton.cdiv(depth, tiling.depth), tiling.splits) * tiling.depth,
        tiling.prefetch,
        NORM=eps is not None,
        GATED=gated,
        ADD=add,
        SPLIT=tiling.splits > 1,
        EVEN=depth % tiling.depth == 0,
        BM=tiling.rows,
        BN=tiling.outputs,
        BK=tiling.depth,
        num_stages=tiling.stages,
        num_warps=tiling.warps,
    )


@cache
def choose_tiling(rows: int, outputs: int, depth: int, gated: bool, add: bool) -> Tiling:
    """As measured on an H100. Stages are sized so that two programs share a processor."""
    block_rows, tiles = max(triton.next_power_of_2(rows), 16), triton.cdiv(outputs, 64)
    if add:
        splits = min(round(1.2 * chip().processors / tiles), depth // 256, 8)
        return Tiling(block_rows, 64, 128, 3, max(splits, 1), prefetch=512)
    if gated and (rows > 16 or not chip().hopper):
        return Tiling(block_rows, 64, 64, 4)
    return Tiling(block_rows, 64, 128, 3)


@cache
def _workspace(device: torch.device) -> tuple[Tensor, Tensor]:
    partials = torch.empty(MAX_PROGRAMS * MAX_ROWS * 64, device=device)
    return partials, torch.zeros(MAX_PROGRAMS, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["M", "ahead"])
def _product(
    x, w, out, partials, tickets, M, N, K, eps, span, ahead,
    NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, SPLIT: tl.constexpr,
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
    wait(OVERLAP)

    # The weights are the left operand, whose tile has to be tall. So the result is transposed.
    ws = w + tl.minimum(n, N - 1).to(tl.int64)[:, None] * K + (first + k)[None, :]
    xs = x + m[None, :] * K + (first + k)[:, None]
    total = tl.zeros((BN, BM), tl.float32)
    lifted = tl.zeros((BN, BM), tl.float32)
    squares = tl.zeros((BM, BK), tl.float32)
    for at in range(first, last, BK):
        inside = tl.full((BK,), 1, tl.int1) if EVEN else at + k < K
        inputs = tl.load(xs, (m < M)[None, :] & inside[:, None], other=0.0)
        weights = tl.load(ws, inside[None, :], other=0.0, eviction_policy="evict_first")
        total = tl.dot(weights, inputs, total)
        if GATED:
            weights = tl.load(ws + up, inside[None, :], other=0.0, eviction_policy="evict_first")
            lifted = tl.dot(weights, inputs, lifted)
        if NORM:
            # Loaded again: with a second use of `inputs`, Triton 3.6 refills their buffer while
            # the product still reads it.
            again = x + m[:, None] * K + (at + k)[None, :]
            values = tl.load(again, (m < M)[:, None] & inside[None, :], other=0.0).to(tl.float32)
            squares += values * values
        ws += BK
        xs += BK
    release(OVERLAP)

    if NORM:
        scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)[None, :]
        total *= scale
        lifted *= scale
    if GATED:
        total = silu(total) * lifted
    valid = (n < N)[:, None] & (m < M)[None, :]
    outs = out + m[None, :] * N + n[:, None]
    finishes = True
    if SPLIT:
        # The last program to arrive adds up the parts, in a fixed order, so results repeat.
        splits = tl.num_programs(1)
        parts = partials + tile * splits * BM * BN + m[None, :] * BN + tl.arange(0, BN)[:, None]
        tl.store(parts + split * BM * BN, total, valid)
        tl.debug_barrier()
        finishes = tl.atomic_add(tickets + tile, 1, sem="acq_rel") == splits - 1
    if finishes:
        if ADD:
            before = tl.load(outs, valid, other=0.0).to(tl.float32)
        if SPLIT:
            tl.store(tickets + tile, 0)
            total = tl.zeros((BN, BM), tl.float32)
            for part in tl.static_range(8):
                wanted = valid & (part < splits)
                total += tl.load(parts + part * BM * BN, wanted, other=0.0, cache_modifier=".cg")
        if ADD:
            total += before
        tl.store(outs, total, valid)
