"""Makes rows ready for a product: normalised, and for the FP8 tensor cores also quantized."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.tiling import FEW_ROWS, tile_rows
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import FP8, FP8_MAX, PACKED_RUN

_FP8_MAX = tl.constexpr(FP8_MAX)
ROW_MULTIPLE = 4  # cuBLAS's block scaling takes no other


class Rows(NamedTuple):
    """A product's input, and what its result has yet to be scaled by."""

    values: Tensor
    squares: Tensor | None = None  # as in `Normed`
    eps: float = 0.0
    scales: Tensor | None = None  # [rows], where the values are FP8 and packed as weights are
    plain: Tensor | None = None  # the same rows before they were rounded to FP8

    def unrounded(self) -> "Rows":
        return self if self.plain is None else Rows(self.plain)


def new_rows(like: Tensor, *width: int, dtype: torch.dtype | None = None) -> Tensor:
    """As many rows as `like` has, with room behind them for a whole ROW_MULTIPLE."""
    rows = len(like)
    return like.new_empty((rows + -rows % ROW_MULTIPLE, *width), dtype=dtype)[:rows]


def begin_norm(x: Normed | None, tile: int) -> tuple[Tensor | None, ...]:
    """The norm's weight, and where a kernel that writes `x` leaves `weighted` and `squares`."""
    if x is None or len(x.values) > FEW_ROWS:
        return None, None, None
    rows, width = x.values.shape
    x.weighted = torch.empty_like(x.values)
    x.squares = x.values.new_empty((triton.cdiv(width, tile), tile_rows(rows)), dtype=torch.float32)
    return x.norm.weight, x.weighted, x.squares


def finish_norm(x: Normed) -> Rows:
    return Rows(normalize(x)) if x.weighted is None else Rows(x.weighted, x.squares, x.norm.eps)


def normalize(x: Normed, rows: Tensor | None = None) -> Tensor:
    width = x.values.shape[1]
    out = x.values.new_empty((len(x.values if rows is None else rows), width))
    arguments = x.values, rows, x.norm.weight, out, x.norm.eps, x.values.stride(0)
    launch(_normalize, (len(out),), *arguments, WIDTH=width, BLOCK=triton.next_power_of_2(width))
    return out


def quantize(x: Tensor, norm: Norm | None = None, keep_plain: bool = False) -> Rows:
    """Each row with a scale of its own, after the norm."""
    rows, width = x.shape
    padded = width + -width % PACKED_RUN
    out, scales = new_rows(x, padded, dtype=FP8), new_rows(x, dtype=torch.float32)
    plain = x.new_empty(x.shape) if keep_plain else None
    runs = triton.next_power_of_2(padded // PACKED_RUN)
    launch(
        _quantize,
        (rows,),
        *(x, norm and norm.weight, out, scales, plain, norm.eps if norm else 0.0),
        STRIDE=x.stride(0),
        WIDTH=width,
        PADDED=padded,
        RUNS=runs,
        num_warps=min(max(runs // 8, 1), 16),
    )
    return Rows(out, scales=scales, plain=plain)


@triton.jit
def _normalize(
    x, rows, weight, out, eps, stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    weights = tl.load(weight + at, at < WIDTH, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    taken = row if rows is None else tl.load(rows + row)
    values = tl.load(x + taken * stride + at, at < WIDTH, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + at, values * weights, at < WIDTH)


@triton.jit
def _read(x, at, WIDTH: tl.constexpr):
    return tl.load(x + at, at < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _quantize(
    x, weight, out, scales, plain, eps,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, RUNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row, run = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS)[:, None] * 128
    at = run + tl.arange(0, 64)[None, :]
    wait(OVERLAP)
    release(OVERLAP)
    own = x + row * STRIDE
    low, high, gain = _read(own, at, WIDTH), _read(own, at + 64, WIDTH), 1.0
    if weight is not None:
        gain = tl.rsqrt(tl.sum(low * low + high * high) / WIDTH + eps)
        low *= _read(weight, at, WIDTH)
        high *= _read(weight, at + 64, WIDTH)
    if plain is not None:
        tl.store(plain + row * WIDTH + at, low * gain, at < WIDTH)
        tl.store(plain + row * WIDTH + at + 64, high * gain, at + 64 < WIDTH)
    scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), 1e-30) / _FP8_MAX
    packed = run + tl.arange(0, 128)[None, :]
    tl.store(out + row * PADDED + packed, tl.interleave(low, high) * (1 / scale), packed < PADDED)
    tl.store(scales + row, scale * gain)
