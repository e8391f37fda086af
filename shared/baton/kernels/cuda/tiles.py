"""The inner loop of Baton's products, for weights of any format.

The weights are the left operand, because only that one can come from registers, where they are
widened. So a tile of results is transposed: [outputs, rows].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.cuda.launch import chip, launch, release, relu2, swiglu, wait
from baton.kernels.cuda.widen import widen_fp8, widen_int4, widen_mxfp4
from baton.kernels.matrix import PACKED_RUN, Matrix

MIN_BLOCK_COLUMNS = 32
RUN = tl.constexpr(PACKED_RUN)


def operands(matrix: Matrix, rows: torch.dtype) -> tuple[Any, ...]:
    """A kernel's `w, scales, w_stride, scale_stride`, beside rows of that dtype."""
    values = matrix.values if matrix.values.dtype == rows else matrix.values.view(torch.int16)
    scale_stride = 0 if matrix.scales is None else matrix.scales.shape[-1]
    return values, matrix.scales, values.shape[-1], scale_stride


def format_of(matrix: Matrix) -> dict[str, int]:
    """A kernel's constants. BLOCK_COLUMNS is 0 where a row has one scale."""
    rows, columns = matrix.block
    if not matrix.bits or columns >= matrix.inputs:
        columns = 0
    if columns % MIN_BLOCK_COLUMNS:
        raise SetupError(
            f"A rank's weights have a scale for every {columns} columns, and the GPU kernels need "
            f"a multiple of {MIN_BLOCK_COLUMNS}: lower --tensor-parallel-size, or use --device cpu."
        )
    return {"BITS": matrix.bits, "BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns}


def takes_fp8_rows(matrix: Matrix) -> bool:
    """Packing mixes the columns of a run, so on the FP8 tensor cores a run must have one scale."""
    return matrix.bits == 8 and chip().fp8 and format_of(matrix)["BLOCK_COLUMNS"] % PACKED_RUN == 0


def widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """As plain numbers, for a library's product. The columns stay in the matrix's own order."""
    if not matrix.bits:
        return matrix.values
    out, rows = matrix.values.new_empty((matrix.outputs, matrix.inputs), dtype=dtype), 32
    grid = triton.cdiv(matrix.inputs, PACKED_RUN), triton.cdiv(matrix.outputs, rows)
    launch(_widen, grid, *operands(matrix, dtype), out, *out.shape, **format_of(matrix), BN=rows)
    return out


@triton.constexpr_function
def _gcd(a, b):
    """Where b is a power of two."""
    return b if a % b == 0 else a & -a


@triton.jit
def weight_rows(tile, N, GATED: tl.constexpr, BN: tl.constexpr):
    """A tile's rows. With a gate, its first half are the gate's and the rest the same of `up`."""
    n = tl.arange(0, BN)
    if GATED:
        return tl.minimum(tile * (BN // 2) + n % (BN // 2), N - 1) + n // (BN // 2) * N
    else:
        return tl.minimum(tile * BN + n, N - 1)


@triton.jit
def activated(total, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr = None):
    if ACTIVATION == "swiglu":
        gate, up = total.reshape(2, total.shape[0] // 2, total.shape[1]).permute(1, 2, 0).split()
        return swiglu(gate, up, LIMIT)
    elif ACTIVATION == "relu2":
        return relu2(total)
    else:
        return total


@triton.jit
def load_run(
    ws, scales, scale_stride, row, at, K,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """One packed run of the rows at `ws`, widened. FP8 with one scale to a row is left unscaled."""
    WORDS: tl.constexpr = RUN * BITS // 16
    where = ws[:, None] + at // RUN * WORDS + tl.arange(0, WORDS)[None, :]
    words = tl.load(where, eviction_policy="evict_first")
    if BITS == 8 and BLOCK_COLUMNS == 0:
        return widen_fp8(words, tl.full((1, 1, 1), 1.0, tl.float32), DTYPE)
    else:
        SHARING: tl.constexpr = _gcd(BLOCK_COLUMNS, RUN)  # columns that surely have one scale
        column = tl.minimum(at + tl.arange(0, RUN // SHARING)[None, :, None] * SHARING, K - 1)
        block = column // BLOCK_COLUMNS if BLOCK_COLUMNS else column * 0
        place = block * scale_stride + (row // BLOCK_ROWS)[:, None, None]
        scale = tl.load(scales + place)
        if BITS == 8:
            return widen_fp8(words, scale, DTYPE)
        elif scale.dtype == tl.int32:
            return widen_mxfp4(words, scale, DTYPE)
        else:
            return widen_int4(words, scale, DTYPE)


@triton.jit
def _block_scale(
    scales, scale_stride, row, at, K, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    block = tl.minimum(at, K - 1) // BLOCK_COLUMNS
    return tl.load(scales + block * scale_stride + row // BLOCK_ROWS)


@triton.jit
def multiply(
    xs, real, w, scales, w_stride, scale_stride, row, first, last, K,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    EVEN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The weights' rows `row` by the `real` ones of the rows at `xs`, over some of the columns.

    Rows in FP8 are packed as the weights are, and their own scales are left to the caller.
    """
    DTYPE: tl.constexpr = xs.dtype.element_ty
    AT_ONCE: tl.constexpr = RUN if BITS else BK
    ws = w + row.to(tl.int64) * w_stride
    total = tl.zeros((row.shape[0], xs.shape[0]), tl.float32)
    if BITS == 8 and BLOCK_COLUMNS == 0:
        row_scale = tl.load(scales + row // BLOCK_ROWS)
    elif DTYPE.primitive_bitwidth == 8:
        scale = _block_scale(scales, scale_stride, row, first, K, BLOCK_ROWS, BLOCK_COLUMNS)
    for start in range(first, last, BK):
        for part in tl.static_range(BK // AT_ONCE):
            at = tl.multiple_of(start, BK & -BK) + part * AT_ONCE
            k = at + tl.arange(0, AT_ONCE)
            inside = tl.full((AT_ONCE,), 1, tl.int1) if EVEN else k < K
            inputs = tl.load(xs[None, :] + k[:, None], real[None, :] & inside[:, None], other=0.0)
            if BITS and DTYPE.primitive_bitwidth > 8:
                weights = load_run(
                    ws, scales, scale_stride, row, at, K,
                    BITS, BLOCK_ROWS, BLOCK_COLUMNS, DTYPE,
                )  # fmt: skip
                total = tl.dot(weights, inputs, total)
            elif BITS and BLOCK_COLUMNS:
                own = scale  # the next is loaded a turn ahead
                scale = _block_scale(
                    scales, scale_stride, row, at + RUN, K, BLOCK_ROWS, BLOCK_COLUMNS
                )
                total += tl.dot(tl.load(ws[:, None] + k[None, :]), inputs) * own[:, None]
            else:
                where = ws[:, None] + k[None, :]
                weights = tl.load(where, inside[None, :], other=0.0, eviction_policy="evict_first")
                total = tl.dot(weights, inputs, total)
    if BITS == 8 and BLOCK_COLUMNS == 0:
        total *= row_scale[:, None]
    return total


@triton.jit
def _widen(
    w, scales, w_stride, scale_stride, out, N, K,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BN: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    at, row = tl.program_id(0) * RUN, weight_rows(tl.program_id(1), N, False, BN).to(tl.int64)
    weights = load_run(
        w + row * w_stride, scales, scale_stride, row, at, K,
        BITS, BLOCK_ROWS, BLOCK_COLUMNS, out.dtype.element_ty,
    )  # fmt: skip
    if BITS == 8 and BLOCK_COLUMNS == 0:
        weights = weights.to(tl.float32) * tl.load(scales + row // BLOCK_ROWS)[:, None]
    wait(OVERLAP)
    release(OVERLAP)
    k = at + tl.arange(0, RUN)[None, :]
    tl.store(out + row[:, None] * K + k, weights, k < K)
