"""All that DeepSeek-V4's attention stores, in one kernel.

A token has a program for its key, one for each compressor, and some for the indexer's queries. None
reads what another writes. A compressor's ends at once unless its token is the last of a group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import windowed
from baton.kernels.batch import Batch
from baton.kernels.cuda.history import history_arguments, origin_of, recall
from baton.kernels.cuda.latent import HEADS_AT_ONCE, require_width
from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.pages import storable, store
from baton.kernels.cuda.widen import round_to_fp8
from baton.kernels.windowed import WindowMemory, WindowSpec, origins

LEAST_PEAK = tl.constexpr(windowed.LEAST_PEAK)
POOLED_AT_ONCE = tl.constexpr(8)  # tokens


def store_window(
    x: Tensor, asking: Tensor | None, spec: WindowSpec, memory: WindowMemory, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    dim, turned, tail = len(spec.norm), spec.rotation.shape[1], x.shape[1] - len(spec.norm)
    index_dim = len(spec.index_compressor.norm) if spec.index_compressor else 0
    require_width("head_dim", dim, 512)
    require_width("qk_rope_head_dim", turned, 64)
    require_width("index_head_dim", index_dim or 128, 128)
    keys, heads = x.new_empty((len(x), dim)), 0 if asking is None else asking.shape[1]
    out = (
        None if asking is None else torch.empty_like(asking, memory_format=torch.contiguous_format)
    )
    pools = *(memory.entries or (None,) * 3), memory.index_keys
    programs = 1 + bool(spec.ratio) + bool(index_dim) + triton.cdiv(heads, HEADS_AT_ONCE)
    launch(
        _store_window,
        (len(x), programs),
        *(x, keys, asking, out, origins(batch), batch.position, batch.entry),
        *(spec.rotation, spec.norm, memory.window.journal, memory.began, memory.began.stride(0)),
        *(memory.window.journal.stride(0), *history_arguments(memory.tail)),
        *(*(spec.compressor or (None, None)), *(spec.index_compressor or (None, None))),
        *(None if pool is None else storable(pool) for pool in pools),
        *(0 if pool is None else pool.stride(0) for pool in pools),
        *(x.stride(0), 0 if asking is None else asking.stride(0), spec.eps),
        DIM=dim,
        TURNED=turned,
        FP8=spec.fp8,
        TAIL=tail,
        RATIO=spec.ratio,
        GROUPS=spec.compressor.groups if spec.compressor else 0,
        PAGE=memory.entries.values.shape[1] if memory.entries else 0,
        INDEX_DIM=index_dim,
        HEADS=heads,
        BLOCK=HEADS_AT_ONCE,
    )
    return keys, out


@triton.jit
def turn(x, rotation, position, DIRECTION: tl.constexpr, TURNED: tl.constexpr):
    """RoPE on the last channels of [rows, channels] of float32."""
    PAIRS: tl.constexpr = x.shape[1] // 2
    pair = tl.arange(0, PAIRS)[None, :] - (PAIRS - TURNED // 2)
    angles = rotation + position.to(tl.int64) * TURNED + pair
    cos = tl.load(angles, pair >= 0, other=1.0)
    sin = tl.load(angles + TURNED // 2, pair >= 0, other=0.0) * DIRECTION
    a, b = x.reshape(x.shape[0], PAIRS, 2).split()
    return tl.join(a * cos - b * sin, b * cos + a * sin).reshape(x.shape)


@triton.jit
def unit(x, eps):
    """An RMS norm of each row, without a weight."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / x.shape[1] + eps)[:, None]


