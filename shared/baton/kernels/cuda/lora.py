"""LoRA in two halves: `shrink` takes rows to A x, and `expand` adds B of that to a product.

With few rows a kernel costs more than its work, so adapters add only one to each product. Further
programs of the product's own kernel shrink, and `expand` takes over its activation or its norm.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import lora as layout
from baton.kernels.cuda import tiling
from baton.kernels.cuda.launch import chip, launch, prefetch, release, relu2, silu, wait
from baton.kernels.cuda.norm import Rows, begin_norm
from baton.kernels.cuda.tiles import multiply
from baton.kernels.interface import Normed
from baton.kernels.lora import Lora
from baton.kernels.mlp import Activation

RANK_BLOCK = tl.constexpr(layout.RANK_BLOCK)
MAX_SPLITS = tl.constexpr(tiling.MAX_SPLITS)
NO_PLACE = tl.constexpr(1 << 20)
DEPTH = 128
MIXED_ROWS = 256  # up to here, most tiles of rows have several adapters


class Shrunk:
    """Where A x goes, for each row's own adapter."""

    def __init__(self, lora: Lora) -> None:
        self.lora = lora
        places, modules, rank, _ = lora.stack.a.shape
        blocks = rank // layout.RANK_BLOCK
        self.constants = {"MODULES": modules, "BLOCKS": blocks}
        self.programs = places * modules * blocks  # for each tile of rows and each split
        # Unwritten where a row's adapter has no such rank.
        self.values = lora.stack.a.new_empty((len(lora.place), modules * rank))

    def arguments(self, splits: int) -> tuple[Any, ...]:
        """The first of `shrink_tile`."""
        (a, b, module, blocks), place = self.lora
        partials = None
        if splits > 1:
            partials = a.new_empty((splits, *self.values.shape), dtype=torch.float32)
        tickets = _tickets(a.device, self.programs)
        return a, b, blocks, place, self.values, partials, tickets, a.stride(0), len(module)


def shrink(x: Rows, shrunk: Shrunk) -> None:
    """In a kernel of its own, for a product that cannot do it."""
    rows, depth = x.values.shape
    height = tiling.tile_rows(min(rows, tiling.FEW_ROWS))
    down, steps = triton.cdiv(rows, height), triton.cdiv(depth, DEPTH)
    wanted = triton.cdiv(chip().processors, down * shrunk.constants["MODULES"])
    splits = min(wanted, steps, tiling.MAX_SPLITS)
    launch(
        _shrink,
        (down, shrunk.programs, splits),
        *(*shrunk.arguments(splits), x.values, x.squares, rows, depth, x.eps),
        0 if x.squares is None else len(x.squares),
        triton.cdiv(steps, splits) * DEPTH,
        **shrunk.constants,
        PARTS=0 if x.squares is None else triton.next_power_of_2(len(x.squares)),
        PART_ROWS=height,
        EVEN=depth % DEPTH == 0,
        BM=height,
        BK=DEPTH,
    )


def expand(
    shrunk: Shrunk,
    y: Tensor,
    *,
    activation: Activation | None = None,
    add_to: Normed | None = None,
    scale: float = 1.0,
) -> Tensor:
    """Add the adapters' scaled part to the product `y` in place, or return that sum activated.

    With `add_to`, whose values are `y`, its norm is begun.
    """
    (_, b, module, blocks), place = shrunk.lora
    gated = activation == "swiglu"
    rows, width = len(y), y.shape[1] // (1 + gated)
    out = y.new_empty((rows, width)) if activation else y
    if rows <= MIXED_ROWS:
        height, columns, group = min(tiling.tile_rows(rows), 32), 64, min(len(b), 8)
    else:
        height, columns, group = 64, 128 // (1 + gated), 1
    norm, weighted, squares = begin_norm(add_to, columns)
    launch(
        _expand,
        (triton.cdiv(width, columns), triton.cdiv(rows, height)),
        *(shrunk.values, b, module, blocks, place, y, out, norm, weighted, squares),
        *(rows, b.stride(0), scale),
        **shrunk.constants,
        N=width,
        Y_STRIDE=y.stride(0),
        OUT_STRIDE=out.stride(0),
        PART_ROWS=0 if squares is None else squares.stride(0),
        ACTIVATION=activation,
        GROUP=triton.next_power_of_2(group),
        BM=height,
        BN=columns,
        num_stages=1,
    )
    return out


