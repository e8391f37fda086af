"""One decode step of gated DeltaNet, from the convolution to the gated norm, in one kernel.

Writing the state back would double the step's largest traffic. So a step only appends its key k,
its update u and its decay to the sequence's journal. With G the running sum of log decay,

    S_t = exp(G_t) S_0 + sum_j exp(G_t - G_j) u_j k_j^T,

which gives S_t k and S_t q from one read of S_0. Every JOURNAL_STEPS steps S_t replaces S_0.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import JOURNAL_STEPS, Batch
from baton.kernels.cuda.launch import launch, release, silu, wait
from baton.kernels.interface import DeltaNetMemory, DeltaNetSpec

# Beside chunks a graph has room for many rows that are seldom there, so fewer programs take turns.
ROWS_BESIDE_CHUNKS = 32


def run_rows(
    x: Tensor, spec: DeltaNetSpec, memory: DeltaNetMemory, batch: Batch, out: Tensor, warps: int = 8, regs: int = 128
) -> None:
    rows = min(batch.shape.rows, ROWS_BESIDE_CHUNKS) if batch.shape.chunks else batch.shape.rows
    launch(
        _decode,
        (spec.value_heads, rows),
        *(x, out, spec.conv, spec.decay_rate, spec.dt_bias, spec.norm, spec.eps, *_pools(memory)),
        *(batch.counts, batch.row_seat, batch.row_slot, batch.row_journaled, x.stride(0)),
        **_sizes(memory),
        WARPS=warps,
        num_warps=warps,
        num_stages=1,
        maxnreg=regs,
    )


def settle_delta_net(memory: DeltaNetMemory, seat: int, slot: int, steps: int) -> None:
    _, layers, heads, _, _ = memory.state.shape
    arguments = *_pools(memory), seat, slot, steps
    launch(_settle, (heads, layers), *arguments, **_sizes(memory), num_warps=8)


def _pools(memory: DeltaNetMemory) -> tuple[Tensor | int, ...]:
    """The tensors, then the strides of a slot and of a seat in 4-byte and in narrow elements."""
    tensors = memory.state, memory.window, memory.inputs, memory.keys, memory.updates, memory.decays
    wide = memory.state.stride(0), memory.keys.stride(0)
    return *tensors, *wide, memory.window.stride(0), memory.inputs.stride(0)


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
    rate = a.to(tl.float32) + dt_bias
    grown = tl.exp(rate)
    # log(1 + x) loses a small x, and slowly decaying heads have nothing else.
    softplus = tl.where(grown < 1e-2, grown * (1 - grown * (0.5 - grown / 3)), tl.log(1 + grown))
    return tl.sigmoid(b.to(tl.float32)), -decay_rate * tl.where(rate > 20, rate, softplus)


@triton.jit
def _past_input(window, inputs, channel, steps, BACK: tl.constexpr, CHANNELS: tl.constexpr):
    """The convolution's input BACK steps ago: in the journal if it is that long, else the slot."""
    row = inputs + (steps - BACK) * CHANNELS if steps >= BACK else window + (3 + steps - BACK) * CHANNELS
    return tl.load(row + channel)


@triton.jit
def _fold(cells, keys, updates, decays, steps, DIM: tl.constexpr):
    """Add the journal's first `steps` entries to the state in memory."""
    ROWS: tl.constexpr = min(DIM, 32)
    d, j = tl.arange(0, DIM)[None, :], tl.arange(0, 16)
    kept, total = j < steps, tl.load(decays + steps - 1)
    fades = tl.exp(total - tl.load(decays + j, kept, other=0.0))
    faded = fades[:, None] * tl.load(keys + j[:, None] * DIM + d, kept[:, None], other=0.0)
    for first in tl.range(0, DIM, ROWS, num_stages=1):
        e = first + tl.arange(0, ROWS)[:, None]
        state = tl.load(cells + e * DIM + d) * tl.exp(total)
        changes = tl.load(updates + j[None, :] * DIM + e, kept[None, :], other=0.0)
        tl.store(cells + e * DIM + d, tl.dot(changes, faded, state, input_precision="ieee"))


