"""Absorbed attention by FlashInfer's Hopper kernel, with a plan that is made on the device.

FlashInfer plans on the host, which does not know yet how many drafts the step ahead accepts.

A decode row or a tile is cut into groups of a few tokens, and each group's context into blocks.
Those are laid end to end, and each team of processors gets an equal run of them. A group that is
shared between teams has a part from each, and the kernel merges those at its end.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.batch import TILE_TOKENS, Batch, Shape
from baton.kernels.cuda import nvcc
from baton.kernels.cuda.attend_latents import tile_span
from baton.kernels.cuda.launch import chip, compiling, launch, wait
from baton.kernels.cuda.rows import row_span
from baton.kernels.latent import Latents

WIDTHS = 512, 64  # of a latent and of a shared key
QUERIES, BLOCK = 64, tl.constexpr(64)  # what one processor takes at a time
TEAM = tl.constexpr(2)  # the most processors that read the same latents together
OVERHEAD = tl.constexpr(2)  # blocks that take as long as beginning and ending a group
AT_ONCE = 512  # groups
CAUSAL = 1
LEAST_ROWS = 8


Kernel = Callable[..., None]


class Plan(NamedTuple):
    """The tables of FlashInfer's MLAPlanInfo, in its order. A work is a team's run of a group."""

    q_indptr: Tensor  # by work: the group's first token
    kv_indptr: Tensor  # where its pages begin
    partial_indptr: Tensor  # where its part goes, or -1 if it is whole
    merge_start: Tensor  # by processor: the queries that it merges
    merge_end: Tensor
    merge_partial_start: Tensor  # and their parts
    merge_partial_end: Tensor
    merge_stride: Tensor
    q_len: Tensor  # by work
    kv_len: Tensor
    q_start: Tensor
    kv_start: Tensor
    kv_end: Tensor
    work_indptr: Tensor  # by team


def kernel_for(q: Tensor, pages: Latents) -> Kernel | None:
    """`q` is [tokens, heads, channels]. There is none while it is being compiled."""
    assert pages.shared is not None
    fits = (pages.latent.shape[2], pages.shared.shape[2]) == WIDTHS and q.itemsize == 2
    if not (fits and q.shape[1] <= TEAM.value * QUERIES and nvcc.suits(q)):
        return None
    return (nvcc.start if compiling() else nvcc.built)(_build, q.dtype, pages.latent.dtype)


def suits_rows(shape: Shape, pages: Latents) -> bool:
    """Triton's kernel starts sooner and widens FP8 faster, but is slow at arithmetic."""
    return shape.width > 1 or (shape.rows >= LEAST_ROWS and pages.latent.itemsize > 1)


def _build(dtype: torch.dtype, stored: torch.dtype) -> Kernel:
    from flashinfer.jit import gen_batch_mla_module

    spec = gen_batch_mla_module("fa3", dtype, stored, dtype, torch.int32, *WIDTHS, False)
    run: Kernel = spec.build_and_load().run
    return run


