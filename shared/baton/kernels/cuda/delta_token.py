"""Gated DeltaNet and KDA for so few rows of one token that each head has a processor to itself.

Their time goes to waiting and not to reading, so one kernel does the work of `delta_rows`' two.
Tensors are [threads, numbers]. A warp has 16 rows of the state and two entries of the journal, and
each of its threads has four columns of them. Of a result, two threads have each number.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda.delta_rows import log_of_decay
from baton.kernels.cuda.delta_state import output_gate
from baton.kernels.cuda.journal import fading
from baton.kernels.cuda.launch import chip, launch, release, silu, wait
from baton.kernels.cuda.rows import row_span
from baton.kernels.cuda.threads import in_thread, in_warp, quarters, swapped
from baton.kernels.cuda.window import convolved, open_window
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, RecurrentMemory

DIM, STEPS, WARPS, ROWS = (tl.constexpr(size) for size in (128, 16, 8, 16))


def suits(spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch) -> bool:
    few = batch.shape.width == 1 and batch.shape.rows * spec.value_heads <= chip().processors
    return few and memory.keys.shape[2:] == (STEPS.value, DIM.value)


def run_tokens(
    x: DeltaInputs, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch, out: Tensor
) -> None:
    launch(
        _step_token,
        (spec.value_heads, batch.shape.rows),
        *(x.qkv, x.b, x.a, x.z, out, spec.conv, spec.decay_rate, spec.dt_bias, spec.norm, spec.eps),
        *(*memory, memory.keys.stride(0), memory.state.stride(0), memory.window.stride(0)),
        *(memory.ring.stride(0), x.qkv.stride(0), x.a.stride(0), x.z.stride(0)),
        *(batch.row_start, batch.row_seat, batch.row_slot, batch.row_journaled),
        KEY_HEADS=spec.key_heads,
        HEADS=spec.value_heads,
        RING=memory.ring.shape[1],
        KDA=spec.kda,
        num_warps=WARPS.value,
    )


@triton.jit
def _dot(a, b):
    return in_warp((in_thread(a * b),))


@triton.jit
def _open_journal(keys, updates, decays, steps, thread, WIDTH: tl.constexpr):
    """Its log decay, the warp's two keys as they have faded, and the updates of the warp's rows.

    Those are one entry's to a thread, and zero in the threads that `_recall` gives no entry.
    """
    warp, lane, faded, columns = thread // 32, thread % 32, (), ()
    for nth in tl.static_range(2):
        entry = 2 * warp + nth
        decayed, fades = fading(decays, steps, entry, WIDTH)
        faded += (tl.load(keys + entry * DIM, entry < steps, other=0.0) * fades,)  # type: ignore[assignment]
    entry = lane % 8 * 2 + lane // 16
    for first in tl.static_range(0, ROWS, 4):
        at = entry * DIM + warp * ROWS + first + tl.arange(0, 4)[None, :]
        columns += quarters(tl.load(updates + at, (entry < steps) & (lane & 8 == 0), other=0.0))
    return decayed, faded, columns


@triton.jit
def _recall(keys, q, k, thread):
    """Each entry's key by q and by k. In every warp, threads w and 16 + w get warp w's two."""
    parts = ()
    for nth in tl.static_range(2):
        parts += (in_thread(keys[nth] * q), in_thread(keys[nth] * k))
    own = tl.where(thread % 8 == thread // 32, in_warp(parts), 0.0).reshape(WARPS, 32)
    found = tl.sum(own, 0, keep_dims=True).broadcast_to(own.shape).reshape(thread.shape)
    return found, swapped(found, 8)


@triton.jit
def _through_state(state, p, updates, recalled):
    """S p, with what the journal adds to it."""
    parts = ()
    for nth in tl.static_range(ROWS):
        parts += (in_thread(state[nth] * p) + updates[nth] * recalled,)
    return in_warp(parts)


@triton.jit
def _step_token(
    x, all_b, all_a, z, out, conv, decay_rate, dt_bias, norm, eps,
    states, windows, rings, all_keys, all_updates, all_decays,
    seat_stride, slot_stride, window_stride, ring_stride, x_stride, a_stride, z_stride,
    row_start, row_seat, row_slot, row_journaled,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, RING: tl.constexpr, KDA: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    WIDTH: tl.constexpr = DIM if KDA else 1  # of a decay
    head, row, thread = tl.program_id(0), tl.program_id(1), tl.arange(0, 32 * WARPS)[:, None]
    seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
    steps = tl.load(row_journaled + row)
    start, count = row_span(row_start, row)
    key_head, e = head // (HEADS // KEY_HEADS), thread // 2
    d = thread % 32 * 4 + tl.arange(0, 4)[None, :]
    cells, state = states + slot * slot_stride + (head * DIM + thread // 32 * ROWS) * DIM + d, ()
    for nth in tl.static_range(ROWS):
        state += (tl.load(cells + nth * DIM, eviction_policy="evict_first"),)  # type: ignore[assignment]
    within = d if KDA else 0
    keys = all_keys + seat * seat_stride + key_head * STEPS * DIM + d
    updates = all_updates + seat * seat_stride + head * STEPS * DIM
    decays = all_decays + seat * seat_stride + head * STEPS * WIDTH + within
    decayed, past_keys, past_updates = _open_journal(keys, updates, decays, steps, thread, WIDTH)
    at_q, at_k = key_head * DIM + d, (KEY_HEADS + key_head) * DIM + d
    at_v = (2 * KEY_HEADS + head) * DIM + e
    window, ring = windows + slot * window_stride, rings + seat * ring_stride
    qs, q_taps = open_window(window, ring, conv, at_q, steps, CHANNELS, RING)
    ks, k_taps = open_window(window, ring, conv, at_k, steps, CHANNELS, RING)
    vs, v_taps = open_window(window, ring, conv, at_v, steps, CHANNELS, RING)
    rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head * WIDTH + within)
    gains = tl.load(norm + e)
    wait(OVERLAP)
    release(OVERLAP)
    if count == 0:  # only now, or every load above would wait for it
        return

    own = x + start * x_stride
    qs += (tl.load(own + at_q),)
    ks += (tl.load(own + at_k),)
    vs += (tl.load(own + at_v),)
    b = tl.load(all_b + start * x_stride + head)
    a = tl.load(all_a + start * a_stride + head * WIDTH + within)
    gate = tl.load(z + start * z_stride + head * DIM + e)
    q, k = silu(convolved(qs, q_taps, 0)), silu(convolved(ks, k_taps, 0))
    log_decay = log_of_decay(a, rate, bias)
    decay, whole = tl.exp(log_decay), tl.exp(decayed + log_decay)
    # Their norms are applied last, so that no sum waits for another.
    past_q, past_k = _recall(past_keys, q * decay, k * decay, thread)
    q_scale, k_scale = tl.rsqrt(_dot(q, q) + 1e-6) * DIM**-0.5, tl.rsqrt(_dot(k, k) + 1e-6)
    by_q = _through_state(state, q * whole, past_updates, past_q)
    by_k = _through_state(state, k * whole, past_updates, past_k)
    update = tl.sigmoid(b.to(tl.float32)) * (silu(convolved(vs, v_taps, 0)) - by_k * k_scale)
    answer = (by_q + _dot(q, k) * k_scale * update) * q_scale
    answer *= tl.rsqrt(tl.sum(answer * answer) / (2 * DIM) + eps)
    tl.store(out + (start * HEADS + head) * DIM + e, answer * output_gate(gate, KDA) * gains)

    # Of the heads that share q and k, the first stores them.
    leads = (head % (HEADS // KEY_HEADS) == 0) & (thread < 32)
    newest = ring + (steps & RING - 1) * CHANNELS
    tl.store(newest + at_q, qs[3], leads)
    tl.store(newest + at_k, ks[3], leads)
    tl.store(newest + at_v, vs[3])
    tl.store(keys + steps * DIM, k * k_scale, leads)
    tl.store(updates + steps * DIM + e, update)
    tl.store(decays + steps * WIDTH, decayed + log_decay)
