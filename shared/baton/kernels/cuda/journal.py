"""Settling: folds journals into their slots, in all the layers of one kind at once."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import launch, wait
from baton.kernels.cuda.window import past_input
from baton.kernels.recurrent import RecurrentMemory

MAX_BAND = 512  # channels to a program


def settle_state(memory: RecurrentMemory, journals: Tensor) -> None:
    _, layers, heads, value_dim, key_dim = memory.state.shape
    launch(
        _settle_state,
        (heads, layers, len(journals)),
        *(memory.state, memory.keys, memory.updates, memory.decays),
        *(memory.state.stride(0), memory.keys.stride(0), journals),
        KEY_HEADS=memory.keys.shape[2],
        HEADS=heads,
        KEY_DIM=key_dim,
        DIM=value_dim,
        STEPS=memory.keys.shape[3],
        KDA=memory.decays.ndim == memory.keys.ndim,
    )


def settle_window(window: Tensor, ring: Tensor, journals: Tensor) -> None:
    _, layers, size, channels = ring.shape
    band = min(channels & -channels, MAX_BAND)
    launch(
        _settle_window,
        (channels // band, layers, len(journals)),
        *(window, ring, window.stride(0), ring.stride(0), journals),
        CHANNELS=channels,
        RING=size,
        BAND=band,
    )


@triton.jit
def fading(decays, steps, entry, WIDTH: tl.constexpr):
    """A journal's whole log decay, and the decay since each entry, which has WIDTH numbers."""
    total = tl.load(decays + (steps - 1) * WIDTH, steps > 0, other=0.0)
    return total, tl.exp(total - tl.load(decays + entry * WIDTH, entry < steps, other=0.0))


@triton.jit
def _read(journals):
    own = journals + 3 * tl.program_id(2)
    return tl.load(own).to(tl.int64), tl.load(own + 1).to(tl.int64), tl.load(own + 2)


@triton.jit
def _settle_state(
    states, all_keys, all_updates, all_decays, slot_stride, seat_stride, journals,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    STEPS: tl.constexpr, KDA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = min(DIM, 32)
    wait(OVERLAP)
    head, layer = tl.program_id(0), tl.program_id(1)
    seat, slot, steps = _read(journals)
    key_head = head // (HEADS // KEY_HEADS)
    keys = all_keys + seat * seat_stride + (layer * KEY_HEADS + key_head) * STEPS * KEY_DIM
    updates = all_updates + seat * seat_stride + (layer * HEADS + head) * STEPS * DIM
    WIDTH: tl.constexpr = KEY_DIM if KDA else 1
    decays = all_decays + seat * seat_stride + (layer * HEADS + head) * STEPS * WIDTH
    cells = states + slot * slot_stride + (layer * HEADS + head) * DIM * KEY_DIM

    d, j = tl.arange(0, KEY_DIM)[None, :], tl.arange(0, STEPS)
    kept = j < steps
    total, fades = fading(decays + d if KDA else decays, steps, j[:, None], WIDTH)
    faded = fades * tl.load(keys + j[:, None] * KEY_DIM + d, kept[:, None], other=0.0)
    for first in tl.range(0, DIM, ROWS, num_stages=3):
        e = first + tl.arange(0, ROWS)[:, None]
        changes = tl.load(updates + j[None, :] * DIM + e, kept[None, :], other=0.0)
        change = tl.dot(changes, faded, input_precision="tf32x3")
        own = cells + e * KEY_DIM + d
        tl.store(own, tl.load(own) * tl.exp(total) + change)


@triton.jit
def _settle_window(
    windows, rings, slot_stride, seat_stride, journals,
    CHANNELS: tl.constexpr, RING: tl.constexpr, BAND: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    seat, slot, steps = _read(journals)
    channel, layer = tl.program_id(0) * BAND + tl.arange(0, BAND)[None, :], tl.program_id(1)
    window = windows + slot * slot_stride + layer * 3 * CHANNELS
    ring = rings + seat * seat_stride + layer * RING * CHANNELS
    entry = tl.arange(0, 4)[:, None]
    last = tl.load(past_input(window, ring, steps - 3 + entry, CHANNELS, RING) + channel, entry < 3)
    tl.debug_barrier()
    tl.store(window + entry * CHANNELS + channel, last, entry < 3)