def attend_planned(
    kernel: Kernel,
    queries: Latents,
    pages: Latents,
    batch: Batch,
    out: Tensor,
    scale: float,
    gain: float,
    *,
    rows: bool,
    skipped: int | None = None,
) -> None:
    """For the decode rows, or else for the chunks."""
    (_, heads, dim), shape = out.shape, batch.shape
    sources, longest = (shape.rows, shape.width) if rows else (shape.tiles, TILE_TOKENS)
    tokens = min(longest, TEAM.value * QUERIES // heads)
    team, cuts = triton.cdiv(tokens * heads, QUERIES), triton.cdiv(longest, tokens)
    teams, room = chip().processors // team, sources * cuts + chip().processors + 1
    tables = batch.pages.new_empty((len(Plan._fields), room + -room % 4))
    source: tuple[Tensor, ...] = batch.row_start, batch.row_position, batch.row_pages
    if not rows:
        source = batch.tile_chunk, batch.tile_offset, batch.chunk_start, batch.chunk_length
        source += batch.chunk_position, batch.chunk_pages
    launch(
        _plan,
        (teams + 1,),
        *(Plan(*tables), source, -1 if skipped is None else skipped),
        *(sources * cuts, cuts, tokens, team, team * QUERIES),
        HEADS=heads,
        AT_ONCE=AT_ONCE,
    )
    parts = 2 * teams * team * QUERIES
    scratch = out.new_empty(parts * (dim * out.itemsize + 4), dtype=torch.uint8)  # weights last
    offsets = range(0, tables.nbytes, tables[0].nbytes)
    kernel(
        *(scratch, tables, [team, teams, *offsets, 0, parts * dim * out.itemsize]),
        *(*queries, *pages, batch.pages, out, None, CAUSAL, heads, pages.latent.shape[1]),
        *(scale / gain, False, gain, gain, None),
    )


@triton.jit
def _groups(source, skipped, nth, groups, cuts, tokens):
    """Their first token, number of tokens, pages, length of context, and cost."""
    own, offset = tl.minimum(nth, groups - 1) // cuts, nth % cuts * tokens
    if len(source) == 3:
        token, count = row_span(source[0], own)
        position, pages = tl.load(source[1] + own), tl.load(source[2] + own)
    else:
        chunk, token, count, position = tile_span(*source[:5], own)
        count, pages = tl.where(chunk == skipped, 0, count), tl.load(source[5] + chunk)
    count = tl.where(nth < groups, tl.minimum(count - offset, tokens), 0)
    length = position + offset + count
    cost = tl.where(count > 0, OVERHEAD + tl.cdiv(length, BLOCK), 0)
    return token + offset, count, pages, length, cost


@triton.jit(do_not_specialize=["skipped", "groups", "cuts", "tokens", "size", "stride"])
def _plan(
    plan, source, skipped, groups, cuts, tokens, size, stride,
    HEADS: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each program writes the works of one team, and one more says where the last team's end."""
    team, nth = tl.program_id(0), tl.arange(0, AT_ONCE)
    costs = tl.zeros((AT_ONCE,), tl.int32)
    for start in range(0, groups, AT_ONCE):
        costs += _groups(source, skipped, start + nth, groups, cuts, tokens)[4]
    each = tl.maximum(tl.cdiv(tl.sum(costs), tl.num_programs(0) - 1), 1)
    wait(OVERLAP)
    spent, works, earlier = 0, 0, 0
    # Of the group that this team takes over from the one before, if there is one.
    its_token, its_count, its_first, its_last = 0, 0, 0, 0
    for start in range(0, groups, AT_ONCE):
        token, count, pages, length, cost = _groups(
            source, skipped, start + nth, groups, cuts, tokens
        )
        end = spent + tl.cumsum(cost)
        begin = end - cost + OVERHEAD
        first, last = begin // each, (end - 1) // each  # its teams
        pieces = tl.where(count > 0, last - first + 1, 0)
        work = works + tl.cumsum(pieces) - pieces + team - first
        own = (count > 0) & (first <= team) & (team <= last)
        tl.store(plan.q_indptr + work, token, own)
        tl.store(plan.q_start + work, 0, own)
        tl.store(plan.q_len + work, count, own)
        tl.store(plan.kv_indptr + work, pages, own)
        tl.store(plan.kv_len + work, length, own)
        tl.store(plan.kv_start + work, tl.maximum(team * each - begin, 0) * BLOCK, own)
        tl.store(plan.kv_end + work, tl.minimum(((team + 1) * each - begin) * BLOCK, length), own)
        # A group's parts are adjacent, and the next group's first team is at least its last.
        part = tl.where(first < last, (first + team) * stride, -1)
        tl.store(plan.partial_indptr + work, part, own)
        taken = (own & (first < team)).to(tl.int32)
        its_token, its_count = its_token + tl.sum(taken * token), its_count + tl.sum(taken * count)
        its_first, its_last = its_first + tl.sum(taken * first), its_last + tl.sum(taken * last)
        earlier += tl.sum(tl.minimum(tl.maximum(team - first, 0), pieces))
        spent, works = spent + tl.sum(cost), works + tl.sum(pieces)
    tl.store(plan.work_indptr + team, earlier)

    # All of a group's teams but the first merge it, an equal share of its queries to a processor.
    member, queries = tl.arange(0, TEAM), its_count * HEADS
    share = tl.cdiv(queries, tl.maximum(its_last - its_first, 1) * size)
    low = tl.minimum(((team - its_first - 1) * size + member) * share, queries)
    at, real = team * size + member, (member < size) & (team < tl.num_programs(0) - 1)
    tl.store(plan.merge_start + at, its_token * HEADS + low, real)
    tl.store(plan.merge_end + at, its_token * HEADS + tl.minimum(low + share, queries), real)
    tl.store(plan.merge_partial_start + at, 2 * its_first * stride + low, real)
    tl.store(plan.merge_partial_end + at, (its_first + its_last + 1) * stride, real)
    tl.store(plan.merge_stride + at, stride, real)
