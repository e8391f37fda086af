"""The window: a sequence's last three inputs to a convolution of width 4, kept in its slot."""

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
