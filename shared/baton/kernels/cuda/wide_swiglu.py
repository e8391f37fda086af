"""The gate and up projections of many rows with SwiGLU applied, so that only half is written."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.cuda.launch import chip, launch, silu, wait

TILE = tl.constexpr(128)  # rows, and columns of the result
DEPTH = tl.constexpr(64)
BAND = tl.constexpr(16)  # tiles of rows that go through the weights together, for the L2 cache
MIN_OCCUPANCY = 0.85  # with more processors idle in the last wave, cuBLAS's finer tiles win


def suits(rows: int, width: int) -> bool:
    waves = triton.cdiv(_tiles(rows, width), chip().processors)
    useful = rows * width / (waves * chip().processors * TILE.value**2)
    return chip().hopper and useful >= MIN_OCCUPANCY


def wide_swiglu(x: Tensor, weight: Tensor, out: Tensor) -> None:
    (rows, depth), width, tile = x.shape, out.shape[1], TILE.value
    launch(
        _wide_swiglu,
        (min(chip().processors, _tiles(rows, width)),),
        TensorDescriptor.from_tensor(x, [tile, DEPTH.value]),
        TensorDescriptor.from_tensor(weight.view(2, width, depth), [2, tile, DEPTH.value]),
        TensorDescriptor.from_tensor(out, [tile, tile]),
        rows,
        N=width,
        K=depth,
        num_warps=8,
        num_stages=4,
    )


def _tiles(rows: int, width: int) -> int:
    return int(triton.cdiv(rows, TILE.value) * triton.cdiv(width, TILE.value))


@triton.jit(do_not_specialize=["M"])
def _wide_swiglu(x, w, out, M, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr):
    wait(OVERLAP)
    down = tl.cdiv(M, TILE)
    across: tl.constexpr = (N + TILE - 1) // TILE
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        tile = tl.cast(index, tl.int32)  # a plain int in the interpreter
        top, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - top, BAND)
        m, n = (top + within % height) * TILE, within // height * TILE
        both = tl.zeros((TILE, 2 * TILE), tl.float32)
        for k in range(0, K, DEPTH):
            both = tl.dot(x.load([m, k]), w.load([0, n, k]).reshape(2 * TILE, DEPTH).T, both)
        gate, up = both.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        out.store([m, n], (silu(gate) * up).to(out.dtype))
