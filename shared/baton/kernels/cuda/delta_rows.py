"""One decode step of gated DeltaNet, from the convolution to the gated norm, in one kernel.

Writing the state back would double the step's largest traffic. So a step only appends its key k,
its update u and its decay to the sequence's journal. With G the running sum of log decay,

    S_t = exp(G_t) S_0 + sum_j exp(G_t - G_j) u_j k_j^T,

which gives S_t k and S_t q from one read of S_0. Settling replaces S_0 with S_t.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.batch import JOURNAL_STEPS, Batch
from baton.kernels.cuda.launch import launch, prefetch, release, silu, wait
from baton.kernels.interface import DeltaNetMemory, DeltaNetSpec

KNOBS = dict(MODE=1, AHEAD=0, num_warps=4, maxnreg=255)


def run_rows(
    x: Tensor, spec: DeltaNetSpec, memory: DeltaNetMemory, batch: Batch, out: Tensor
) -> None:
    dim = spec.key_dim
    bulk = TensorDescriptor.from_tensor(memory.state.flatten(1, 2), [1, dim, dim]) if KNOBS["MODE"] == 4 else None
    launch(
        _decode,
        (spec.value_heads, batch.shape.rows),
        bulk,
        *(x, out, spec.conv, spec.decay_rate, spec.dt_bias, spec.norm, spec.eps, *_pools(memory)),
        *(batch.row_count, batch.row_seat, batch.row_slot, batch.row_journaled, x.stride(0)),
        **_sizes(memory),
        **KNOBS,
        num_stages=1,
    )


def settle_delta_net(memory: DeltaNetMemory, journals: Tensor) -> None:
    _, layers, heads, _, _ = memory.state.shape
    launch(_settle, (heads, layers, len(journals)), *_pools(memory), journals, **_sizes(memory))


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
def _add_triples(a, b, c, x, y, z):
    return a + x, b + y, c + z


@triton.jit
def _decode(
    bulk, x, out, conv, decay_rate, dt_bias, norm, eps, states, windows, all_inputs, all_keys,
    all_updates, all_decays, slot_stride, seat_stride, narrow_slot_stride, narrow_seat_stride,
    row_count, row_seat, row_slot, row_journaled, x_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr,
    MODE: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, row, rows = tl.program_id(0), tl.program_id(1), tl.load(row_count)
    key_head, d, j = head // (HEADS // KEY_HEADS), tl.arange(0, DIM), tl.arange(0, STEPS)
    leads = head % (HEADS // KEY_HEADS) == 0  # of the heads that share q and k, it stores them
    at_q, at_k = key_head * DIM + d, (KEY_HEADS + key_head) * DIM + d
    at_v = (2 * KEY_HEADS + head) * DIM + d
    seat, slot, steps = tl.load(row_seat + row), tl.load(row_slot + row), tl.load(row_journaled + row)
    if row >= rows:
        wait(OVERLAP)
        return
    cells = states + slot.to(tl.int64) * slot_stride + head * DIM * DIM
    window = windows + slot.to(tl.int64) * narrow_slot_stride
    inputs = all_inputs + seat.to(tl.int64) * narrow_seat_stride
    keys = all_keys + seat.to(tl.int64) * seat_stride + key_head * STEPS * DIM
    updates = all_updates + seat.to(tl.int64) * seat_stride + head * STEPS * DIM
    decays = all_decays + seat.to(tl.int64) * seat_stride + head * STEPS
    kept = j < steps
    if MODE >= 3:
        prefetch(cells + d * DIM, DIM * 4)
    if AHEAD > 0:
        if row + AHEAD < rows:
            later = tl.load(row_slot + row + AHEAD).to(tl.int64)
            prefetch(states + later * slot_stride + (head * DIM + d) * DIM, DIM * 4)

    past_keys = tl.load(keys + j[:, None] * DIM + d[None, :], kept[:, None], other=0.0)
    past_updates = tl.load(updates + j[None, :] * DIM + d[:, None], kept[None, :], other=0.0)
    past_decays = tl.load(decays + j, kept, other=0.0)
    decayed = tl.load(decays + steps - 1, steps > 0, other=0.0)
    q, q_tap = _convolve_past(window, inputs, conv, at_q, steps, CHANNELS)
    k, k_tap = _convolve_past(window, inputs, conv, at_k, steps, CHANNELS)
    v, v_tap = _convolve_past(window, inputs, conv, at_v, steps, CHANNELS)
    weight, rate, bias = tl.load(norm + d), tl.load(decay_rate + head), tl.load(dt_bias + head)
    if MODE == 4:
        state = bulk.load([slot, head * DIM, 0]).reshape(DIM, DIM)
    elif MODE != 3:
        state = tl.load(cells + d[:, None] * DIM + d[None, :], eviction_policy="evict_first")
    wait(OVERLAP)
    release(OVERLAP)

    own = x + row * x_stride
    new_q, new_k, new_v = tl.load(own + at_q), tl.load(own + at_k), tl.load(own + at_v)
    z = tl.load(own + CHANNELS + head * DIM + d).to(tl.float32)
    scalars = own + CHANNELS + HEADS * DIM + head
    beta, log_decay = gates(tl.load(scalars), tl.load(scalars + HEADS), rate, bias)
    q, k, v = silu(q + new_q * q_tap), silu(k + new_k * k_tap), silu(v + new_v * v_tap)
    qq, kk, qk = tl.reduce((q * q, k * k, q * k), 0, _add_triples)
    q_scale, k_scale = tl.rsqrt(qq + 1e-6) * DIM**-0.5, tl.rsqrt(kk + 1e-6)
    q, k, total = q * q_scale, k * k_scale, decayed + log_decay

    # k and q are the two columns of one operand, so that the tensor cores do all the sums.
    column = tl.arange(0, 16)[None, :]
    probes = tl.where(column == 0, k[:, None], tl.where(column == 1, q[:, None], 0.0))
    if MODE == 2:
        narrow = probes.to(tl.bfloat16)
        overlaps = tl.dot(past_keys.to(tl.bfloat16), narrow) * tl.exp(total - past_decays)[:, None]
        found = tl.dot(past_updates.to(tl.bfloat16), overlaps.to(tl.bfloat16), tl.dot(state.to(tl.bfloat16), narrow) * tl.exp(total))
    elif MODE == 3:
        overlaps = tl.dot(past_keys, probes) * tl.exp(total - past_decays)[:, None]
        found = tl.dot(past_updates, overlaps)
        band = tl.arange(0, 32)
        # k and q go through memory, to be read back a band at a time.
        tl.store(keys + steps * DIM + d, k)
        tl.store(updates + steps * DIM + d, q)
        tl.debug_barrier()
        source = tl.where(column == 0, keys + steps * DIM, updates + steps * DIM)
        direct = tl.zeros((DIM, 16), tl.float32)
        for first in tl.range(0, DIM, 32, num_stages=3):
            part = tl.load(source + (first + band)[:, None], column < 2, other=0.0)
            direct = tl.dot(tl.load(cells + d[:, None] * DIM + (first + band)[None, :]), part, direct)
        found += direct * tl.exp(total)
    else:
        overlaps = tl.dot(past_keys, probes) * tl.exp(total - past_decays)[:, None]
        found = tl.dot(past_updates, overlaps, tl.dot(state, probes) * tl.exp(total))
    update = beta * (v - tl.sum(tl.where(column == 0, found, 0.0), 1))
    answer = tl.sum(tl.where(column == 1, found, 0.0), 1) + update * qk * q_scale * k_scale
    answer *= tl.rsqrt(tl.sum(answer * answer) / DIM + eps) * weight * silu(z)
    tl.store(out + (row * HEADS + head) * DIM + d, answer)

    newest = inputs + (steps & 3) * CHANNELS
    tl.store(newest + at_q, new_q, leads)
    tl.store(newest + at_k, new_k, leads)
    tl.store(newest + at_v, new_v)
    tl.store(keys + steps * DIM + d, k, leads)
    tl.store(updates + steps * DIM + d, update)
    tl.store(decays + steps, total)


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
