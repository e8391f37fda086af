"""The two ends of a decode row: where its tokens go, and which of its drafts are accepted."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import interface
from baton.kernels.batch import Batch, Progress
from baton.kernels.cuda.launch import launch, release, wait

REJECTED = tl.constexpr(interface.REJECTED)


def lanes(batch: Batch) -> int:
    """The height of a tile that holds any row's tokens."""
    return int(triton.next_power_of_2(batch.shape.width))


def place_rows(batch: Batch, progress: Progress, page_tokens: int, skipped: int) -> None:
    plan = batch.plan
    launch(
        _place,
        (batch.shape.rows,),
        *(plan.tokens, plan.length, plan.carried_from, plan.behind, plan.position, plan.journaled),
        *(plan.rotary_lag, *progress, batch.row_start, batch.row_pages, batch.pages),
        *(batch.token, batch.position, batch.rotary, batch.entry),
        *(batch.row_position, batch.row_journaled, skipped),
        WIDTH=plan.tokens.shape[1],
        PAGE=page_tokens,
        LANES=lanes(batch),
        num_warps=1,
    )


def accept(sampled: Tensor, batch: Batch, progress: Progress) -> None:
    plan = batch.plan
    launch(
        _accept,
        (batch.shape.rows,),
        *(
            sampled,
            plan.tokens,
            plan.stops,
            plan.forced,
            batch.row_start,
            batch.row_seat,
            *progress,
        ),
        WIDTH=plan.tokens.shape[1],
        STOPS=plan.stops.shape[1],
        LANES=lanes(batch),
        num_warps=1,
    )


@triton.jit
def row_span(row_start, row):
    """Its first token's index in the batch, and its number of tokens."""
    start = tl.load(row_start + row)
    return start, tl.load(row_start + row + 1) - start


@triton.jit
def running_sum(terms, upto):
    """Of a row of a few terms, up to each of a column of indices. tl.cumsum fails on so few."""
    return tl.sum(tl.where(tl.arange(0, terms.shape[1])[None, :] <= upto, terms, 0.0), 1)


@triton.jit(do_not_specialize=["skipped"])
def _place(
    planned_tokens, lengths, carried_from, behind, planned_position, planned_journaled, rotary_lag,
    newest, rejected, row_start, row_pages, pages, token, position, rotary, entry,
    row_position, row_journaled, skipped,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    start, count = row_span(row_start, row)
    first = tl.minimum(skipped, tl.maximum(tl.load(lengths + row) - 1, 0))
    lag, seat = tl.load(rejected + tl.load(behind + row)), tl.load(carried_from + row)
    begin, real = tl.load(planned_position + row) - lag + first, lane < count
    own = tl.load(planned_tokens + row * WIDTH + first + lane, real)
    own = tl.where((seat > 0) & (first + lane == 0), tl.load(newest + seat), own)
    at = begin + lane
    page = tl.load(pages + tl.load(row_pages + row) + at // PAGE, real)
    tl.store(token + start + lane, own, real)
    tl.store(position + start + lane, at, real)
    tl.store(rotary + start + lane, at - tl.load(rotary_lag + row), real)
    tl.store(entry + start + lane, page * PAGE + at % PAGE, real)
    tl.store(row_position + row, begin)
    tl.store(row_journaled + row, tl.maximum(tl.load(planned_journaled + row) - lag, 0))


@triton.jit
def _accept(
    sampled, planned_tokens, all_stops, all_forced, row_start, row_seat, newest, rejected,
    WIDTH: tl.constexpr, STOPS: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait(OVERLAP)
    release(OVERLAP)
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    start, count = row_span(row_start, row)
    if count < 2:
        return
    own = tl.load(sampled + start + lane, lane < count, other=0)
    drafts = tl.load(planned_tokens + row * WIDTH + 1 + lane, lane < count - 1, other=0)
    stops, forced = (
        tl.load(all_stops + row * STOPS + tl.arange(0, STOPS)),
        tl.load(all_forced + row),
    )
    own = tl.where(lane < forced, drafts, own)
    agreed = tl.where(forced < 0, own == drafts, lane < forced)
    stopping = tl.max((drafts[:, None] == stops[None, :]).to(tl.int32), 1) > 0
    accepted = tl.min(tl.where(agreed & ~stopping & (lane < count - 1), LANES, lane))
    tl.store(sampled + start + lane, tl.where(lane > accepted, REJECTED, own), lane < count)
    seat = tl.load(row_seat + row)
    tl.store(newest + seat, tl.max(tl.where(lane == accepted, tl.maximum(own, 0), 0)))
    tl.store(rejected + seat, count - 1 - accepted)
