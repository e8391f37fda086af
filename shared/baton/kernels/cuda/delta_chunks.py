"""Gated DeltaNet and KDA for prefill chunks: the convolution, a scan, the gated norm.

Between the first and the last, tokens are in scan order, where a round's segments are adjacent.
FlashInfer's scan reads whole blocks and masks by multiplying, so a NaN past a segment's end would
get in. Each segment is therefore filled up to a whole block with tokens that change nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import SCAN_BLOCK_TOKENS, TILE_TOKENS, Batch
from baton.kernels.cuda import kda_scan
from baton.kernels.cuda.delta_rows import log_of_decay
from baton.kernels.cuda.delta_scan import scan
from baton.kernels.cuda.delta_state import output_gate
from baton.kernels.cuda.launch import launch, silu, wait
from baton.kernels.cuda.window import input_at, store_window
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, RecurrentMemory

BLOCK_TOKENS = 8
LOG2_E = tl.constexpr(1.4426950408889634)


def run_chunks(
    x: DeltaInputs, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch, out: Tensor
) -> None:
    inputs = convolve(x, spec, memory, batch)
    if spec.kda:
        answers = kda_scan.scan(*inputs, memory.state, batch)
    else:
        answers = torch.empty_like(inputs[2])
        rounds = batch.segment_bounds, batch.segment_read, batch.segment_write
        for bounds, reads, writes in zip(*rounds, strict=True):
            scan(*inputs, memory.state, bounds, reads, writes, answers)
    gated_norm(answers, x.z, spec, batch, out)


def convolve(
    inputs: DeltaInputs, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The scan's inputs. It also leaves each segment's window in the slot that it writes.

    KDA's decays are logarithms to the base 2. Those fit float16, which is finer than bfloat16.
    """
    x, key_heads, heads, dim = inputs.qkv, spec.key_heads, spec.value_heads, spec.key_dim
    tokens = len(x) + batch.shape.rounds * batch.shape.chunks * SCAN_BLOCK_TOKENS
    tokens -= tokens % SCAN_BLOCK_TOKENS
    q, k = x.new_empty((2, tokens, key_heads, dim))
    v = x.new_empty((tokens, heads, dim))
    beta = x.new_empty((tokens, heads), dtype=torch.float32)
    fine = torch.float16 if x.dtype == torch.bfloat16 else x.dtype
    decay = torch.empty_like(v, dtype=fine) if spec.kda else torch.empty_like(beta)
    launch(
        _convolve,
        (2 * key_heads + heads, batch.shape.tiles),
        *(x, inputs.b, inputs.a, q, k, v, decay, beta, spec.conv, spec.decay_rate, spec.dt_bias),
        *(memory.window, *_tiles(batch)),
        *(batch.segment_bounds, batch.segment_length, batch.segment_read, batch.segment_write),
        batch.shape.rounds,
        *(batch.segment_bounds.stride(0), batch.segment_read.stride(0)),
        *(x.stride(0), inputs.a.stride(0), memory.window.stride(0)),
        KEY_HEADS=key_heads,
        HEADS=heads,
        DIM=dim,
        TILE=TILE_TOKENS,
        BLOCK=BLOCK_TOKENS,
        KDA=spec.kda,
    )
    return q, k, v, decay, beta


def gated_norm(answers: Tensor, z: Tensor, spec: DeltaNetSpec, batch: Batch, out: Tensor) -> None:
    launch(
        _gated_norm,
        (spec.value_heads, batch.shape.tiles),
        *(answers, z, spec.norm, out, *_tiles(batch), z.stride(0), spec.eps),
        HEADS=spec.value_heads,
        DIM=spec.value_dim,
        TILE=TILE_TOKENS,
        KDA=spec.kda,
        num_warps=8,
    )


def _tiles(batch: Batch) -> tuple[Tensor, ...]:
    chunks = batch.chunk_start, batch.chunk_length
    return batch.tile_chunk, batch.tile_offset, *chunks, batch.scan_index


@triton.jit
def _activate(mixed, to_unit_length, target, width, scan_index, valid):
    place = tl.load(scan_index, valid, other=0)
    mixed = silu(mixed)
    scale = tl.where(to_unit_length, tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6), 1.0)
    tl.store(target + place[:, None] * width, mixed * scale[:, None], valid[:, None])


@triton.jit
def _spread_decays(target, rows, rate, bias, scan_index, begin, end, a_stride, WIDTH: tl.constexpr):
    for first in tl.range(begin, end, 16, num_stages=1):
        at = first + tl.arange(0, 16)[:, None]
        a = tl.load(rows + at.to(tl.int64) * a_stride, at < end, other=0.0)
        place = tl.load(scan_index + at, at < end, other=0)
        tl.store(target + place * WIDTH, log_of_decay(a, rate, bias) * LOG2_E, at < end)


