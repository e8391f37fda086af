"""Attention for one long chunk, by FlashInfer's FlashAttention-3.

That kernel is a fifth faster than `attend_chunks` on adjacent keys and slower on pages, so the
pages are gathered first, which costs next to nothing beside a long chunk's attention.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda import nvcc
from baton.kernels.cuda.launch import launch, wait


def attend_long(
    q: Tensor,
    gate: Tensor | None,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    out: Tensor,
    gain: float,
) -> bool:
    """Fill in the rows of `batch.long_chunk`, or return False if that is left to the caller."""
    wanted = batch.long_chunk and _suits(q, q.shape[2])
    attend = nvcc.built(_build, q.device, q.dtype, q.shape[2]) if wanted else None
    if attend is None or batch.long_chunk is None:
        return False
    _, start, length, position, first_page = batch.long_chunk
    context, rows = position + length, slice(start, start + length)
    pages = batch.pages[first_page : first_page + triton.cdiv(context, keys.shape[1])]
    k, v = (pool.index_select(0, pages).flatten(0, 1)[:context] for pool in (keys, values))
    found = attend(q[rows], k.to(q.dtype), v.to(q.dtype)).flatten(1)
    if gain != 1:
        found *= gain
    if gate is None:
        out[rows] = found
    else:
        width = found.shape[1]
        arguments = found, gate[rows], out[rows], gate.stride(0)
        launch(_gate, (length,), *arguments, WIDTH=width, BLOCK=triton.next_power_of_2(width))
    return True


def start_compiling(x: Tensor, dim: int) -> None:
    if _suits(x, dim):
        nvcc.start(_build, x.device, x.dtype, dim)


def _suits(x: Tensor, dim: int) -> bool:
    return dim >= 128 and nvcc.suits(x)


def _build(device: torch.device, dtype: torch.dtype, dim: int) -> Callable[..., Tensor]:
    from flashinfer import single_prefill_with_kv_cache

    attend = partial(single_prefill_with_kv_cache, causal=True, backend="fa3")
    with torch.cuda.device(device):
        attend(*torch.zeros((3, 128, 1, dim), dtype=dtype, device=device))
    return attend


@triton.jit
def _gate(
    found, gate, out, gate_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    wait(OVERLAP)
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    opening = tl.sigmoid(tl.load(gate + row * gate_stride + at, at < WIDTH).to(tl.float32))
    values = tl.load(found + row * WIDTH + at, at < WIDTH)
    tl.store(out + row * WIDTH + at, values * opening, at < WIDTH)
