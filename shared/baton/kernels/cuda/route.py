"""Chooses each row's experts. A pair is a row with one of its experts, numbered row by row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.launch import launch, padded, release, softplus, wait
from baton.kernels.cuda.norm import normalize
from baton.kernels.interface import Normed
from baton.kernels.mlp import ExpertsSpec

FEW_ROWS = 4  # so few seldom choose the same expert, so their pairs are not grouped
TAKEN = tl.constexpr(1 - 2**31)


class Routes(NamedTuple):
    shares: Tensor  # [rows, experts of a row] float32
    experts: Tensor  # the same shape
    counts: Tensor | None  # [experts] the pairs that each has, if they are grouped
    members: Tensor | None  # [experts, rows * repeats] those pairs, in no order


def route(rows_in: Normed, spec: ExpertsSpec) -> tuple[Tensor, Routes]:
    """The normalised rows, and where they go."""
    x, total, routing = rows_in.values, spec.total, spec.routing
    rows, (terms, outputs, width) = len(x), spec.router.shape
    counts = members = None
    if rows <= FEW_ROWS:
        normed = torch.empty_like(x)
        scores = x.new_empty((rows, outputs), dtype=torch.float32)
        arguments = x, rows_in.norm.weight, spec.router, normed, scores, rows_in.norm.eps
        block = triton.next_power_of_2(width)
        sizes = {"TERMS": terms, "WIDTH": width, "BLOCK": block}
        launch(_score, (outputs, rows), *arguments, **sizes, num_warps=2 if block <= 2048 else 4)
    else:
        counts = x.new_zeros(total, dtype=torch.int32)
        members = x.new_empty((total, rows * spec.repeats), dtype=torch.int32)
        normed, router = normalize(rows_in), spec.router.flatten(0, 1)
        if routing.float32 and x.dtype != torch.float32:
            scores = x.new_empty((rows, len(router)), dtype=torch.float32)
            torch.mm(normed, router.T, out_dtype=torch.float32, out=scores)
        else:
            scores = F.linear(normed, router)
    shares = x.new_empty((rows, spec.active), dtype=torch.float32)
    routes = Routes(shares, torch.empty_like(shares, dtype=torch.int32), counts, members)
    launch(
        _choose,
        (rows,),
        *(scores, spec.bias, spec.chosen, *routes, routing.scale),
        TERMS=scores.shape[1] // outputs,
        SCORES=outputs,
        ROUTED=spec.routed,
        CHOSEN=spec.per_token,
        ACTIVE=spec.active,
        REPEATS=spec.repeats,
        GATED=spec.gated,
        SCORING=routing.scoring,
        RENORMALIZE=routing.renormalize,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        num_warps=1,
    )
    return normed, routes


@triton.jit
def _score(
    x, norm, router, normed, scores, eps,
    TERMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    expert, row, at = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    weights = _sum_terms(
        router + expert * WIDTH + at, at < WIDTH, tl.num_programs(0) * WIDTH, TERMS
    )
    gains = tl.load(norm + at, at < WIDTH, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    values = tl.load(x + row * WIDTH + at, at < WIDTH, other=0.0).to(tl.float32)
    squares, score = tl.sum(tl.join(values * values, values * (gains * weights)), 0).split()
    scale = tl.rsqrt(squares / WIDTH + eps)
    tl.store(scores + row * tl.num_programs(0) + expert, score * scale)
    tl.store(normed + row * WIDTH + at, values * scale * gains, (at < WIDTH) & (expert == 0))


@triton.jit
def _sum_terms(first, real, stride, TERMS: tl.constexpr):
    total = tl.load(first, real, other=0.0).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        total += tl.load(first + term * stride, real, other=0.0)
    return total


@triton.jit
def _read_scores(
    scores, e, real, TERMS: tl.constexpr, SCORES: tl.constexpr, SCORING: tl.constexpr
):  # fmt: skip
    """For a softmax they stay logits, which are in the same order."""
    score = _sum_terms(scores + e, real, SCORES, TERMS)
    # A padding row may hold anything, and it too must choose experts that exist and that differ.
    score = tl.where(tl.abs(score) < 1e30, score, 0.0)
    if SCORING == "sqrtsoftplus":
        score = tl.sqrt(softplus(score))
    return tl.sigmoid(score) if SCORING == "sigmoid" else score


@triton.jit
def _in_top_groups(
    scores, bias, e,
    TERMS: tl.constexpr, SCORES: tl.constexpr, SCORING: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr,
):  # fmt: skip
    group, nth = tl.arange(0, padded(GROUPS)), tl.arange(0, padded(SIZE))[None, :]
    member, real = group[:, None] * SIZE + nth, (group < GROUPS)[:, None] & (nth < SIZE)
    merit = _read_scores(scores, member, real, TERMS, SCORES, SCORING)
    merit = tl.where(real, merit + tl.load(bias + member, real, other=0.0), float("-inf"))
    best, where = tl.max(merit, 1, return_indices=True)
    worth = best + tl.max(tl.where(nth == where[:, None], float("-inf"), merit), 1)
    own, other = worth[:, None], worth[None, :]
    ahead = (other > own) | ((other == own) & (group[None, :] < group[:, None]))
    return (
        tl.gather(tl.sum(ahead.to(tl.int32), 1), tl.minimum(e // SIZE, GROUPS - 1), 0) < TOP_GROUPS
    )


@triton.jit
def _choose(
    scores, bias, chosen, shares, experts, counts, members, scale,
    TERMS: tl.constexpr, SCORES: tl.constexpr, ROUTED: tl.constexpr, CHOSEN: tl.constexpr,
    ACTIVE: tl.constexpr, GATED: tl.constexpr, SCORING: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, REPEATS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    BLOCK: tl.constexpr = padded(ROUTED)
    row, e, place = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, padded(ACTIVE))
    allowed = e < ROUTED
    if bias is not None:
        offset = tl.load(bias + e, allowed, other=0.0)
    wait(OVERLAP)
    release(OVERLAP)
    scores += row * TERMS * SCORES
    score = _read_scores(scores, e, allowed, TERMS, SCORES, SCORING)
    if TOP_GROUPS < GROUPS:
        allowed &= _in_top_groups(
            scores, bias, e, TERMS, SCORES, SCORING, GROUPS, ROUTED // GROUPS, TOP_GROUPS
        )
    # Integers in the order of the scores: a warp finds the greatest in one instruction.
    merit = tl.where(allowed, score if bias is None else score + offset, float("-inf"))
    bits = merit.to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    if bias is None:
        # Their last bits can name the expert. Beside a large bias, those bits decide the order.
        key = key & -BLOCK | (BLOCK - 1 - e)
    expert = ROUTED - CHOSEN + place
    if chosen is not None:
        expert = tl.load(chosen + row * CHOSEN + place, place < CHOSEN, other=expert)
    for rank in tl.static_range(CHOSEN if chosen is None else 0):
        top = tl.max(key)
        if bias is None:
            found, taken = BLOCK - 1 - (top & BLOCK - 1), key == top
        else:
            found = tl.min(tl.where(key == top, e, BLOCK))
            taken = e == found
        expert = tl.where(place == rank, found, expert)
        key = tl.where(taken, TAKEN, key)
    best = tl.gather(score, tl.minimum(expert, ROUTED - 1), 0)
    if SCORING == "softmax":
        best = tl.where(place < CHOSEN, best, float("-inf"))
        share = tl.exp(best - tl.max(best))
        mass = tl.sum(share)
        if not RENORMALIZE:
            mass += tl.sum(tl.where(key == TAKEN, 0.0, tl.exp(merit - tl.max(best))))
    else:
        share = tl.where(place < CHOSEN, best, 0.0)
        mass = tl.sum(share) + 1e-20 if RENORMALIZE else 1.0
    opening = 1.0
    if GATED:
        opening = tl.sigmoid(_sum_terms(scores + ROUTED, True, SCORES, TERMS))
    pair, used = row * ACTIVE + place, place < ACTIVE
    tl.store(shares + pair, tl.where(place < CHOSEN, share / mass * scale, opening), used)
    tl.store(experts + pair, expert, used)
    if counts is not None:
        nth = tl.atomic_add(counts + expert, 1, used, sem="relaxed")
        tl.store(members + expert * tl.num_programs(0) * REPEATS + nth, pair, used)
