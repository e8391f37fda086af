"""A causal convolution of width 4 with a bias and SiLU. Tokens keep their places in the batch."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import TILE_TOKENS, Batch
from baton.kernels.cuda.launch import launch, release, silu, wait
from baton.kernels.cuda.window import input_at, store_window

BLOCK_TOKENS = 16
MAX_BAND = 128  # channels to a program


def convolve(x: Tensor, taps: Tensor, bias: Tensor, windows: Tensor, batch: Batch) -> Tensor:
    """It also leaves each sequence's last inputs in the window of every slot that it writes."""
    channels, out = x.shape[1], x.new_empty(x.shape)
    band = min(channels & -channels, MAX_BAND)
    common = x, out, taps, bias, windows, x.stride(0), windows.stride(0)
    if batch.shape.chunks:
        launch(
            _convolve_tile,
            (channels // band, batch.shape.tiles),
            *(*common, batch.tile_chunk, batch.tile_offset, batch.chunk_start, batch.chunk_length),
            *(batch.segment_length, batch.segment_read, batch.segment_write),
            *(batch.shape.rounds, batch.segment_read.stride(0)),
            CHANNELS=channels,
            BAND=band,
            TILE=TILE_TOKENS,
            BLOCK=BLOCK_TOKENS,
            num_stages=1,
        )
    if batch.shape.rows:
        grid, rows = (channels // band, batch.shape.rows), (batch.row_count, batch.row_slot)
        launch(_convolve_row, grid, *common, *rows, CHANNELS=channels, BAND=band, num_warps=1)
    return out


@triton.jit(do_not_specialize=["rounds", "segment_stride"])
def _convolve_tile(
    x, out, taps, bias, windows, x_stride, slot_stride,
    tile_chunk, tile_offset, chunk_start, chunk_length, sizes, reads, writes,
    rounds, segment_stride,
    CHANNELS: tl.constexpr, BAND: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    chunk, offset = tl.load(tile_chunk + tl.program_id(1)), tl.load(tile_offset + tl.program_id(1))
    start, length = tl.load(chunk_start + chunk).to(tl.int64), tl.load(chunk_length + chunk)
    read = tl.load(reads + chunk)
    wait(OVERLAP)
    if offset >= length:
        return
    channel = tl.program_id(0) * BAND + tl.arange(0, BAND)[None, :]
    inputs = x + start * x_stride + channel
    window = windows + read.to(tl.int64) * slot_stride + channel
    for first in range(offset, tl.minimum(offset + TILE, length), BLOCK):
        at = first + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK, BAND), tl.float32) + tl.load(bias + channel)
        for tap in tl.static_range(4):
            past = input_at(inputs, window, at + tap - 3, at < length, read < 0, x_stride, CHANNELS)
            total += past * tl.load(taps + tap * CHANNELS + channel)
        outs = out + (start + at)[:, None] * CHANNELS + channel
        tl.store(outs, silu(total), (at < length)[:, None])

    # Only a chunk's first tile reads the old window, so it alone may write the new ones.
    if offset == 0:
        end = 0
        for round in range(rounds):
            size = tl.load(sizes + round * segment_stride + chunk)
            end += size
            write = tl.load(writes + round * segment_stride + chunk).to(tl.int64)
            new = windows + write * slot_stride + channel
            store_window(new, inputs, window, end, size > 0, read < 0, x_stride, CHANNELS)


@triton.jit
def _convolve_row(
    x, out, taps, bias, windows, x_stride, slot_stride, row_count, row_slot,
    CHANNELS: tl.constexpr, BAND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(1), tl.program_id(0) * BAND + tl.arange(0, BAND)
    if row >= tl.load(row_count):
        wait(OVERLAP)
        return
    window = windows + tl.load(row_slot + row).to(tl.int64) * slot_stride + channel
    middle, latest = tl.load(window + CHANNELS), tl.load(window + 2 * CHANNELS)
    total = tl.load(bias + channel) + tl.load(window) * tl.load(taps + channel)
    total += middle * tl.load(taps + CHANNELS + channel)
    total += latest * tl.load(taps + 2 * CHANNELS + channel)
    tap = tl.load(taps + 3 * CHANNELS + channel)
    wait(OVERLAP)
    release(OVERLAP)
    new = tl.load(x + row * x_stride + channel)
    tl.store(out + row * CHANNELS + channel, silu(total + new * tap))
    tl.debug_barrier()
    tl.store(window, middle)
    tl.store(window + CHANNELS, latest)
    tl.store(window + 2 * CHANNELS, new)