@cache
def _tickets(device: torch.device, programs: int) -> Tensor:
    """Rows are split only while they have fewer tiles than the device has processors."""
    return torch.zeros(programs * chip().processors, dtype=torch.int32, device=device)


@triton.jit
def shrink_tile(
    a, b, blocks, place, shrunk, partials, tickets, place_stride, outputs,
    x, squares, M, K, eps, parts, index, top, split, span,
    MODULES: tl.constexpr, BLOCKS: tl.constexpr, PARTS: tl.constexpr, PART_ROWS: tl.constexpr,
    EVEN: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One block of ranks of one module of one adapter, for those rows of a tile that use it."""
    WIDTH: tl.constexpr = MODULES * BLOCKS * RANK_BLOCK
    own, piece = index // (MODULES * BLOCKS), index % (MODULES * BLOCKS)
    block, rank = piece % BLOCKS, piece * RANK_BLOCK + tl.arange(0, RANK_BLOCK)
    m = top * BM + tl.arange(0, BM)
    real = tl.load(place + m, m < M, other=0) == own + 1
    needed = (block < tl.load(blocks + own + 1)) & (tl.max(real.to(tl.int32)) > 0)
    first = split * span
    last = tl.minimum(first + span, K)
    offset = own.to(tl.int64) * place_stride
    if OVERLAP:  # noqa: SIM102
        if needed & (top == 0):
            prefetch(a + offset + rank * K + first, (last - first) * 2)
            if (piece == block) & (split == 0):
                # For those programs of `expand` that find no room until the product ends.
                share = outputs * RANK_BLOCK // 128
                start = b + offset + block * outputs * RANK_BLOCK
                prefetch(start + tl.arange(0, 128) * share, share * 2)
    wait(OVERLAP)
    release(OVERLAP)
    if needed:
        if squares is not None:
            part = tl.arange(0, PARTS)[:, None]
            begun = (part < parts) & (m < M)[None, :]
            known = tl.load(squares + part * PART_ROWS + m[None, :], begun, other=0.0)
        total = multiply(
            x + m.to(tl.int64) * K, real, a + offset, None, K, 0, rank,
            first, last, K, 0, 1, 0, EVEN, BK,
        )  # fmt: skip
        if squares is not None:
            total *= tl.rsqrt(tl.sum(known, 0) / K + eps)[None, :]
        at = m[None, :] * WIDTH + rank[:, None]
        if partials is None:
            tl.store(shrunk + at, total, real[None, :])
        else:
            # The last program to arrive adds up the parts, in a fixed order, so results repeat.
            splits, ticket = tl.num_programs(2), tickets + index * tl.num_programs(0) + top
            tl.store(partials + split * M * WIDTH + at, total, real[None, :])
            tl.debug_barrier()
            if tl.atomic_add(ticket, 1, sem="acq_rel") == splits - 1:
                tl.store(ticket, 0)
                whole = tl.zeros((RANK_BLOCK, BM), tl.float32)
                for other in tl.static_range(MAX_SPLITS):
                    sums, written = partials + other * M * WIDTH + at, real & (other < splits)
                    whole += tl.load(sums, written[None, :], other=0.0, cache_modifier=".cg")
                tl.store(shrunk + at, whole, real[None, :])


@triton.jit(do_not_specialize=["M"])
def _shrink(
    a, b, blocks, place, shrunk, partials, tickets, place_stride, outputs,
    x, squares, M, K, eps, parts, span,
    MODULES: tl.constexpr, BLOCKS: tl.constexpr, PARTS: tl.constexpr, PART_ROWS: tl.constexpr,
    EVEN: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    shrink_tile(
        a, b, blocks, place, shrunk, partials, tickets, place_stride, outputs,
        x, squares, M, K, eps, parts, tl.program_id(1), tl.program_id(0), tl.program_id(2), span,
        MODULES, BLOCKS, PARTS, PART_ROWS, EVEN, BM, BK, OVERLAP,
    )  # fmt: skip


@triton.jit
def _load_b(rows, wanted, first, highest, place_stride, GROUP: tl.constexpr):
    """[GROUP * RANK_BLOCK, outputs]: one block of ranks from each place, from `first` on."""
    k = tl.arange(0, GROUP * RANK_BLOCK)
    places = first + k // RANK_BLOCK
    where = rows[None, :] + ((places - 1).to(tl.int64) * place_stride + k % RANK_BLOCK)[:, None]
    return tl.load(where, (places <= highest)[:, None] & wanted[None, :], other=0.0)


@triton.jit(do_not_specialize=["M"])
def _expand(
    shrunk, b, module, blocks, place, y, out, norm, weighted, new_squares, M, place_stride, factor,
    MODULES: tl.constexpr, BLOCKS: tl.constexpr, N: tl.constexpr,
    Y_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, PART_ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr, GROUP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """GROUP adapters count as one of so many times the rank, where a row has zeros for the rest."""
    RANK: tl.constexpr = BLOCKS * RANK_BLOCK
    GATED: tl.constexpr = ACTIVATION == "swiglu"
    OUTPUTS: tl.constexpr = 2 * N if GATED else N
    tile = tl.program_id(0)
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), tile * BN + tl.arange(0, BN)
    chosen = tl.load(place + m, m < M, other=0)
    own_blocks = tl.load(blocks + chosen)
    lowest = tl.min(tl.where(own_blocks > 0, chosen, NO_PLACE))
    highest = tl.max(tl.where(own_blocks > 0, chosen, 0))
    groups, depth = tl.cdiv(tl.maximum(highest + 1 - lowest, 0), GROUP), tl.max(own_blocks)
    modules = tl.load(module + tl.minimum(n, N - 1))
    first_module = tl.min(modules)
    turns = groups * depth * (tl.max(modules) + 1 - first_module)
    if norm is not None:
        gains = tl.load(norm + n, n < N, other=0.0)
    # B is loaded a turn ahead. Mostly there is one turn, and its load hides behind the product.
    first, block, current = lowest, 0, first_module
    bs, wanted = b + n * RANK_BLOCK, (n < N) & (modules == current)
    weights = _load_b(bs, wanted, first, highest, place_stride, GROUP)
    if GATED:
        up_weights = _load_b(bs + N * RANK_BLOCK, wanted, first, highest, place_stride, GROUP)
    wait(OVERLAP)
    release(OVERLAP)

    valid, row = (m < M)[:, None] & (n < N)[None, :], m.to(tl.int64)[:, None]
    ys = y + row * Y_STRIDE + n[None, :]
    result, total = tl.load(ys, valid, other=0.0), tl.zeros((BM, BN), tl.float32)
    if GATED:
        up, up_total = tl.load(ys + N, valid, other=0.0), tl.zeros((BM, BN), tl.float32)
    k = tl.arange(0, GROUP * RANK_BLOCK)[None, :]
    for turn in range(1, turns + 1):
        lows = shrunk + ((m * MODULES + current) * RANK + block * RANK_BLOCK)[:, None]
        own = tl.where(block < own_blocks, chosen, 0)[:, None] == first + k // RANK_BLOCK
        low = tl.load(lows + k % RANK_BLOCK, own, other=0.0)
        if GATED:  # the gate is the first module, and `up` the last
            up_low = tl.load(lows + (MODULES - 1) * RANK + k % RANK_BLOCK, own, other=0.0)
            up_total = tl.dot(up_low, up_weights, up_total)
        total = tl.dot(low, weights, total)
        if turn < turns:
            first = lowest + turn % groups * GROUP
            block, current = turn // groups % depth, first_module + turn // (groups * depth)
            at, ahead = bs + block * OUTPUTS * RANK_BLOCK, (n < N) & (modules == current)
            weights = _load_b(at, ahead, first, highest, place_stride, GROUP)
            if GATED:
                at += N * RANK_BLOCK
                up_weights = _load_b(at, ahead, first, highest, place_stride, GROUP)

    total = total * factor + result.to(tl.float32)
    if GATED:
        total = silu(total) * (up_total * factor + up.to(tl.float32))
    elif ACTIVATION == "relu2":
        total = relu2(total)
    if norm is not None:
        tl.store(weighted + m[:, None] * N + n[None, :], total * gains[None, :], valid)
        sums_of_squares = tl.sum(tl.where(valid, total * total, 0.0), 1)
        tl.store(new_squares + tile * PART_ROWS + m, sums_of_squares, m < M)
    tl.store(out + row * OUT_STRIDE + n[None, :], total, valid)
