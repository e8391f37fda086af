"""One decode step of gated DeltaNet, from the convolution to the gated norm.

Writing the state back would double the step's largest traffic. So a step only appends its key k,
its update u and its decay to the sequence's journal. With G the running sum of log decay,

    S_t = exp(G_t) S_0 + sum_j exp(G_t - G_j) u_j k_j^T,

which gives S_t k and S_t q from one read of S_0. Settling replaces S_0 with S_t.

One kernel does all that needs no S_0, and leaves the update and the output each in the form
b + S_0 p. A second streams S_0 through. As one kernel, the many small steps kept memory idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda.launch import launch, release, silu, softplus, wait
from baton.kernels.interface import DeltaNetMemory, DeltaNetSpec
from baton.scheduler.step import JOURNAL_STEPS


def run_rows(
    x: Tensor, spec: DeltaNetSpec, memory: DeltaNetMemory, batch: Batch, out: Tensor
) -> None:
    grid, sizes = (spec.value_heads, batch.shape.rows), _sizes(memory)
    terms = x.new_empty((batch.shape.rows, spec.value_heads, 4, spec.key_dim), dtype=torch.float32)
    rows = batch.row_count, batch.row_seat, batch.row_slot, batch.row_journaled, x.stride(0)
    weights = spec.conv, spec.decay_rate, spec.dt_bias
    launch(_prepare_terms, grid, x, terms, *weights, *_pools(memory), *rows, **sizes, num_warps=1)
    launch(
        _apply_state,
        grid,
        *(x[:, spec.channels :], terms, out, spec.norm, spec.eps, memory.state, memory.updates),
        *(memory.state.stride(0), memory.updates.stride(0), *rows),
        HEADS=spec.value_heads,
        DIM=spec.key_dim,
        STEPS=JOURNAL_STEPS,
        num_warps=8,
        maxnreg=128,  # two programs to a processor
    )


def settle_delta_net(memory: DeltaNetMemory, journals: Tensor) -> None:
    _, layers, heads, _, _ = memory.state.shape
    launch(_settle, (heads, layers, len(journals)), *_pools(memory), journals, **_sizes(memory))


def _pools(memory: DeltaNetMemory) -> tuple[Tensor | int, ...]:
    """The tensors, then the strides of a slot and of a seat in 4-byte and in narrow elements."""
    wide = memory.state.stride(0), memory.keys.stride(0)
    return *memory, *wide, memory.window.stride(0), memory.inputs.stride(0)


def _sizes(memory: DeltaNetMemory) -> dict[str, int]:
    return {
        "KEY_HEADS": memory.keys.shape[-3],
        "HEADS": memory.state.shape[-3],
        "DIM": memory.state.shape[-1],
        "STEPS": JOURNAL_STEPS,
    }


@triton.jit
def gates(b, a, decay_rate, dt_bias):
    """The update's strength, and the log of the decay."""
    return tl.sigmoid(b.to(tl.float32)), -decay_rate * softplus(a.to(tl.float32) + dt_bias)


@triton.jit
def _past_input(window, inputs, steps, BACK: tl.constexpr, CHANNELS: tl.constexpr):
    """Where the convolution's input of BACK steps ago is: in the journal's ring, or the slot."""
    step = steps - BACK
    return tl.where(step >= 0, inputs + (step & 3) * CHANNELS, window + (3 + step) * CHANNELS)


@triton.jit
def _convolve_past(window, inputs, conv, channel, steps, CHANNELS: tl.constexpr):
    """The convolution's sum over the three inputs before this one, and the weight of this one."""
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(3):
        past = tl.load(_past_input(window, inputs, steps, 3 - tap, CHANNELS) + channel)
        total += past * tl.load(conv + tap * CHANNELS + channel)
    return total, tl.load(conv + 3 * CHANNELS + channel)


