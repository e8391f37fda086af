"""Streams the state S through decode rows: each term b + S p, and then the gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.cuda.journal import fading
from baton.kernels.cuda.launch import launch, release, silu, wait
from baton.kernels.cuda.rows import lanes, row_span
from baton.kernels.recurrent import DeltaNetSpec, RecurrentMemory

MAX_BAND = 64  # of the state's columns, in one product


def apply_state(
    z: Tensor, terms: Tensor, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch, out: Tensor
) -> None:
    grid = spec.value_heads, batch.shape.rows
    common = (
        *(z, terms, out, spec.norm, spec.eps, memory.state, memory.updates),
        *(z.stride(0), memory.state.stride(0), memory.updates.stride(0)),
        *(batch.row_start, batch.row_seat, batch.row_slot, batch.row_journaled),
    )
    sizes = {"HEADS": spec.value_heads, "DIM": spec.key_dim, "STEPS": memory.keys.shape[2]}
    sizes["KDA"] = spec.kda
    if batch.shape.width == 1:
        # Two programs to a processor.
        launch(_apply_to_token, grid, *common, **sizes, num_warps=8, maxnreg=128)
        return
    launch(
        _apply_to_tokens,
        grid,
        *(*common, memory.keys, memory.decays),
        **sizes,
        KEY_HEADS=spec.key_heads,
        LANES=lanes(batch),
        BAND=min(MAX_BAND, spec.key_dim),
        num_stages=2,
    )


@triton.jit
def output_gate(z, KDA: tl.constexpr):
    return tl.sigmoid(z.to(tl.float32)) if KDA else silu(z.to(tl.float32))


@triton.jit
def _apply_to_token(
    z, terms, out, norm, eps, states, all_updates, z_stride, slot_stride, seat_stride,
    row_start, row_seat, row_slot, row_journaled,
    HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr, KDA: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """The terms have the journal's part already. The tensor cores would be a sixth slower."""
    head, row = tl.program_id(0), tl.program_id(1)
    seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
    steps = tl.load(row_journaled + row)
    if row_span(row_start, row)[1] == 0:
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
    update, answer = tl.load(own + d), tl.load(own + DIM + d)
    gate = output_gate(tl.load(z + row * z_stride + head * DIM + d), KDA) * tl.load(norm + d)
    by_p, by_r = tl.zeros((DIM, BAND), tl.float32), tl.zeros((DIM, BAND), tl.float32)
    for index in tl.static_range(4):
        by_p += state[index] * tl.load(own + 2 * DIM + index * BAND + band)
        by_r += state[index] * tl.load(own + 3 * DIM + index * BAND + band)
    updates = all_updates + seat * seat_stride + (head * STEPS + steps) * DIM
    tl.store(updates + d, update + tl.sum(by_p, 1))
    answer += tl.sum(by_r, 1)
    answer *= tl.rsqrt(tl.sum(answer * answer) / DIM + eps)
    tl.store(out + (row * HEADS + head) * DIM + d, answer * gate)


@triton.jit
def _apply_to_tokens(
    z, terms, out, norm, eps, states, all_updates, z_stride, slot_stride, seat_stride,
    row_start, row_seat, row_slot, row_journaled, all_keys, all_decays,
    HEADS: tl.constexpr, DIM: tl.constexpr, STEPS: tl.constexpr, KEY_HEADS: tl.constexpr,
    LANES: tl.constexpr, BAND: tl.constexpr, KDA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    seat, slot = tl.load(row_seat + row).to(tl.int64), tl.load(row_slot + row).to(tl.int64)
    steps = tl.load(row_journaled + row)
    start, count = row_span(row_start, row)
    if count == 0:
        wait(OVERLAP)
        return
    e, j = tl.arange(0, DIM)[:, None], tl.arange(0, STEPS)
    cells = states + slot * slot_stride + (head * DIM + e) * DIM
    keys = all_keys + seat * seat_stride + (head // (HEADS // KEY_HEADS) * STEPS + j[:, None]) * DIM
    updates = all_updates + seat * seat_stride + head * STEPS * DIM + e
    decays = all_decays + seat * seat_stride + head * STEPS * (DIM if KDA else 1)

    past_updates = tl.load(updates + j[None, :] * DIM, j[None, :] < steps, other=0.0)
    # One decay for all channels is applied after the products, and KDA's before them.
    decayed, fades = (0.0, 1.0) if KDA else fading(decays, steps, j[:, None], 1)
    gains = tl.load(norm + e)
    wait(OVERLAP)
    release(OVERLAP)

    lane = tl.arange(0, LANES)[None, :]
    own = terms + ((row * HEADS + head) * 4 * LANES + tl.arange(0, 2 * LANES)[None, :]) * DIM
    b = tl.load(own + e)
    gate = tl.load(z + (start + lane) * z_stride + head * DIM + e, lane < count, other=0.0)
    found, by_key = tl.zeros((DIM, 2 * LANES), tl.float32), tl.zeros((STEPS, 2 * LANES), tl.float32)
    for first in range(0, DIM, BAND):
        d = first + tl.arange(0, BAND)
        p = tl.load(own + 2 * LANES * DIM + d[:, None])
        faded_p = p
        if LANES > 4 and not KDA:
            # Hopper's product is asynchronous from here on. Triton would give a load that both
            # products share too few buffers, and overwrite it under the first.
            faded_p = tl.load(own + 2 * LANES * DIM + d[:, None], eviction_policy="evict_first")
        state = tl.load(cells + d[None, :], eviction_policy="evict_first")
        past_keys = tl.load(keys + d[None, :], j[:, None] < steps, other=0.0)
        if KDA:
            whole, since = fading(decays + d[None, :], steps, j[:, None], DIM)
            past_keys, faded_p = past_keys * since, p * tl.exp(whole).T
        found, by_key = tl.dot(state, faded_p, found), tl.dot(past_keys, p, by_key)
    found = tl.dot(past_updates, fades * by_key, b + tl.exp(decayed) * found)
    update, answer = found.reshape(DIM, LANES, 2).split()
    tl.store(updates + (steps + lane) * DIM, update, lane < count)
    answer *= tl.rsqrt(tl.sum(answer * answer, 0) / DIM + eps)[None, :]
    answer *= gains * output_gate(gate, KDA)
    tl.store(out + ((start + lane) * HEADS + head) * DIM + e, answer, lane < count)
