"""Mamba-2: the convolution, an update for decode rows or a scan for chunks, and the gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.cuda.convolution import convolve
from baton.kernels.cuda.launch import launch, release, silu, softplus, wait
from baton.kernels.cuda.rows import lanes, row_span, running_sum
from baton.kernels.recurrent import Mamba2Spec, RecurrentMemory

BLOCK_TOKENS = 32
# With four warps, Triton uses Hopper's wgmma. The ptxas of Triton 3.6 then leaves the address of
# one operand unset, and the scan reads the wrong shared memory.
SCAN_WARPS = 1
# Rows of a head's state that one program takes.
SCAN_BAND = 16
UPDATE_CELLS = 8192  # of the state, to a program of two warps


def mamba2(x: Tensor, spec: Mamba2Spec, memory: RecurrentMemory, batch: Batch) -> Tensor:
    if not {spec.head_dim, spec.state_dim} <= {16, 32, 64, 128, 256} or len(spec.conv) != 4:
        raise SetupError(
            "The GPU kernels need mamba_d_head and mamba_d_state to be powers of two from 16 to "
            "256, and a convolution of width 4: use --device cpu."
        )
    _, inputs, dt = x.split([spec.inner, spec.channels, spec.heads], dim=-1)
    mixed = convolve(inputs, spec.conv, spec.conv_bias, memory.window, memory.ring, batch)
    out, states = x.new_empty((len(x), spec.inner)), memory.state
    common = mixed, dt, out, states, spec.decay_rate, spec.dt_bias, spec.skip, *spec.dt_limit
    strides = x.stride(0), states.stride(0)
    sizes = {
        "HEADS": spec.heads,
        "GROUPS": spec.groups,
        "DIM": spec.head_dim,
        "STATE": spec.state_dim,
    }
    if batch.shape.chunks:
        launch(
            _scan,
            (spec.inner // SCAN_BAND, batch.shape.chunks),
            *(*common, *strides, batch.chunk_start),
            *(batch.segment_length, batch.segment_read, batch.segment_write),
            *(batch.shape.rounds, batch.segment_read.stride(0)),
            **sizes,
            BAND=SCAN_BAND,
            BLOCK=BLOCK_TOKENS,
            num_warps=SCAN_WARPS,
            num_stages=2,  # on an H100, one is a quarter slower and three take over twice as long
        )
    if batch.shape.rows:
        band = min(UPDATE_CELLS // spec.state_dim, spec.head_dim)
        launch(
            _update,
            (spec.inner // band, batch.shape.rows),
            *(*common, *strides, memory.keys, memory.updates, memory.decays, memory.keys.stride(0)),
            *(batch.row_start, batch.row_seat, batch.row_slot, batch.row_journaled),
            **sizes,
            BAND=band,
            STEPS=memory.decays.shape[-1],
            LANES=lanes(batch),
            num_warps=2,
        )
    return out


def gated_norm(y: Tensor, z: Tensor, spec: Mamba2Spec) -> Tensor:
    width = spec.inner // spec.groups
    block = triton.next_power_of_2(width)
    launch(
        _gated_norm,
        (len(y), spec.groups),
        *(y, z, spec.norm, z.stride(0), spec.eps),
        INNER=spec.inner,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 8),  # so that a thread loads 16 bytes at once
    )
    return y


@triton.jit
def _time_step(raw, bias, least, most):
    return tl.minimum(tl.maximum(softplus(raw.to(tl.float32) + bias), least), most)


@triton.jit(do_not_specialize=["rounds", "segment_stride"])
def _scan(
    mixed, dts, out, states, decay_rate, dt_bias, skips, least, most, dt_stride, slot_stride,
    chunk_start, sizes, reads, writes, rounds, segment_stride,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr,
    BAND: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One band of one chunk. The state stays in registers from each segment to the next."""
    CHANNELS: tl.constexpr = HEADS * DIM + 2 * GROUPS * STATE
    head, chunk = tl.program_id(0) * BAND // DIM, tl.program_id(1)
    wait(OVERLAP)
    if tl.load(sizes + chunk) == 0:
        return
    t, n = tl.arange(0, BLOCK), tl.arange(0, STATE)
    channel = tl.program_id(0) * BAND + tl.arange(0, BAND)[None, :]
    rate, bias, skip = tl.load(decay_rate + head), tl.load(dt_bias + head), tl.load(skips + head)
    at_u = t[:, None] * CHANNELS + channel
    at_b = t[:, None] * CHANNELS + HEADS * DIM + head // (HEADS // GROUPS) * STATE + n[None, :]
    cells = channel * STATE + n[:, None]  # transposed, so that its tile is tall
    read, start = tl.load(reads + chunk).to(tl.int64), tl.load(chunk_start + chunk)
    state = tl.load(states + read * slot_stride + cells, read >= 0, other=0.0)

    for round in range(rounds):
        size = tl.load(sizes + round * segment_stride + chunk)
        for done in range(0, size, BLOCK):
            first, valid = (start + done).to(tl.int64), done + t < size
            own = mixed + first * CHANNELS
            raw = tl.load(dts + first * dt_stride + t * dt_stride + head, valid, other=0.0)
            u = tl.load(own + at_u, valid[:, None], other=0.0)
            b = tl.load(own + at_b, valid[:, None], other=0.0)
            c = tl.load(own + at_b + GROUPS * STATE, valid[:, None], other=0.0)
            dt = tl.where(valid, _time_step(raw, bias, least, most), 0.0)
            total = tl.cumsum(-rate * dt, 0)
            whole = tl.min(total)

            between = tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)) * dt[None, :]
            shares = tl.where(t[:, None] >= t[None, :], tl.dot(c, b.T) * between, 0.0)
            found = tl.dot(c, state.to(c.dtype)) * tl.exp(total)[:, None] + skip * u
            found = tl.dot(shares.to(u.dtype), u, found)
            outs = out + first * HEADS * DIM + t[:, None] * HEADS * DIM + channel
            tl.store(outs, found, valid[:, None])
            faded = u * (tl.exp(whole - total) * dt)[:, None]
            state = tl.dot(b.T, faded.to(b.dtype), state * tl.exp(whole))
        write = tl.load(writes + round * segment_stride + chunk).to(tl.int64)
        tl.store(states + write * slot_stride + cells, state, size > 0)
        start += size


