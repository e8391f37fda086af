"""A block-diagonal product: each group of a matrix's rows reads its own run of the inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import vector
from baton.kernels.cuda.launch import launch, prefetch, release, wait
from baton.kernels.cuda.linear import WIDENING_ROWS, ordered
from baton.kernels.cuda.norm import Rows
from baton.kernels.cuda.tiles import format_of, multiply, operands, weight_rows, widened
from baton.kernels.cuda.tiling import FEW_ROWS, Problem, product_tiling
from baton.kernels.matrix import Matrix


def linear_by_group(x: Tensor, matrix: Matrix) -> Tensor:
    rows, depth = len(x), matrix.inputs
    groups = x.shape[1] // depth
    x = ordered(Rows(x.view(-1, depth)), matrix).values.view(rows, groups, depth)
    out = x.new_empty((rows, groups, outputs := matrix.outputs // groups))
    if rows > (WIDENING_ROWS if matrix.bits else FEW_ROWS):
        weights = widened(matrix, x.dtype).view(groups, outputs, depth)
        torch.bmm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
        return out.flatten(1)
    if vector.suits(rows, matrix):
        vector.vector_product(x, None, matrix, out, groups=groups)
        return out.flatten(1)
    tiling = product_tiling(Problem(rows, matrix.outputs, depth, matrix.bits))
    launch(
        _linear_by_group,
        (triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs), groups),
        *(x, *operands(matrix, x.dtype), out, rows),
        **format_of(matrix),
        N=outputs,
        K=depth,
        AHEAD=min(tiling.prefetch, matrix.values.shape[1] * matrix.values.itemsize),
        BM=tiling.rows,
        BN=tiling.outputs,
        BK=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out.flatten(1)


@triton.jit(do_not_specialize=["M"])
def _linear_by_group(
    x, w, scales, w_stride, scale_stride, out, M,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, AHEAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tile, group = tl.program_id(1), tl.program_id(2)
    m, n = tl.program_id(0) * BM + tl.arange(0, BM), tile * BN + tl.arange(0, BN)
    row, own = group * N + weight_rows(tile, N, False, BN), m * tl.num_programs(2) + group
    if OVERLAP:
        prefetch(w + row.to(tl.int64) * w_stride, AHEAD)
    wait(OVERLAP)
    total = multiply(
        x + own * K, m < M, w, scales, w_stride, scale_stride, row, 0, K, K,
        BITS, BLOCK_ROWS, BLOCK_COLUMNS, K % BK == 0, BK,
    )  # fmt: skip
    release(OVERLAP)
    tl.store(out + own[None, :] * N + n[:, None], total, (n < N)[:, None] & (m < M)[None, :])
