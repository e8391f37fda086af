"""Gated DeltaNet and KDA for decode rows.

Writing the state back would double a step's largest traffic, so a row only appends to its journal.
One read of the slot and the journal then gives the state S for all its tokens, drafts included.

The kernel here does all that needs no S, and leaves each token's update and output in the form
b + S p. A second streams S through. As one kernel, the many small steps kept memory idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import recurrent
from baton.kernels.batch import Batch
from baton.kernels.cuda.delta_state import apply_state
from baton.kernels.cuda.journal import fading
from baton.kernels.cuda.launch import launch, release, silu, softplus, wait
from baton.kernels.cuda.rows import lanes, row_span
from baton.kernels.cuda.window import convolved, load_tokens, open_window
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, RecurrentMemory

FORGOTTEN = tl.constexpr(recurrent.FORGOTTEN)


def run_rows(
    x: DeltaInputs, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch, out: Tensor
) -> None:
    heads, dim, width = spec.value_heads, spec.key_dim, lanes(batch)
    # Every b and then every p: of each token's update, and of its output.
    terms = out.new_empty((batch.shape.rows, heads, 2, width, 2, dim), dtype=torch.float32)
    launch(
        _prepare_terms,
        (heads, batch.shape.rows),
        *(x.qkv, x.b, x.a, terms, spec.conv, spec.decay_rate, spec.dt_bias, *memory[1:]),
        *(memory.keys.stride(0), memory.window.stride(0), memory.ring.stride(0)),
        *(x.qkv.stride(0), x.a.stride(0)),
        *(batch.row_start, batch.row_seat, batch.row_slot, batch.row_journaled),
        KEY_HEADS=spec.key_heads,
        HEADS=heads,
        DIM=dim,
        STEPS=memory.keys.shape[2],
        LANES=width,
        RING=memory.ring.shape[1],
        KDA=spec.kda,
        num_warps=2 if spec.kda and batch.shape.rows * width <= 4 else 1,
    )
    apply_state(x.z, terms, spec, memory, batch, out)


@triton.jit
def log_of_decay(a, decay_rate, dt_bias):
    return tl.maximum(-decay_rate * softplus(a.to(tl.float32) + dt_bias), FORGOTTEN)


@triton.jit
def _recall(p, keys, updates, fades):
    """What the journal's entries add to S p."""
    return tl.sum((fades * tl.sum(keys * p[None, :], 1))[:, None] * updates, 0)


@triton.jit
def _prepare_terms(
    x, all_b, all_a, terms, conv, decay_rate, dt_bias, windows, rings, all_keys, all_updates,
    all_decays, seat_stride, window_stride, ring_stride, x_stride, a_stride,
    row_start, row_seat, row_slot, row_journaled,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr,
    LANES: tl.constexpr, RING: tl.constexpr, KDA: tl.constexpr, OVERLAP: tl.constexpr,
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
    # A decay is one number, or in KDA one for each channel.
    WIDTH: tl.constexpr = DIM if KDA else 1
    within = d if KDA else 0
    decays = all_decays + seat * seat_stride + head * STEPS * WIDTH + within
    decayed = tl.load(decays + (steps - 1) * WIDTH, steps > 0, other=0.0)
    if LANES == 1:
        j = tl.arange(0, STEPS)
        updates = all_updates + seat * seat_stride + head * STEPS * DIM + d
        past_keys = tl.load(keys[None, :] + j[:, None] * DIM, j[:, None] < steps, other=0.0)
        if KDA:
            past_keys, fades = past_keys * fading(decays[None, :], steps, j[:, None], DIM)[1], 1.0
        else:
            fades = fading(decays, steps, j, 1)[1]
        past_updates = tl.load(updates[None, :] + j[:, None] * DIM, j[:, None] < steps, other=0.0)
    qs, q_taps = open_window(window, ring, conv, at_q, steps, CHANNELS, RING)
    ks, k_taps = open_window(window, ring, conv, at_k, steps, CHANNELS, RING)
    vs, v_taps = open_window(window, ring, conv, at_v, steps, CHANNELS, RING)
    rate, bias = tl.load(decay_rate + head), tl.load(dt_bias + head * WIDTH + within)
    wait(OVERLAP)
    release(OVERLAP)

    own = x + start * x_stride
    qs += load_tokens(own + at_q, x_stride, count, LANES)
    ks += load_tokens(own + at_k, x_stride, count, LANES)
    vs += load_tokens(own + at_v, x_stride, count, LANES)
    b = load_tokens(all_b + start * x_stride + head, x_stride, count, LANES)
    a = load_tokens(all_a + start * a_stride + head * WIDTH + within, a_stride, count, LANES)
    leads = head % (HEADS // KEY_HEADS) == 0  # of the heads that share q and k, it stores them
    earlier, total = (), 0.0
    for lane in tl.static_range(LANES):
        q, k = silu(convolved(qs, q_taps, lane)), silu(convolved(ks, k_taps, lane))
        q *= tl.rsqrt(tl.sum(q * q) + 1e-6) * DIM**-0.5
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        beta = tl.sigmoid(b[lane].to(tl.float32))
        log_decay = log_of_decay(a[lane], rate, bias)
        total += log_decay
        # With S' the state before this token, decayed: u = beta (v - S' k), and the output is
        # S' q + (q.k) u. And S' is S, decayed, with the updates of the row's earlier tokens.
        update, update_p = silu(convolved(vs, v_taps, lane)), -tl.exp(total) * k
        answer, answer_p = tl.zeros_like(q), tl.exp(total) * q
        decay, faded = tl.exp(log_decay), ()
        for before in tl.static_range(lane):
            key, fade, u, p = earlier[before]  # type: ignore[var-annotated]
            key, fade = (key * decay, fade) if KDA else (key, fade * decay)
            faded += ((key, fade, u, p),)  # type: ignore[assignment]
            by_k, by_q = fade * tl.sum(k * key), fade * tl.sum(q * key)
            update, update_p = update - by_k * u, update_p - by_k * p
            answer, answer_p = answer + by_q * u, answer_p + by_q * p
        update, update_p, overlap = beta * update, beta * update_p, tl.sum(q * k)
        answer, answer_p = answer + overlap * update, answer_p + overlap * update_p
        earlier = faded + ((k, 1.0, update, update_p),)  # type: ignore[assignment]  # noqa: RUF005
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
        tl.store(decays + (steps + lane) * WIDTH, decayed + total, real)
