"""Products of one row, without tensor cores.

A program has a few whole rows of the weights, and reads them into registers all at once: while the
kernel before it still runs, if it knows which they are. So memory is busy between kernels too, and
little is left to do once the input has come. Its threads cover a row in a few turns.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import tiling as tilings
from baton.kernels.cuda.launch import chip, launch, release, relu2, swiglu, wait
from baton.kernels.cuda.pieces import add_products, pieces_in, read_pieces, read_planes, with_gains
from baton.kernels.cuda.route import FEW_ROWS, Routes
from baton.kernels.cuda.threads import by_warp, over_warps
from baton.kernels.cuda.tiles import format_of
from baton.kernels.interface import Norm
from baton.kernels.matrix import PACKED_RUN, Matrix
from baton.kernels.mlp import Activation, ExpertsSpec, ExpertStack


class Pairs(NamedTuple):
    """Those whose experts are in one stack."""

    experts: Tensor  # [rows, places]
    chosen: int  # places that the router fills. The others have the stack's last experts, in order
    fresh: bool  # the kernel before is the router's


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
    pairs: Pairs | None = None,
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
    # Left alone, ptxas takes so many that two programs fill a processor. More turns need them.
    few_turns = pieces_in(matrix.inputs, matrix.bits) <= 3 * 32 * tiling.warps
    registers = 168 if matrix.bits == 4 and problem.adds and few_turns else None
    launch(
        _vector_product,
        (outputs // rows + tails, *(pairs.experts.shape if pairs else ())),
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
        THREADS=32 * tiling.warps,
        num_warps=tiling.warps,
        maxnreg=registers,
    )


def mix(
    inputs: Tensor, routes: Routes, spec: ExpertsSpec, out: Tensor, scale: float | None
) -> None:
    """The experts' weighted sum. Shared ones come first, to be read while the others are chosen."""
    for stack in reversed(spec.stacks):
        first, end = (max(at - spec.routed, 0) + spec.per_token for at in (stack.first, stack.end))
        own, chosen = (slice(first, end), 0) if stack.first else (slice(end), spec.per_token)
        pairs = Pairs(routes.experts[:, own], chosen, stack is spec.stacks[-1])
        inner = inputs.new_empty((*pairs.experts.shape, stack.down.inputs))
        vector_product(
            inputs, None, stack.up, inner, activation=spec.activation, limit=spec.limit, pairs=pairs
        )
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


@triton.jit
def _write_rows(
    x, gains, eps, w, scales, expert_stride, scale_stride, out, factor, expert, first,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HALVES: tl.constexpr = 2 if ACTIVATION == "swiglu" else 1
    PIECES: tl.constexpr = pieces_in(K, BITS)
    TURNS: tl.constexpr = (PIECES + THREADS - 1) // THREADS
    thread, held = tl.arange(0, THREADS)[:, None], ()
    for turn in tl.static_range(TURNS):
        weights = read_pieces(
            w, scales, expert_stride, scale_stride, expert, first,
            tl.minimum(turn * THREADS + thread, PIECES - 1),
            N, K, BITS, BLOCK_ROWS, BLOCK_COLUMNS, HALVES, ROWS,
        )  # fmt: skip
        held += (weights,)  # type: ignore[assignment]
    if gains is not None:  # for the first turn only, to spare registers
        own_gains = read_planes(gains, thread, True, K, BITS)
    wait(OVERLAP)
    release(OVERLAP)
    outs, totals, squares = out + first + tl.arange(0, ROWS), None, 0.0
    before = 0.0 if factor is None else tl.load(outs)
    for turn in tl.static_range(TURNS):
        planes = read_planes(x, turn * THREADS + thread, True, K, BITS)
        if gains is not None:
            if turn:
                own_gains = read_planes(gains, turn * THREADS + thread, True, K, BITS)
            planes, more = with_gains(planes, own_gains)
            squares += more
        totals = add_products(held[turn], planes, totals, 1.0, BITS, x.dtype.element_ty)
    sums = ()
    for half in tl.static_range(HALVES):
        sums += (by_warp(totals[half::HALVES]),)  # type: ignore[assignment, index]
    if gains is not None:
        sums += (by_warp((squares,)).broadcast_to(THREADS // 32, ROWS),)  # type: ignore[assignment]
    whole = over_warps(sums)
    scale = 1.0 if gains is None else tl.rsqrt(whole[HALVES] / K + eps)
    result = whole[0] * scale
    if HALVES == 2:
        result = swiglu(result, whole[1] * scale, LIMIT)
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
    ROWS: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tile, expert = tl.program_id(0), 0
    if tail is not None:  # noqa: SIM102
        if tile >= N // ROWS:  # one row each: with more, every program would pay in registers
            _write_rows(
                x, gains, eps, tail, None, 0, 0, out + N, None, 0, tile - N // ROWS,
                0, 1, 0, 0, K, None, None, 1, THREADS, OVERLAP,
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
    PIECES: tl.constexpr = pieces_in(K, BITS)
    TURNS: tl.constexpr = (PLACES * PIECES + THREADS - 1) // THREADS
    first, thread, held = tl.program_id(0) * ROWS, tl.arange(0, THREADS)[:, None], ()
    token = tl.program_id(1)
    experts, shares = experts + token * ACTIVE, shares + token * ACTIVE
    inner, out = inner + token * PLACES * K, out + token * N
    for turn in tl.static_range(TURNS):  # the routes are older than the kernel before
        nth = tl.minimum(turn * THREADS + thread, PLACES * PIECES - 1)
        weights = read_pieces(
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
        planes = read_planes(inner + pair * K, nth % PIECES, real, K, BITS)
        share = tl.load(shares + pair, real, other=0.0)
        totals = add_products(held[turn], planes, totals, share, BITS, inner.dtype.element_ty)
    result = tl.sum(by_warp(totals), 0)
    tl.store(outs, result if factor is None else before + result * factor)
