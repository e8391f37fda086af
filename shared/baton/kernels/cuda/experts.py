"""A mixture of experts as two grouped products, then a weighted sum for each row.

Which expert a tile belongs to is data on the device, so one graph serves any routing. Every pair
has a row of its own in both products, so neither its neighbours nor their order can change it.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import tiling as tilings
from baton.kernels.cuda import vector
from baton.kernels.cuda.launch import launch, prefetch, release, wait
from baton.kernels.cuda.norm import Rows, begin_norm, quantize
from baton.kernels.cuda.route import Routes, route
from baton.kernels.cuda.tiles import (
    activated,
    format_of,
    multiply,
    operands,
    takes_fp8_rows,
    weight_rows,
)
from baton.kernels.interface import Normed
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import Activation, ExpertsSpec

FP8_ROWS = 256  # above this, FP8 weights meet rows that are rounded to FP8 too
SUM_TILE = 64
SUM_BLOCK = 512


def add_experts(out: Normed, x: Normed, spec: ExpertsSpec, scale: float) -> None:
    normed, routes = route(x, spec)
    _mix(normed, routes, spec, out.values, out, scale)


def mix_experts(x: Normed, inputs: Tensor, spec: ExpertsSpec) -> Tensor:
    inputs = inputs.contiguous()
    _mix(inputs, route(x, spec)[1], spec, out := inputs.new_empty(inputs.shape))
    return out


def _mix(
    inputs: Tensor,
    routes: Routes,
    spec: ExpertsSpec,
    out: Tensor,
    add_to: Normed | None = None,
    scale: float = 1.0,
) -> None:
    """With `add_to`, whose values are `out`, the sums are added to those, and its norm is begun."""
    (rows, width), pairs = inputs.shape, routes.shares.numel()
    if vector.suits_experts(rows, spec):
        vector.mix(inputs, routes, spec, out, scale if add_to else None)
        return
    parts = inputs.new_empty((pairs, width))
    for first, up, down in spec.stacks:
        inner = inputs.new_empty((pairs, down.inputs))
        _product(inputs, up, first, routes, inner, spec, spec.activation)
        _product(inner, down, first, routes, parts, spec)
    norm, weighted, squares = begin_norm(add_to, SUM_TILE)
    launch(
        _add_parts,
        (rows, triton.cdiv(width, SUM_BLOCK)),
        *(parts, routes.shares, out, scale, norm, weighted, squares),
        0 if squares is None else squares.stride(0),
        ADD=add_to is not None,
        ACTIVE=spec.active,
        WIDTH=width,
        TILE=SUM_TILE,
        TILES=SUM_BLOCK // SUM_TILE,
        num_warps=2,
    )


def _product(
    values: Tensor,
    stack: Matrix,
    first: int,
    routes: Routes,
    out: Tensor,
    spec: ExpertsSpec,
    activation: Activation | None = None,
) -> None:
    """Write the row of each pair whose expert is in the stack, which begins with number `first`.

    `values` has a row for each pair too, or, in the product that is activated, for each token.
    """
    (rows, active), experts, form = routes.shares.shape, len(stack.values), format_of(stack)
    x = quantize(values) if rows > FP8_ROWS and takes_fp8_rows(stack) else Rows(values)
    depth, in_fp8 = x.values.shape[1], x.scales is not None
    gated = activation == "swiglu"
    problem = tilings.Problem(rows, stack.outputs, depth, stack.bits, gated, not activation, in_fp8)
    tiling = tilings.experts_tiling(problem, rows * min(active / experts, 1))
    tiles = pairs = rows * active
    if routes.counts is not None:
        tiles = min(rows * min(active, experts * spec.repeats) // tiling.rows + experts, pairs)
    launch(
        _grouped_product,
        (triton.cdiv(stack.outputs, tiling.outputs), tiles),
        *(x.values, x.scales, *operands(stack, x.values.dtype), out),
        0 if stack.scales is None else stack.scales.stride(0),
        *(routes.experts, routes.counts, routes.members, rows * spec.repeats),
        *(tiling.prefetch, int(tiling.early)),
        **form,
        FIRST=first,
        EXPERTS=experts,
        PADDED=triton.next_power_of_2(experts),
        SHARING=active if activation else 1,
        ACTIVATION=activation,
        LIMIT=spec.limit,
        N=out.shape[1],
        K=depth,
        BM=tiling.rows,
        BN=tiling.outputs,
        BK=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["room", "ahead", "early"])
def _grouped_product(
    x, x_scales, w, scales, w_stride, scale_stride, out, expert_scales,
    experts, counts, members, room, ahead, early,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    FIRST: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr,
    SHARING: tl.constexpr, ACTIVATION: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    LIMIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GATED: tl.constexpr = ACTIVATION == "swiglu"
    ROWS: tl.constexpr = 2 * N if GATED else N
    ROW_BYTES: tl.constexpr = K * (BITS if BITS else 16) // 8
    tile, m, row = tl.program_id(1), tl.arange(0, BM), weight_rows(tl.program_id(0), N, GATED, BN)
    if ACTIVATION is not None:
        wait(OVERLAP)  # the second product's routes are older than the kernel before it
    if counts is None:
        expert, pair, real = tl.load(experts + tile) - FIRST, tile + m * 0, m == 0
    else:
        e = tl.arange(0, PADDED)
        tiles = tl.cdiv(tl.load(counts + FIRST + e, e < EXPERTS, other=0), BM)
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32))
    if (expert < 0) | (expert >= EXPERTS):
        wait(OVERLAP)
        return
    if counts is not None:
        nth = (tile - tl.sum(tl.where(before, tiles, 0))) * BM + m
        real = nth < tl.load(counts + FIRST + expert)
        pair = tl.load(members + (FIRST + expert) * room + nth, real, other=0)

    WIDTH: tl.constexpr = BN // 2 if GATED else BN
    w += expert.to(tl.int64) * ROWS * w_stride
    if BITS:
        scales += expert * expert_scales
    if OVERLAP:
        prefetch(w + row * w_stride, tl.minimum(ahead, ROW_BYTES))
    wait(OVERLAP)
    if early:
        release(OVERLAP)
    total = multiply(
        x + (pair // SHARING).to(tl.int64) * K, real, w, scales, w_stride, scale_stride, row,
        0, K, K, BITS, BLOCK_ROWS, BLOCK_COLUMNS, K % BK == 0, BK,
    )  # fmt: skip
    release(OVERLAP)

    if x_scales is not None:
        total *= tl.load(x_scales + pair // SHARING)[None, :]
    n = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[:, None]
    outs = out + pair.to(tl.int64)[None, :] * N + n
    tl.store(outs, activated(total, ACTIVATION, LIMIT), real[None, :] & (n < N))


@triton.jit
def _add_parts(
    parts, shares, out, scale, norm, weighted, squares, squares_stride,
    ACTIVE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr,
    ADD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILES + tl.arange(0, TILES)
    at = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    if squares is not None:
        gains = tl.load(norm + at, at < WIDTH)
    wait(OVERLAP)
    release(OVERLAP)
    total = tl.load(out + row * WIDTH + at, (at < WIDTH) & ADD, other=0.0).to(tl.float32)
    for place in tl.static_range(ACTIVE):
        pair = row * ACTIVE + place
        share = tl.load(shares + pair) * scale
        total += share * tl.load(parts + pair * WIDTH + at, at < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + at, total, at < WIDTH)
    if squares is not None:
        tl.store(weighted + row * WIDTH + at, total * gains, at < WIDTH)
        sums = tl.sum(total * total, 1)
        tl.store(squares + tile * squares_stride + row, sums, tile * TILE < WIDTH)