@triton.jit(do_not_specialize=["rounds", "bounds_stride", "segment_stride"])
def _convolve(
    x, all_b, all_a, q, k, v, decay, beta, conv, decay_rate, dt_bias, windows,
    tile_chunk, tile_offset, chunk_start, chunk_length, scan_index,
    bounds, sizes, reads, writes, rounds, bounds_stride, segment_stride,
    x_stride, a_stride, slot_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr, KDA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    part, d = tl.program_id(0), tl.arange(0, DIM)[None, :]
    chunk, offset = tl.load(tile_chunk + tl.program_id(1)), tl.load(tile_offset + tl.program_id(1))
    start, length = tl.load(chunk_start + chunk), tl.load(chunk_length + chunk)
    read = tl.load(reads + chunk)
    wait(OVERLAP)
    if offset >= length:
        return
    channel = part * DIM + d
    own = x + start.to(tl.int64) * x_stride
    window = windows + read.to(tl.int64) * slot_stride + channel
    target = q + part * DIM if part < KEY_HEADS else k + (part - KEY_HEADS) * DIM
    width = KEY_HEADS * DIM
    if part >= 2 * KEY_HEADS:
        head = part - 2 * KEY_HEADS
        target, width = v + head * DIM, HEADS * DIM
        step = offset + tl.arange(0, TILE)
        token, real, rate = (start + step).to(tl.int64), step < length, tl.load(decay_rate + head)
        where = tl.load(scan_index + token, real, other=0) * HEADS + head
        b = tl.load(all_b + token * x_stride + head, real)
        if KDA:
            rows = all_a + start.to(tl.int64) * a_stride + head * DIM + d
            bias, end = tl.load(dt_bias + head * DIM + d), tl.minimum(offset + TILE, length)
            _spread_decays(
                decay + head * DIM + d, rows, rate, bias, scan_index + start, offset, end, a_stride,
                HEADS * DIM,
            )  # fmt: skip
        else:
            a = tl.load(all_a + token * a_stride + head, real)
            tl.store(decay + where, tl.exp(log_of_decay(a, rate, tl.load(dt_bias + head))), real)
        tl.store(beta + where, tl.sigmoid(b.to(tl.float32)), real)

    target += d
    width = tl.multiple_of(width, DIM)
    tap_0, tap_1 = tl.load(conv + channel), tl.load(conv + CHANNELS + channel)
    tap_2, tap_3 = tl.load(conv + 2 * CHANNELS + channel), tl.load(conv + 3 * CHANNELS + channel)
    begin = offset
    if offset == 0:
        at, begin = tl.arange(0, BLOCK), BLOCK
        valid, fresh, inputs = at < length, read < 0, own + channel
        mixed = input_at(inputs, window, at - 3, valid, fresh, x_stride, CHANNELS) * tap_0
        mixed += input_at(inputs, window, at - 2, valid, fresh, x_stride, CHANNELS) * tap_1
        mixed += input_at(inputs, window, at - 1, valid, fresh, x_stride, CHANNELS) * tap_2
        mixed += input_at(inputs, window, at, valid, fresh, x_stride, CHANNELS) * tap_3
        _activate(mixed, part < 2 * KEY_HEADS, target, width, scan_index + start + at, valid)
    for first in tl.range(begin, tl.minimum(offset + TILE, length), BLOCK, num_stages=1):
        at = first + tl.arange(0, BLOCK)
        valid = at < length
        rows = own + tl.minimum(at, length - 1).to(tl.int64)[:, None] * x_stride + channel
        mixed = tl.load(rows - 3 * x_stride) * tap_0 + tl.load(rows - 2 * x_stride) * tap_1
        mixed += tl.load(rows - x_stride) * tap_2 + tl.load(rows) * tap_3
        _activate(mixed, part < 2 * KEY_HEADS, target, width, scan_index + start + at, valid)

    # Only a chunk's first tile reads the old window, so it alone may write the new ones. The slot
    # that it read is written by the last segment, if by any.
    if offset == 0:
        end = 0
        for round in range(rounds):
            edge = bounds + round * bounds_stride + chunk
            size = tl.load(sizes + round * segment_stride + chunk)
            padding = tl.load(edge) + size + tl.arange(0, TILE)
            unused = padding < tl.load(edge + 1)
            tl.store(target + padding[:, None] * width, 0.0, unused[:, None])
            if part >= 2 * KEY_HEADS:
                tl.store(beta + padding * HEADS + part - 2 * KEY_HEADS, 0.0, unused)
                if KDA:
                    rests = decay + (padding[:, None] * HEADS + part - 2 * KEY_HEADS) * DIM + d
                    tl.store(rests, 0.0, unused[:, None])
                else:
                    tl.store(decay + padding * HEADS + part - 2 * KEY_HEADS, 1.0, unused)
            end += size
            write = tl.load(writes + round * segment_stride + chunk).to(tl.int64)
            new = windows + write * slot_stride + channel
            store_window(new, own + channel, window, end, size > 0, read < 0, x_stride, CHANNELS)


@triton.jit
def _gated_norm(
    answers, z, norm, out, tile_chunk, tile_offset, chunk_start, chunk_length, scan_index,
    z_stride, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr, KDA: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    channel = tl.program_id(0) * DIM + tl.arange(0, DIM)[None, :]
    chunk = tl.load(tile_chunk + tl.program_id(1))
    at = tl.load(tile_offset + tl.program_id(1)) + tl.arange(0, TILE)[:, None]
    valid = at < tl.load(chunk_length + chunk)
    token = (tl.load(chunk_start + chunk) + at).to(tl.int64)
    place = tl.load(scan_index + token, valid, other=0)
    wait(OVERLAP)
    found = tl.load(answers + place * HEADS * DIM + channel, valid, other=0.0).to(tl.float32)
    gate = tl.load(z + token * z_stride + channel, valid, other=0.0)
    found *= tl.rsqrt(tl.sum(found * found, 1) / DIM + eps)[:, None]
    found *= tl.load(norm + tl.arange(0, DIM))[None, :] * output_gate(gate, KDA)
    tl.store(out + token * HEADS * DIM + channel, found, valid)
