"""The arithmetic of `vector`'s products, for weights of any format.

A thread has 16 bytes of a row at a time: a piece. Each row is a tensor of its own, [threads,
numbers], or the compiler would pass them through shared memory.
"""

import triton
import triton.language as tl

from baton.kernels.cuda.threads import in_thread, quarters
from baton.kernels.cuda.tiles import RUN
from baton.kernels.cuda.widen import e2m1_code
from baton.kernels.matrix import PACKED_RUN


@triton.constexpr_function
def pieces_in(K, BITS):
    """Of a row. A packed run has as many as a weight has bits."""
    return -(-K // PACKED_RUN) * BITS if BITS else K // 8


@triton.jit
def read_pieces(
    w, scales, expert_stride, scale_stride, expert, first, piece, N: tl.constexpr, K: tl.constexpr,
    BITS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    HALVES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """For each row, a piece as it is stored and its scale. Gate and up rows alternate."""
    ITEMS: tl.constexpr = 4 if BITS else 8
    if BITS:
        w = w.to(tl.pointer_type(tl.int32))
    STRIDE: tl.constexpr = pieces_in(K, BITS) * ITEMS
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
def read_planes(x, piece, real, K: tl.constexpr, BITS: tl.constexpr):
    """The columns of `x` that a piece meets, for each weight of a 16-bit word."""
    IN_RUN: tl.constexpr = BITS if BITS else 16
    first, planes = piece // IN_RUN * RUN + piece % IN_RUN * 8, ()
    for plane in tl.static_range(16 // IN_RUN):
        at = first + plane * 8 * IN_RUN + tl.arange(0, 8)[None, :]
        planes += (tl.load(x + at, real & (at < K), other=0.0).to(tl.float32),)  # type: ignore[assignment]
    return planes


@triton.jit
def with_gains(planes, gains):
    """The planes by a norm's gains, and each thread's sum of their squares before that."""
    weighted, squares = (), 0.0
    for nth in tl.static_range(len(planes)):
        weighted += (planes[nth] * gains[nth],)
        squares += in_thread(planes[nth] * planes[nth])
    return weighted, squares


@triton.jit
def _times_int4(words, scale, planes):
    """A nibble, masked where it is, is a subnormal number: too small by 2 ** 149 at most."""
    both, part = tl.interleave(words, words >> 16), 0.0
    for plane in tl.static_range(4):
        nibbles = (both & 15 << 4 * plane).to(tl.float32, bitcast=True)
        part += in_thread(nibbles * (planes[plane] * 2.0 ** (100 - 4 * plane)))
    marked, inputs = scale.to(tl.int32, bitcast=True), planes[0] + planes[1] + planes[2] + planes[3]
    part = part * 2.0**49 - (marked & 15).to(tl.float32) * in_thread(inputs)
    return part * (marked & -16).to(tl.float32, bitcast=True)


@triton.jit
def _times_mxfp4(words, exponents, planes):
    """One multiplication puts a nibble's sign and its size in place, too small by 2 ** 126."""
    part = 0.0
    for plane in tl.static_range(4):
        pair = words >> plane // 2 * 8 & 0x000F000F << plane % 2 * 4
        copies = pair * (0x10400000 >> plane % 2 * 4), pair * (0x1040 >> plane % 2 * 4)
        nibbles = (tl.interleave(copies[0], copies[1]) & -0x7E400000).to(tl.float32, bitcast=True)
        part += in_thread(nibbles * (planes[plane] * 2.0**100)) * _power_of_two(exponents, plane)
    return part * 2.0**26


@triton.jit
def _in_pairs(CODE: tl.constexpr, REGISTERS: tl.constexpr, arguments):
    """Its results are words of two 16-bit numbers."""
    return tl.inline_asm_elementwise(CODE, REGISTERS, arguments, tl.int32, True, 1)


@triton.jit
def _times_fp8(words, planes):
    both, part = tl.interleave(words, words >> 16), 0.0
    for plane in tl.static_range(2):
        weights = (both >> 8 * plane).to(tl.int8).to(tl.float8e4nv, bitcast=True)
        part += in_thread(weights.to(tl.float16).to(tl.float32) * planes[plane])
    return part


@triton.jit
def _in_float16(planes):
    """A word for each column of the two planes, and the power of two that they are in units of.

    The largest is under 16, so eight products with weights of up to 448 cannot overflow.
    """
    peak = tl.max(tl.maximum(tl.abs(planes[0]), tl.abs(planes[1])), 1, keep_dims=True)
    unit = tl.maximum(peak.to(tl.int32, bitcast=True) & 255 << 23, 4 << 23) - (3 << 23)
    inverse = ((254 << 23) - unit).to(tl.float32, bitcast=True)
    scaled = planes[0] * inverse, planes[1] * inverse
    pairs = _in_pairs("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", scaled)
    even, odd = pairs.reshape(pairs.shape[0], 4, 2).split()
    return (quarters(even), quarters(odd)), unit.to(tl.float32, bitcast=True)


@triton.jit
def _times_fp8_in_pairs(words, inputs):
    """In half the instructions, with eight terms at a time summed in float16."""
    CODE: tl.constexpr = """{
        .reg .b16 even, odd; .reg .b32 weights;
        mov.b32 {even, odd}, $1;
        cvt.rn.f16x2.e4m3x2 weights, even; fma.rn.f16x2 $0, weights, $2, $4;
        cvt.rn.f16x2.e4m3x2 weights, odd; fma.rn.f16x2 $0, weights, $3, $0;
    }"""
    words = quarters(words)
    sums = tl.zeros_like(words[0])
    for nth in tl.static_range(4):
        sums = _in_pairs(CODE, "=&r,r,r,r,r", (words[nth], inputs[0][nth], inputs[1][nth], sums))
    low = sums.to(tl.int16).to(tl.float16, bitcast=True)
    high = (sums >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return low.to(tl.float32) + high.to(tl.float32)


@triton.jit
def _times_mxfp4_in_pairs(words, exponents, planes):
    """The same in fewer instructions, with four terms at a time summed in bfloat16."""
    part = 0.0
    for plane in tl.static_range(4):
        weights = quarters(_in_pairs(e2m1_code(plane, True), "=r,r", [words]))
        halves = (planes[plane] * 2.0**100).reshape(words.shape[0], 4, 2).split()
        inputs = quarters(_in_pairs("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", halves))
        sums = tl.zeros_like(weights[0])
        for nth in tl.static_range(4):
            terms = weights[nth], inputs[nth], sums
            sums = _in_pairs("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", terms)
        low, high = (sums << 16).to(tl.float32, bitcast=True), sums & -0x10000
        part += (low + high.to(tl.float32, bitcast=True)) * _power_of_two(exponents, plane)
    return part * 2.0**26


@triton.jit
def _power_of_two(exponents, BYTE: tl.constexpr):
    return ((exponents >> 8 * BYTE & 255) << 23).to(tl.float32, bitcast=True)


@triton.jit
def add_products(held, planes, totals, share, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """Adds each thread's part of each row's product."""
    IN_PAIRS: tl.constexpr = DTYPE.primitive_bitwidth == 16
    sums = ()
    if BITS == 8 and IN_PAIRS:
        inputs, unit = _in_float16(planes)
        share *= unit
    for nth in tl.static_range(len(held)):
        words, scale = held[nth]
        factor = share
        if BITS == 8:
            part = _times_fp8_in_pairs(words, inputs) if IN_PAIRS else _times_fp8(words, planes)
            factor *= scale
        elif BITS == 0:
            part = in_thread(words.to(tl.float32) * planes[0])
        elif scale.dtype == tl.int32 and tl.bfloat16 == DTYPE:
            part = _times_mxfp4_in_pairs(words, scale, planes)
        elif scale.dtype == tl.int32:
            part = _times_mxfp4(words, scale, planes)
        else:
            part = _times_int4(words, scale, planes)
        sums += (part * factor if totals is None else part * factor + totals[nth],)  # type: ignore[assignment]
    return sums