@triton.jit
def _prepare_terms(
    x, terms, conv, decay_rate, dt_bias, states, windows, all_inputs, all_keys,
    all_updates, all_decays, slot_stride, seat_stride, narrow_slot_stride, narrow_seat_stride,
    row_count, row_seat, row_slot, row_journaled, x_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, row = tl.program_id(0), tl.program_id(1)
    seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
    steps = tl.load(row_journaled + row)
    if row >= tl.load(row_count):
        wait(OVERLAP)
        return
    key_head, d, j = head // (HEADS // KEY_HEADS), tl.arange(0, DIM), tl.arange(0, STEPS)
    at_q, at_k = key_head * DIM + d, (KEY_HEADS + key_head) * DIM + d
    at_v = (2 * KEY_HEADS + head) * DIM + d
    window, inputs = windows + slot * narrow_slot_stride, all_inputs + seat * narrow_seat_stride
    keys = all_keys + seat * seat_stride + key_head * STEPS * DIM
    updates = all_updates + seat * seat_stride + head * STEPS * DIM
    decays = all_decays + seat * seat_stride + head * STEPS
    entries, kept = j[:, None] * DIM + d[None, :], j < steps
    past_keys = tl.load(keys + entries, kept[:, None], other=0.0)
    past_updates = tl.load(updates + entries, kept[:, None], other=0.0)
    past_decays = tl.load(decays + j, kept, other=0.0)
    decayed = tl.load(decays + steps - 1, steps > 0, other=0.0)
    q, q_tap = _convolve_past(window, inputs, conv, at_q, steps, CHANNELS)
    k, k_tap = _convolve_past(window, inputs, conv, at_k, steps, CHANNELS)
    v, v_tap = _convolve_past(window, inputs, conv, at_v, steps, CHANNELS)
    rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head)
    wait(OVERLAP)
    release(OVERLAP)

    own = x + row * x_stride
    new_q, new_k, new_v = tl.load(own + at_q), tl.load(own + at_k), tl.load(own + at_v)
    scalars = own + CHANNELS + HEADS * DIM + head
    beta, log_decay = gates(tl.load(scalars), tl.load(scalars + HEADS), rate, bias)
    q, k, v = silu(q + new_q * q_tap), silu(k + new_k * k_tap), silu(v + new_v * v_tap)
    q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * DIM**-0.5
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    total, overlap = decayed + log_decay, tl.sum(q * k)
    # With S the decayed state before this token: u = beta v + S p, and the output is
    # S q + (q.k) u = (q.k) beta v + S r.
    p = -beta * k
    r = q + overlap * p
    fades = tl.exp(total - past_decays)
    by_p, by_r = (
        fades * tl.sum(past_keys * p[None, :], 1),
        fades * tl.sum(past_keys * r[None, :], 1),
    )
    result = terms + (row * HEADS + head) * 4 * DIM + d
    tl.store(result, beta * v + tl.sum(by_p[:, None] * past_updates, 0))
    tl.store(result + DIM, tl.exp(total) * p)
    tl.store(result + 2 * DIM, overlap * beta * v + tl.sum(by_r[:, None] * past_updates, 0))
    tl.store(result + 3 * DIM, tl.exp(total) * r)

    leads = head % (HEADS // KEY_HEADS) == 0  # of the heads that share q and k, it stores them
    newest = inputs + (steps & 3) * CHANNELS
    tl.store(newest + at_q, new_q, leads)
    tl.store(newest + at_k, new_k, leads)
    tl.store(newest + at_v, new_v)
    tl.store(keys + steps * DIM + d, k, leads)
    tl.store(decays + steps, total)


@triton.jit
def _apply_state(
    z, terms, out, norm, eps, states, all_updates, slot_stride, seat_stride,
    row_count, row_seat, row_slot, row_journaled, z_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
    steps = tl.load(row_journaled + row)
    if row >= tl.load(row_count):
        wait(OVERLAP)
        return
    # In four bands of columns, so that most of each sum stays inside one thread.
    BAND: tl.constexpr = DIM // 4
    d, band = tl.arange(0, DIM), tl.arange(0, BAND)[None, :]
    cells = states + slot * slot_stride + (head * DIM + d[:, None]) * DIM + band
    state = ()
    for index in tl.static_range(4):
        state += (tl.load(cells + index * BAND, eviction_policy="evict_first"),)  # type: ignore[assignment]
    wait(OVERLAP)
    release(OVERLAP)

    own = terms + (row * HEADS + head) * 4 * DIM
    update, answer = tl.load(own + d), tl.load(own + 2 * DIM + d)
    gate = silu(tl.load(z + row * z_stride + head * DIM + d).to(tl.float32)) * tl.load(norm + d)
    by_p, by_r = tl.zeros((DIM, BAND), tl.float32), tl.zeros((DIM, BAND), tl.float32)
    for index in tl.static_range(4):
        by_p += state[index] * tl.load(own + DIM + index * BAND + band)
        by_r += state[index] * tl.load(own + 3 * DIM + index * BAND + band)
    updates = all_updates + seat * seat_stride + (head * STEPS + steps) * DIM
    tl.store(updates + d, update + tl.sum(by_p, 1))
    answer += tl.sum(by_r, 1)
    answer *= tl.rsqrt(tl.sum(answer * answer) / DIM + eps)
    tl.store(out + (row * HEADS + head) * DIM + d, answer * gate)


@triton.jit
def _settle(
    states, windows, all_inputs, all_keys, all_updates, all_decays,
    slot_stride, seat_stride, narrow_slot_stride, narrow_seat_stride, journals,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    ROWS: tl.constexpr = min(DIM, 32)
    wait(OVERLAP)
    head, layer, journal = tl.program_id(0), tl.program_id(1), journals + 3 * tl.program_id(2)
    seat, slot = tl.load(journal).to(tl.int64), tl.load(journal + 1).to(tl.int64)
    key_head, steps = head // (HEADS // KEY_HEADS), tl.load(journal + 2)
    keys = all_keys + seat * seat_stride + (layer * KEY_HEADS + key_head) * STEPS * DIM
    updates = all_updates + seat * seat_stride + (layer * HEADS + head) * STEPS * DIM
    decays = all_decays + seat * seat_stride + (layer * HEADS + head) * STEPS
    cells = states + slot * slot_stride + (layer * HEADS + head) * DIM * DIM

    d, j = tl.arange(0, DIM)[None, :], tl.arange(0, STEPS)
    kept, total = j < steps, tl.load(decays + steps - 1)
    fades = tl.exp(total - tl.load(decays + j, kept, other=0.0))
    faded = fades[:, None] * tl.load(keys + j[:, None] * DIM + d, kept[:, None], other=0.0)
    for first in tl.range(0, DIM, ROWS, num_stages=3):
        e = first + tl.arange(0, ROWS)[:, None]
        changes = tl.load(updates + j[None, :] * DIM + e, kept[None, :], other=0.0)
        change = tl.dot(changes, faded, input_precision="tf32x3")
        tl.store(cells + e * DIM + d, tl.load(cells + e * DIM + d) * tl.exp(total) + change)

    part = tl.arange(0, 4)[:, None]  # q, k, v, and a spare row
    channel = tl.where(part < 2, part * KEY_HEADS + key_head, 2 * KEY_HEADS + head) * DIM + d
    owned = (part == 2) | ((part < 2) & (head % (HEADS // KEY_HEADS) == 0))
    window = windows + slot * narrow_slot_stride + layer * 3 * CHANNELS
    inputs = all_inputs + seat * narrow_seat_stride + layer * 4 * CHANNELS
    for tap in tl.static_range(3):
        past = tl.load(_past_input(window, inputs, steps, 3 - tap, CHANNELS) + channel, owned)
        tl.debug_barrier()
        tl.store(window + tap * CHANNELS + channel, past, owned)
