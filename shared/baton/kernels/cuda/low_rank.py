"""The second halves of several low-rank projections in one kernel, since each is so little work."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.lora import Shrunk, expand, shrink
from baton.kernels.cuda.norm import Rows
from baton.kernels.cuda.tiling import FEW_ROWS
from baton.kernels.lora import Lora


def linear_each(x: Tensor, matrices: Tensor, loras: Sequence[Lora | None]) -> Tensor:
    rows, (count, outputs, depth) = len(x), matrices.shape
    out = x.new_empty((count, rows, outputs))
    height, width = (16, 64) if rows <= FEW_ROWS else (128, 128)
    launch(
        _linear_each,
        (triton.cdiv(outputs, width), triton.cdiv(rows, height), count),
        *(x, matrices, out, rows, x.stride(0)),
        N=outputs,
        K=depth,
        BM=height,
        BN=width,
        num_warps=8,
    )
    for index, lora in enumerate(loras):
        if lora:
            shrunk = Shrunk(lora)
            shrink(Rows(x[:, index * depth :][:, :depth].contiguous()), shrunk)
            expand(shrunk, out[index])
    return out


@triton.jit(do_not_specialize=["M"])
def _linear_each(
    x, matrices, out, M, x_stride,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    index, k = tl.program_id(2), tl.arange(0, K)
    m = (tl.program_id(1) * BM + tl.arange(0, BM)[:, None]).to(tl.int64)
    n = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    weights = tl.load(matrices + (index * N + n) * K + k[:, None], n < N, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    rows = tl.load(x + m * x_stride + index * K + k[None, :], m < M, other=0.0)
    tl.store(out + (index * M + m) * N + n, tl.dot(rows, weights), (m < M) & (n < N))
