"""A sequence's last vectors: where a token finds them, and how they get to its slot."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.windowed import History

ROWS, BAND = 8, 512  # of a ring, to a program


def keep_history(x: Tensor, ring: Tensor, batch: Batch) -> None:
    _, size, channels = ring.shape
    launch(
        _keep_history,
        (triton.cdiv(channels, BAND), triton.cdiv(size, ROWS), batch.shape.chunks),
        *(x, ring, x.stride(0), ring.stride(0), batch.chunk_start, batch.chunk_position),
        *(batch.segment_length, batch.segment_read, batch.segment_write),
        *(batch.shape.rounds, batch.segment_read.stride(0)),
        SIZE=size,
        CHANNELS=channels,
        ROWS=ROWS,
        BAND=BAND,
        num_stages=1,
    )


def settle_history(history: History, began: Tensor, journals: Tensor) -> None:
    _, layers, size, channels = history.ring.shape
    launch(
        _settle_history,
        (triton.cdiv(channels, BAND), layers, len(journals)),
        *(*history_arguments(history), began, journals, began.stride(0)),
        SIZE=size,
        CHANNELS=channels,
        STEPS=history.journal.shape[2],
        BAND=BAND,
    )


def history_arguments(history: History | None) -> tuple[Tensor | int | None, ...]:
    return (*history, *(each.stride(0) for each in history)) if history else (None,) * 4


@triton.jit
def origin_of(origins, positions, token):
    """Its position, and its row of `origins`."""
    own = origins + token * 5
    slot, seat = tl.load(own).to(tl.int64), tl.load(own + 1).to(tl.int64)
    return (
        tl.load(positions + token),
        slot,
        seat,
        tl.load(own + 2),
        tl.load(own + 3),
        tl.load(own + 4),
    )


@triton.jit
def recall(
    back, token, position, began, start, x, x_stride, ring, journal,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Where the vectors are of so many tokens back: in the step's `x`, the journal or the ring."""
    at = position - back
    earlier = tl.where(at < began, ring + at % SIZE * CHANNELS, journal + (at - began) * CHANNELS)
    return tl.where(token - back < start, earlier, x + (token - back) * x_stride)


@triton.jit(do_not_specialize=["rounds", "segment_stride"])
def _keep_history(
    x, rings, x_stride, slot_stride, chunk_start, chunk_position, sizes, reads, writes,
    rounds, segment_stride,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    chunk, channel = tl.program_id(2), tl.program_id(0) * BAND + tl.arange(0, BAND)[None, :]
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    start, first = tl.load(chunk_start + chunk).to(tl.int64), tl.load(chunk_position + chunk)
    read, own = tl.load(reads + chunk).to(tl.int64), rings + row * CHANNELS + channel
    real = (row < SIZE) & (channel < CHANNELS) & (tl.load(sizes + chunk) > 0)
    wait(OVERLAP)
    release(OVERLAP)
    old = tl.load(own + read * slot_stride, real & (read >= 0), other=0.0)
    tl.debug_barrier()  # one of the slots that it writes may be that one
    end = first
    for round in range(rounds):
        size = tl.load(sizes + round * segment_stride + chunk)
        write = tl.load(writes + round * segment_stride + chunk).to(tl.int64)
        end += size
        offset = end - 1 - (end - 1 - row + SIZE) % SIZE - first  # of the row's last token
        wanted = real & (size > 0)
        new = tl.load(x + (start + offset) * x_stride + channel, wanted & (offset >= 0))
        tl.store(own + write * slot_stride, tl.where(offset >= 0, new, old), wanted)


@triton.jit
def _settle_history(
    rings, news, slot_stride, seat_stride, began, journals, began_stride,
    SIZE: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr, BAND: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    channel = tl.program_id(0) * BAND + tl.arange(0, BAND)[None, :]
    layer, own, step = (
        tl.program_id(1),
        journals + tl.program_id(2) * 3,
        tl.arange(0, STEPS)[:, None],
    )
    seat, slot, count = tl.load(own).to(tl.int64), tl.load(own + 1).to(tl.int64), tl.load(own + 2)
    kept = (step < count) & (step >= count - SIZE) & (channel < CHANNELS)
    new = tl.load(news + seat * seat_stride + (layer * STEPS + step) * CHANNELS + channel, kept)
    row = (tl.load(began + seat * began_stride) + step) % SIZE
    tl.store(rings + slot * slot_stride + (layer * SIZE + row) * CHANNELS + channel, new, kept)
