"""Products of one row, without tensor cores.

A program has a few whole rows of the weights, and reads them into registers all at once: while the
kernel before it still runs, if it knows which they are. So memory is busy between kernels too, and
little is left to do once the input has come. A thread has 16 bytes of each row, a piece, in each of
its turns. Each row is a tensor of its own, or the compiler would pass them through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import tiling as tilings
from baton.kernels.cuda.launch import chip, launch, release, relu2, swiglu, wait
from baton.kernels.cuda.route import FEW_ROWS, Routes
from baton.kernels.cuda.tiles import RUN, format_of
from baton.kernels.interface import Activation, ExpertsSpec, ExpertStack, Norm
from baton.kernels.matrix import PACKED_RUN, Matrix


def suits(rows: int, matrix: Matrix) -> bool:
    """It needs dependent launch to gain, and a piece must have one scale."""
    if rows > 1 or not chip().hopper or matrix.inputs % 8:
        return False
    return format_of(matrix)["BLOCK_COLUMNS"] % PACKED_RUN == 0


def suits_experts(rows: int, spec: ExpertsSpec) -> bool:
    """Where pairs are not grouped, each is a product of one row."""
    matrices = (matrix for each in spec.stacks for matrix in (each.up, each.down))
    together = spec.stacks[0].end >= spec.routed
    return rows <= FEW_ROWS and together and all(suits(1, each) for each in matrices)


def vector_product(
    x: Tensor,
    norm: Norm | None,
    matrix: Matrix,
    out: Tensor,
    *,
    tail: Tensor | None = None,
    activation: Activation | None = None,
    limit: float | None = None,
    scale: float | None = None,
    groups: int = 1,
    pairs: "Pairs | None" = None,
) -> None:
    """As `product`. With a `scale`, the result is added to `out`.

    Each of `groups` of the matrix's rows reads its own run of `x`. With `pairs`, the matrix is a
    stack, and `out` has a row for each.
    """
    halves = 1 + (activation == "swiglu")
    outputs, tails = matrix.outputs // halves, 0 if tail is None else len(tail)
    problem = tilings.Problem(
        len(x), matrix.outputs, matrix.inputs, matrix.bits, halves > 1, scale is not None
    )
    tiling = tilings.vector_tiling(problem)
    rows = _dividing(outputs // groups, tiling.outputs // halves)
    tail_rows = _dividing(tails or 1, rows * (matrix.bits or 16) // 16)
    launch(
        _vector_product,
        (outputs // rows + tails // tail_rows, *(pairs.experts.shape if pairs else ())),
        *(x, norm and norm.weight, norm.eps if norm else 0.0, *_operands(matrix), tail, out, scale),
        pairs and pairs.experts,
        **format_of(matrix),
        N=outputs,
        K=matrix.inputs,
        GROUP=outputs // groups,
        ACTIVE=pairs.experts.stride(0) if pairs else 0,
        CHOSEN=pairs.chosen if pairs else 0,
        EXPERTS=len(matrix.values) if pairs else 0,
        FRESH=bool(pairs and pairs.fresh),
        ACTIVATION=activation,
        LIMIT=limit,
        ROWS=rows,
        TAIL_ROWS=tail_rows,
        THREADS=32 * tiling.warps,
        num_warps=tiling.warps,
    )


class Pairs(NamedTuple):
    """Those whose experts are in one stack."""

    experts: Tensor  # [rows, places]
    chosen: int  # places that the router fills. The others have the stack's last experts, in order
    fresh: bool  # the kernel before is the router's


def mix(
    inputs: Tensor, routes: Routes, spec: ExpertsSpec, out: Tensor, scale: float | None
) -> None:
    """The experts' weighted sum. Shared ones come first, to be read while the others are chosen."""
    for stack in reversed(spec.stacks):
        first, end = (max(at - spec.routed, 0) + spec.per_token for at in (stack.first, stack.end))
        own, chosen = (slice(first, end), 0) if stack.first else (slice(end), spec.per_token)
        pairs = Pairs(routes.experts[:, own], chosen, stack is spec.stacks[-1])
        inner = inputs.new_empty((*pairs.experts.shape, stack.down.inputs))
        activation = {"activation": spec.activation, "limit": spec.limit}
        vector_product(inputs, None, stack.up, inner, pairs=pairs, **activation)
        _add_down(inner, stack, pairs.experts, routes.shares[:, own], out, scale)
        scale = 1.0 if scale is None else scale


