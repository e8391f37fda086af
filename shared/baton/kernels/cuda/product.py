"""Baton's own matrix product, for few rows and for quantized weights.

With few rows, all that counts is how fast the weights are read, and how few kernels there are.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import tiling as tilings
from baton.kernels.cuda.launch import launch, prefetch, release, wait
from baton.kernels.cuda.lora import Shrunk, shrink_tile
from baton.kernels.cuda.norm import Rows, begin_norm
from baton.kernels.cuda.tiles import activated, format_of, multiply, operands, weight_rows
from baton.kernels.interface import Normed
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import Activation

BAND = tl.constexpr(16)  # tiles of rows that go through the weights together, for the L2 cache
MAX_SPLITS = tl.constexpr(tilings.MAX_SPLITS)


def product(
    x: Rows,
    matrix: Matrix,
    out: Tensor,
    *,
    tail: Tensor | None = None,
    activation: Activation | None = None,
    add_to: Normed | None = None,
    scale: float = 1.0,
    shrunk: Shrunk | None = None,
) -> None:
    """out = x W^T, perhaps activated. A plain matrix, `tail`, may give its last columns.

    With `add_to`, whose values are `out`, the product is scaled and added, and its norm is begun.
    With `shrunk`, further programs fill that, and the norm is left to `expand`.
    """
    (rows, depth), form, gated = x.values.shape, format_of(matrix), activation == "swiglu"
    tiling = tilings.product_tiling(
        tilings.Problem(
            *(rows, matrix.outputs, depth, matrix.bits, gated, add_to is not None),
            x.scales is not None,
        )
    )
    tails = 0 if tail is None else len(tail)
    across = triton.cdiv(matrix.outputs, tiling.outputs) + triton.cdiv(tails, tiling.outputs)
    down = triton.cdiv(rows, tiling.rows)
    bands = triton.cdiv(down, BAND.value)
    launch(
        _product,
        (
            triton.cdiv(down, bands),
            across + (shrunk.programs if shrunk else 0),
            tiling.splits * bands,
        ),
        *(x.values, x.scales, x.squares, *operands(matrix, x.values.dtype)),
        *(tail, None if tail is None else x.unrounded().values, out),
        *(*begin_norm(None if shrunk else add_to, tiling.outputs), *_workspace(out.device)),
        *((*shrunk.arguments(tiling.splits), across) if shrunk else [None] * 10),
        *(rows, matrix.outputs // (1 + gated), depth, tails, matrix.inputs),
        *(out.stride(0), x.eps, scale),
        0 if x.squares is None else len(x.squares),
        triton.cdiv(triton.cdiv(depth, tiling.depth), tiling.splits) * tiling.depth,
        *(tiling.prefetch, int(tiling.early or shrunk is not None)),
        **form,
        **(shrunk.constants if shrunk else {"MODULES": 0, "BLOCKS": 0}),
        PARTS=0 if x.squares is None else triton.next_power_of_2(len(x.squares)),
        PART_ROWS=tilings.tile_rows(min(rows, tilings.FEW_ROWS)),
        ACTIVATION=activation,
        ADD=add_to is not None,
        SPLIT=tiling.splits > 1,
        EVEN=depth % tiling.depth == 0,
        BM=tiling.rows,
        BN=tiling.outputs,
        BK=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@cache
def _workspace(device: torch.device) -> tuple[Tensor, Tensor]:
    tickets = torch.zeros(tilings.PARTIALS // 512, dtype=torch.int32, device=device)
    return torch.empty(tilings.PARTIALS, device=device), tickets


@triton.jit(do_not_specialize=["M", "ahead", "early"])
def _product(
    x, x_scales, squares, w, scales, w_stride, scale_stride, tail, tail_x, out,
    norm, weighted, new_squares, partials, tickets,
    lora_a, lora_b, blocks, place, shrunk, shrunk_parts, shrunk_tickets, place_stride, outputs,
    across,
    M, N, K, tails, tail_depth, out_stride, eps, factor, parts, span, ahead, early,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    PARTS: tl.constexpr, PART_ROWS: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    SPLIT: tl.constexpr, EVEN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    MODULES: tl.constexpr, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GATED: tl.constexpr = ACTIVATION == "swiglu"
    WIDTH: tl.constexpr = BN // 2 if GATED else BN
    tile, split, top = tl.program_id(1), 0, tl.program_id(0)
    if SPLIT:
        split = tl.program_id(2)
    else:
        top += tl.program_id(2) * tl.num_programs(0)
    if shrunk is not None:  # noqa: SIM102
        if tile >= across:
            shrink_tile(
                lora_a, lora_b, blocks, place, shrunk, shrunk_parts, shrunk_tickets,
                place_stride, outputs, x, squares, M, K, eps, parts,
                tile - across, top, split, span,
                MODULES, BLOCKS, PARTS, PART_ROWS, EVEN, BM, min(BK, 128), OVERLAP,
            )  # fmt: skip
            return
    m, n = top * BM + tl.arange(0, BM), tile * WIDTH + tl.arange(0, WIDTH)
    first = split * span
    last = tl.minimum(first + span, K)
    SIZE: tl.constexpr = BITS if BITS else 16
    if tail is None:
        in_tail: tl.constexpr = False
    else:
        in_tail = tile * BN >= N
        tail_n = n - tl.cdiv(N, BN) * BN
        tail_row, tail_last = tl.minimum(tail_n, tails - 1), tl.minimum(last, tail_depth)
    if OVERLAP:
        # The weights do not depend on the kernel before, so memory need not idle while it ends.
        if in_tail:
            # All of it, since it has more bytes than the other tiles and would end last.
            prefetch(tail + tail_row * tail_depth + first, (tail_last - first) * 2)
        else:
            ws = w + weight_rows(tile, N, GATED, BN).to(tl.int64) * w_stride
            at = first * SIZE // w.dtype.element_ty.primitive_bitwidth
            prefetch(ws + at, tl.minimum(ahead, (last - first) * SIZE // 8))
    if norm is not None:
        gains = tl.load(norm + n, n < N, other=0.0)
    wait(OVERLAP)
    if early:
        release(OVERLAP)

    if squares is not None:
        part = tl.arange(0, PARTS)[:, None]
        begun = (part < parts) & (m < M)[None, :]
        known = tl.load(squares + part * PART_ROWS + m[None, :], begun, other=0.0)
    wanted = n < N
    if in_tail:
        STEP: tl.constexpr = max((BK & -BK) * SIZE // 16, 64)
        total = multiply(
            tail_x + m * tail_depth, m < M, tail, None, tail_depth, 0, tail_row,
            first, tail_last, tail_last, 0, 1, 0, False, STEP,
        )  # fmt: skip
        n, wanted = tail_n + N, tail_n < tails
    else:
        total = multiply(
            x + m.to(tl.int64) * K, m < M, w, scales, w_stride, scale_stride,
            weight_rows(tile, N, GATED, BN), first, last, K,
            BITS, BLOCK_ROWS, BLOCK_COLUMNS, EVEN, BK,
        )  # fmt: skip
        if x_scales is not None:
            total *= tl.load(x_scales + m, m < M, other=0.0)[None, :]
    release(OVERLAP)

    if squares is not None:
        total *= tl.rsqrt(tl.sum(known, 0) / K + eps)[None, :]
    valid, finishes = wanted[:, None] & (m < M)[None, :], True
    outs = out + m.to(tl.int64)[None, :] * out_stride + n[:, None]
    if SPLIT:
        # The last program to arrive adds up the parts, in a fixed order, so results repeat.
        splits, ticket = tl.num_programs(2), tile * tl.num_programs(0) + top
        own = tl.arange(0, BM)[None, :] * BN + tl.arange(0, BN)[:, None]
        sums = partials + ticket * splits * BM * BN + own
        tl.store(sums + split * BM * BN, total, (m < M)[None, :])
        tl.debug_barrier()
        finishes = tl.atomic_add(tickets + ticket, 1, sem="acq_rel") == splits - 1
    if finishes:
        if ADD:
            before = tl.load(outs, valid, other=0.0).to(tl.float32)
        if SPLIT:
            tl.store(tickets + ticket, 0)
            total = tl.zeros((BN, BM), tl.float32)
            for other in tl.static_range(MAX_SPLITS):
                real = (m < M)[None, :] & (other < splits)
                total += tl.load(sums + other * BM * BN, real, other=0.0, cache_modifier=".cg")
        result = activated(total, ACTIVATION)
        if ADD:
            result = result * factor + before
        if norm is not None:
            tl.store(weighted + m[None, :] * N + n[:, None], result * gains[:, None], valid)
            sums_of_squares = tl.sum(tl.where(valid, result * result, 0.0), 0)
            tl.store(new_squares + tile * PART_ROWS + m, sums_of_squares, m < M)
        tl.store(outs, result, valid)
