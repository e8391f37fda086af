"""A sequence's last three inputs to a convolution of width 4: its slot's window, and its ring."""

import triton
import triton.language as tl


@triton.jit
def input_at(chunk, window, at, valid, fresh, x_stride, CHANNELS: tl.constexpr):
    """The inputs at offsets from the chunk's start. Those before it are in the slot's window."""
    inside = tl.load(chunk + at.to(tl.int64)[:, None] * x_stride, (valid & (at >= 0))[:, None], 0.0)
    before = valid & (at < 0) & ~fresh
    return inside + tl.load(window + (3 + at)[:, None] * CHANNELS, before[:, None], other=0.0)


@triton.jit
def store_window(new, chunk, window, end, wanted, fresh, x_stride, CHANNELS: tl.constexpr):
    """Leave the inputs just before the offset `end` in `new`, which may be `window` itself."""
    entry = tl.arange(0, 4)
    kept = (entry < 3) & wanted
    last = input_at(chunk, window, end - 3 + entry, kept, fresh, x_stride, CHANNELS)
    tl.debug_barrier()
    tl.store(new + entry[:, None] * CHANNELS, last, kept[:, None])


@triton.jit
def past_input(window, ring, step, CHANNELS: tl.constexpr, RING: tl.constexpr):
    """Where the input of a step of the journal is: in its ring, or before its first in the slot."""
    return tl.where(step >= 0, ring + (step & RING - 1) * CHANNELS, window + (3 + step) * CHANNELS)


@triton.jit
def open_window(window, ring, taps, channel, steps, CHANNELS: tl.constexpr, RING: tl.constexpr):
    """For a decode row: the three inputs before it, and the four taps."""
    inputs, weights = (), ()
    for tap in tl.static_range(4):
        weights += (tl.load(taps + tap * CHANNELS + channel),)  # type: ignore[assignment]
        if tap < 3:
            where = past_input(window, ring, steps + tap - 3, CHANNELS, RING)
            inputs += (tl.load(where + channel),)  # type: ignore[assignment]
    return inputs, weights


@triton.jit
def load_tokens(first, stride, count, LANES: tl.constexpr):
    """A tuple, whose loads all begin at once. As a tile, so few rows would cost far more."""
    found = ()
    for lane in tl.static_range(LANES):
        found += (tl.load(first + lane * stride, lane < count, other=0.0),)  # type: ignore[assignment]
    return found


@triton.jit
def convolved(inputs, taps, LANE: tl.constexpr):
    """`inputs` are the three before a row, and then its own."""
    total = inputs[LANE] * taps[0]
    for tap in tl.static_range(1, 4):
        total += inputs[LANE + tap] * taps[tap]
    return total
