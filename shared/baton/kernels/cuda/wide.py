"""The product of many rows on Hopper, where cuBLAS would need another pass over the result.

That is for an activation, and for FP8 with a scale to each row.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.cuda.launch import chip, launch, relu2, silu, wait
from baton.kernels.cuda.norm import Rows
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import Activation

TILE = tl.constexpr(128)  # rows. It has two halves of as many columns
BAND = tl.constexpr(16)  # tiles of rows that go through the weights together, for the L2 cache


def suits(rows: int, outputs: int, occupancy: float) -> bool:
    """Whether that share of the processors' time is useful, with the last wave partly idle."""
    waves = triton.cdiv(_tiles(rows, outputs), chip().processors)
    useful = rows * outputs / (waves * chip().processors * 2 * TILE.value**2)
    return chip().hopper and outputs % (2 * TILE.value) == 0 and useful >= occupancy


def wide_product(
    x: Rows,
    matrix: Matrix,
    out: Tensor,
    *,
    activation: Activation | None = None,
    scale: float | None = None,
) -> None:
    """out = x W^T, perhaps activated. With `scale`, it is scaled and added to `out`."""
    (rows, depth), tile, weight = x.values.shape, TILE.value, matrix.values
    step = 128 // x.values.itemsize
    launch(
        _wide_product,
        (min(chip().processors, _tiles(rows, matrix.outputs)),),
        TensorDescriptor.from_tensor(x.values, [tile, step]),
        TensorDescriptor.from_tensor(weight.view(2, -1, depth), [2, tile, step]),
        TensorDescriptor.from_tensor(out, [tile, tile]),
        *(x.scales, matrix.scales, rows, scale),
        HALF=matrix.outputs // 2,
        K=depth,
        STEP=step,
        BLOCK_ROWS=matrix.block[0],
        ACTIVATION=activation,
        num_warps=8,
        num_stages=3 if chip().blackwell else 4,  # there, its results take shared memory too
    )


def _tiles(rows: int, outputs: int) -> int:
    return int(triton.cdiv(rows, TILE.value) * triton.cdiv(outputs, 2 * TILE.value))


@triton.jit
def _write(out, m, n, result, scale):
    if scale is None:
        out.store([m, n], result.to(out.dtype))
    else:
        out.atomic_add([m, n], (result * scale).to(out.dtype))  # the copy engine adds


@triton.jit(do_not_specialize=["M"])
def _wide_product(
    x, w, out, x_scales, scales, M, scale,
    HALF: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    down = tl.cdiv(M, TILE)
    across: tl.constexpr = HALF // TILE
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile = tl.cast(index, tl.int32)  # a plain int in the interpreter
        top, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - top, BAND)
        m, n = (top + within % height) * TILE, within // height * TILE
        both = tl.zeros((TILE, 2 * TILE), tl.float32)
        for k in range(0, K, STEP):
            both = tl.dot(x.load([m, k]), w.load([0, n, k]).reshape(2 * TILE, STEP).T, both)
        if x_scales is not None:
            row, column = m + tl.arange(0, TILE), tl.arange(0, 2 * TILE)
            both *= tl.load(x_scales + row, row < M, other=0.0)[:, None]
            column = n + column % TILE + column // TILE * HALF
            both *= tl.load(scales + column // BLOCK_ROWS)[None, :]
        if ACTIVATION == "relu2":
            both = relu2(both)
        first, second = both.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        if ACTIVATION == "swiglu":
            _write(out, m, n, silu(first) * second, scale)
        else:
            _write(out, m, n, first, scale)
            _write(out, m, HALF + n, second, scale)