@triton.jit
def _decode(
    x, out, conv, decay_rate, dt_bias, norm, eps, states, windows, all_inputs, all_keys,
    all_updates, all_decays, slot_stride, seat_stride, narrow_slot_stride, narrow_seat_stride,
    counts, row_seat, row_slot, row_journaled, x_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr,
    WARPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, row, rows = tl.program_id(0), tl.program_id(1), tl.load(counts)
    key_head = head // (HEADS // KEY_HEADS)
    d, j, part = tl.arange(0, DIM), tl.arange(0, STEPS), tl.arange(0, WARPS)[:, None]
    # The head's q, k and v are the first rows of one block. It has a row for each warp, which
    # gives it the state's layout in registers; the spare ones repeat v.
    first = tl.where(part < 2, part * KEY_HEADS + key_head, 2 * KEY_HEADS + head)
    channel = first * DIM + d[None, :]
    stores = (part == 2) | ((part < 2) & (head % (HEADS // KEY_HEADS) == 0))
    if row >= rows:
        wait(OVERLAP)
    while row < rows:
        seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
        steps = tl.load(row_journaled + row)
        cells = states + slot * slot_stride + head * DIM * DIM
        window = windows + slot * narrow_slot_stride
        inputs = all_inputs + seat * narrow_seat_stride
        keys = all_keys + seat * seat_stride + key_head * STEPS * DIM
        updates = all_updates + seat * seat_stride + head * STEPS * DIM
        decays = all_decays + seat * seat_stride + head * STEPS
        entries, kept = j[:, None] * DIM + d[None, :], j < steps

        state = tl.load(cells + d[:, None] * DIM + d[None, :])
        past_keys = tl.load(keys + entries, kept[:, None], other=0.0)
        past_updates = tl.load(updates + entries, kept[:, None], other=0.0)
        past_decays = tl.load(decays + j, kept, other=0.0)
        decayed = tl.load(decays + steps - 1, steps > 0, other=0.0)
        oldest = _past_input(window, inputs, channel, steps, 3, CHANNELS)
        older = _past_input(window, inputs, channel, steps, 2, CHANNELS)
        old = _past_input(window, inputs, channel, steps, 1, CHANNELS)
        mixed = oldest * tl.load(conv + channel) + older * tl.load(conv + CHANNELS + channel)
        mixed += old * tl.load(conv + 2 * CHANNELS + channel)
        last_tap, weight = tl.load(conv + 3 * CHANNELS + channel), tl.load(norm + d)
        rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head)
        wait(OVERLAP)
        release(OVERLAP)

        own = x + row * x_stride
        new = tl.load(own + channel)
        z = tl.load(own + CHANNELS + head * DIM + d).to(tl.float32)
        scalars = own + CHANNELS + HEADS * DIM + head
        beta, log_decay = gates(tl.load(scalars), tl.load(scalars + HEADS), rate, bias)
        mixed = silu(mixed + new * last_tap)
        unit = mixed * tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6)[:, None]
        q = tl.sum(tl.where(part == 0, unit, 0.0), 0) * DIM**-0.5
        k = tl.sum(tl.where(part == 1, unit, 0.0), 0)
        v = tl.sum(tl.where(part == 2, mixed, 0.0), 0)

        total = decayed + log_decay
        fades = tl.exp(total - past_decays)
        by_key = fades * tl.sum(past_keys * k[None, :], 1)
        by_query = fades * tl.sum(past_keys * q[None, :], 1)
        recalled = tl.exp(total) * tl.sum(state * k[None, :], 1)
        answer = tl.exp(total) * tl.sum(state * q[None, :], 1)
        update = beta * (v - recalled - tl.sum(by_key[:, None] * past_updates, 0))
        answer += tl.sum(by_query[:, None] * past_updates, 0) + update * tl.sum(k * q)
        answer *= tl.rsqrt(tl.sum(answer * answer) / DIM + eps) * weight * silu(z)
        tl.store(out + (row * HEADS + head) * DIM + d, answer)

        # Heads that share a key store the same values, so that each can read its own back.
        tl.store(keys + steps * DIM + d, k)
        tl.store(updates + steps * DIM + d, update)
        tl.store(decays + steps, total)
        if steps < STEPS - 1:
            tl.store(inputs + steps * CHANNELS + channel, new, stores)
        else:
            # No program reads the slot's window on this step, since the journal is longer.
            tl.store(window + channel, older, stores)
            tl.store(window + CHANNELS + channel, old, stores)
            tl.store(window + 2 * CHANNELS + channel, new, stores)
            tl.debug_barrier()
            _fold(cells, keys, updates, decays, STEPS, DIM)
        row += tl.num_programs(1)


@triton.jit(do_not_specialize=["seat", "slot", "steps"])
def _settle(
    states, windows, all_inputs, all_keys, all_updates, all_decays,
    slot_stride, seat_stride, narrow_slot_stride, narrow_seat_stride, seat, slot, steps,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    wait(OVERLAP)
    head, layer, d = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    key_head, seat, slot = head // (HEADS // KEY_HEADS), seat.to(tl.int64), slot.to(tl.int64)
    keys = all_keys + seat * seat_stride + (layer * KEY_HEADS + key_head) * STEPS * DIM
    updates = all_updates + seat * seat_stride + (layer * HEADS + head) * STEPS * DIM
    decays = all_decays + seat * seat_stride + (layer * HEADS + head) * STEPS
    cells = states + slot * slot_stride + (layer * HEADS + head) * DIM * DIM
    _fold(cells, keys, updates, decays, steps, DIM)

    part = tl.arange(0, 4)[:, None]
    channel = tl.where(part < 2, part * KEY_HEADS + key_head, 2 * KEY_HEADS + head) * DIM + d[None, :]
    stores = (part == 2) | ((part < 2) & (head % (HEADS // KEY_HEADS) == 0))
    window = windows + slot * narrow_slot_stride + layer * 3 * CHANNELS
    inputs = all_inputs + seat * narrow_seat_stride + layer * STEPS * CHANNELS
    oldest = _past_input(window, inputs, channel, steps, 3, CHANNELS)
    older = _past_input(window, inputs, channel, steps, 2, CHANNELS)
    old = _past_input(window, inputs, channel, steps, 1, CHANNELS)
    tl.debug_barrier()
    tl.store(window + channel, oldest, stores)
    tl.store(window + CHANNELS + channel, older, stores)
    tl.store(window + 2 * CHANNELS + channel, old, stores)
