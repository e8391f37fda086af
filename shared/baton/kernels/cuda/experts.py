"""A mixture of experts as two grouped products, then a weighted sum for each row.

Which expert a tile belongs to is data on the device, so one graph serves any routing. Every pair
has a row of its own in both products, so neither its neighbours nor their order can change it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import skinny
from baton.kernels.cuda.launch import chip, launch, release, silu, wait
from baton.kernels.cuda.route import Routes, route
from baton.kernels.interface import ExpertsSpec, Normed
from baton.kernels.matrix import Matrix

MANY_ROWS = 256  # above this, arithmetic counts for more than reading the weights
SUM_BLOCK = 512


class Tiling(NamedTuple):
    pairs: int
    outputs: int  # rows of the weights: with a gate, two for each column of the result
    depth: int
    warps: int
    stages: int


def add_experts(out: Normed, x: Normed, spec: ExpertsSpec, scale: float) -> None:
    normed, routes = route(x, spec)
    (rows, width), pairs = normed.shape, routes.shares.numel()
    parts = normed.new_empty((pairs, width))
    for first, gate_up, down in spec.stacks:
        inner = normed.new_empty((pairs, down.inputs))
        _product(normed, gate_up, first, routes, inner, gated=True)
        _product(inner, down, first, routes, parts, gated=False)
    launch(
        _add_parts,
        (rows, triton.cdiv(width, SUM_BLOCK)),
        *(parts, routes.shares, out.values, scale, *skinny.begin_norm(out)),
        0 if out.squares is None else out.squares.stride(0),
        ACTIVE=spec.active,
        WIDTH=width,
        TILE=skinny.TILE_OUTPUTS,
        TILES=SUM_BLOCK // skinny.TILE_OUTPUTS,
        num_warps=2,
    )


def _product(
    x: Tensor, matrices: Matrix, first: int, routes: Routes, out: Tensor, gated: bool
) -> None:
    """Write the row of each pair whose expert is in the stack, which begins with number `first`.

    `x` has a row for each pair too, or, if `gated`, for each token.
    """
    (rows, active), experts = routes.shares.shape, len(matrices.values)
    stages = 4 if chip().hopper else 3
    tiling = Tiling(16, 64, 128, 4, stages) if rows <= MANY_ROWS else Tiling(128, 128, 64, 8, 3)
    tiles = pairs = rows * active
    if routes.counts is not None:
        tiles = min(rows * min(active, experts) // tiling.pairs + experts, pairs)
    launch(
        _grouped_product,
        (triton.cdiv(matrices.outputs, tiling.outputs), tiles),
        *(x, matrices.values, out, routes.experts, routes.counts, routes.members, rows),
        FIRST=first,
        EXPERTS=experts,
        PADDED=triton.next_power_of_2(experts),
        SHARING=active if gated else 1,
        GATED=gated,
        N=out.shape[1],
        K=matrices.inputs,
        BM=tiling.pairs,
        BN=tiling.outputs,
        BK=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["rows"])
def _grouped_product(
    x, w, out, experts, counts, members, rows,
    FIRST: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr,
    SHARING: tl.constexpr, GATED: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    tile, m, k = tl.program_id(1), tl.arange(0, BM), tl.arange(0, BK)
    if counts is None:
        expert, pair, real = tl.load(experts + tile) - FIRST, tile + m * 0, m == 0
        if (expert < 0) | (expert >= EXPERTS):
            return
    else:
        e = tl.arange(0, PADDED)
        tiles = tl.cdiv(tl.load(counts + FIRST + e, e < EXPERTS, other=0), BM)
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32))
        if expert >= EXPERTS:
            return
        nth = (tile - tl.sum(tl.where(before, tiles, 0))) * BM + m
        real = nth < tl.load(counts + FIRST + expert)
        pair = tl.load(members + (FIRST + expert) * rows + nth, real, other=0)

    n = tl.program_id(0) * BN + tl.arange(0, BN)
    if GATED:
        # Gate and up rows alternate, so that one product leaves both in the same thread.
        row = expert * 2 * N + n % 2 * N + tl.minimum(n // 2, N - 1)
    else:
        row = expert * N + tl.minimum(n, N - 1)
    xs = x + (pair // SHARING).to(tl.int64)[:, None] * K + k[None, :]
    ws = w + row.to(tl.int64)[None, :] * K + k[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for at in range(0, K, BK):
        inside = tl.full((BK,), 1, tl.int1) if K % BK == 0 else at + k < K
        inputs = tl.load(xs, real[:, None] & inside[None, :], other=0.0)
        total = tl.dot(inputs, tl.load(ws, inside[:, None], other=0.0), total)
        xs += BK
        ws += BK
    release(OVERLAP)

    outs = out + pair.to(tl.int64)[:, None] * N
    if GATED:
        gate, up = total.reshape(BM, BN // 2, 2).split()
        half = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
        tl.store(outs + half, silu(gate) * up, real[:, None] & (half < N))
    else:
        tl.store(outs + n[None, :], total, real[:, None] & (n < N)[None, :])


@triton.jit
def _add_parts(
    parts, shares, residual, scale, norm, weighted, squares, squares_stride,
    ACTIVE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILES + tl.arange(0, TILES)
    at = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    total = tl.load(residual + row * WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
    if squares is not None:
        gains = tl.load(norm + at, at < WIDTH)
    for place in tl.static_range(ACTIVE):
        pair = row * ACTIVE + place
        share = tl.load(shares + pair) * scale
        total += share * tl.load(parts + pair * WIDTH + at, at < WIDTH, other=0.0)
    tl.store(residual + row * WIDTH + at, total, at < WIDTH)
    if squares is not None:
        tl.store(weighted + row * WIDTH + at, total * gains, at < WIDTH)
        sums = tl.sum(total * total, 1)
        tl.store(squares + tile * squares_stride + row, sums, tile * TILE < WIDTH)