@triton.jit
def _update(
    mixed, dts, out, states, decay_rate, dt_bias, skips, least, most, dt_stride, slot_stride,
    all_keys, all_updates, all_decays, seat_stride, row_start, row_seat, row_slot, row_journaled,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr,
    BAND: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One band of one decode row: its tokens join the journal, and read that and the slot."""
    CHANNELS: tl.constexpr = HEADS * DIM + 2 * GROUPS * STATE
    first, row = tl.program_id(0) * BAND, tl.program_id(1)
    start, count = row_span(row_start, row)
    if count == 0:
        wait(OVERLAP)
        return
    head, group, steps = (
        first // DIM,
        first // (HEADS // GROUPS * DIM),
        tl.load(row_journaled + row),
    )
    seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
    e, n, i, j = tl.arange(0, BAND), tl.arange(0, STATE), tl.arange(0, LANES), tl.arange(0, STEPS)
    cells = states + slot * slot_stride + (first + e[:, None]) * STATE + n[None, :]
    state = tl.load(cells, eviction_policy="evict_first")
    keys = all_keys + seat * seat_stride + (group * STEPS + j[:, None]) * STATE + n[None, :]
    updates = all_updates + seat * seat_stride + head * STEPS * DIM + first % DIM
    updates += j[None, :] * DIM + e[:, None]
    decays = all_decays + seat * seat_stride + head * STEPS
    kept, new = j < steps, (j >= steps) & (j < steps + count)
    b, u = tl.load(keys, kept[:, None], other=0.0), tl.load(updates, kept[None, :], other=0.0)
    totals = tl.load(decays + tl.minimum(j, steps - 1), steps > 0, other=0.0)
    rate, bias, skip = tl.load(decay_rate + head), tl.load(dt_bias + head), tl.load(skips + head)
    wait(OVERLAP)
    release(OVERLAP)

    token, at_b = start + j - steps, HEADS * DIM + group * STATE
    raw = tl.load(dts + token * dt_stride + head, new, other=0.0)
    dt = tl.where(new, _time_step(raw, bias, least, most), 0.0)
    totals += running_sum(-rate * dt[None, :], j[:, None])
    b += tl.load(mixed + token[:, None] * CHANNELS + at_b + n[None, :], new[:, None], other=0.0)
    inputs = mixed + token[None, :] * CHANNELS + first + e[:, None]
    u += dt[None, :] * tl.load(inputs, new[None, :], other=0.0)
    tl.store(keys, b, new[:, None] & (first % (HEADS // GROUPS * DIM) == 0))
    tl.store(updates, u, new[None, :])
    tl.store(decays + j, totals, new & (first % DIM == 0))

    own, real = mixed + (start + i)[None, :] * CHANNELS, (i < count)[None, :]
    c = tl.load(own + at_b + GROUPS * STATE + n[:, None], real, other=0.0).to(tl.float32)
    before = j[:, None] - (steps + i)[None, :]
    total = tl.sum(tl.where(before == 0, totals[:, None], 0.0), 0)[None, :]
    shares = tl.where(before <= 0, tl.dot(b, c) * tl.exp(total - totals[:, None]), 0.0)
    found = tl.dot(state, c) * tl.exp(total) + skip * tl.load(own + first + e[:, None], real)
    outs = out + (start + i)[None, :] * HEADS * DIM + first + e[:, None]
    tl.store(outs, tl.dot(u, shares, found), real)


@triton.jit
def _gated_norm(
    out, z, norm, z_stride, eps,
    INNER: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < WIDTH
    channel = tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    weight = tl.load(norm + channel, inside)
    wait(OVERLAP)
    release(OVERLAP)
    found = tl.load(out + token * INNER + channel, inside, other=0.0).to(tl.float32)
    found *= silu(tl.load(z + token * z_stride + channel, inside, other=0.0).to(tl.float32))
    found *= tl.rsqrt(tl.sum(found * found) / WIDTH + eps)
    tl.store(out + token * INNER + channel, found * weight, inside)
