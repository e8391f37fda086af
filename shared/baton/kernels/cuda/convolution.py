"""A causal convolution of width 4. Tokens keep their places in the batch."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import TILE_TOKENS, Batch
from baton.kernels.cuda.launch import launch, release, silu, wait
from baton.kernels.cuda.rows import lanes, row_span
from baton.kernels.cuda.window import convolved, input_at, load_tokens, open_window, store_window

BLOCK_TOKENS = 16
MAX_BAND = 128  # channels to a program


def convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, window: Tensor, ring: Tensor, batch: Batch
) -> Tensor:
    """A decode row's inputs go to its ring, and a segment's last ones to its slot."""
    channels, out = x.shape[1], x.new_empty(x.shape)
    band = min(channels & -channels, MAX_BAND)
    common = x, out, taps, bias, window, x.stride(0), window.stride(0)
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
        launch(
            _convolve_row,
            (channels // band, batch.shape.rows),
            *(*common, ring, ring.stride(0)),
            *(batch.row_start, batch.row_seat, batch.row_slot, batch.row_journaled),
            CHANNELS=channels,
            BAND=band,
            RING=ring.shape[1],
            LANES=lanes(batch),
            num_warps=1,
        )
    return out


@triton.jit
def _activate(total, bias, channel):
    if bias is not None:
        total = silu(total + tl.load(bias + channel))
    return total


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
        total = tl.zeros((BLOCK, BAND), tl.float32)
        for tap in tl.static_range(4):
            past = input_at(inputs, window, at + tap - 3, at < length, read < 0, x_stride, CHANNELS)
            total += past * tl.load(taps + tap * CHANNELS + channel)
        outs = out + (start + at)[:, None] * CHANNELS + channel
        tl.store(outs, _activate(total, bias, channel), (at < length)[:, None])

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
    x, out, taps, bias, windows, x_stride, slot_stride, rings, seat_stride,
    row_start, row_seat, row_slot, row_journaled,
    CHANNELS: tl.constexpr, BAND: tl.constexpr, RING: tl.constexpr, LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row, channel = tl.program_id(1), tl.program_id(0) * BAND + tl.arange(0, BAND)
    start, count = row_span(row_start, row)
    if count == 0:
        wait(OVERLAP)
        return
    window = windows + tl.load(row_slot + row).to(tl.int64) * slot_stride
    ring = rings + tl.load(row_seat + row).to(tl.int64) * seat_stride
    steps = tl.load(row_journaled + row)
    inputs, weights = open_window(window, ring, taps, channel, steps, CHANNELS, RING)
    wait(OVERLAP)
    release(OVERLAP)
    inputs += load_tokens(x + start * x_stride + channel, x_stride, count, LANES)
    for lane in tl.static_range(LANES):
        found = _activate(convolved(inputs, weights, lane), bias, channel)
        tl.store(out + (start + lane) * CHANNELS + channel, found, lane < count)
        tl.store(ring + (steps + lane) % RING * CHANNELS + channel, inputs[3 + lane], lane < count)
