"""Chooses each row's experts. A pair is a row with one of its experts, numbered row by row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import launch, release, wait
from baton.kernels.cuda.norm import normalize
from baton.kernels.interface import ExpertsSpec, Normed

FEW_ROWS = 4  # so few seldom choose the same expert, so their pairs are not grouped
TAKEN = tl.constexpr(1 - 2**31)


class Routes(NamedTuple):
    shares: Tensor  # [rows, experts of a row] float32
    experts: Tensor  # the same shape
    counts: Tensor | None  # [experts] the pairs that each has, if they are grouped
    members: Tensor | None  # [experts, rows] those pairs, in no order


def route(rows_in: Normed, spec: ExpertsSpec) -> tuple[Tensor, Routes]:
    """The normalised rows, and where they go."""
    x, total = rows_in.values, spec.total
    rows, width = x.shape
    counts = members = None
    if rows <= FEW_ROWS:
        normed = torch.empty_like(x)
        scores = x.new_empty((rows, len(spec.router)), dtype=torch.float32)
        arguments = x, rows_in.norm.weight, spec.router, normed, scores, rows_in.norm.eps
        block = triton.next_power_of_2(width)
        launch(_score, (len(spec.router), rows), *arguments, WIDTH=width, BLOCK=block)
    else:
        counts = x.new_zeros(total, dtype=torch.int32)
        members = x.new_empty((total, rows), dtype=torch.int32)
        normed = normalize(rows_in)
        scores = F.linear(normed, spec.router)
    shares = x.new_empty((rows, spec.active), dtype=torch.float32)
    routes = Routes(shares, torch.empty_like(shares, dtype=torch.int32), counts, members)
    launch(
        _choose,
        (rows,),
        *(scores, *routes, scores.stride(0)),
        ROUTED=spec.routed,
        CHOSEN=spec.per_token,
        ACTIVE=spec.active,
        GATED=spec.gated,
        RENORMALIZE=spec.renormalize,
        BLOCK=triton.next_power_of_2(spec.routed),
        PLACES=triton.next_power_of_2(spec.active),
        num_warps=1,
    )
    return normed, routes


@triton.jit
def _score(
    x, norm, router, normed, scores, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    expert, row, at = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    weights = tl.load(router + expert * WIDTH + at, at < WIDTH, other=0.0)
    gains = tl.load(norm + at, at < WIDTH, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    values = tl.load(x + row * WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains
    tl.store(scores + row * tl.num_programs(0) + expert, tl.sum(values * weights))
    tl.store(normed + row * WIDTH + at, values, (at < WIDTH) & (expert == 0))


@triton.jit
def _choose(
    scores, shares, experts, counts, members, stride,
    ROUTED: tl.constexpr, CHOSEN: tl.constexpr, ACTIVE: tl.constexpr, GATED: tl.constexpr,
    RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PLACES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    row, e, place = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, PLACES)
    score = tl.load(scores + row * stride + e, e < ROUTED, other=0.0).to(tl.float32)
    # A padding row may hold anything, and it too must choose experts that exist and that differ.
    score = tl.where(e < ROUTED, tl.where(tl.abs(score) < 1e30, score, 0.0), float("-inf"))
    # Integers in the order of the scores, with the expert in their last bits: a warp finds the
    # greatest in one instruction.
    bits = score.to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) & -BLOCK | (BLOCK - 1 - e)
    expert = ROUTED - CHOSEN + place
    for rank in tl.static_range(CHOSEN):
        top = tl.max(key)
        expert = tl.where(place == rank, BLOCK - 1 - (top & BLOCK - 1), expert)
        key = tl.where(key == top, TAKEN, key)
    best = tl.gather(score, tl.minimum(expert, ROUTED - 1), 0)
    best = tl.where(place < CHOSEN, best, float("-inf"))
    share, opening = tl.exp(best - tl.max(best)), 1.0
    mass = tl.sum(share)
    if not RENORMALIZE:
        mass += tl.sum(tl.where(key == TAKEN, 0.0, tl.exp(score - tl.max(best))))
    if GATED:
        opening = tl.sigmoid(tl.load(scores + row * stride + ROUTED).to(tl.float32))
    pair, used = row * ACTIVE + place, place < ACTIVE
    tl.store(shares + pair, tl.where(place < CHOSEN, share / mass, opening), used)
    tl.store(experts + pair, expert, used)
    if counts is not None:
        nth = tl.atomic_add(counts + expert, 1, used, sem="relaxed")
        tl.store(members + expert * tl.num_programs(0) + nth, pair, used)
