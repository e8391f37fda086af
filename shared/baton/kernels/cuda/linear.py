"""Embedding and matrix products, with the norms and activations around them."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda import skinny, wide_swiglu
from baton.kernels.cuda.launch import launch, release, silu, wait
from baton.kernels.interface import Residual


def embed(table: Tensor, newest: Tensor, batch: Batch, out: Tensor) -> None:
    tokens, width = out.shape
    arguments = table, newest, batch.token, batch.carried_from, out
    launch(_embed, (tokens,), *arguments, WIDTH=width, BLOCK=triton.next_power_of_2(width))


def norm_linear(residual: Residual, weight: Tensor, eps: float) -> Tensor:
    if len(residual.values) <= skinny.MAX_ROWS:
        return _skinny_after_norm(residual, weight, eps, gated=False)
    return F.linear(normalize(residual.values, eps), weight)


def norm_swiglu(residual: Residual, weight: Tensor, eps: float) -> Tensor:
    rows, width, block = len(residual.values), len(weight) // 2, 1024
    if rows <= skinny.MAX_ROWS:
        return _skinny_after_norm(residual, weight, eps, gated=True)
    normed, out = normalize(residual.values, eps), weight.new_empty((rows, width))
    if wide_swiglu.suits(rows, width):
        wide_swiglu.wide_swiglu(normed, weight, out)
    else:
        both = F.linear(normed, weight)
        launch(_swiglu, (rows * triton.cdiv(width, block),), both, out, WIDTH=width, BLOCK=block)
    return out


def add_linear(residual: Residual, x: Tensor, weight: Tensor) -> None:
    if len(x) <= skinny.MAX_ROWS:
        residual.squares = skinny.product(x, weight, residual.values, add=True)
    else:
        residual.values.addmm_(x, weight.T)


def logits(x: Tensor, rows: Tensor, norm: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    normed = normalize(x, eps, rows, norm)
    if len(rows) <= skinny.MAX_ROWS:
        skinny.product(normed, weight, out)
    else:
        torch.mm(normed, weight.T, out_dtype=torch.float32, out=out)


def normalize(
    x: Tensor, eps: float, rows: Tensor | None = None, weight: Tensor | None = None
) -> Tensor:
    width = x.shape[1]
    out = x.new_empty((len(x if rows is None else rows), width))
    block = triton.next_power_of_2(width)
    launch(_normalize, (len(out),), x, rows, weight, out, eps, WIDTH=width, BLOCK=block)
    return out


def _skinny_after_norm(residual: Residual, weight: Tensor, eps: float, gated: bool) -> Tensor:
    x, squares = residual.values, residual.squares
    out = x.new_empty((len(x), len(weight) // (1 + gated)))
    x = normalize(x, eps) if squares is None else x
    skinny.product(x, weight, out, squares=squares, eps=eps, gated=gated)
    return out


@triton.jit
def _embed(
    table, newest, token, carried_from, out,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    seat = tl.load(carried_from + row)
    chosen = tl.where(seat > 0, tl.load(newest + seat), tl.load(token + row)).to(tl.int64)
    tl.store(out + row * WIDTH + at, tl.load(table + chosen * WIDTH + at, at < WIDTH), at < WIDTH)


@triton.jit
def _normalize(
    x, rows, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    wait(OVERLAP)
    release(OVERLAP)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    source = row if rows is None else tl.load(rows + row)
    values = tl.load(x + source * WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    if weight is not None:
        values *= tl.load(weight + at, at < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + at, values, at < WIDTH)


@triton.jit
def _swiglu(both, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    wait(OVERLAP)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    at = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + row * 2 * WIDTH + at, at < WIDTH).to(tl.float32)
    up = tl.load(both + row * 2 * WIDTH + WIDTH + at, at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, silu(gate) * up, at < WIDTH)