def _add_down(
    inner: Tensor,
    stack: ExpertStack,
    experts: Tensor,
    shares: Tensor,
    out: Tensor,
    scale: float | None,
) -> None:
    """A token's second products and their weighted sum are one product with a longer row."""
    (tokens, places, depth), down = inner.shape, stack.down
    problem = tilings.Problem(tokens, down.outputs, places * depth, down.bits, adds=True)
    tiling = tilings.vector_tiling(problem)
    rows = _dividing(down.outputs, tiling.outputs)
    launch(
        _mix_vectors,
        (down.outputs // rows, tokens),
        *(inner, *_operands(down), out, scale, experts, shares),
        **format_of(down),
        N=down.outputs,
        K=depth,
        ACTIVE=experts.stride(0),
        PLACES=places,
        FIRST=stack.first,
        ROWS=rows,
        THREADS=32 * tiling.warps,
        num_warps=tiling.warps,
    )


def _dividing(size: int, most: int) -> int:
    return max(min(size & -size, most), 1)


def _operands(matrix: Matrix) -> tuple[Tensor, Tensor | None, int, int]:
    """The values, the scales, and the strides of those between experts and between blocks."""
    scales = matrix.scales
    if scales is None:
        return matrix.values, None, 0, 0
    return matrix.values, scales, scales.shape[-2] * scales.shape[-1], scales.shape[-1]


@triton.constexpr_function
def _pieces(K, BITS):
    """Of a row. A packed run has as many as a weight has bits."""
    return -(-K // PACKED_RUN) * BITS if BITS else K // 8


@triton.jit
def _read(
    w, scales, expert_stride, scale_stride, expert, first, piece, N: tl.constexpr, K: tl.constexpr,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    HALVES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """For each row, a piece as it is stored and its scale. Gate and up rows alternate."""
    ITEMS: tl.constexpr = 16 if BITS == 8 else 4 if BITS == 4 else 8
    if BITS == 4:
        w = w.to(tl.pointer_type(tl.int32))
    STRIDE: tl.constexpr = _pieces(K, BITS) * ITEMS
    w += (tl.cast(expert, tl.int64) * HALVES * N + first) * STRIDE
    w += piece * ITEMS + tl.arange(0, ITEMS)[None, :]
    if BITS:
        scales += expert * expert_stride + first // BLOCK_ROWS * (BLOCK_ROWS == 1)
        if BLOCK_COLUMNS:
            scales += piece // BITS * RUN // BLOCK_COLUMNS * scale_stride
    held = ()
    for nth in tl.static_range(HALVES * ROWS):
        below = nth // HALVES + nth % HALVES * N
        words, scale = tl.load(w + below * STRIDE, eviction_policy="evict_first"), 1.0
        if BITS and BLOCK_ROWS % ROWS == 0 and nth >= HALVES:
            scale = held[nth % HALVES][1]
        elif BITS:
            scale = tl.load(scales + (below if BLOCK_ROWS == 1 else (first + below) // BLOCK_ROWS))
        held += ((words, scale),)  # type: ignore[assignment]
    return held


@triton.jit
def _inputs(x, gains, piece, real, K: tl.constexpr, BITS: tl.constexpr):
    """What a piece is multiplied by, for each weight of a 16-bit word, and the squares of that."""
    IN_RUN: tl.constexpr = BITS if BITS else 16
    first, planes, squares = piece // IN_RUN * RUN + piece % IN_RUN * 8, (), 0.0
    for plane in tl.static_range(16 // IN_RUN):
        at = first + plane * 8 * IN_RUN + tl.arange(0, 8)[None, :]
        values = tl.load(x + at, real & (at < K), other=0.0).to(tl.float32)
        if gains is not None:
            squares += _sum(values * values)
            values *= tl.load(gains + at, at < K, other=0.0)
        planes += (values,)  # type: ignore[assignment]
    return planes, squares


@triton.jit
def _sum(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _times_int4(words, scale, planes):
    """A nibble, masked where it is, is a subnormal number: too small by 2 ** 149 at most."""
    both, part = tl.interleave(words, words >> 16), 0.0
    for plane in tl.static_range(4):
        nibbles = (both & 15 << 4 * plane).to(tl.float32, bitcast=True)
        part += _sum(nibbles * (planes[plane] * 2.0 ** (100 - 4 * plane)))
    marked, inputs = scale.to(tl.int32, bitcast=True), planes[0] + planes[1] + planes[2] + planes[3]
    part = part * 2.0**49 - (marked & 15).to(tl.float32) * _sum(inputs)
    return part * (marked & -16).to(tl.float32, bitcast=True)


@triton.jit
def _times_mxfp4(words, exponents, planes):
    """One multiplication puts a nibble's sign and its size in place, too small by 2 ** 126."""
    part = 0.0
    for plane in tl.static_range(4):
        pair = words >> plane // 2 * 8 & 0x000F000F << plane % 2 * 4
        copies = pair * (0x10400000 >> plane % 2 * 4), pair * (0x1040 >> plane % 2 * 4)
        nibbles = (tl.interleave(copies[0], copies[1]) & -0x7E400000).to(tl.float32, bitcast=True)
        scale = ((exponents >> 8 * plane & 255) << 23).to(tl.float32, bitcast=True)
        part += _sum(nibbles * (planes[plane] * 2.0**100)) * scale
    return part * 2.0**26


@triton.jit
def _multiply(held, planes, totals, share, BITS: tl.constexpr):
    """Adds each thread's part of each row's product."""
    sums = ()
    for nth in tl.static_range(len(held)):
        words, scale = held[nth]
        if BITS == 8:  # by way of float16, two are widened at once
            inputs = tl.interleave(planes[0], planes[1])
            part = _sum(words.to(tl.float16).to(tl.float32) * inputs) * scale
        elif BITS == 0:
            part = _sum(words.to(tl.float32) * planes[0])
        elif scale.dtype == tl.int32:
            part = _times_mxfp4(words, scale, planes)
        else:
            part = _times_int4(words, scale, planes)
        sums += (part * share if totals is None else part * share + totals[nth],)  # type: ignore[assignment]
    return sums


@triton.jit
def _add_up(totals):
    """From a tensor of threads for each row, to one tensor of rows."""
    if len(totals) == 1:
        return tl.sum(totals[0], 0)
    else:
        pairs = ()
        for nth in tl.static_range(len(totals) // 2):
            pairs += (tl.interleave(totals[nth], totals[nth + len(totals) // 2]),)  # type: ignore[assignment]
        return _add_up(pairs)


@triton.jit
def _write_rows(
    x, gains, eps, w, scales, expert_stride, scale_stride, out, factor, expert, first,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HALVES: tl.constexpr = 2 if ACTIVATION == "swiglu" else 1
    PIECES: tl.constexpr = _pieces(K, BITS)
    TURNS: tl.constexpr = (PIECES + THREADS - 1) // THREADS
    thread, held = tl.arange(0, THREADS)[:, None], ()
    for turn in tl.static_range(TURNS):
        weights = _read(
            w, scales, expert_stride, scale_stride, expert, first,
            tl.minimum(turn * THREADS + thread, PIECES - 1),
            N, K, BITS, BLOCK_ROWS, BLOCK_COLUMNS, HALVES, ROWS,
        )  # fmt: skip
        held += (weights,)  # type: ignore[assignment]
    wait(OVERLAP)
    release(OVERLAP)
    outs, totals, squares = out + first + tl.arange(0, ROWS), None, 0.0
    before = 0.0 if factor is None else tl.load(outs)
    for turn in tl.static_range(TURNS):
        planes, more = _inputs(x, gains, turn * THREADS + thread, True, K, BITS)
        totals, squares = _multiply(held[turn], planes, totals, 1.0, BITS), squares + more
    result = _add_up(totals)
    if gains is not None:
        result *= tl.rsqrt(tl.sum(squares, 0) / K + eps)
    if HALVES == 2:
        gate, up = result.reshape(ROWS, 2).split()
        result = swiglu(gate, up, LIMIT)
    elif ACTIVATION == "relu2":
        result = relu2(result)
    tl.store(outs, result if factor is None else before + result * factor)


@triton.jit
def _vector_product(
    x, gains, eps, w, scales, expert_stride, scale_stride, tail, out, factor, experts,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    ACTIVE: tl.constexpr, CHOSEN: tl.constexpr, EXPERTS: tl.constexpr, FRESH: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, TAIL_ROWS: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tile, expert = tl.program_id(0), 0
    if tail is not None:  # noqa: SIM102
        if tile >= N // ROWS:
            _write_rows(
                x, gains, eps, tail, None, 0, 0, out + N, None, 0, (tile - N // ROWS) * TAIL_ROWS,
                0, 1, 0, 0, K, None, None, TAIL_ROWS, THREADS, OVERLAP,
            )  # fmt: skip
            return
    if experts is not None:
        token, back, places = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
        place, expert = places - 1 - back, EXPERTS - 1 - back
        x, out = x + token * K, out + (token * places + place) * N
        if place < CHOSEN:
            if FRESH:
                wait(OVERLAP)
            expert = tl.load(experts + token * ACTIVE + place)
    if GROUP < N:
        x += tile * ROWS // GROUP * K
    _write_rows(
        x, gains, eps, w, scales, expert_stride, scale_stride, out, factor, expert, tile * ROWS,
        BITS, BLOCK_ROWS, BLOCK_COLUMNS, N, K, ACTIVATION, LIMIT, ROWS, THREADS, OVERLAP,
    )  # fmt: skip


@triton.jit
def _mix_vectors(
    inner, w, scales, expert_stride, scale_stride, out, factor, experts, shares,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ACTIVE: tl.constexpr, PLACES: tl.constexpr,
    FIRST: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    PIECES: tl.constexpr = _pieces(K, BITS)
    TURNS: tl.constexpr = (PLACES * PIECES + THREADS - 1) // THREADS
    first, thread, held = tl.program_id(0) * ROWS, tl.arange(0, THREADS)[:, None], ()
    token = tl.program_id(1)
    experts, shares = experts + token * ACTIVE, shares + token * ACTIVE
    inner, out = inner + token * PLACES * K, out + token * N
    for turn in tl.static_range(TURNS):  # the routes are older than the kernel before
        nth = tl.minimum(turn * THREADS + thread, PLACES * PIECES - 1)
        weights = _read(
            w, scales, expert_stride, scale_stride, tl.load(experts + nth // PIECES) - FIRST,
            first, nth % PIECES, N, K, BITS, BLOCK_ROWS, BLOCK_COLUMNS, 1, ROWS,
        )  # fmt: skip
        held += (weights,)  # type: ignore[assignment]
    wait(OVERLAP)
    release(OVERLAP)
    outs, totals = out + first + tl.arange(0, ROWS), None
    before = 0.0 if factor is None else tl.load(outs)
    for turn in tl.static_range(TURNS):
        nth = turn * THREADS + thread
        pair, real = nth // PIECES, nth < PLACES * PIECES
        planes = _inputs(inner + pair * K, None, nth % PIECES, real, K, BITS)[0]
        share = tl.load(shares + pair, real, other=0.0)
        totals = _multiply(held[turn], planes, totals, share, BITS)
    result = _add_up(totals)
    tl.store(outs, result if factor is None else before + result * factor)
