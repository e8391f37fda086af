"""Sums over a program's threads, for kernels whose tensors are [threads, numbers].

`tl.sum` takes five shuffles for every row, and barriers for every call. Here n rows take about n
shuffles, and several sums share their barriers.
"""

import triton
import triton.language as tl


@triton.jit
def quarters(values):
    """The columns of [threads, 4]."""
    even, odd = values.reshape(values.shape[0], 1, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def in_thread(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def swapped(values, BIT: tl.constexpr):
    """Each thread gets the value of the one whose number differs by BIT, a power of two."""
    bits = values.to(tl.int32, bitcast=True).reshape(values.shape[0] // (2 * BIT), 2, BIT)
    bits ^= tl.xor_sum(bits, 1, keep_dims=True)
    return bits.reshape(values.shape).to(tl.float32, bitcast=True)


@triton.jit
def _halved(parts, BIT: tl.constexpr):
    """Of two threads, each takes half of the parts and adds the other's to its own, and so on."""
    if len(parts) == 1:
        return parts[0]
    else:
        HALF: tl.constexpr = len(parts) // 2
        upper, kept = tl.arange(0, parts[0].shape[0])[:, None] & BIT != 0, ()
        for nth in tl.static_range(HALF):
            low, high = parts[nth], parts[HALF + nth]
            kept += (tl.where(upper, high, low) + swapped(tl.where(upper, low, high), BIT),)  # type: ignore[assignment]
        return _halved(kept, BIT // 2)


@triton.jit
def in_warp(parts):
    """Sums n tensors of [threads, 1] over each warp. Each sum goes to a run of 32 / n threads."""
    total = _halved(parts, 16)
    for power in tl.static_range(5):
        if 1 << power < 32 // len(parts):
            total += swapped(total, 1 << power)
    return total


@triton.jit
def by_warp(parts):
    """The same sums as [warps, n]."""
    total = _halved(parts, 16)
    return tl.sum(total.reshape(total.shape[0] // 32, len(parts), 32 // len(parts)), 2)


@triton.jit
def _add_two(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def _add_three(a, b, c, other_a, other_b, other_c):
    return a + other_a, b + other_b, c + other_c


@triton.jit
def over_warps(sums):
    """Finishes up to three results of `by_warp`."""
    if len(sums) == 1:
        return (tl.sum(sums[0], 0),)
    elif len(sums) == 2:
        return tl.reduce(sums, 0, _add_two)
    else:
        return tl.reduce(sums, 0, _add_three)
