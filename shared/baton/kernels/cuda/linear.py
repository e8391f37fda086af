"""Embedding and matrix products, with the norms and activations around them."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda import skinny, wide_swiglu
from baton.kernels.cuda.launch import launch, release, silu, wait
from baton.kernels.interface import Normed
from baton.kernels.matrix import Matrix

ROW_ALIGNMENT = 8  # elements, so that each row of a result starts at a multiple of 16 bytes


def embed(table: Tensor, scale: float, newest: Tensor, batch: Batch, out: Tensor) -> None:
    tokens, width = out.shape
    arguments = table, newest, batch.token, batch.carried_from, out, scale
    launch(_embed, (tokens,), *arguments, WIDTH=width, BLOCK=triton.next_power_of_2(width))


def linear(x: Normed, matrices: Sequence[Matrix]) -> Tensor:
    rows, widths = len(x.values), [matrix.outputs for matrix in matrices]
    width = sum(widths)
    out = x.values.new_empty((rows, width + -width % ROW_ALIGNMENT))[:, :width]
    inputs = normalize(x) if x.weighted is None else x.weighted
    for matrix, own in zip(matrices, out.split(widths, dim=1), strict=True):
        if rows <= skinny.MAX_ROWS:
            skinny.product(inputs, matrix, own, squares=x.squares, eps=x.norm.eps)
        else:
            torch.mm(inputs, matrix.values.T, out=own)
    return out


def linear_swiglu(x: Normed, matrix: Matrix) -> Tensor:
    rows, width = len(x.values), matrix.outputs // 2
    if rows > skinny.MAX_ROWS and not wide_swiglu.suits(rows, width):
        return swiglu(linear(x, [matrix]))
    inputs = normalize(x) if x.weighted is None else x.weighted
    out = inputs.new_empty((rows, width))
    if rows <= skinny.MAX_ROWS:
        skinny.product(inputs, matrix, out, squares=x.squares, eps=x.norm.eps, gated=True)
    else:
        wide_swiglu.wide_swiglu(inputs, matrix.values, out)
    return out


def swiglu(both: Tensor) -> Tensor:
    rows, width, block = len(both), both.shape[1] // 2, 1024
    out, grid = both.new_empty((rows, width)), (rows * triton.cdiv(width, block),)
    launch(_swiglu, grid, both, out, STRIDE=both.stride(0), WIDTH=width, BLOCK=block)
    return out


def add_linear(out: Normed, x: Tensor, matrix: Matrix, scale: float) -> None:
    if len(x) <= skinny.MAX_ROWS:
        skinny.product(x, matrix, out.values, add_to=out, scale=scale)
    else:
        out.values.addmm_(x, matrix.values.T, alpha=scale)


def logits(x: Normed, rows: Tensor, matrix: Matrix, out: Tensor) -> None:
    normed = normalize(x, rows)
    if len(rows) <= skinny.MAX_ROWS:
        skinny.product(normed, matrix, out)
    else:
        torch.mm(normed, matrix.values.T, out_dtype=torch.float32, out=out)


def normalize(x: Normed, rows: Tensor | None = None) -> Tensor:
    width = x.values.shape[1]
    out = x.values.new_empty((len(x.values if rows is None else rows), width))
    arguments = x.values, rows, x.norm.weight, out, x.norm.eps
    launch(_normalize, (len(out),), *arguments, WIDTH=width, BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def _embed(
    table, newest, token, carried_from, out, scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    seat = tl.load(carried_from + row)
    chosen = tl.where(seat > 0, tl.load(newest + seat), tl.load(token + row)).to(tl.int64)
    values = tl.load(table + chosen * WIDTH + at, at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, values * scale, at < WIDTH)


@triton.jit
def _normalize(
    x, rows, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    weights = tl.load(weight + at, at < WIDTH, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    source = row if rows is None else tl.load(rows + row)
    values = tl.load(x + source * WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + at, values * weights, at < WIDTH)


@triton.jit
def _swiglu(
    both, out, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    wait(OVERLAP)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    at = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + row * STRIDE + at, at < WIDTH).to(tl.float32)
    up = tl.load(both + row * STRIDE + WIDTH + at, at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, silu(gate) * up, at < WIDTH)
