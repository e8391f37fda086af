"""One softmax over a token's window, its entries and a sink.

A step's queries and results are its largest tensors, so this kernel also norms and turns the first
and turns the second back. It reads the window where it lies, and has no table of all the entries.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda import latent_softmax as softmax
from baton.kernels.cuda.attend_rows import FLOOR
from baton.kernels.cuda.compress import turn, unit
from baton.kernels.cuda.history import history_arguments, origin_of, recall
from baton.kernels.cuda.latent_softmax import fetch_ahead, read, share_of, weigh_in
from baton.kernels.cuda.launch import chip, launch, release, wait
from baton.kernels.cuda.pages import in_order, loadable
from baton.kernels.cuda.widen import widen_fp8
from baton.kernels.latent import Chosen, Latents
from baton.kernels.windowed import WindowMemory, WindowSpec, origins

LOG2_E = tl.constexpr(softmax.LOG2_E)
FEW_TOKENS, FEW_QUERIES = 4, 16  # so few tokens fill the device only with so few heads together


def attend_window(
    q: Tensor,
    keys: Tensor,
    spec: WindowSpec,
    memory: WindowMemory,
    batch: Batch,
    chosen: Chosen | None,
) -> Tensor:
    (tokens, heads, dim), out, size = q.shape, q.new_empty(q.shape), memory.window.ring.shape[1]
    pools = [each if each is None else loadable(each)[0] for each in memory.entries or (None,) * 3]
    together = min(heads, FEW_QUERIES) if tokens <= FEW_TOKENS else heads
    tiling = tiling_for(together, memory.entries.values if memory.entries else keys)
    most = chosen.entries.shape[1] if chosen else spec.ratio and spec.longest // spec.ratio
    blocks = triton.cdiv(size, tiling.entries) + triton.cdiv(most, tiling.entries)
    groups = triton.cdiv(heads, tiling.queries)
    splits = min(softmax.splits_for(tokens * groups), blocks)
    parts, weights = softmax.new_parts(out, tokens * splits) if splits > 1 else (out, None)
    launch(
        _attend_window,
        (tokens * groups, splits),
        *(q, keys, parts, weights, spec.sinks, spec.rotation, origins(batch), batch.position),
        *(*history_arguments(memory.window), *(chosen or (None, None)), batch.pages),
        *(*pools, *(0 if pool is None else pool.stride(0) for pool in pools)),
        *(q.stride(0), spec.eps, dim**-0.5 * softmax.LOG2_E),
        HEADS=heads,
        DIM=dim,
        TURNED=spec.rotation.shape[1],
        SIZE=size,
        FIRST=spec.first_position,
        RATIO=spec.ratio,
        PAGE=memory.entries.values.shape[1] if memory.entries else 0,
        MOST=most if chosen else 0,
        QUERIES=tiling.queries,
        BLOCK=tiling.entries,
        AHEAD=tiling.ahead,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if weights is not None:
        softmax.merge_splits(parts, weights, out)
    return out


def tiling_for(queries: int, pool: Tensor) -> softmax.Tiling:
    """More entries or fewer warps spill registers, and a second stage of FP8 needs over 99 KB."""
    tiling = softmax.tiling_for(queries, Latents(pool, None))._replace(entries=32)
    if tiling.queries > 16 or (pool.itemsize > 1 and chip().hopper):
        return tiling._replace(warps=8, stages=3 if tiling.queries == 64 else 2)
    return tiling if pool.itemsize > 1 or chip().hopper else tiling._replace(stages=1)


@triton.jit
def _places(table, nth, end, MOST: tl.constexpr, PAGE: tl.constexpr):
    """In the pool. The table is of the chosen entries, or else of the sequence's pages."""
    if MOST:
        return tl.load(table + nth, nth < end, other=0)
    else:
        return tl.load(table + nth // PAGE, nth < end, other=0) * PAGE + nth % PAGE


@triton.jit
def _read_fp8(words, exponents, turned, real, DIM: tl.constexpr, TURNED: tl.constexpr):
    """[entries, DIM], from where the three parts of each begin."""
    ROWS: tl.constexpr = real.shape[0]
    BLOCKS: tl.constexpr = DIM // TURNED
    w, real = tl.arange(0, DIM // 2)[None, :], real[:, None]
    loaded = tl.load(words[:, None] + w, real & (w < (DIM - TURNED) // 2), other=0)
    # Widening puts the even channels first, so it meets each block twice.
    own = tl.load(exponents[:, None] + tl.arange(0, 2 * BLOCKS)[None, :] % BLOCKS, real, other=0)
    scales = (own.to(tl.int32) << 23).to(tl.float32, bitcast=True)[:, :, None]
    plain = in_order(widen_fp8(loaded, scales, turned.dtype.element_ty), words)
    last = tl.load(turned[:, None] + tl.arange(0, TURNED)[None, :], real, other=0.0)
    turns = (tl.arange(0, BLOCKS) == BLOCKS - 1)[None, :, None]
    return tl.where(turns, last[:, None, :], plain.reshape(ROWS, BLOCKS, TURNED)).reshape(ROWS, DIM)


@triton.jit
def _attend_window(
    q, keys, parts, weights, sinks, rotation, origins, positions,
    rings, journals, slot_stride, seat_stride, chosen, counts, pages,
    values, exponents, turned, values_stride, exponents_stride, turned_stride,
    q_stride, eps, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, SIZE: tl.constexpr,
    FIRST: tl.constexpr, RATIO: tl.constexpr, PAGE: tl.constexpr, MOST: tl.constexpr,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    WINDOW: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK * BLOCK  # the entries are counted from here
    token, split = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % GROUPS * QUERIES + tl.arange(0, QUERIES)
    real, t, d = head < HEADS, tl.arange(0, BLOCK), tl.arange(0, DIM)[None, :]
    position, slot, seat, began, start, own_pages = origin_of(origins, positions, token)
    # A sink is an entry whose value is zero, and the first split has it.
    peak = tl.where(split == 0, tl.load(sinks + head, real, other=0.0) * LOG2_E, FLOOR)
    mass = tl.zeros((BLOCK, QUERIES), tl.float32) + ((split == 0) & (t == 0))[:, None]
    total = tl.zeros((DIM, QUERIES), tl.float32)
    wait(OVERLAP)
    release(OVERLAP)
    if MOST:
        table, count = chosen + token * MOST, tl.load(counts + token)
    elif RATIO:
        table, count = pages + own_pages, (position + 1) // RATIO
    else:
        count = 0
    first, end = share_of(WINDOW + count, split, tl.num_programs(1), BLOCK)
    asked = tl.load(q + token * q_stride + head[:, None] * DIM + d, real[:, None], other=0.0)
    asking = turn(unit(asked.to(tl.float32), eps), rotation, position, 1, TURNED).to(asked.dtype).T

    ring, journal = rings + slot * slot_stride, journals + seat * seat_stride
    oldest = tl.minimum(tl.minimum(position + 1 - FIRST, SIZE), end)
    for newest in range(first, oldest, BLOCK):
        back = newest + t
        where = recall(back, token, position, began, start, keys, DIM, ring, journal, SIZE, DIM)
        seen = (back < oldest)[:, None]
        found = tl.load(where[:, None] + d, seen, other=0.0)
        peak, mass, total = weigh_in(found, tl.dot(found, asking), peak, mass, total, seen, scale)

    if RATIO:
        first, end = tl.maximum(first - WINDOW, 0), end - WINDOW
        coming = _places(table, first + t, end, MOST, PAGE)
        for nth in range(first, end, BLOCK):
            page, offset, written = (coming // PAGE).to(tl.int64), coming % PAGE, nth + t < end
            coming = _places(table, nth + BLOCK + t, end, MOST, PAGE)
            if exponents is None:
                if AHEAD:
                    ahead = (coming // PAGE).to(tl.int64) * values_stride
                    fetch_ahead(values, ahead, coming % PAGE, DIM)
                entries = read(values, page * values_stride, offset, written, asking, DIM)
            else:
                entries = _read_fp8(
                    values + page * values_stride + offset * ((DIM - TURNED) // 2),
                    exponents + page * exponents_stride + offset * (DIM // TURNED),
                    turned + page * turned_stride + offset * TURNED, written, DIM, TURNED,
                )  # fmt: skip
            peak, mass, total = weigh_in(
                entries, tl.dot(entries, asking), peak, mass, total, written[:, None], scale
            )

    whole = tl.sum(mass, 0)
    whole = tl.where(whole == 0, 1.0, whole)
    result = (total / whole[None, :]).to(asked.dtype).T.to(tl.float32)
    part = (token * tl.num_programs(1) + split) * HEADS + head
    # Turning is linear, so it can come before the splits are merged.
    result = turn(result, rotation, position, -1, TURNED)
    tl.store(parts + part[:, None] * DIM + d, result, real[:, None])
    if weights is not None:
        tl.store(weights + part, peak + tl.log2(whole), real)
