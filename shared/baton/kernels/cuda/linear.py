"""Embedding and matrix products: which kernel takes which, by its rows and its weights' format."""

from collections.abc import Sequence
from enum import Enum, auto

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import blockwise, vector, wide
from baton.kernels.cuda.launch import launch, release, relu2, swiglu, wait
from baton.kernels.cuda.lora import Shrunk, expand, shrink
from baton.kernels.cuda.norm import Rows, finish_norm, new_rows, normalize, quantize
from baton.kernels.cuda.product import product
from baton.kernels.cuda.tiles import takes_fp8_rows, widened
from baton.kernels.cuda.tiling import FEW_ROWS
from baton.kernels.interface import Norm, Normed
from baton.kernels.lora import Lora
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import Activation

ROW_ALIGNMENT = 8  # elements, so that each row of a result starts at a multiple of 16 bytes
WIDENING_ROWS = 256  # above this, a matrix is widened once for cuBLAS and not in every tile
# Below these, finer tiles win: cuBLAS's, and in FP8 those of `product`.
WIDE_OCCUPANCY, WIDE_FP8_OCCUPANCY = 0.85, 0.55


class Kernel(Enum):
    TILED = auto()  # `product`, which takes anything
    WIDE = auto()
    BLOCKWISE = auto()
    CUBLAS = auto()  # on plain weights, or on widened ones


