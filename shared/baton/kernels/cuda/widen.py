"""Turns quantized numbers into 16-bit ones inside a kernel.

It moves bits with integer instructions, two numbers to a register. That is faster than the chip's
own conversions to bfloat16, and works on chips that have no FP8 type.
"""

import triton
import triton.language as tl


@triton.jit
def _fma(a, b, c):
    """a b + c, in pairs."""
    if a.dtype == tl.float32:
        return a * b + c
    elif a.dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2
        )
    else:
        return tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2
        )


@triton.constexpr_function
def _byte_code(index, bfloat):
    """Extend each byte by its sign, move it up, and clear the spare copies of the sign."""
    selector = 0xB391 if index else 0xA280
    shift, mask = (4, 0x87F0) if bfloat else (7, 0xBF80)
    return (
        f"prmt.b32 $0, $1, 0, {selector}; shl.b32 $0, $0, {shift}; "
        f"and.b32 $0, $0, {mask * 0x10001};"
    )


@triton.jit
def _bytes(words, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    """An e4m3 exponent and mantissa at the low end of the wide type's, which shrinks the number."""
    if tl.float32 == DTYPE:
        byte = words >> 8 if INDEX else words << 8 >> 8
        return (byte << 7 & -0x4080).to(tl.float16, bitcast=True).to(DTYPE)
    else:
        code: tl.constexpr = _byte_code(INDEX, tl.bfloat16 == DTYPE)
        bits = tl.inline_asm_elementwise(code, "=r,r", [words], tl.int16, True, 2)
        return bits.to(DTYPE, bitcast=True)


@triton.constexpr_function
def _nibble_code(index, bfloat):
    base = 0x4300 if bfloat else 0x6400
    return f"shr.b32 $0, $1, {4 * index}; lop3.b32 $0, $0, 0x000f000f, {base * 0x10001}, 0xea;"


@triton.jit
def _nibbles(words, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    """A nibble at the low end of the mantissa of 128, or in float16 of 1024, which adds the two."""
    if tl.float32 == DTYPE:
        return (words >> 4 * INDEX & 15).to(DTYPE) + 1024
    else:
        code: tl.constexpr = _nibble_code(INDEX, tl.bfloat16 == DTYPE)
        bits = tl.inline_asm_elementwise(code, "=r,r", [words], tl.int16, True, 2)
        return bits.to(DTYPE, bitcast=True)


@triton.jit
def shrunk_fp8(words, DTYPE: tl.constexpr):
    """The e4m3 values of the low bytes of [rows, n] int16, then those of the high bytes.

    They are too small by 2 ** 120 in bfloat16, and otherwise by 2 ** 8.
    """
    both = tl.join(_bytes(words, 0, DTYPE), _bytes(words, 1, DTYPE))
    return both.permute(0, 2, 1).reshape(words.shape[0], 2 * words.shape[1])


@triton.jit
def widen_fp8(words, scale, DTYPE: tl.constexpr):
    """As `shrunk_fp8`, but whole, and times `scale`: [rows, groups, 1] of float32 below 256."""
    ROWS: tl.constexpr = words.shape[0]
    COLUMNS: tl.constexpr = 2 * words.shape[1]
    small = shrunk_fp8(words, DTYPE).reshape(ROWS, scale.shape[1], COLUMNS // scale.shape[1])
    factor = scale * (2.0**120 if tl.bfloat16 == DTYPE else 2.0**8)
    return _fma(small, factor.to(DTYPE), tl.zeros(small.shape, DTYPE)).reshape(ROWS, COLUMNS)


@triton.jit
def widen_int4(words, scale, DTYPE: tl.constexpr):
    """The same for four nibbles, the lowest first. The last bits of `scale` are the zero."""
    ROWS: tl.constexpr = words.shape[0]
    COLUMNS: tl.constexpr = 4 * words.shape[1]
    even = tl.join(_nibbles(words, 0, DTYPE), _nibbles(words, 2, DTYPE))
    odd = tl.join(_nibbles(words, 1, DTYPE), _nibbles(words, 3, DTYPE))
    planes = tl.join(even, odd).reshape(ROWS, COLUMNS // 4, 4).permute(0, 2, 1)
    raised = planes.reshape(ROWS, scale.shape[1], COLUMNS // scale.shape[1])
    marked = scale.to(tl.int32, bitcast=True)
    scale = (marked & -16).to(tl.float32, bitcast=True)
    offset = -((marked & 15).to(tl.float32) + (128.0 if tl.bfloat16 == DTYPE else 1024.0))
    steps = _fma(raised, tl.full(raised.shape, 1, DTYPE), offset.to(DTYPE))
    return _fma(steps, scale.to(DTYPE), tl.zeros(raised.shape, DTYPE)).reshape(ROWS, COLUMNS)


@triton.constexpr_function
def e2m1_code(index, bfloat):
    """Make two copies of each nibble: one with its magnitude in place, and one with its sign."""
    place = 4 * (index % 2)
    alone = f"shr.b32 t, $1, {8 * (index // 2)}; and.b32 t, t, {0x000F000F << place};"
    if bfloat:  # the copies do not overlap, so one multiplication makes both
        copies = f"mul.lo.u32 t, t, {0x1040 >> place}; and.b32 $0, t, 0x81c081c0;"
    else:
        copies = f"shl.b32 u, t, {9 - place}; shl.b32 t, t, {12 - place}; "
        copies += "lop3.b32 $0, t, u, 0x8e008e00, 0xa8;"
    return f"{{ .reg .b32 t, u; {alone} {copies} }}"


@triton.jit
def _mxfp4_piece(words, exponents, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    """As in `_bytes` the bits give a shrunken number: by 2 ** 126 in bfloat16, or else 2 ** 14."""
    if tl.float32 == DTYPE:
        nibble = words >> 4 * INDEX & 15
        small = ((nibble << 9 | nibble << 12) & -0x7200).to(tl.float16, bitcast=True).to(DTYPE)
    else:
        code: tl.constexpr = e2m1_code(INDEX, tl.bfloat16 == DTYPE)
        bits = tl.inline_asm_elementwise(code, "=r,r", [words], tl.int16, True, 2)
        small = bits.to(DTYPE, bitcast=True)
    scale = ((exponents >> 8 * INDEX & 255) << 23).to(tl.float32, bitcast=True)
    # In two steps, since the product of the two factors would overflow for a scale above 2.
    whole = tl.full(small.shape, 2.0**126 if tl.bfloat16 == DTYPE else 2.0**14, tl.float32)
    zeros = tl.zeros(small.shape, DTYPE)
    return _fma(_fma(small, whole.to(DTYPE), zeros), scale.to(DTYPE), zeros)


@triton.jit
def widen_mxfp4(words, exponents, DTYPE: tl.constexpr):
    """One run, whose four pieces each have a byte of `exponents`, [rows, 1, 1] of int32.

    Each is scaled before they are joined. Picking bytes by a range would make the compiler pass
    the widened weights through shared memory.
    """
    ROWS: tl.constexpr = words.shape[0]
    own = exponents.reshape(ROWS, 1)
    even = tl.join(_mxfp4_piece(words, own, 0, DTYPE), _mxfp4_piece(words, own, 2, DTYPE))
    odd = tl.join(_mxfp4_piece(words, own, 1, DTYPE), _mxfp4_piece(words, own, 3, DTYPE))
    return tl.join(even, odd).reshape(ROWS, 32, 4).permute(0, 2, 1).reshape(ROWS, 128)


@triton.jit
def round_to_fp8(x):
    """The e4m3 bytes nearest to float32 numbers, with ties to even, on any chip."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # the sum rounds to 2 ** -9
    sign = x.to(tl.int32, bitcast=True) >> 24 & 128
    return (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)
