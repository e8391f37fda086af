"""The running softmax over latents that every kind of latent attention shares, and its merge.

Queries are a tile's columns here, and not its rows. Hopper's tensor cores want 64 rows, which the
entries and their channels always fill, and take as few as 16 columns, which is all the registers
have room for beside results of 512 channels.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda.attend_rows import FLOOR
from baton.kernels.cuda.launch import chip, launch, release, wait
from baton.kernels.cuda.pages import in_order, load_queries, loadable, widen
from baton.kernels.cuda.rows import lanes, row_span
from baton.kernels.latent import Latents

LOG2_E = math.log2(math.e)
MAX_SPLITS = 32


class Tiling(NamedTuple):
    queries: int
    entries: int
    warps: int
    stages: int
    ahead: bool = True  # it has the next block brought to the L2 cache


# By the most queries that it suits, for 16-bit pages and for FP8, which is widened in registers.
# benchmarks/latent.py --sweep times the others. None may have one stage: the ptxas of Triton 3.6
# then makes a kernel that faults.
HOPPER_TILINGS = {
    16: (Tiling(16, 64, 4, 2), Tiling(16, 32, 4, 2)),
    32: (Tiling(32, 64, 4, 2, False), Tiling(32, 64, 8, 2)),
    math.inf: (Tiling(64, 64, 8, 2), Tiling(32, 64, 8, 2)),
}
SMALL_TILING = Tiling(16, 32, 4, 2, False)  # fits 99 KB of shared memory


def tiling_for(queries: int, pages: Latents) -> Tiling:
    """Where so many queries read the same entries."""
    if not chip().hopper or chip().blackwell:  # whose pipeline keeps the latents twice
        return SMALL_TILING
    pair = next(pair for most, pair in HOPPER_TILINGS.items() if queries <= most)
    return pair[pages.latent.itemsize == 1]


def constants(queries: Latents, tiling: Tiling) -> dict[str, Any]:
    _, heads, dim = queries.latent.shape
    return {
        "HEADS": heads,
        "DIM": dim,
        "SHARED": 0 if queries.shared is None else queries.shared.shape[2],
        "QUERIES": tiling.queries,
        "BLOCK": tiling.entries,
        "AHEAD": tiling.ahead,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def pool_arguments(pages: Latents) -> tuple[Tensor, Tensor | None, int]:
    """Both tensors lie in one pool, and so have one stride."""
    latent = loadable(pages.latent)[0]
    return latent, None if pages.shared is None else loadable(pages.shared)[0], latent.stride(0)


def factors(pages: Latents, scale: float, gain: float) -> tuple[float, float]:
    """Of the scores and of the results, as the kernels take them."""
    shrunk = loadable(pages.latent)[1]
    return shrunk * scale * LOG2_E, shrunk * gain


def splits_for(programs: int) -> int:
    """Into how many parts to cut each one's entries, so that a few tokens fill the device."""
    return max(min(chip().processors // programs, MAX_SPLITS), 1)


def new_parts(out: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Room for partial results of all heads, and for their weights."""
    shape = count, *out.shape[1:]
    return out.new_empty(shape), out.new_empty(shape[:2], dtype=torch.float32)


def merge_spans(parts: Tensor, weights: Tensor, out: Tensor, batch: Batch) -> None:
    rows = batch.shape.rows
    _launch_merge(
        parts, weights, out, (batch.row_start, batch.row_spans), rows, lanes(batch), rows <= 8
    )


def merge_splits(parts: Tensor, weights: Tensor, out: Tensor) -> None:
    """Every token has as many parts."""
    _launch_merge(parts, weights, out, (None, None), len(out), 1, few=len(out) <= 4)


def _launch_merge(
    parts: Tensor,
    weights: Tensor,
    out: Tensor,
    tables: tuple[Tensor | None, Tensor | None],
    rows: int,
    width: int,
    few: bool,
) -> None:
    _, heads, dim = out.shape
    columns = min(dim, 64 if few else 512)
    launch(
        _merge,
        (rows, width * heads, dim // columns),
        *(parts, weights, out, *tables, len(parts) // rows),
        HEADS=heads,
        DIM=dim,
        COLUMNS=columns,
        BLOCK=(MAX_SPLITS if tables[0] is None else 128) if few else 8,
        num_warps=2,  # so that with many rows each thread has whole columns
        num_stages=1,
    )


@triton.jit
def begin(
    q, q_shared, query, real, latent, DIM: tl.constexpr, SHARED: tl.constexpr, BLOCK: tl.constexpr
):
    """The queries with these indices, and a softmax that has seen nothing."""
    QUERIES: tl.constexpr = query.shape[0]
    at = query.to(tl.int64)[:, None]
    asking = load_queries(q + at * DIM + tl.arange(0, DIM), real[:, None], latent).T
    more = asking
    if SHARED:
        more = load_queries(q_shared + at * SHARED + tl.arange(0, SHARED), real[:, None], latent).T
    peak = tl.full((QUERIES,), FLOOR, tl.float32)
    # The mass is summed over the entries only at the end, since that goes through shared memory.
    mass, total = tl.zeros((BLOCK, QUERIES), tl.float32), tl.zeros((DIM, QUERIES), tl.float32)
    return asking, more, peak, mass, total


@triton.jit
def read(pool, page_start, offset, written, asking, WIDTH: tl.constexpr):
    """[entries, channels] of a pool that is `loadable`. Each entry has its own page and offset."""
    WORDS: tl.constexpr = WIDTH // (1 + (pool.dtype.element_ty == tl.int16))
    where = pool + (page_start + offset * WORDS)[:, None] + tl.arange(0, WORDS)[None, :]
    return widen(tl.load(where, written[:, None], other=0), asking)


@triton.jit
def fetch_ahead(pool, page_start, offset, WIDTH: tl.constexpr):
    """Start reading entries into the L2 cache. A block leaves no shared memory for the next one."""
    size: tl.constexpr = pool.dtype.element_ty.primitive_bitwidth // 8
    WORDS: tl.constexpr = WIDTH // (1 + (pool.dtype.element_ty == tl.int16))
    lines = tl.arange(0, max(WORDS * size // 64, 1)) * (64 // size)
    where = pool + (page_start + offset * WORDS)[:, None] + lines[None, :]
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [where.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def take_in(
    asking, more, peak, mass, total, latent, shared, page_start, offset, written, seen, scale
):
    """One block of entries. `seen` is [entries, queries]."""
    entries = read(latent, page_start, offset, written, asking, asking.shape[0])
    scores = tl.dot(entries, asking)
    if shared is not None:
        scores = tl.dot(
            read(shared, page_start, offset, written, more, more.shape[0]), more, scores
        )
    return weigh_in(entries, scores, peak, mass, total, seen, scale)


@triton.jit
def weigh_in(entries, scores, peak, mass, total, seen, scale):
    scores = tl.where(seen, scores * scale, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 0))
    shrink, shares = tl.exp2(peak - higher)[None, :], tl.exp2(scores - higher[None, :])
    total = tl.dot(entries.T, shares.to(entries.dtype), total * shrink)
    return higher, mass * shrink + shares, total


@triton.jit
def finish(parts, weights, part, real, peak, mass, total, gain, latent, DIM: tl.constexpr):
    """Without `weights` the parts are whole results."""
    mass = tl.sum(mass, 0)
    mass = tl.where(mass == 0, 1.0, mass)
    found = in_order((total * (gain / mass)[None, :]).to(parts.dtype.element_ty).T, latent)
    tl.store(parts + part.to(tl.int64)[:, None] * DIM + tl.arange(0, DIM), found, real[:, None])
    if weights is not None:
        tl.store(weights + part, peak + tl.log2(mass), real)


@triton.jit
def share_of(length, split, splits, BLOCK: tl.constexpr):
    """Where one split of so many entries begins and ends."""
    each = tl.cdiv(tl.cdiv(length, BLOCK), splits) * BLOCK
    return split * each, tl.minimum((split + 1) * each, length)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, weights, out, row_start, row_spans, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row, query = tl.program_id(0), tl.program_id(1)
    d = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    if row_spans is None:
        token, count, first, last = row, 1, row * splits, (row + 1) * splits
    else:
        token, count = row_span(row_start, row)
        first, last = tl.load(row_spans + row), tl.load(row_spans + row + 1)
    wait(OVERLAP)
    release(OVERLAP)
    if query >= count * HEADS:
        return
    peak, mass, total = float("-inf"), 0.0, tl.zeros((COLUMNS,), tl.float32)
    for start in range(first, last, BLOCK):
        nth = start + tl.arange(0, BLOCK)
        part, real = nth.to(tl.int64) * tl.num_programs(1) + query, nth < last
        weight = tl.load(weights + part, real, other=float("-inf"))
        found = tl.load(parts + part[:, None] * DIM + d[None, :], real[:, None], other=0.0)
        higher = tl.maximum(peak, tl.max(weight))
        shrink, shares = tl.exp2(peak - higher), tl.exp2(weight - higher)
        total = total * shrink + tl.sum(shares[:, None] * found, 0)
        peak, mass = higher, mass * shrink + tl.sum(shares)
    tl.store(out + (token * HEADS + query).to(tl.int64) * DIM + d, total / mass)