def embed(table: Tensor, scale: float, tokens: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    arguments = table, tokens, out, scale
    launch(_embed, (rows,), *arguments, WIDTH=width, BLOCK=triton.next_power_of_2(width))


def linear(x: Normed, matrices: Sequence[Matrix], lora: Lora | None = None) -> Tensor:
    shrunk = Shrunk(lora) if lora else None
    out = _products(x, matrices, shrunk)
    return expand(shrunk, out) if shrunk else out


def _products(x: Normed, matrices: Sequence[Matrix], shrunk: Shrunk | None) -> Tensor:
    rows, widths = len(x.values), [matrix.outputs for matrix in matrices]
    out = new_rows(x.values, sum(widths) + -sum(widths) % ROW_ALIGNMENT)[:, : sum(widths)]
    first, last = matrices[0], matrices[-1]
    # DeltaNet's two gates stay plain beside a quantized matrix, which must not cost a kernel more.
    with_tail = len(matrices) == 2 and not last.bits and first.order is None
    if not shrunk and (with_tail or len(matrices) == 1) and vector.suits(rows, first):
        tail = last.values if with_tail else None
        vector.vector_product(*_as_vector(x, first), first, out, tail=tail)
        return out
    in_fp8 = [_in_fp8(rows, matrix) for matrix in matrices]
    keep_plain = shrunk is not None or not all(in_fp8)
    inputs = quantize(x.values, x.norm, keep_plain) if any(in_fp8) else finish_norm(x)
    shrunk = _shrink_unless_fused(inputs.unrounded(), first, shrunk)
    if with_tail and _kernel(rows, first) is Kernel.TILED:
        product(inputs, first, out, tail=last.values, shrunk=shrunk)
        return out
    for matrix, own in zip(matrices, out.split(widths, dim=1), strict=True):
        own_rows = inputs if _in_fp8(rows, matrix) else ordered(inputs.unrounded(), matrix)
        match _kernel(rows, matrix), own.storage_offset() % ROW_ALIGNMENT:
            case Kernel.CUBLAS, _:
                torch.mm(own_rows.values, widened(matrix, out.dtype).T, out=own)
            case Kernel.WIDE, 0:
                wide.wide_product(own_rows, matrix, own)
            case Kernel.BLOCKWISE, 0:
                blockwise.blockwise_product(own_rows, matrix, own)
            case _:
                product(own_rows, matrix, own, shrunk=shrunk if matrix is first else None)
    return out


def linear_activated(
    x: Normed, matrix: Matrix, activation: Activation, lora: Lora | None = None
) -> Tensor:
    if lora:
        shrunk = Shrunk(lora)
        return expand(shrunk, _products(x, [matrix], shrunk), activation=activation)
    rows, kernel = len(x.values), _kernel(len(x.values), matrix)
    if kernel is Kernel.CUBLAS and wide.suits(rows, matrix.outputs, WIDE_OCCUPANCY):
        kernel, matrix = Kernel.WIDE, Matrix(widened(matrix, x.values.dtype), order=matrix.order)
    if kernel in (Kernel.CUBLAS, Kernel.BLOCKWISE):
        return activate(linear(x, [matrix]), activation)
    out = x.values.new_empty((rows, matrix.outputs // (1 + (activation == "swiglu"))))
    if vector.suits(rows, matrix):
        vector.vector_product(*_as_vector(x, matrix), matrix, out, activation=activation)
        return out
    inputs = quantize(x.values, x.norm) if _in_fp8(rows, matrix) else finish_norm(x)
    multiply = product if kernel is Kernel.TILED else wide.wide_product
    multiply(ordered(inputs, matrix), matrix, out, activation=activation)
    return out


def activate(x: Tensor, activation: Activation, limit: float | None = None) -> Tensor:
    rows, width, block = len(x), x.shape[1] // (1 + (activation == "swiglu")), 1024
    out, grid = x.new_empty((rows, width)), (rows * triton.cdiv(width, block),)
    sizes = {"STRIDE": x.stride(0), "WIDTH": width, "BLOCK": block}
    launch(_activate, grid, x, out, ACTIVATION=activation, LIMIT=limit, **sizes)
    return out


def add_linear(
    out: Normed, x: Tensor, matrix: Matrix, scale: float, lora: Lora | None = None
) -> None:
    shrunk = Shrunk(lora) if lora else None
    fused = _shrink_unless_fused(Rows(x), matrix, shrunk)
    inputs = ordered(quantize(x) if _in_fp8(len(x), matrix) else Rows(x), matrix)
    match _kernel(len(x), matrix):
        case Kernel.TILED if not lora and vector.suits(len(x), matrix):
            vector.vector_product(inputs.values, None, matrix, out.values, scale=scale)
            out.weighted = out.squares = None
        case Kernel.TILED:
            product(inputs, matrix, out.values, add_to=out, scale=scale, shrunk=fused)
        case Kernel.WIDE:
            wide.wide_product(inputs, matrix, out.values, scale=scale)
        case Kernel.BLOCKWISE:
            blockwise.blockwise_product(inputs, matrix, result := new_rows(x, matrix.outputs))
            out.values.add_(result, alpha=scale)
        case Kernel.CUBLAS:
            out.values.addmm_(inputs.values, widened(matrix, x.dtype).T, alpha=scale)
    if shrunk:
        expand(shrunk, out.values, add_to=out, scale=scale)


def logits(x: Normed, rows: Tensor, matrix: Matrix, out: Tensor) -> None:
    normed = ordered(Rows(normalize(x, rows)), matrix)
    if vector.suits(len(rows), matrix) and matrix.outputs % ROW_ALIGNMENT == 0:
        vector.vector_product(normed.values, None, matrix, out)
    elif len(rows) <= FEW_ROWS or matrix.bits:
        product(normed, matrix, out)
    else:
        torch.mm(normed.values, matrix.values.T, out_dtype=torch.float32, out=out)


def _shrink_unless_fused(x: Rows, matrix: Matrix, shrunk: Shrunk | None) -> Shrunk | None:
    """Returns what is left for the product with `matrix` to shrink."""
    if shrunk and (len(x.values) > FEW_ROWS or matrix.order is not None):
        shrink(x, shrunk)
        return None
    return shrunk


def _as_vector(x: Normed, matrix: Matrix) -> tuple[Tensor, Norm | None]:
    """The row, and the norm if that is left to the product."""
    if matrix.order is None:
        return x.values, x.norm
    return ordered(Rows(normalize(x)), matrix).values, None


def _in_fp8(rows: int, matrix: Matrix) -> bool:
    """Whether the rows are rounded to FP8 too. With more than a few, arithmetic is the limit."""
    return rows > FEW_ROWS and takes_fp8_rows(matrix)


def _kernel(rows: int, matrix: Matrix) -> Kernel:
    if not _in_fp8(rows, matrix):
        return (
            Kernel.CUBLAS if rows > (WIDENING_ROWS if matrix.bits else FEW_ROWS) else Kernel.TILED
        )
    if rows <= wide.TILE.value:
        return Kernel.TILED
    if matrix.block[1] < matrix.inputs:
        return Kernel.BLOCKWISE if blockwise.suits(matrix) else Kernel.TILED
    return Kernel.WIDE if wide.suits(rows, matrix.outputs, WIDE_FP8_OCCUPANCY) else Kernel.TILED


def ordered(x: Rows, matrix: Matrix) -> Rows:
    return x if matrix.order is None else x._replace(values=x.values.index_select(1, matrix.order))


@triton.jit
def _embed(
    table, tokens, out, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    wait(OVERLAP)
    release(OVERLAP)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    chosen = tl.load(tokens + row).to(tl.int64)
    values = tl.load(table + chosen * WIDTH + at, at < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + at, values * scale, at < WIDTH)


@triton.jit
def _activate(
    x, out, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    at = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(x + row * STRIDE + at, at < WIDTH).to(tl.float32)
    if ACTIVATION == "swiglu":
        up = tl.load(x + row * STRIDE + WIDTH + at, at < WIDTH).to(tl.float32)
        result = swiglu(first, up, LIMIT)
    else:
        result = relu2(first)
    tl.store(out + row * WIDTH + at, result, at < WIDTH)