@triton.jit
def _rounded(x, BLOCK: tl.constexpr):
    """[1, channels] as FP8 bytes, its blocks' exponents, and the numbers that those stand for."""
    blocks = x.to(tl.float32).reshape(x.shape[1] // BLOCK, BLOCK)
    least = tl.maximum(tl.max(tl.abs(blocks), 1), LEAST_PEAK) * (1 / 448)
    exponents = least.to(tl.int32, bitcast=True) + 0x7FFFFF >> 23
    codes = round_to_fp8(blocks * (254 - exponents << 23).to(tl.float32, bitcast=True)[:, None])
    wide = codes.to(tl.int32)
    small = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    numbers = small.to(tl.float32) * (exponents + 8 << 23).to(tl.float32, bitcast=True)[:, None]
    return codes.reshape(x.shape), exponents.to(tl.uint8), numbers.reshape(x.shape).to(x.dtype)


@triton.jit
def _pool(
    token, position, began, start, x, x_stride, ring, journal, bias, norm, eps, rotation,
    DIM: tl.constexpr, TAIL: tl.constexpr, RATIO: tl.constexpr, GROUPS: tl.constexpr,
    TURNED: tl.constexpr,
):  # fmt: skip
    """The entry that ends with this token, as [1, DIM]."""
    SIZE: tl.constexpr = RATIO * GROUPS
    d = tl.arange(0, DIM)[None, :]
    peak = tl.full((DIM,), float("-inf"), tl.float32)
    mass, total = tl.zeros((DIM,), tl.float32), tl.zeros((DIM,), tl.float32)
    for newest in tl.range(0, SIZE, POOLED_AT_ONCE, num_stages=3):
        back = newest + tl.arange(0, POOLED_AT_ONCE)
        real = ((back < SIZE) & (back <= position))[:, None]
        half = (GROUPS - 1 - back // RATIO) * DIM
        own = recall(back, token, position, began, start, x, x_stride, ring, journal, SIZE, TAIL)
        where = (own + half)[:, None] + d
        values = tl.load(where, real, other=0.0).to(tl.float32)
        gates = tl.load(where + GROUPS * DIM, real, other=0.0).to(tl.float32)
        place = (RATIO - 1 - back % RATIO) * (GROUPS * DIM) + half
        gates = tl.where(real, gates + tl.load(bias + place[:, None] + d, real), float("-inf"))
        higher = tl.maximum(peak, tl.max(gates, 0))
        shrink, shares = tl.exp(peak - higher), tl.exp(gates - higher[None, :])
        total = total * shrink + tl.sum(shares * values, 0)
        peak, mass = higher, mass * shrink + tl.sum(shares, 0)
    entry = unit((total / mass)[None, :], eps) * tl.load(norm + d)
    return turn(entry, rotation, position + 1 - RATIO, 1, TURNED).to(x.dtype.element_ty)


@triton.jit
def _store_window(
    x, keys, asking, out, origins, positions, places,
    rotation, norm, new_keys, all_began, began_stride,
    keys_stride, rings, journals, slot_stride, seat_stride,
    bias, entry_norm, index_bias, index_norm,
    values, exponents, turned, index_keys,
    values_stride, exponents_stride, turned_stride, index_stride,
    x_stride, asking_stride, eps,
    DIM: tl.constexpr, TURNED: tl.constexpr, FP8: tl.constexpr, TAIL: tl.constexpr,
    RATIO: tl.constexpr, GROUPS: tl.constexpr, PAGE: tl.constexpr, INDEX_DIM: tl.constexpr,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, part, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIM)[None, :]
    wait(OVERLAP)
    release(OVERLAP)
    position, slot, seat, began, start, _ = origin_of(origins, positions, token)
    if part == 0:
        key = unit(tl.load(x + token * x_stride + d).to(tl.float32), eps) * tl.load(norm + d)
        key = turn(key, rotation, position, 1, TURNED).to(x.dtype.element_ty)
        if FP8:
            key = tl.where(d < DIM - TURNED, _rounded(key, TURNED)[2], key)
        tl.store(keys + token * DIM + d, key)
        if seat > 0:
            tl.store(new_keys + seat * keys_stride + (position - began) * DIM + d, key)
            tl.store(all_began + seat * began_stride, began)
            if TAIL:
                c = tl.arange(0, triton.next_power_of_2(TAIL))
                inputs = tl.load(x + token * x_stride + DIM + c, c < TAIL)
                tl.store(
                    journals + seat * seat_stride + (position - began) * TAIL + c, inputs, c < TAIL
                )
    if RATIO:
        ring, journal = rings + slot * slot_stride, journals + seat * seat_stride
        place, ends = tl.load(places + token) // RATIO, (position + 1) % RATIO == 0
        page, offset = (place // PAGE).to(tl.int64), place % PAGE
        if ends & (part == 1):
            entry = _pool(
                token, position, began, start, x + DIM, x_stride, ring, journal,
                bias, entry_norm, eps, rotation, DIM, TAIL, RATIO, GROUPS, TURNED,
            )  # fmt: skip
            if FP8:
                PLAIN: tl.constexpr = DIM - TURNED
                codes, own_exponents, _numbers = _rounded(entry, TURNED)
                block = offset * (DIM // TURNED) + tl.arange(0, DIM // TURNED)
                tl.store(values + page * values_stride + offset * PLAIN + d, codes, d < PLAIN)
                tl.store(exponents + page * exponents_stride + block, own_exponents)
                tl.store(
                    turned + page * turned_stride + offset * TURNED + d - PLAIN, entry, d >= PLAIN
                )
            else:
                tl.store(values + page * values_stride + offset * DIM + d, entry)
    if INDEX_DIM:
        SKIPPED: tl.constexpr = 2 * GROUPS * DIM
        i = tl.arange(0, INDEX_DIM)[None, :]
        if ends & (part == 2):
            index_key = _pool(
                token, position, began, start, x + DIM + SKIPPED, x_stride,
                ring + SKIPPED, journal + SKIPPED, index_bias, index_norm, eps, rotation,
                INDEX_DIM, TAIL, RATIO, GROUPS, TURNED,
            )  # fmt: skip
            store(index_keys + page * index_stride + offset * INDEX_DIM + i, index_key, 1.0)
    if HEADS:  # noqa: SIM102
        if part > 2:
            head = (part - 3) * BLOCK + tl.arange(0, BLOCK)[:, None]
            asked = tl.load(asking + token * asking_stride + head * INDEX_DIM + i, head < HEADS)
            queries = turn(asked.to(tl.float32), rotation, position, 1, TURNED)
            tl.store(out + (token * HEADS + head) * INDEX_DIM + i, queries, head < HEADS)
