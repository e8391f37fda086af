"""Many rows by FP8 weights with a scale for each block of 128 by 128, in cuBLAS on Hopper."""

import torch
from torch import Tensor

from baton.kernels.cuda.launch import chip
from baton.kernels.cuda.norm import ROW_MULTIPLE, Rows
from baton.kernels.matrix import Matrix


def suits(matrix: Matrix) -> bool:
    """Unless a row's blocks are a multiple of four, torch may be wrong without a word."""
    whole = matrix.block == (128, 128) and matrix.inputs % (4 * 128) == 0
    return whole and chip().hopper and not chip().blackwell


def blockwise_product(x: Rows, matrix: Matrix, out: Tensor) -> None:
    """All of `x` and `out` are from `new_rows`."""
    assert x.scales is not None and matrix.scales is not None
    rows = len(out) + -len(out) % ROW_MULTIPLE
    values, scales, out = (
        each.as_strided((rows, *each.shape[1:]), each.stride())
        for each in (x.values, x.scales, out)
    )
    torch._scaled_mm(
        *(values, matrix.values.T),
        scales.expand(len(matrix.scales), rows).contiguous().T,
        matrix.scales.T.contiguous().T,
        out_dtype=out.dtype,
        out=out,
    )
