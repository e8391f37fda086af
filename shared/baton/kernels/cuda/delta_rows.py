"""Gated DeltaNet for decode rows.

Writing the state back would double a step's largest traffic, so a row only appends to its journal.
One read of the slot and the journal then gives the state S for all its tokens, drafts included.

The kernel here does all that needs no S, and leaves each token's update and output in the form
b + S p. A second streams S through. As one kernel, the many small steps kept memory idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda.delta_state import apply_state
from baton.kernels.cuda.launch import launch, release, silu, softplus, wait
from baton.kernels.cuda.rows import lanes, row_span
from baton.kernels.cuda.window import convolved, load_tokens, open_window
from baton.kernels.interface import DeltaNetSpec, RecurrentMemory


def run_rows(
    x: Tensor, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch, out: Tensor
) -> None:
    heads, dim, width = spec.value_heads, spec.key_dim, lanes(batch)
    # Every b and then every p: of each token's update, and of its output.
    terms = x.new_empty((batch.shape.rows, heads, 2, width, 2, dim), dtype=torch.float32)
    launch(
        _prepare_terms,
        (heads, batch.shape.rows),
        *(x, terms, spec.conv, spec.decay_rate, spec.dt_bias, *memory[1:]),
        *(memory.keys.stride(0), memory.window.stride(0), memory.ring.stride(0), x.stride(0)),
        *(batch.row_start, batch.row_seat, batch.row_slot, batch.row_journaled),
        KEY_HEADS=spec.key_heads,
        HEADS=heads,
        DIM=dim,
        STEPS=memory.decays.shape[-1],
        LANES=width,
        RING=memory.ring.shape[1],
        num_warps=1,
    )
    apply_state(x[:, spec.channels :], terms, spec, memory, batch, out)


@triton.jit
def gates(b, a, decay_rate, dt_bias):
    """The update's strength, and the log of the decay."""
    return tl.sigmoid(b.to(tl.float32)), -decay_rate * softplus(a.to(tl.float32) + dt_bias)


@triton.jit
def _recall(p, keys, updates, fades):
    """What the journal's entries add to S p."""
    return tl.sum((fades * tl.sum(keys * p[None, :], 1))[:, None] * updates, 0)


@triton.jit
def _prepare_terms(
    x, terms, conv, decay_rate, dt_bias, windows, rings, all_keys, all_updates, all_decays,
    seat_stride, window_stride, ring_stride, x_stride, row_start, row_seat, row_slot, row_journaled,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr,
    LANES: tl.constexpr, RING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head, row = tl.program_id(0), tl.program_id(1)
    seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
    steps = tl.load(row_journaled + row)
    start, count = row_span(row_start, row)
    if count == 0:
        wait(OVERLAP)
        return
    key_head, d = head // (HEADS // KEY_HEADS), tl.arange(0, DIM)
    at_q, at_k = key_head * DIM + d, (KEY_HEADS + key_head) * DIM + d
    at_v = (2 * KEY_HEADS + head) * DIM + d
    window, ring = windows + slot * window_stride, rings + seat * ring_stride
    keys = all_keys + seat * seat_stride + key_head * STEPS * DIM + d
    decays = all_decays + seat * seat_stride + head * STEPS
    decayed = tl.load(decays + steps - 1, steps > 0, other=0.0)
    if LANES == 1:
        j = tl.arange(0, STEPS)
        updates = all_updates + seat * seat_stride + head * STEPS * DIM + d
        past_keys = tl.load(keys[None, :] + j[:, None] * DIM, j[:, None] < steps, other=0.0)
        past_updates = tl.load(updates[None, :] + j[:, None] * DIM, j[:, None] < steps, other=0.0)
        fades = tl.exp(decayed - tl.load(decays + j, j < steps, other=0.0))
    qs, q_taps = open_window(window, ring, conv, at_q, steps, CHANNELS, RING)
    ks, k_taps = open_window(window, ring, conv, at_k, steps, CHANNELS, RING)
    vs, v_taps = open_window(window, ring, conv, at_v, steps, CHANNELS, RING)
    rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head)
    wait(OVERLAP)
    release(OVERLAP)

    own = x + start * x_stride
    qs += load_tokens(own + at_q, x_stride, count, LANES)
    ks += load_tokens(own + at_k, x_stride, count, LANES)
    vs += load_tokens(own + at_v, x_stride, count, LANES)
    b = load_tokens(own + CHANNELS + HEADS * DIM + head, x_stride, count, LANES)
    a = load_tokens(own + CHANNELS + HEADS * (DIM + 1) + head, x_stride, count, LANES)
    leads = head % (HEADS // KEY_HEADS) == 0  # of the heads that share q and k, it stores them
    earlier, total = (), 0.0
    for lane in tl.static_range(LANES):
        q, k = silu(convolved(qs, q_taps, lane)), silu(convolved(ks, k_taps, lane))
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * DIM**-0.5
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        beta, log_decay = gates(b[lane], a[lane], rate, bias)
        total += log_decay
        # With S' the state before this token, decayed: u = beta (v - S' k), and the output is
        # S' q + (q.k) u. And S' is S, decayed, with the updates of the row's earlier tokens.
        update, update_p = silu(convolved(vs, v_taps, lane)), -tl.exp(total) * k
        answer, answer_p = tl.zeros_like(q), tl.exp(total) * q
        for before in tl.static_range(lane):
            key, decay, u, p = earlier[before]  # type: ignore[var-annotated]
            by_k, by_q = (
                tl.exp(total - decay) * tl.sum(k * key),
                tl.exp(total - decay) * tl.sum(q * key),
            )
            update, update_p = update - by_k * u, update_p - by_k * p
            answer, answer_p = answer + by_q * u, answer_p + by_q * p
        update, update_p, overlap = beta * update, beta * update_p, tl.sum(q * k)
        answer, answer_p = answer + overlap * update, answer_p + overlap * update_p
        earlier += ((k, total, update, update_p),)  # type: ignore[assignment]
        if LANES == 1:  # for more, the second kernel's tensor cores read the journal
            update += _recall(update_p, past_keys, past_updates, fades)
            answer += _recall(answer_p, past_keys, past_updates, fades)
            update_p, answer_p = tl.exp(decayed) * update_p, tl.exp(decayed) * answer_p

        result = terms + ((row * HEADS + head) * 2 * LANES + lane) * 2 * DIM + d
        tl.store(result, update)
        tl.store(result + DIM, answer)
        tl.store(result + 2 * LANES * DIM, update_p)
        tl.store(result + 2 * LANES * DIM + DIM, answer_p)
        newest, real = ring + (steps + lane & RING - 1) * CHANNELS, lane < count
        tl.store(newest + at_q, qs[3 + lane], real & leads)
        tl.store(newest + at_k, ks[3 + lane], real & leads)
        tl.store(newest + at_v, vs[3 + lane], real)
        tl.store(keys + (steps + lane) * DIM, k, real & leads)
        tl.store(decays + steps + lane, decayed + total, real)
